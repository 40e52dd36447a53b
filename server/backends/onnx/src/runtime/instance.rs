//! One instance of a model on ONNX Runtime: the path that each batch takes through this engine.

use std::{collections::BTreeSet, sync::Arc};

use despina_core::{Name, NamedTensor, Reply, RequestedOutput, scheduler::TensorFunction};
use despina_tensor::{Buffer, Result, Tensor};
use ort::session::RunOptions;

use super::{
    allocator::{self, AllocationPurpose},
    api::from_ort_error,
    environment::OrtRuntime,
    gpu::GpuBinder,
    placement::OutputPlacement,
    prebound::PreboundRun,
    session::InferenceSession,
    terminator::RunTerminator,
    workspace::Workspace,
};
use crate::{
    files::ModelSnapshot, graph_info::GraphInfo, guards::EmptyBatchCheck, options::SessionOptions,
};

/// A model instance, which runs one batch at a time. Several instances may share a session.
pub struct OrtInstance {
    session: Arc<InferenceSession>,
    /// For an instance on a GPU, the arenas that return their memory after each run.
    arenas_to_shrink: Option<String>,
    has_loops: bool,
    /// The terminator for the next run, if the graph has loops.
    terminator: Option<Arc<RunTerminator>>,
    workspace: Arc<Workspace>,
    empty_batch_check: Arc<EmptyBatchCheck>,
    /// Whether the graph's input shapes determine its output shapes and its cost.
    is_shape_determined: bool,
    /// The inputs and outputs that ONNX Runtime must not use in place in a client's shared memory.
    private_tensors: Arc<BTreeSet<Name>>,
    placement: OutputPlacement,
    /// The fast path, once a small request's shapes have come twice in a row.
    prebound: Option<PreboundRun>,
    gpu: Option<GpuBinder>,
}

impl OrtInstance {
    /// Opens an instance for each item of `gpus`, on that GPU or, for `None`, on the CPU.
    pub fn open_all(
        runtime: &OrtRuntime,
        snapshot: &ModelSnapshot,
        graph: &GraphInfo,
        options: &SessionOptions,
        gpus: &[Option<u32>],
    ) -> Result<Vec<Self>> {
        let ports = graph.inputs.iter().chain(&graph.outputs);
        let private_ports = ports.filter(|port| port.needs_private_copy);
        let private_tensors = Arc::new(private_ports.map(|port| Name::from(&port.name)).collect());
        let mut instances: Vec<Self> = Vec::new();
        for &ordinal in gpus {
            let gpu = ordinal.map(|ordinal| GpuBinder::open(ordinal, graph)).transpose()?;
            // Each instance on a GPU has a session of its own, and with it a CUDA stream of its own.
            let may_share = options.shares_session && gpu.is_none();
            let session = match instances.iter().find(|instance| instance.gpu.is_none()) {
                Some(first_on_cpu) if may_share => Arc::clone(&first_on_cpu.session),
                _ => Arc::new(InferenceSession::open(runtime, snapshot, graph, options, ordinal)?),
            };
            instances.push(Self {
                session,
                arenas_to_shrink: ordinal.and_then(|ordinal| options.arenas_to_shrink(ordinal)),
                has_loops: graph.has_loops,
                terminator: None,
                workspace: Workspace::new(&runtime.working_memory, options.caches_memory()),
                empty_batch_check: Arc::clone(&graph.guards.empty_batch_check),
                is_shape_determined: graph.is_shape_determined,
                private_tensors: Arc::clone(&private_tensors),
                placement: OutputPlacement::default(),
                prebound: None,
                gpu,
            });
        }
        Ok(instances)
    }

