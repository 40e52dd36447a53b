//! Keeps a graph for each shape of step that recurs. A step then costs the host one call, and the GPU
//! waits less between its kernels.

use std::num::NonZeroUsize;

use despina_tensor::{Device, ErrorKind, Result};
use lru::LruCache;

use super::shape::StepShape;
use crate::driver::{Graph, Launch, Stream};

/// The most shapes that are remembered.
const MAX_SHAPES: NonZeroUsize = NonZeroUsize::new(64).unwrap();
/// A graph takes longer to build than a step to launch, so a shape must be seen so often first.
const SIGHTINGS: usize = 3;
/// An allowance for the memory that the driver takes for one op of one graph.
const BYTES_PER_OP: usize = 4096;

pub struct Graphs {
    device: Device,
    shapes: LruCache<StepShape, Seen>,
}

#[derive(Default)]
struct Seen {
    count: usize,
    graph: Option<Graph>,
}

impl Graphs {
    pub fn new(device: Device) -> Self {
        Self { device, shapes: LruCache::new(MAX_SHAPES) }
    }

    /// Estimates the most memory that the graphs of a program with so many ops take on the GPU.
    pub fn max_bytes(ops: usize) -> usize {
        MAX_SHAPES.get() * ops * BYTES_PER_OP
    }

    /// Forgets every graph. That is needed when a buffer moves, since a graph holds addresses.
    pub fn clear(&mut self) {
        self.shapes.clear();
    }

    /// Queues the launches that `record` gives for a step of this shape.
    pub fn run(
        &mut self,
        stream: &Stream,
        shape: &StepShape,
        record: impl FnOnce() -> Vec<Launch>,
    ) -> Result<()> {
        // A step with part of a prompt is long enough to hide its launches, and seldom recurs.
        if shape.wanted.is_some() {
            return stream.launch(&record());
        }
        let seen = self.shapes.get_or_insert_mut_ref(shape, Seen::default);
        if let Some(graph) = &seen.graph {
            return stream.replay(graph);
        }
        let launches = record();
        stream.launch(&launches)?;
        seen.count += 1;
        if seen.count == SIGHTINGS {
            // The GPU works on this step meanwhile. Without memory for a graph, steps do without one.
            seen.graph = match Graph::new(self.device, &launches) {
                Err(error) if error.kind() == ErrorKind::Unavailable => None,
                graph => Some(graph?),
            };
        }
        Ok(())
    }
}
