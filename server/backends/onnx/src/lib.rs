//! The ONNX backend. It runs a model on ONNX Runtime where that library can be found, and
//! otherwise on the embedded rten, if rten gives the same results. It knows no frontend.

mod accelerators;
mod completion;
mod embedded;
mod export;
mod files;
mod graph;
mod guards;
mod limits;
mod narrow;
mod options;
mod reference;
mod runtime;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use despina_core::{
    backend::{Backend, BackendInfo, Context, Plan, REFERENCE_SUFFIX, Started},
    config::Draft,
    scheduler::{self, Function, Instance, Joined, Latitude},
};
use despina_proto::ModelConfig;
use despina_tensor::{Device, Error, Result};

use self::{
    embedded::Embedded,
    files::ModelFile,
    graph::Graph,
    options::SessionOptions,
    runtime::{Runner, Runtime},
};
pub use self::{
    export::Export,
    options::BackendOptions,
    runtime::{Installed, install, installed},
};

const NAME: &str = "onnxruntime";

#[derive(Clone)]
pub struct OnnxBackend(Arc<Engines>);

struct Engines {
    options: BackendOptions,
    embedded: Embedded,
}

impl OnnxBackend {
    pub fn new(options: BackendOptions) -> Self {
        Self(Arc::new(Engines { embedded: Embedded::new(&options), options }))
    }
}

impl Backend for OnnxBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: NAME,
            platform: "onnxruntime_onnx",
            default_file: "model.onnx",
            // Triton's two, unless the second would take half of the threads from a lone request.
            default_instances: if self.0.options.threads >= 4 { 2 } else { 1 },
            takes_batch_of_one: false,
        }
    }

    fn gpus(&self) -> Result<u32> {
        let count = Device::count()?;
        match Runtime::find(&self.0.options)? {
            _ if count == 0 => Err(Error::unsupported("the CUDA driver sees no GPU")),
            Some(runtime) if runtime.has_cuda() => Ok(count),
            _ => Err(Error::unsupported(
                "ONNX Runtime's CUDA build is not in use; run `despina install onnxruntime-gpu`, or set ORT_DYLIB_PATH, and restart",
            )),
        }
    }

    fn has_instances(&self) -> bool {
        true
    }

    fn check(&self, draft: &mut Draft) {
        accelerators::check(draft);
        SessionOptions::check(draft, &self.0.options);
        if draft.config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
            draft.error(
                "model_transaction_policy",
                "an ONNX model gives one response to a request; remove 'decoupled'",
            );
        }
    }

    fn plan(
        &self,
        draft: &mut Draft,
        version_folder: &Path,
        may_download: bool,
    ) -> Result<Option<Box<dyn Plan>>> {
        let Some(file) = read(draft, version_folder, may_download)? else { return Ok(None) };
        file.external_files().for_each(|external| draft.reads(&external));
        let graph = Graph::new(&file);
        let had_scheduler = draft.config.scheduling_choice.is_some();
        completion::reconcile(draft, &graph, self.0.options.default_max_batch_size);
        let added_batching = !had_scheduler && draft.config.scheduling_choice.is_some();
        Ok(Some(Box::new(OnnxPlan {
            engines: Arc::clone(&self.0),
            file,
            graph,
            is_count_open: draft.is_count_open,
            added_batching,
        })))
    }
}

fn read(draft: &mut Draft, version_folder: &Path, may_download: bool) -> Result<Option<ModelFile>> {
    let name = &draft.config.default_model_filename;
    let mut path = version_folder.join(name);
    let reference = version_folder.join(format!("{name}{REFERENCE_SUFFIX}"));
    if path.is_dir() {
        // Triton's layout for a graph whose weights are in files of their own.
        path.push("model.onnx");
    } else if !path.exists() {
        if reference.exists() {
            return reference::read(draft, &reference, may_download);
        }
        return Err(Error::invalid(format!(
            "{} does not exist; put the model there, or name it with default_model_filename",
            path.display()
        )));
    }
    draft.reads(&path);
    ModelFile::read(&path).map(Some)
}

struct OnnxPlan {
    engines: Arc<Engines>,
    file: ModelFile,
    graph: Graph,
    /// Whether the config leaves the number of instances to us.
    is_count_open: bool,
    added_batching: bool,
}

impl Plan for OnnxPlan {
    fn likely_bytes(&self, config: &ModelConfig) -> usize {
        let count = despina_core::backend::places(config).len();
        let is_shared = SessionOptions::read(config, &self.engines.options, count).shared;
        stored_bytes(&self.file.path) * if is_shared { 1 } else { count }
    }

    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started> {
        let Engines { options, embedded } = &*self.engines;
        let places = context.instances();
        let count = places.len();
        let session = SessionOptions::read(context.config, options, count);
        // The guards are for the CPU's kernels, and on a GPU they would split a graph into parts.
        let guards = places.contains(&None).then_some(&self.graph.guards);
        let runtime = match Runtime::find(options)? {
            Some(runtime) => Some((runtime, self.file.snapshot(guards)?)),
            None => None,
        };
        let (engine, instances) = match &runtime {
            Some((runtime, snapshot)) => {
                let runners = Runner::open(runtime, snapshot, &self.graph, &session, &places)?;
                let mut gpus = Vec::from_iter(places.iter().flatten());
                gpus.dedup();
                let on_gpus =
                    if gpus.is_empty() { String::new() } else { format!(", CUDA {gpus:?}") };
                (format!("{}{on_gpus}", runtime.name()), instances(context.config, runners))
            }
            None => {
                let runner = embedded.open(&self.file, &self.graph, context.config)?;
                (Embedded::NAME.to_owned(), instances(context.config, vec![runner; count]))
            }
        };
        context.alive.count(self.likely_bytes(context.config));
        let is_on_cpu = places.iter().all(Option::is_none);
        let batches = self.added_batching && is_on_cpu;
        let narrow = runtime
            .filter(|_| is_on_cpu)
            .and_then(|(runtime, snapshot)| self.narrow(runtime, &snapshot, context));
        Ok(Started {
            engine,
            scheduler: scheduler::start(context, instances, Latitude { batches, narrow })?,
            text: None,
        })
    }
}

/// A graph's file, and those beside it that may hold its weights.
fn stored_bytes(file: &Path) -> usize {
    let is_other_model = |path: &PathBuf| {
        let formats = ["onnx", "safetensors", "pt", "pth", "h5", "msgpack", "gguf", "plan"];
        let is_pytorch = path.ends_with("pytorch_model.bin");
        path != file
            && (is_pytorch
                || path.extension().is_some_and(|it| formats.iter().any(|format| it == *format)))
    };
    let beside = file.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten();
    let paths = beside.flatten().map(|entry| entry.path()).filter(|path| !is_other_model(path));
    paths.filter_map(|path| path.metadata().ok()).map(|file| file.len() as usize).sum()
}

fn instances(
    config: &ModelConfig,
    functions: Vec<impl Function + 'static>,
) -> Vec<Box<dyn Instance>> {
    functions.into_iter().map(|function| Box::new(Joined::new(function, config)) as _).collect()
}
