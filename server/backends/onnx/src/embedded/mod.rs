//! rten, the engine that is built in, for a machine without ONNX Runtime.
//!
//! It runs only what `operators.txt` lists, node by node. rten's own optimiser is off, because the
//! comparison with ONNX Runtime that backs the list says nothing about what it makes of several nodes.

mod allowlist;
mod builder;
mod guards;
mod lowering;
mod rewrites;
mod types;
mod values;

use std::{
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
};

use despina_core::{Named, RequestedOutput, scheduler::Function};
use despina_proto::ModelConfig;
use despina_tensor::{DataType, Error, Result};
use rten::{Model, ModelOptions, RunError, RunOptions, ThreadPool};

use self::{
    guards::Refusals,
    lowering::Lowered,
    values::{to_tensor, to_value},
};
use crate::{BackendOptions, files::ModelFile, graph::Graph};

const FIX: &str = "run `despina install onnxruntime`";

pub struct Embedded {
    threads: usize,
    /// Whether `--backend-config` says how ONNX Runtime should use threads.
    has_thread_flags: bool,
    /// One for all models, started with the first.
    pool: OnceLock<Arc<ThreadPool>>,
}

#[derive(Clone)]
pub struct Runner {
    model: Arc<Model>,
    pool: Arc<ThreadPool>,
    /// rten does not tell INT64 and BOOL from INT32.
    output_types: Vec<(String, DataType)>,
    refusals: Arc<Refusals>,
}

impl Embedded {
    pub const NAME: &str = "rten (built in)";

    pub fn new(options: &BackendOptions) -> Self {
        let has_thread_flags =
            options.global_thread_pool || options.intra_threads > 0 || options.inter_threads > 0;
        Self { threads: options.threads, has_thread_flags, pool: OnceLock::new() }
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
        let Lowered { bytes, refusals } = lowering::lower(&file.model, whole)
            .map_err(|reason| refuse(&format_args!("it {reason}")))?;
        if let Some(input) = config
            .input
            .iter()
            .find(|input| !graph.required_inputs().any(|port| port.name == input.name))
        {
            return Err(refuse(&format_args!("input '{}' overrides an initializer", input.name)));
        }
        let pool = Arc::clone(self.pool.get_or_init(|| {
            tracing::warn!("ONNX Runtime was not found, so ONNX models run on the built-in rten; for more speed and more models, {FIX}");
            if self.has_thread_flags {
                tracing::warn!("the thread settings of --backend-config have no effect on rten");
            }
            Arc::new(ThreadPool::with_num_threads(self.threads))
        }));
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
        let model = contained(|| pool.run(load)).map_err(|why| refuse(&why))?;
        let model = model.map_err(|why| refuse(&why))?;
        let output_types = graph
            .outputs
            .iter()
            .filter_map(|port| Some((port.name.clone(), port.data_type().ok()?)));
        Ok(Runner {
            model: Arc::new(model),
            pool,
            output_types: output_types.collect(),
            refusals: Arc::new(refusals),
        })
    }
}

impl Runner {
    fn explain(&self, error: &RunError) -> Error {
        match error.node_path().into_iter().flatten().find_map(|node| self.refusals.get(node)) {
            Some(what) => {
                Error::invalid(format!("the built-in rten cannot compute {what} exactly; {FIX}"))
            }
            None => failed(error),
        }
    }
}

impl Function for Runner {
    fn call(&mut self, inputs: &mut [Named], outputs: &[RequestedOutput]) -> Result<Vec<Named>> {
        let node = |name: &str| self.model.node_id(name).map_err(failed);
        let feeds = inputs.iter().map(|Named { name, tensor }| {
            let value =
                to_value(tensor).map_err(|error| error.context(format_args!("input '{name}'")))?;
            Ok((node(name)?, value.into()))
        });
        let feeds = feeds.collect::<Result<_>>()?;
        let fetches: Vec<_> =
            outputs.iter().map(|output| node(&output.name)).collect::<Result<_>>()?;
        let options = RunOptions::default().with_thread_pool(Some(Arc::clone(&self.pool)));
        let values =
            contained(|| self.model.run(feeds, &fetches, Some(options))).map_err(failed)?;
        let values = values.map_err(|error| self.explain(&error))?;
        let named = outputs.iter().zip(values).map(|(RequestedOutput { name, .. }, value)| {
            let declared = self.output_types.iter().find(|(known, _)| name == known);
            let (_, data_type) =
                declared.ok_or_else(|| failed(format_args!("no output '{name}'")))?;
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
fn contained<T>(work: impl FnOnce() -> T) -> Result<T, &'static str> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|_| "it panicked, and the log has the cause")
}

fn failed(error: impl Display) -> Error {
    match error.to_string() {
        // As ONNX Runtime does, blame the request for an index that is out of range.
        message if message.contains("out of range") => Error::invalid(format!("rten: {message}")),
        message => {
            Error::internal(format!("rten: {message}; if ONNX Runtime runs this model, {FIX}"))
        }
    }
}
