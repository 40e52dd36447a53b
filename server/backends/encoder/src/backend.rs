//! The backend as the repository sees it: it recognises a model, and plans its load.

use std::path::Path;

use despina_core::{
    backend::{Backend, BackendInfo, Cancellation, LoadPlan, source_of},
    config::ConfigDraft,
};
use despina_cpu::Isa;
use despina_onnx::OnnxBackend;
use despina_placement::{EngineChoice, Placement};
use despina_proto::ModelConfig;
use despina_tensor::{Error, ErrorKind, Result};

use crate::{
    architecture::is_encoder, definition::EncoderDefinition, files::EncoderFiles,
    load_plan::EncoderPlan, settings::EncoderSettings, tensors,
};

const NAME: &str = "encoder";
const ONNX_ON_CPU: &str = "an encoder's ONNX export runs only on the CPU";

/// The backend for embedding models and cross-encoders, with the options that all of them share.
#[derive(Clone)]
pub struct EncoderBackend {
    /// The number of threads that our CPU engine uses for a forward pass.
    pub threads: usize,
    /// The instruction set of the CPU engine's kernels.
    pub isa: Isa,
    /// The engine of a model whose settings name none. `llama-cpp` counts as `auto`.
    pub engine: EngineChoice,
    /// The backend whose engines run ONNX exports.
    pub onnx: OnnxBackend,
    /// Whether the server is a worker in a cluster, where each model needs an identity.
    pub is_worker: bool,
}

impl Backend for EncoderBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: NAME,
            platform: NAME,
            default_file: "",
            default_instances: 1,
            takes_batch_of_one: true,
        }
    }

    fn recognises(&self, config: &ModelConfig, version_folder: &Path) -> bool {
        let source = source_of(config, version_folder);
        let revision = None;
        let may_download = true;
        let cancellation = Cancellation::default();
        EncoderFiles::find(source, revision, version_folder, may_download, &cancellation)
            .and_then(|mut files| is_encoder(&mut files))
            .unwrap_or(false)
    }

    fn gpus(&self) -> Result<u32> {
        despina_placement::gpu_count()
    }

    fn has_text(&self) -> bool {
        true
    }

    fn check(&self, draft: &mut ConfigDraft) {
        tensors::warn_of_unused_fields(draft);
    }

    fn plan(
        &self,
        draft: &mut ConfigDraft,
        version_folder: &Path,
        may_download: bool,
    ) -> Result<Option<Box<dyn LoadPlan>>> {
        let settings = EncoderSettings::for_model(draft, version_folder)?;
        let source = settings.model.as_deref();
        let revision = settings.revision.as_deref();
        // The draft records a missing path too, so that a poll of the repository sees it appear.
        if let Some(path) = source.map(Path::new)
            && path.is_absolute()
            && !path.exists()
        {
            draft.track_file(path);
        }
        let mut files = EncoderFiles::find(
            source,
            revision,
            version_folder,
            may_download,
            &draft.cancellation,
        )?;
        if source.is_some()
            && let Some(folder) = files.local_folder()
        {
            draft.track_file(folder);
        }

        let mut definition = match EncoderDefinition::read(&mut files, &settings, &self.onnx) {
            Err(error) if !may_download && error.kind() == ErrorKind::Unavailable => {
                draft.warn("", "the model has not been downloaded, so its files were not checked");
                return Ok(None);
            }
            outcome => outcome?,
        };
        if let Some(commit_file) = &files.commit_file
            && commit_file.exists()
        {
            draft.track_file(commit_file);
        }
        for warning in definition.warnings.drain(..) {
            draft.warn("", warning);
        }
        if settings.quantize.is_some() && definition.checkpoint.is_onnx() {
            draft.warn("parameters[quantize]", "'quantize' has no effect on an ONNX export");
        }
        tensors::complete_config(draft, &definition.encoding);
        let engine = settings.engine.unwrap_or(self.engine);
        let mut placement = Placement::read(draft, engine, !version_folder.as_os_str().is_empty())?;
        if let Placement::Gpus(request) = &placement {
            if !definition.checkpoint.is_onnx() {
                request.check_required_gpus()?;
            } else if let Some(setting) = request.required_by() {
                return Err(Error::unsupported(format!(
                    "{setting} needs a GPU, and {ONNX_ON_CPU}"
                ))
                .with_advice("serve its safetensors, or write KIND_CPU"));
            } else {
                placement = Placement::on_cpu(draft, ONNX_ON_CPU);
            }
        }
        Ok(Some(Box::new(EncoderPlan { backend: self.clone(), settings, placement, definition })))
    }
}
