//! One instance of a model on ONNX Runtime.

use std::{collections::BTreeSet, sync::Arc};

use despina_core::{Name, Named, Reply, RequestedOutput, scheduler::Function};
use despina_tensor::{Buffer, Result, Tensor};
use ort::session::RunOptions;

use super::{
    Runtime,
    allocator::{self, Activity},
    convert,
    gpu::Gpu,
    interrupt::Interrupt,
    placement::Placement,
    session::Session,
    stage::Stage,
    workspace::Workspace,
};
use crate::{files::Snapshot, graph::Graph, guards::BatchNames, options::SessionOptions};

pub struct Runner {
    session: Arc<Session>,
    /// On a GPU, the arenas that return their memory after each run.
    arenas_to_shrink: Option<String>,
    has_loops: bool,
    /// For the next run, if the graph has loops.
    interrupt: Option<Arc<Interrupt>>,
    workspace: Arc<Workspace>,
    batch_names: Arc<BatchNames>,
    follows_shapes: bool,
    /// The tensors that ONNX Runtime must not use where they lie in shared memory.
    must_hold_still: Arc<BTreeSet<Name>>,
    placement: Placement,
    stage: Option<Stage>,
    gpu: Option<Gpu>,
}

impl Runner {
    pub fn open(
        runtime: &Runtime,
        snapshot: &Snapshot,
        graph: &Graph,
        options: &SessionOptions,
        places: &[Option<u32>],
    ) -> Result<Vec<Self>> {
        let ports = graph.inputs.iter().chain(&graph.outputs);
        let steering = ports.filter(|port| port.must_hold_still).map(|port| Name::from(&port.name));
        let must_hold_still = Arc::new(BTreeSet::from_iter(steering));
        let mut runners: Vec<Self> = Vec::new();
        for &place in places {
            let gpu = place.map(|ordinal| Gpu::open(ordinal, graph)).transpose()?;
            // On a GPU each has a session of its own, for the sake of its own stream.
            let session = match runners.iter().find(|runner| runner.gpu.is_none()) {
                Some(first) if options.shared && gpu.is_none() => Arc::clone(&first.session),
                _ => Arc::new(Session::open(runtime, snapshot, graph, options, place)?),
            };
            runners.push(Self {
                session,
                arenas_to_shrink: place.and_then(|gpu| options.arenas_to_shrink(gpu)),
                has_loops: graph.has_loops,
                interrupt: None,
                workspace: Workspace::new(&runtime.budget, options.caches_memory()),
                batch_names: Arc::clone(&graph.guards.batch_names),
                follows_shapes: graph.follows_shapes,
                must_hold_still: Arc::clone(&must_hold_still),
                placement: Placement::default(),
                stage: None,
                gpu,
            });
        }
        Ok(runners)
    }

    fn run(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>> {
        let device = self.gpu.as_ref().map(|gpu| gpu.device);
        let is_usable = |buffer: &Buffer| buffer.device() == device && Gpu::is_aligned(buffer);
        for input in inputs.iter_mut() {
            if input.tensor.buffer().device().is_some() && !is_usable(input.tensor.buffer()) {
                input.tensor.make_private();
            }
        }
        if let Some(Ok(results)) = self.stage.as_mut().and_then(|stage| stage.run(inputs, outputs))
        {
            return Ok(results);
        }
        // What steers a run on a GPU is either checked where it is used, or copied to the host first.
        for input in inputs.iter_mut().filter(|input| self.must_hold_still.contains(&input.name)) {
            if input.tensor.buffer().device().is_none() {
                input.tensor.make_private();
            }
        }
        let mut targets = self.placement.targets(inputs, outputs, device);
        for (target, output) in targets.iter_mut().zip(outputs) {
            target.take_if(|target| match target.buffer().device().or(device) {
                Some(_) => !is_usable(target.buffer()),
                None => self.must_hold_still.contains(&output.name),
            });
        }
        let interrupt = self.interrupt.take();
        let own_options = match (&interrupt, &self.arenas_to_shrink) {
            (None, Some(_)) => Some(self.run_options()?),
            _ => None,
        };
        let options = interrupt.as_ref().map(|it| &it.options).or(own_options.as_ref());
        let mut run = |targets: &[Option<Tensor>]| match &self.gpu {
            Some(gpu) => gpu.run(&self.session, options, inputs, outputs, targets),
            None => self.session.run(options, inputs, outputs, targets),
        };
        // ONNX Runtime refuses an output that it is handed if the graph declares another shape for
        // it, rightly or not. So after any failure here or on the stage, it makes its own.
        let results = match run(&targets) {
            Err(_) if targets.iter().any(Option::is_some) => run(&vec![None; outputs.len()]),
            results => results,
        }?;
        if self.follows_shapes {
            // Only for shapes that come twice in a row, so that changing ones do not pay for it.
            if self.gpu.is_none() && self.placement.repeats(inputs) {
                self.stage = Stage::new(&self.session, inputs, &results);
            }
            self.placement.remember(inputs, &results);
        }
        Ok(results)
    }

    fn run_options(&self) -> Result<RunOptions> {
        let mut options = RunOptions::new().map_err(convert)?;
        if let Some(arenas) = &self.arenas_to_shrink {
            options.set("memory.enable_memory_arena_shrinkage", arenas).map_err(convert)?;
        }
        Ok(options)
    }
}

impl Function for Runner {
    fn call(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>> {
        self.batch_names.check(inputs)?;
        let _strings = match self.workspace.limits().admit(inputs)? {
            0 => None,
            byte_size => Some(self.workspace.try_charge(byte_size)?),
        };
        let running = Activity::Running(Arc::clone(&self.workspace));
        let results = allocator::during(running, || self.run(inputs, outputs));
        self.workspace.end_run();
        allocator::hand_over(results.iter().flatten());
        // A run may do without memory that it asked for, so a refusal alone is no failure.
        match (results, self.workspace.take_refusal()) {
            (Err(_), Some(refusal)) => {
                self.workspace.clear();
                Err(refusal)
            }
            (results, _) => results,
        }
    }

    fn cost_follows_shapes(&self) -> bool {
        self.follows_shapes && self.gpu.is_none()
    }

    fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    fn watch(&mut self, callers: &mut dyn Iterator<Item = &Reply>, count: usize) {
        if self.has_loops {
            let options = self.run_options().ok();
            self.interrupt = options.map(|options| Interrupt::watch(options, callers, count));
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.workspace.close();
    }
}
