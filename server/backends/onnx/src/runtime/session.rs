//! Opens and runs an ONNX Runtime session, which is a loaded and optimised graph with its weights.

use std::{
    collections::BTreeMap,
    ffi::{CString, c_char},
    ptr,
};

use despina_core::{Name, NamedTensor, RequestedOutput};
use despina_tensor::{Buffer, Error, Result, Tensor};
use ort::{
    AsPointer,
    logging::LogLevel,
    session::{
        RunOptions,
        builder::{GraphOptimizationLevel, SessionBuilder},
    },
};
use smallvec::SmallVec;

use super::{
    allocator::{self, AllocationPurpose},
    api::{from_ort_error, ort_call},
    environment::OrtRuntime,
    library::trim_heap,
    providers,
    value::{InputBuffers, OwnedValue},
};
use crate::{files::ModelSnapshot, graph_info::GraphInfo, options::SessionOptions};

/// A graph with at most this many nodes gets no memory pattern by default. It has too few buffers
/// for a plan of them to repay the cost of looking that plan up on each run.
const FEW_NODES: usize = 8;

/// A list with an item for each input or output, which for most models needs no allocation.
type PerTensor<T> = SmallVec<[T; 4]>;

/// A session, which any number of threads may run at once.
pub struct InferenceSession {
    session: ort::session::Session,
    /// The names of the inputs and outputs, in the form that the C API takes.
    c_names: BTreeMap<Name, CString>,
    /// This field is last, so that the heap is trimmed after the session has been freed.
    _trim: TrimHeapOnDrop,
}

// SAFETY: ONNX Runtime allows concurrent runs of one session on the CPU.
unsafe impl Sync for InferenceSession {}

/// Returns an unloaded model's memory to the system.
struct TrimHeapOnDrop;

impl Drop for TrimHeapOnDrop {
    fn drop(&mut self) {
        trim_heap();
    }
}

impl InferenceSession {
    /// Loads a model on the GPU with this ordinal, or on the CPU if `gpu` is `None`.
    pub fn open(
        runtime: &OrtRuntime,
        snapshot: &ModelSnapshot,
        graph: &GraphInfo,
        options: &SessionOptions,
        gpu: Option<u32>,
    ) -> Result<Self> {
        let mut builder = session_builder(runtime, graph, options).map_err(from_ort_error)?;
        match gpu {
            Some(ordinal) => {
                for accelerator in &options.accelerators {
                    providers::append(&mut builder, accelerator, ordinal)?;
                }
            }
            None => {
                // This selects our allocator, which counts the session's working memory.
                builder = builder
                    .with_config_entry("session.use_env_allocators", "1")
                    .map_err(from_ort_error)?;
            }
        }
        let load = || match snapshot.graph_path() {
            Some(path) => builder.commit_from_file(path),
            None => builder.commit_from_memory(&snapshot.graph),
        };
        let session =
            allocator::with_purpose(AllocationPurpose::Loading, load).map_err(from_ort_error)?;
        // Parsing and optimising a graph leaves several times its size behind as free heap.
        trim_heap();
        let ports = graph.inputs.iter().chain(&graph.outputs);
        let c_names = ports
            .filter_map(|port| Some((port.name.as_str().into(), CString::new(&*port.name).ok()?)));
        let session = Self { session, c_names: c_names.collect(), _trim: TrimHeapOnDrop };
        // A new thread pool spins until its first run has ended, and would slow the loads that
        // follow. A run that asks for nothing is refused, but stops the spinning like any other.
        let _ = session.run(None, &mut [], &[], &[]);
        Ok(session)
    }

