//! The backend as the repository sees it: it recognises a model, plans its load, and starts it.

use std::{path::Path, sync::Arc};

use despina_core::{
    backend::{
        Backend, BackendInfo, Cancellation, LoadPlan, StartContext, StartedModel, source_of,
    },
    config::ConfigDraft,
};
use despina_cpu::Isa;
use despina_onnx::OnnxBackend;
use despina_proto::ModelConfig;
use despina_tensor::{ErrorKind, Result};
use despina_text::{Encoding, TextInterface, encoding::EncoderInput};

use crate::{
    architecture::is_encoder,
    batcher::default_max_batch_tokens,
    definition::EncoderDefinition,
    encoder::{LoadedEncoder, check_vector},
    files::EncoderFiles,
    scheduler::EncoderScheduler,
    settings::EncoderSettings,
    tensors,
};

const NAME: &str = "encoder";

/// The backend for embedding models and cross-encoders, with the options that all of them share.
#[derive(Clone)]
pub struct EncoderBackend {
    /// The number of threads that our CPU engine uses for a forward pass.
    pub threads: usize,
    /// The instruction set of the CPU engine's kernels.
    pub isa: Isa,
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
        Ok(Some(Box::new(EncoderPlan { backend: self.clone(), settings, definition })))
    }
}

/// A model whose files have been checked, and whose transformer has not been loaded.
struct EncoderPlan {
    backend: EncoderBackend,
    settings: EncoderSettings,
    definition: EncoderDefinition,
}

impl LoadPlan for EncoderPlan {
    fn estimated_bytes(&self, _: &ModelConfig) -> usize {
        self.definition.checkpoint.estimated_bytes(self.settings.quantize)
    }

    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel> {
        let Self { backend, settings, definition } = *self;
        let EncoderDefinition { mut encoding, checkpoint, head, .. } = definition;
        if backend.is_worker {
            encoding.identity = Some(head.extend_identity(checkpoint.identity(settings.quantize)?));
        }
        let (engine_name, mut encoder) =
            LoadedEncoder::load(checkpoint, head, backend.isa, backend.threads, settings.quantize)?;
        context.lease.add_bytes(encoder.weight_bytes());
        warm_up(&mut encoder, &encoding)?;

        let max_batch_tokens =
            settings.max_num_batched_tokens.unwrap_or(default_max_batch_tokens(backend.threads));
        let encoding = Arc::new(encoding);
        let scheduler =
            EncoderScheduler::start(context, encoder, Arc::clone(&encoding), max_batch_tokens)?;
        Ok(StartedModel {
            engine: format!("{engine_name}, with a context of {}", encoding.context),
            scheduler: Box::new(scheduler),
            text: Some(TextInterface::Encoding(encoding)),
        })
    }
}

/// Runs one short input. That reads every weight of the layers, and so a model with a NaN among
/// them fails as it loads.
fn warm_up(encoder: &mut LoadedEncoder, encoding: &Encoding) -> Result<()> {
    let input = EncoderInput { tokens: vec![0; 2], types: vec![0; 2] };
    for vector in encoder.run(&[&input])? {
        check_vector(&vector, encoding)?;
    }
    Ok(())
}