    fn run(
        &mut self,
        inputs: &mut [NamedTensor],
        outputs: &[RequestedOutput],
    ) -> Result<Vec<NamedTensor>> {
        let device = self.gpu.as_ref().map(|gpu| gpu.device);
        let is_usable_on_gpu =
            |buffer: &Buffer| buffer.device() == device && GpuBinder::is_aligned(buffer);

        // An input in device memory that this instance cannot use in place is copied to the host.
        for input in inputs.iter_mut() {
            let buffer = input.tensor.buffer();
            if buffer.device().is_some() && !is_usable_on_gpu(buffer) {
                input.tensor.make_private();
            }
        }

        // If the fast path does not fit or fails, the general path below runs the request.
        if let Some(prebound) = &mut self.prebound
            && let Some(Ok(results)) = prebound.try_run(inputs, outputs)
        {
            return Ok(results);
        }

        // An input on the GPU needs no private copy. There, ONNX Runtime either checks an index or a
        // size where it uses it, or copies it to the host first.
        for input in inputs.iter_mut().filter(|input| self.private_tensors.contains(&input.name)) {
            if input.tensor.buffer().device().is_none() {
                input.tensor.make_private();
            }
        }

        let mut targets = self.placement.targets(inputs, outputs, device);
        for (target, output) in targets.iter_mut().zip(outputs) {
            let Some(tensor) = target else { continue };
            let involves_gpu = tensor.buffer().device().is_some() || device.is_some();
            let is_usable = if involves_gpu {
                is_usable_on_gpu(tensor.buffer())
            } else {
                !self.private_tensors.contains(&output.name)
            };
            if !is_usable {
                *target = None;
            }
        }

        let results = self.run_session(inputs, outputs, &targets)?;
        if self.is_shape_determined {
            // The fast path is built only for shapes that come twice in a row, so that traffic with
            // changing shapes does not pay for building it.
            if self.gpu.is_none() && self.placement.matches_last_run(inputs) {
                self.prebound = PreboundRun::new(&self.session, inputs, &results);
            }
            self.placement.record_run(inputs, &results);
        }
        Ok(results)
    }

    /// Runs the session, and runs it again without `targets` if it fails with them.
    ///
    /// ONNX Runtime refuses a preallocated output if the graph declares another shape for it, even
    /// where the declaration is wrong. It accepts the same output if it may allocate it itself.
    fn run_session(
        &mut self,
        inputs: &mut [NamedTensor],
        outputs: &[RequestedOutput],
        targets: &[Option<Tensor>],
    ) -> Result<Vec<NamedTensor>> {
        let terminator = self.terminator.take();
        let shrink_options;
        let options = match &terminator {
            Some(terminator) => Some(&terminator.options),
            None if self.arenas_to_shrink.is_some() => {
                shrink_options = self.new_run_options()?;
                Some(&shrink_options)
            }
            None => None,
        };
        let mut run = |targets: &[Option<Tensor>]| match &self.gpu {
            Some(gpu) => gpu.run(&self.session, options, inputs, outputs, targets),
            None => self.session.run(options, inputs, outputs, targets),
        };
        match run(targets) {
            Err(_) if targets.iter().any(Option::is_some) => run(&vec![None; outputs.len()]),
            results => results,
        }
    }

    fn new_run_options(&self) -> Result<RunOptions> {
        let mut options = RunOptions::new().map_err(from_ort_error)?;
        if let Some(arenas) = &self.arenas_to_shrink {
            options.set("memory.enable_memory_arena_shrinkage", arenas).map_err(from_ort_error)?;
        }
        Ok(options)
    }
}

impl TensorFunction for OrtInstance {
    fn call(
        &mut self,
        inputs: &mut [NamedTensor],
        outputs: &[RequestedOutput],
    ) -> Result<Vec<NamedTensor>> {
        self.empty_batch_check.check(inputs)?;
        // ONNX Runtime's copies of the strings bypass the allocator, so they are charged here.
        let string_bytes = self.workspace.limits().check_inputs(inputs)?;
        let _string_charge =
            if string_bytes > 0 { Some(self.workspace.try_charge(string_bytes)?) } else { None };
        let purpose = AllocationPurpose::Running(Arc::clone(&self.workspace));
        let results = allocator::with_purpose(purpose, || self.run(inputs, outputs));
        self.workspace.end_run();
        allocator::end_pool_charges(results.iter().flatten());
        // A run may succeed without memory that it asked for, so a refusal alone is no failure.
        match (results, self.workspace.take_refusal()) {
            (Err(_), Some(refusal)) => {
                self.workspace.clear_cache();
                Err(refusal)
            }
            (results, _) => results,
        }
    }

    fn cost_follows_shapes(&self) -> bool {
        self.is_shape_determined && self.gpu.is_none()
    }

    fn is_on_gpu(&self) -> bool {
        self.gpu.is_some()
    }

    fn watch(&mut self, callers: &mut dyn Iterator<Item = &Reply>, count: usize) {
        if self.has_loops {
            let options = self.new_run_options().ok();
            self.terminator = options.map(|options| RunTerminator::watch(options, callers, count));
        }
    }
}

impl Drop for OrtInstance {
    fn drop(&mut self) {
        self.workspace.close();
    }
}