    /// Runs the graph on tensors in host memory.
    ///
    /// `targets` has an item for each output: the shared memory to compute that output into, or
    /// `None` to let ONNX Runtime allocate it.
    pub fn run(
        &self,
        options: Option<&RunOptions>,
        inputs: &mut [NamedTensor],
        outputs: &[RequestedOutput],
        targets: &[Option<Tensor>],
    ) -> Result<Vec<NamedTensor>> {
        assert_eq!(outputs.len(), targets.len());
        for input in inputs.iter_mut() {
            input.tensor.align();
        }
        let input_names: PerTensor<_> =
            inputs.iter().map(|input| self.c_name(&input.name)).collect::<Result<_>>()?;
        let output_names: PerTensor<_> =
            outputs.iter().map(|output| self.c_name(&output.name)).collect::<Result<_>>()?;
        let view = |tensor: &Tensor| {
            assert!(tensor.is_aligned());
            // SAFETY: the tensor is borrowed for all of this function, and no view leaves it.
            unsafe { OwnedValue::from_tensor(tensor) }
        };
        let input_values: PerTensor<OwnedValue> =
            inputs.iter().map(|input| view(&input.tensor)).collect::<Result<_>>()?;
        let output_values = targets.iter().map(|target| match target {
            // Our own buffers are immutable, so only a client's memory may be written to.
            Some(target) => {
                assert!(matches!(target.buffer(), Buffer::Shared(_)));
                view(target)
            }
            None => Ok(OwnedValue::NULL),
        });
        let mut output_values: PerTensor<OwnedValue> = output_values.collect::<Result<_>>()?;
        // SAFETY: the names are ours, and each output value is null or views a client's memory.
        unsafe {
            self.run_values(
                options,
                &input_names,
                &input_values,
                &output_names,
                &mut output_values,
            )?
        };
        let inputs = InputBuffers::new(inputs);
        let finished = outputs.iter().zip(targets).zip(output_values);
        let results = finished.map(|((output, target), value)| {
            let tensor = match target {
                Some(target) => target.clone(),
                // SAFETY: without an I/O binding, a run leaves its outputs on the host, and `inputs`
                // are all that it viewed.
                None => unsafe { value.into_tensor(&inputs)? },
            };
            Ok(NamedTensor { name: output.name.clone(), tensor })
        });
        results.collect()
    }

    pub(super) fn as_raw(&self) -> *mut ort::sys::OrtSession {
        self.session.ptr().cast_mut()
    }

    /// Returns the name of an input or an output as a C string, which lives as long as the session.
    pub(super) fn c_name(&self, name: &Name) -> Result<*const c_char> {
        let found = self.c_names.get(name).map(|c_name| c_name.as_ptr());
        found.ok_or_else(|| Error::internal(format!("the graph has no '{name}'")))
    }

    /// Calls the C API's `Run`. It writes into each output value that views memory, and allocates
    /// each that is null.
    ///
    /// # Safety
    /// The names must come from [`Self::c_name`], and nothing may rely on the memory that an output
    /// value views staying as it is.
    pub(super) unsafe fn run_values(
        &self,
        options: Option<&RunOptions>,
        input_names: &[*const c_char],
        input_values: &[OwnedValue],
        output_names: &[*const c_char],
        output_values: &mut [OwnedValue],
    ) -> Result<()> {
        assert!(input_names.len() == input_values.len());
        assert!(output_names.len() == output_values.len());
        // SAFETY: the lengths agree, and an `OwnedValue` is a pointer to an `OrtValue`.
        unsafe {
            ort_call!(Run(
                self.as_raw(),
                options.map_or(ptr::null(), AsPointer::ptr),
                input_names.as_ptr(),
                input_values.as_ptr().cast(),
                input_values.len(),
                output_names.as_ptr(),
                output_values.len(),
                output_values.as_mut_ptr().cast(),
            ))
        }
    }
}

/// Applies the options that are the same on the CPU and on a GPU.
fn session_builder(
    runtime: &OrtRuntime,
    graph: &GraphInfo,
    options: &SessionOptions,
) -> ort::Result<SessionBuilder> {
    // The numbers are those of Triton's `optimization.graph.level`.
    let level = match options.optimization_level {
        -1 => GraphOptimizationLevel::Level1,
        1 => GraphOptimizationLevel::Level2,
        2 => GraphOptimizationLevel::Disable,
        _ => GraphOptimizationLevel::All,
    };
    let mut builder = ort::session::Session::builder(&runtime.environment)?
        .with_log_level(LogLevel::Warning)?
        .with_optimization_level(level)?
        .with_intra_threads(options.intra_threads)?
        .with_inter_threads(options.inter_threads)?
        .with_parallel_execution(options.parallel_execution)?
        .with_memory_pattern(options.memory_pattern.unwrap_or(graph.node_count > FEW_NODES))?
        .with_intra_op_spinning(!options.disable_spinning)?
        .with_config_entry(
            "session.use_device_allocator_for_initializers",
            if options.initializers_outside_arena { "1" } else { "0" },
        )?
        // Threads may spin between a run's operators, but they sleep when the run ends.
        .with_config_entry("session.force_spinning_stop", "1")?;
    if !graph.guards.is_empty() {
        builder = builder.with_operators(runtime.guard_operator()?)?;
    }
    if options.disable_arena {
        // SAFETY: the builder owns these options, and they are live.
        unsafe {
            ort::Error::result_from_status((ort::api().DisableCpuMemArena)(builder.ptr_mut()))?
        };
    }
    Ok(builder)
}
