//! Starts a model whose config has been checked: chooses its engine, opens its instances, and hands
//! them to a scheduler.

use std::sync::Arc;

use despina_core::{
    backend::{LoadPlan, StartContext, StartedModel},
    scheduler::{self, AutoTune, BatchedFunction, Instance, SingleThreadInstances, TensorFunction},
};
use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use crate::{
    embedded::RtenEngine,
    engines::Engines,
    files::{self, ModelFile, ModelSnapshot},
    graph_info::GraphInfo,
    guards::GuardPlan,
    options::SessionOptions,
    runtime::{OrtInstance, OrtRuntime},
};

/// A larger model gets no single-thread instances, since they need a second copy of its weights.
const MAX_SINGLE_THREAD_MODEL_BYTES: u64 = 1 << 30;
/// The number of single-thread instances is limited, since each has working memory of its own. Any
/// further threads go into the pool that they share.
const MAX_SINGLE_THREAD_INSTANCES: usize = 16;

/// A model that has been read and analysed, but not yet loaded into an engine.
pub struct OnnxPlan {
    pub engines: Arc<Engines>,
    pub file: ModelFile,
    pub graph: GraphInfo,
    /// Whether the config leaves the number of instances to the backend.
    pub may_choose_instance_count: bool,
    /// Whether the backend turned dynamic batching on, and not the config.
    pub added_batching: bool,
}

impl LoadPlan for OnnxPlan {
    fn estimated_bytes(&self, config: &ModelConfig) -> usize {
        let instance_count = despina_core::backend::instance_placements(config).len();
        let options = SessionOptions::read(config, &self.engines.options, instance_count);
        let weight_copies = if options.shares_session { 1 } else { instance_count };
        files::estimate_stored_bytes(&self.file.path) * weight_copies
    }

    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel> {
        let config = context.config;
        let gpus = context.instances();
        let options = SessionOptions::read(config, &self.engines.options, gpus.len());
        // The guards are for the CPU's kernels, and on a GPU they would split a graph into parts.
        let has_cpu_instance = gpus.contains(&None);
        let guards = has_cpu_instance.then_some(&self.graph.guards);
        let onnx_runtime = match self.engines.onnx_runtime()? {
            Some(runtime) => Some((runtime, self.file.snapshot(guards)?)),
            None => None,
        };
        let (engine, instances) = match &onnx_runtime {
            Some((runtime, snapshot)) => {
                let opened =
                    OrtInstance::open_all(runtime, snapshot, &self.graph, &options, &gpus)?;
                (engine_name(runtime, &gpus), with_batching(config, opened))
            }
            None => {
                let opened = self.engines.rten.open(&self.file, &self.graph, config)?;
                (RtenEngine::NAME.to_owned(), with_batching(config, vec![opened; gpus.len()]))
            }
        };
        context.lease.add_bytes(self.estimated_bytes(config));

        // On the CPU, the scheduler may tune what the config has left open.
        let is_on_cpu = gpus.iter().all(Option::is_none);
        let batches = self.added_batching && is_on_cpu;
        let narrow = onnx_runtime.filter(|_| is_on_cpu).and_then(|(runtime, snapshot)| {
            self.single_thread_instances(runtime, &snapshot, context)
        });
        Ok(StartedModel {
            engine,
            scheduler: scheduler::start(context, instances, AutoTune { batches, narrow })?,
            text: None,
        })
    }
}

impl OnnxPlan {
    /// Offers the scheduler a second set of instances for heavy load, each with about one thread.
    ///
    /// A lone request is quickest with all the threads, but many requests get through sooner with
    /// one thread each. ONNX Runtime fixes a session's threads when it opens the session, and two
    /// sessions cannot share weights. So the second session is opened only when the scheduler first
    /// wants it, and only for a model of modest size.
    ///
    /// Returns `None` if the config or the flags have fixed the instances or their threads. `loaded`
    /// is the snapshot that the model's first instances were opened from.
    fn single_thread_instances(
        self,
        runtime: &'static OrtRuntime,
        loaded: &ModelSnapshot,
        context: &StartContext<'_>,
    ) -> Option<SingleThreadInstances> {
        let Self {
            engines, file: ModelFile { path, .. }, graph, may_choose_instance_count, ..
        } = self;
        let count = engines.options.threads.min(MAX_SINGLE_THREAD_INSTANCES);
        let config = context.config.clone();
        let options = SessionOptions::read(&config, &engines.options, count);
        // The second set would be neither rate-limited nor warmed up.
        let needs_configured_instances = !config.model_warmup.is_empty()
            || config.instance_group.iter().any(|group| group.rate_limiter.is_some());
        let is_fixed =
            !may_choose_instance_count || options.has_thread_settings || needs_configured_instances;
        if is_fixed || count < 2 || loaded.byte_size() > MAX_SINGLE_THREAD_MODEL_BYTES {
            return None;
        }
        // Keeping the snapshot would double the memory of every model, though few are ever that busy.
        // So the files are read again, and the digest shows whether they still hold the same model.
        let digest = loaded.digest().ok()?;
        let lease = context.lease.clone();
        let load = move || {
            let changed = || Error::unavailable("its files have changed since it was loaded");
            let file = ModelFile::read(&path).map_err(|_| changed())?;
            let snapshot = file.snapshot(Some(&GuardPlan::new(&file.model, &file.graph)))?;
            drop(file);
            if snapshot.digest().ok() != Some(digest) {
                return Err(changed());
            }
            let on_cpu = vec![None; count];
            let opened = OrtInstance::open_all(runtime, &snapshot, &graph, &options, &on_cpu)?;
            lease.add_bytes(snapshot.byte_size() as usize);
            Ok(with_batching(&config, opened))
        };
        Some(SingleThreadInstances { count, load: Box::new(load) })
    }
}

/// Describes the engine for the log, as in "ONNX Runtime 1.32.0, CUDA [0, 1]".
fn engine_name(runtime: &OrtRuntime, gpus: &[Option<u32>]) -> String {
    let mut ordinals: Vec<_> = gpus.iter().flatten().collect();
    ordinals.dedup();
    if ordinals.is_empty() {
        runtime.name().to_owned()
    } else {
        format!("{}, CUDA {ordinals:?}", runtime.name())
    }
}

/// Wraps each function in an instance that concatenates a batch's requests and splits its outputs.
fn with_batching(
    config: &ModelConfig,
    functions: Vec<impl TensorFunction + 'static>,
) -> Vec<Box<dyn Instance>> {
    let wrap = |function| Box::new(BatchedFunction::new(function, config)) as Box<dyn Instance>;
    functions.into_iter().map(wrap).collect()
}
