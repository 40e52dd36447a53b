//! A loaded graph, which any number of threads may run at once.

use std::{
    collections::BTreeMap,
    ffi::{CString, c_char},
    ptr,
};

use despina_core::{Name, Named, RequestedOutput};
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
    Runtime,
    allocator::{self, Activity},
    convert,
    library::return_free_memory,
    value::{Inputs, Value, call},
};
use crate::{files::Snapshot, graph::Graph, options::SessionOptions};

/// A graph this small has too few buffers for a plan of them to repay looking it up on each run.
const FEW_NODES: usize = 8;

type List<T> = SmallVec<[T; 4]>;

pub struct Session {
    session: ort::session::Session,
    names: BTreeMap<Name, CString>,
    /// Last, so that it is dropped after the session.
    _trim: Trim,
}

// SAFETY: ONNX Runtime allows concurrent runs of one session on the CPU.
unsafe impl Sync for Session {}

struct Trim;

impl Drop for Trim {
    fn drop(&mut self) {
        return_free_memory();
    }
}

impl Session {
    pub fn open(
        runtime: &Runtime,
        snapshot: &Snapshot,
        graph: &Graph,
        options: &SessionOptions,
        gpu: Option<u32>,
    ) -> Result<Self> {
        let mut builder = builder(runtime, graph, options).map_err(convert)?;
        match gpu {
            Some(ordinal) => (options.accelerators.iter())
                .try_for_each(|one| super::gpu::append(&mut builder, one, ordinal))?,
            None => {
                let counted = builder.with_config_entry("session.use_env_allocators", "1");
                builder = counted.map_err(convert)?;
            }
        }
        let session = allocator::during(Activity::Loading, || match snapshot.graph_path() {
            Some(path) => builder.commit_from_file(path),
            None => builder.commit_from_memory(&snapshot.graph),
        });
        let session = session.map_err(convert)?;
        // Parsing and optimising a graph leaves several times its size behind.
        return_free_memory();
        let names = graph.inputs.iter().chain(&graph.outputs);
        let names = names
            .filter_map(|port| Some((port.name.as_str().into(), CString::new(&*port.name).ok()?)));
        let session = Self { session, names: names.collect(), _trim: Trim };
        // A new pool spins until its first run has ended, and would slow the loads that follow. A
        // run that asks for nothing is refused, and ends like any other.
        let _ = session.run(None, &mut [], &[], &[]);
        Ok(session)
    }

    /// `targets` has an entry for each output: where in shared memory to compute it, or `None`.
    pub fn run(
        &self,
        options: Option<&RunOptions>,
        inputs: &mut [Named],
        outputs: &[RequestedOutput],
        targets: &[Option<Tensor>],
    ) -> Result<Vec<Named>> {
        assert_eq!(outputs.len(), targets.len());
        inputs.iter_mut().for_each(|input| input.tensor.align());
        let input_names: List<_> =
            inputs.iter().map(|input| self.c_name(&input.name)).collect::<Result<_>>()?;
        let output_names: List<_> =
            outputs.iter().map(|output| self.c_name(&output.name)).collect::<Result<_>>()?;
        let view = |tensor: &Tensor| {
            assert!(tensor.is_aligned());
            // SAFETY: the tensor is borrowed for all of this function, and no view leaves it.
            unsafe { Value::over(tensor) }
        };
        let feeds: List<Value> =
            inputs.iter().map(|input| view(&input.tensor)).collect::<Result<_>>()?;
        let fetches = targets.iter().map(|target| match target {
            // Our own buffers are immutable, so only a client's may be written to.
            Some(target) => {
                assert!(matches!(target.buffer(), Buffer::Shared(_)));
                view(target)
            }
            None => Ok(Value::NULL),
        });
        let mut fetches: List<Value> = fetches.collect::<Result<_>>()?;
        // SAFETY: the names are ours, and each fetch is null or views a client's memory.
        unsafe { self.run_values(options, &input_names, &feeds, &output_names, &mut fetches)? };
        let inputs = Inputs::new(inputs);
        let results = outputs.iter().zip(targets).zip(fetches).map(|((output, target), value)| {
            let tensor = match target {
                Some(target) => target.clone(),
                // SAFETY: without a binding, a run leaves its outputs on the host, and `inputs` are all that it viewed.
                None => unsafe { value.into_tensor(&inputs)? },
            };
            Ok(Named { name: output.name.clone(), tensor })
        });
        results.collect()
    }

    pub(super) fn pointer(&self) -> *mut ort::sys::OrtSession {
        self.session.ptr().cast_mut()
    }

    /// Lives as long as the session.
    pub(super) fn c_name(&self, name: &Name) -> Result<*const c_char> {
        let found = self.names.get(name).map(|name| name.as_ptr());
        found.ok_or_else(|| Error::internal(format!("the graph has no '{name}'")))
    }

    /// Writes each fetch that views memory, and allocates each that is null.
    ///
    /// # Safety
    /// The names must come from [`Self::c_name`], and nothing may rely on a fetch's memory staying
    /// as it is.
    pub(super) unsafe fn run_values(
        &self,
        options: Option<&RunOptions>,
        input_names: &[*const c_char],
        feeds: &[Value],
        output_names: &[*const c_char],
        fetches: &mut [Value],
    ) -> Result<()> {
        assert!(input_names.len() == feeds.len() && output_names.len() == fetches.len());
        // SAFETY: the lengths agree, and a `Value` is a pointer to an `OrtValue`.
        unsafe {
            call!(Run(
                self.pointer(),
                options.map_or(ptr::null(), AsPointer::ptr),
                input_names.as_ptr(),
                feeds.as_ptr().cast(),
                feeds.len(),
                output_names.as_ptr(),
                fetches.len(),
                fetches.as_mut_ptr().cast(),
            ))
        }
    }
}

fn builder(
    runtime: &Runtime,
    graph: &Graph,
    options: &SessionOptions,
) -> ort::Result<SessionBuilder> {
    let level = match options.level {
        -1 => GraphOptimizationLevel::Level1,
        1 => GraphOptimizationLevel::Level2,
        2 => GraphOptimizationLevel::Disable,
        _ => GraphOptimizationLevel::All,
    };
    let flag = |on| if on { "1" } else { "0" };
    let mut builder = ort::session::Session::builder(&runtime.environment)?
        .with_log_level(LogLevel::Warning)?
        .with_optimization_level(level)?
        .with_intra_threads(options.intra_threads)?
        .with_inter_threads(options.inter_threads)?
        .with_parallel_execution(options.parallel)?
        .with_memory_pattern(options.memory_pattern.unwrap_or(graph.node_count > FEW_NODES))?
        .with_intra_op_spinning(!options.no_spinning)?
        .with_config_entry(
            "session.use_device_allocator_for_initializers",
            flag(options.initializers_outside_arena),
        )?
        // Threads may spin between a run's operators, and sleep when it ends.
        .with_config_entry("session.force_spinning_stop", "1")?;
    if !graph.guards.is_empty() {
        builder = builder.with_operators(runtime.guard_operator()?)?;
    }
    if options.no_arena {
        // SAFETY: the builder owns these options, and they are live.
        unsafe {
            ort::Error::result_from_status((ort::api().DisableCpuMemArena)(builder.ptr_mut()))?
        };
    }
    Ok(builder)
}
