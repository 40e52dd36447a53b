//! Loads a model into rten, and runs requests on it.

use std::{
    collections::{HashMap, HashSet},
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Once},
    thread,
};

use despina_core::{NamedTensor, RequestedOutput, scheduler::TensorFunction};
use despina_proto::ModelConfig;
use despina_tensor::{DataType, Error, Result};
use rten::{Model, ModelOptions, RunError, RunOptions};

use super::{
    errors::{INSTALL_ADVICE, from_rten_error},
    guards::RefusalMessages,
    lowering::{self, LoweredModel},
    pools::{ModelThreadPool, ThreadPools},
    values::{to_tensor, to_value},
};
use crate::{
    files::ModelFile, graph::schema::GraphProto, graph_info::GraphInfo, limits::MemoryLimits,
    options::OnnxOptions,
};

/// rten plans a run by recursion, with a call for each node on a path through the graph. A graph with
/// more nodes than this could overflow an instance's stack, so it runs on a thread with a larger one.
const MAX_NODES_ON_OWN_STACK: usize = 1000;
const STACK_BYTES_PER_NODE: usize = 2 << 10;

/// The state that all models on rten share.
pub struct RtenEngine {
    pools: Arc<ThreadPools>,
    limits: MemoryLimits,
    /// Whether `--backend-config` says how ONNX Runtime should use threads, which rten ignores.
    has_thread_flags: bool,
    /// Limits the warning that ONNX Runtime is missing to the first model.
    fallback_warning: Once,
}

/// A model instance on rten. A clone is another instance with the same weights and threads.
#[derive(Clone)]
pub struct RtenInstance {
    model: Arc<Model>,
    pool: Arc<ModelThreadPool>,
    node_count: usize,
    limits: MemoryLimits,
    /// The declared type of each output, since rten returns INT64 and BOOL as INT32.
    output_types: Arc<HashMap<String, DataType>>,
    refusals: Arc<RefusalMessages>,
}

impl RtenEngine {
    /// The engine's name in the log.
    pub const NAME: &str = "rten (built in)";

    pub fn new(options: &OnnxOptions) -> Self {
        let has_thread_flags =
            options.global_thread_pool || options.intra_threads > 0 || options.inter_threads > 0;
        Self {
            pools: ThreadPools::new(options.threads),
            limits: options.limits,
            has_thread_flags,
            fallback_warning: Once::new(),
        }
    }

    /// Loads a model, or refuses it if rten might not give ONNX Runtime's answers.
    pub fn open(
        &self,
        file: &ModelFile,
        graph: &GraphInfo,
        config: &ModelConfig,
    ) -> Result<RtenInstance> {
        let refuse = |why: &dyn Display| {
            Error::unsupported(format!(
                "ONNX Runtime was not found, and the built-in rten cannot run this model exactly: {why}; {INSTALL_ADVICE}"
            ))
        };
        let inlined = graph_with_weights(file)?;
        let size_limits = if graph.grows_linearly() { None } else { Some(&self.limits) };
        let LoweredModel { bytes, refusals, node_count } =
            lowering::lower(&file.model, inlined, size_limits)
                .map_err(|reason| refuse(&format_args!("it {reason}")))?;
        let required: HashSet<_> = graph.required_inputs().map(|port| &port.name).collect();
        if let Some(input) = config.input.iter().find(|input| !required.contains(&input.name)) {
            return Err(refuse(&format_args!("input '{}' overrides an initializer", input.name)));
        }
        self.log_warnings(config);

        let load = || {
            let mut options = ModelOptions::with_all_ops();
            options.enable_optimization(false).prepack_weights(true).load(bytes)
        };
        let loaded = call_isolated(node_count, load).map_err(|why| refuse(&why))?;
        let model = loaded.map_err(|why| refuse(&why))?;
        let output_types = graph
            .outputs
            .iter()
            .filter_map(|port| Some((port.name.clone(), port.data_type().ok()?)));
        Ok(RtenInstance {
            model: Arc::new(model),
            pool: Arc::new(ModelThreadPool::new(&self.pools)),
            node_count,
            limits: self.limits,
            output_types: Arc::new(output_types.collect()),
            refusals: Arc::new(refusals),
        })
    }

