//! One instance of a model on ONNX Runtime.

use std::{path::Path, sync::Arc};

use despina_core::{Named, RequestedOutput, scheduler::Function};
use despina_tensor::Result;

use super::{Runtime, placement::Placement, session::Session, stage::Stage};
use crate::{graph::Graph, options::SessionOptions};

pub struct Runner {
    session: Arc<Session>,
    follows_shapes: bool,
    placement: Placement,
    stage: Option<Stage>,
}

impl Runner {
    pub fn open(
        runtime: &Runtime,
        file: &Path,
        graph: &Graph,
        options: &SessionOptions,
        count: usize,
    ) -> Result<Vec<Self>> {
        let mut runners: Vec<Self> = Vec::new();
        for _ in 0..count {
            let session = match runners.first() {
                Some(first) if options.shared => Arc::clone(&first.session),
                _ => Arc::new(Session::open(runtime, file, graph, options)?),
            };
            runners.push(Self {
                session,
                follows_shapes: graph.follows_shapes,
                placement: Placement::default(),
                stage: None,
            });
        }
        Ok(runners)
    }
}

impl Function for Runner {
    fn call(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>> {
        if let Some(results) = self.stage.as_mut().and_then(|stage| stage.run(inputs, outputs)) {
            return results;
        }
        let targets = self.placement.targets(inputs, outputs);
        let results = self.session.run(inputs, outputs, &targets)?;
        if self.follows_shapes {
            // Only for shapes that come twice in a row, so that changing ones do not pay for it.
            if self.placement.repeats(inputs) {
                self.stage = Stage::new(&self.session, inputs, &results);
            }
            self.placement.remember(inputs, &results);
        }
        Ok(results)
    }

    fn cost_follows_shapes(&self) -> bool {
        self.follows_shapes
    }
}
