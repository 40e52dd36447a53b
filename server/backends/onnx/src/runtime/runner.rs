//! One instance of a model on ONNX Runtime.

use std::{path::Path, sync::Arc};

use despina_core::{Name, Named, RequestedOutput, scheduler::Function};
use despina_tensor::Result;

use super::{Runtime, placement::Placement, session::Session, stage::Stage};
use crate::{graph::Graph, options::SessionOptions};

pub struct Runner {
    session: Arc<Session>,
    follows_shapes: bool,
    /// The tensors that ONNX Runtime must not use where they lie in shared memory.
    must_hold_still: Vec<Name>,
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
        let ports = graph.inputs.iter().chain(&graph.outputs);
        let steering: Vec<_> =
            ports.filter(|port| port.must_hold_still).map(|port| Name::from(&port.name)).collect();
        let mut runners: Vec<Self> = Vec::new();
        for _ in 0..count {
            let session = match runners.first() {
                Some(first) if options.shared => Arc::clone(&first.session),
                _ => Arc::new(Session::open(runtime, file, graph, options)?),
            };
            runners.push(Self {
                session,
                follows_shapes: graph.follows_shapes,
                must_hold_still: steering.clone(),
                placement: Placement::default(),
                stage: None,
            });
        }
        Ok(runners)
    }
}

impl Function for Runner {
    fn call(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>> {
        if let Some(Ok(results)) = self.stage.as_mut().and_then(|stage| stage.run(inputs, outputs))
        {
            return Ok(results);
        }
        for input in inputs.iter_mut().filter(|input| self.must_hold_still.contains(&input.name)) {
            input.tensor.make_private();
        }
        let mut targets = self.placement.targets(inputs, outputs);
        for (target, output) in targets.iter_mut().zip(outputs) {
            target.take_if(|_| self.must_hold_still.contains(&output.name));
        }
        // ONNX Runtime refuses an output that it is handed if the graph declares another shape for
        // it, rightly or not. So after any failure here or on the stage, it makes its own.
        let results = match self.session.run(inputs, outputs, &targets) {
            Err(_) if targets.iter().any(Option::is_some) => {
                self.session.run(inputs, outputs, &vec![None; outputs.len()])
            }
            results => results,
        }?;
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
