//! rten, the engine that is built in, for a machine without ONNX Runtime.
//!
//! It runs only what `operators.txt` lists, node by node. rten's own optimiser is off, because the
//! comparison with ONNX Runtime that backs the list says nothing about what it makes of several nodes.

mod allowlist;
mod builder;
mod guards;
mod lowering;
mod pools;
mod rewrites;
mod sizes;
mod types;
mod values;

use std::{
    collections::{HashMap, HashSet},
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Once},
    thread,
};

use despina_core::{Named, RequestedOutput, scheduler::Function};
use despina_proto::ModelConfig;
use despina_tensor::{DataType, Error, Result};
use rten::{Model, ModelOptions, RunError, RunOptions};

use self::{
    guards::Refusals,
    lowering::Lowered,
    pools::{ModelPool, Pools},
    values::{to_tensor, to_value},
};
use crate::{BackendOptions, files::ModelFile, graph::Graph, limits::Limits};

const FIX: &str = "run `despina install onnxruntime`";

/// rten plans a run by recursion, with a call for each node on a path through the graph. A graph with
/// more nodes than this could overflow an instance's stack, so it runs on a thread with a larger one.
const MAX_SHALLOW_NODES: usize = 1000;
const STACK_BYTES_PER_NODE: usize = 2 << 10;

pub struct Embedded {
    pools: Arc<Pools>,
    limits: Limits,
    /// Whether `--backend-config` says how ONNX Runtime should use threads.
    has_thread_flags: bool,
    first_model: Once,
}

#[derive(Clone)]
pub struct Runner {
    model: Arc<Model>,
    pool: Arc<ModelPool>,
    node_count: usize,
    limits: Limits,
    /// rten does not tell INT64 and BOOL from INT32.
    output_types: Arc<HashMap<String, DataType>>,
    refusals: Arc<Refusals>,
}

impl Embedded {
    pub const NAME: &str = "rten (built in)";

    pub fn new(options: &BackendOptions) -> Self {
        let has_thread_flags =
            options.global_thread_pool || options.intra_threads > 0 || options.inter_threads > 0;
        Self {
            pools: Pools::new(options.threads),
            limits: options.limits,
            has_thread_flags,
            first_model: Once::new(),
        }
    }

    pub fn open(&self, file: &ModelFile, graph: &Graph, config: &ModelConfig) -> Result<Runner> {
        let refuse = |why: &dyn Display| {
            Error::unsupported(format!(
                "ONNX Runtime was not found, and the built-in rten cannot run this model exactly: {why}; {FIX}"
            ))
        };
        let mut whole = file.graph.clone();
        let attributes = whole.node.iter_mut().flat_map(|node| &mut node.attribute);
        let constants = attributes.filter_map(|attribute| attribute.t.as_mut());
        whole.initializer.iter_mut().chain(constants).try_for_each(|tensor| file.inline(tensor))?;
        let limits = (!graph.grows_linearly()).then_some(&self.limits);
        let Lowered { bytes, refusals, node_count } =
            lowering::lower(&file.model, whole, limits)
                .map_err(|reason| refuse(&format_args!("it {reason}")))?;
        let required = HashSet::<_>::from_iter(graph.required_inputs().map(|port| &port.name));
        if let Some(input) = config.input.iter().find(|input| !required.contains(&input.name)) {
            return Err(refuse(&format_args!("input '{}' overrides an initializer", input.name)));
        }
        self.first_model.call_once(|| {
            tracing::warn!("ONNX Runtime was not found, so ONNX models run on the built-in rten; for more speed and more models, {FIX}");
            if self.has_thread_flags {
                tracing::warn!("the thread settings of --backend-config have no effect on rten");
            }
        });
        let tuning = config.parameters.keys().map(String::as_str);
        for key in tuning.chain(
            config.optimization.iter().filter_map(|all| all.graph.map(|_| "optimization.graph")),
        ) {
            tracing::warn!("model '{}': '{key}' has no effect on rten", config.name);
        }
        let load = || {
            let mut options = ModelOptions::with_all_ops();
            options.enable_optimization(false).prepack_weights(true).load(bytes)
        };
        let model = contained(node_count, load).map_err(|why| refuse(&why))?;
        let model = model.map_err(|why| refuse(&why))?;
        let output_types = graph
            .outputs
            .iter()
            .filter_map(|port| Some((port.name.clone(), port.data_type().ok()?)));
        Ok(Runner {
            model: Arc::new(model),
            pool: Arc::new(ModelPool::new(&self.pools)),
            node_count,
            limits: self.limits,
            output_types: Arc::new(output_types.collect()),
            refusals: Arc::new(refusals),
        })
    }
}

impl Runner {
    fn explain(&self, error: &RunError) -> Error {
        match error.node_path().into_iter().flatten().find_map(|node| self.refusals.get(node)) {
            Some(message) => Error::invalid(message),
            None => failed(error),
        }
    }
}

impl Function for Runner {
    fn call(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>> {
        self.limits.admit(inputs)?;
        let node = |name: &str| self.model.node_id(name).map_err(failed);
        let feeds = inputs.iter().map(|Named { name, tensor }| {
            let value =
                to_value(tensor).map_err(|error| error.context(format_args!("input '{name}'")))?;
            Ok((node(name)?, value.into()))
        });
        let feeds = feeds.collect::<Result<_>>()?;
        let fetches: Vec<_> =
            outputs.iter().map(|output| node(&output.name)).collect::<Result<_>>()?;
        let lease = self.pool.lease();
        let options = RunOptions::default().with_thread_pool(Some(Arc::clone(&lease.pool)));
        let values = contained(self.node_count, || self.model.run(feeds, &fetches, Some(options)))
            .map_err(failed)?;
        let values = values.map_err(|error| self.explain(&error))?;
        let named = outputs.iter().zip(values).map(|(RequestedOutput { name, .. }, value)| {
            let declared = self.output_types.get(name.as_str());
            let data_type = declared.ok_or_else(|| failed(format_args!("no output '{name}'")))?;
            Ok(Named { name: name.clone(), tensor: to_tensor(value, *data_type)? })
        });
        named.collect()
    }

    /// Each call waits for rten's own threads.
    fn cost_follows_shapes(&self) -> bool {
        false
    }
}

/// A run shares nothing that it writes, so a panic in rten harms no other.
fn contained<T: Send>(
    node_count: usize,
    work: impl FnOnce() -> T + Send,
) -> Result<T, &'static str> {
    let outcome = if node_count <= MAX_SHALLOW_NODES {
        catch_unwind(AssertUnwindSafe(work))
    } else {
        let deep = thread::Builder::new().stack_size(node_count * STACK_BYTES_PER_NODE);
        let joined = thread::scope(|scope| deep.spawn_scoped(scope, work).map(|it| it.join()));
        joined.map_err(|_| "it could not start a thread")?
    };
    outcome.map_err(|_| "it panicked, and the log has the cause")
}

fn failed(error: impl Display) -> Error {
    match error.to_string() {
        // As on ONNX Runtime, blame the request for a bad index or divisor.
        message
            if message.contains("out of range") || message.contains("Divisor contains zero") =>
        {
            Error::invalid(format!("rten: {message}"))
        }
        message => {
            Error::internal(format!("rten: {message}; if ONNX Runtime runs this model, {FIX}"))
        }
    }
}
