//! The backend as `core` sees it: what it is called, which configs it accepts, and how it reads a
//! model's folder.

use std::{path::Path, sync::Arc};

use despina_core::{
    backend::{Backend, BackendInfo, BackendTraits, LoadPlan, OptionalField, REFERENCE_SUFFIX},
    config::ConfigDraft,
};
use despina_proto::ModelConfig;
use despina_tensor::{Device, Error, Result};

use crate::{
    accelerators, completion,
    engines::Engines,
    files::ModelFile,
    graph_info::GraphInfo,
    limits::BACKEND_NAME,
    options::{OnnxOptions, SessionOptions},
    plan::OnnxPlan,
    ref_file,
};

/// Triton's `onnxruntime` backend. Clones share their engines.
#[derive(Clone)]
pub struct OnnxBackend {
    pub(crate) engines: Arc<Engines>,
}

impl OnnxBackend {
    /// Creates the backend. ONNX Runtime is not loaded until it is needed.
    pub fn new(options: OnnxOptions) -> Self {
        Self { engines: Arc::new(Engines::new(options)) }
    }
}

impl Backend for OnnxBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: BACKEND_NAME,
            platform: "onnxruntime_onnx",
            default_file: "model.onnx",
            // Triton's default is two. With few threads, the second instance would take half of them
            // from a lone request.
            default_instances: if self.engines.options.threads >= 4 { 2 } else { 1 },
            takes_batch_of_one: false,
        }
    }

    fn gpus(&self) -> Result<u32> {
        let count = Device::count()?;
        let runtime = self.engines.onnx_runtime()?;
        if count == 0 {
            return Err(Error::unsupported("the CUDA driver sees no GPU"));
        }
        if !runtime.is_some_and(|runtime| runtime.has_cuda()) {
            return Err(Error::unsupported(
                "ONNX Runtime's CUDA build is not in use; run `despina install onnxruntime-gpu`, or set ORT_DYLIB_PATH, and restart",
            ));
        }
        Ok(count)
    }

    fn traits(&self) -> BackendTraits {
        BackendTraits {
            honoured_fields: &[
                OptionalField::SequenceBatching,
                OptionalField::RaggedBatching,
                OptionalField::RateLimiter,
                OptionalField::ExecutionAccelerators,
            ],
            ..BackendTraits::default()
        }
    }

    /// Short forms such as `onnx` count, so that such a config is told only to correct the name.
    fn is_named_by(&self, config: &ModelConfig) -> bool {
        config.backend.starts_with("onnx") || config.platform.starts_with("onnx")
    }

    fn check(&self, draft: &mut ConfigDraft) {
        accelerators::check(draft);
        SessionOptions::check(draft, &self.engines.options);
        if draft.config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
            draft.error(
                "model_transaction_policy",
                "an ONNX model gives one response to a request; remove 'decoupled'",
            );
        }
    }

    fn plan(
        &self,
        draft: &mut ConfigDraft,
        version_folder: &Path,
        may_download: bool,
    ) -> Result<Option<Box<dyn LoadPlan>>> {
        let Some(file) = read_model(draft, version_folder, may_download)? else { return Ok(None) };
        for external in file.external_files() {
            draft.track_file(&external);
        }
        let graph = GraphInfo::new(&file);
        let had_scheduler = draft.config.scheduling_choice.is_some();
        completion::reconcile(draft, &graph, self.engines.options.default_max_batch_size);
        let added_batching = !had_scheduler && draft.config.scheduling_choice.is_some();
        Ok(Some(Box::new(OnnxPlan {
            engines: Arc::clone(&self.engines),
            file,
            graph,
            may_choose_instance_count: draft.may_choose_instance_count,
            added_batching,
        })))
    }
}

/// Finds and reads the graph of one version of a model. Returns `None` if the graph would have to be
/// downloaded, and `may_download` is false.
fn read_model(
    draft: &mut ConfigDraft,
    version_folder: &Path,
    may_download: bool,
) -> Result<Option<ModelFile>> {
    let name = &draft.config.default_model_filename;
    let mut path = version_folder.join(name);
    let reference = version_folder.join(format!("{name}{REFERENCE_SUFFIX}"));
    if path.is_dir() {
        // This is Triton's layout for a graph whose weights are in files of their own.
        path.push("model.onnx");
    } else if !path.exists() {
        if reference.exists() {
            return ref_file::read(draft, &reference, may_download);
        }
        return Err(Error::invalid(format!(
            "{} does not exist; put the model there, or name it with default_model_filename",
            path.display()
        )));
    }
    draft.track_file(&path);
    ModelFile::read(&path).map(Some)
}