    /// Says that rten is in use, and names the settings that only ONNX Runtime honours.
    fn log_warnings(&self, config: &ModelConfig) {
        self.fallback_warning.call_once(|| {
            tracing::warn!("ONNX Runtime was not found, so ONNX models run on the built-in rten; for more speed and more models, {INSTALL_ADVICE}");
            if self.has_thread_flags {
                tracing::warn!("the thread settings of --backend-config have no effect on rten");
            }
        });
        let mut ignored: Vec<_> = config.parameters.keys().map(String::as_str).collect();
        if config.optimization.as_ref().is_some_and(|policy| policy.graph.is_some()) {
            ignored.push("optimization.graph");
        }
        for key in ignored {
            tracing::warn!("model '{}': '{key}' has no effect on rten", config.name);
        }
    }
}

/// Returns a copy of the model's graph into which all external data has been read.
fn graph_with_weights(file: &ModelFile) -> Result<GraphProto> {
    let mut graph = file.graph.clone();
    let attributes = graph.node.iter_mut().flat_map(|node| &mut node.attribute);
    let constants = attributes.filter_map(|attribute| attribute.t.as_mut());
    for tensor in graph.initializer.iter_mut().chain(constants) {
        file.inline_external_data(tensor)?;
    }
    Ok(graph)
}

impl RtenInstance {
    /// Returns a guard's own message if the run failed at a guard, and otherwise rten's.
    fn explain(&self, error: &RunError) -> Error {
        let mut failed_nodes = error.node_path().into_iter().flatten();
        match failed_nodes.find_map(|node| self.refusals.get(node)) {
            Some(message) => Error::invalid(message),
            None => from_rten_error(error),
        }
    }
}

impl TensorFunction for RtenInstance {
    fn call(
        &mut self,
        inputs: &mut [NamedTensor],
        outputs: &[RequestedOutput],
    ) -> Result<Vec<NamedTensor>> {
        self.limits.check_inputs(inputs)?;
        let node_id = |name: &str| self.model.node_id(name).map_err(from_rten_error);
        let input_values = inputs.iter().map(|NamedTensor { name, tensor }| {
            let value =
                to_value(tensor).map_err(|error| error.context(format_args!("input '{name}'")))?;
            Ok((node_id(name)?, value.into()))
        });
        let input_values = input_values.collect::<Result<_>>()?;
        let output_ids: Vec<_> =
            outputs.iter().map(|output| node_id(&output.name)).collect::<Result<_>>()?;

        let lease = self.pool.lease();
        let options = RunOptions::default().with_thread_pool(Some(Arc::clone(&lease.pool)));
        let run = || self.model.run(input_values, &output_ids, Some(options));
        let ran = call_isolated(self.node_count, run).map_err(from_rten_error)?;
        let values = ran.map_err(|error| self.explain(&error))?;

        let results = outputs.iter().zip(values).map(|(RequestedOutput { name, .. }, value)| {
            let Some(&data_type) = self.output_types.get(name.as_str()) else {
                return Err(from_rten_error(format_args!("no output '{name}'")));
            };
            Ok(NamedTensor { name: name.clone(), tensor: to_tensor(value, data_type)? })
        });
        results.collect()
    }

    /// A call is never predictably quick, since it waits for rten's own threads.
    fn cost_follows_shapes(&self) -> bool {
        false
    }
}

/// Calls into rten with enough stack for a graph of `node_count` nodes, and catches a panic.
///
/// A run shares nothing that it writes, so a panic in one run harms no other.
fn call_isolated<T: Send>(
    node_count: usize,
    work: impl FnOnce() -> T + Send,
) -> Result<T, &'static str> {
    let result = if node_count <= MAX_NODES_ON_OWN_STACK {
        catch_unwind(AssertUnwindSafe(work))
    } else {
        let builder = thread::Builder::new().stack_size(node_count * STACK_BYTES_PER_NODE);
        let joined =
            thread::scope(|scope| builder.spawn_scoped(scope, work).map(|thread| thread.join()));
        joined.map_err(|_| "it could not start a thread")?
    };
    result.map_err(|_| "it panicked, and the log has the cause")
}
