//! The `encoder` backend: a model that gives one vector for each text, or scores for each pair.
//!
//! [`recipe`] and [`modules`] read what the model's files say, [`network`] computes, [`packer`]
//! decides which texts share a step, and [`worker`] owns the threads. This crate knows no frontend.

mod head;
mod modules;
mod network;
mod order;
mod packer;
mod pooling;
mod recipe;
mod settings;
mod source;
mod tensors;
mod worker;

use std::{path::Path, sync::Arc};

use despina_core::{
    backend::{Backend, BackendInfo, Cancellation, Context, Plan, Started, source_of},
    config::Draft,
};
use despina_cpu::Isa;
use despina_onnx::OnnxBackend;
use despina_proto::ModelConfig;
use despina_tensor::{ErrorKind, Result};
use despina_text::encoding::Input;

use self::{network::Network, recipe::Recipe, settings::Settings, source::Source, worker::Worker};

const NAME: &str = "encoder";

#[derive(Clone)]
pub struct EncoderBackend {
    pub threads: usize,
    pub isa: Isa,
    pub onnx: OnnxBackend,
    /// Whether it is in a cluster, where each model needs an identity.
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
        let name = source_of(config, version_folder);
        let source = Source::find(name, None, version_folder, true, &Cancellation::default());
        source.is_ok_and(|mut source| recipe::is_encoder(&mut source).unwrap_or(false))
    }

    fn has_text(&self) -> bool {
        true
    }

    fn check(&self, draft: &mut Draft) {
        tensors::check(draft);
    }

    fn plan(
        &self,
        draft: &mut Draft,
        version_folder: &Path,
        may_download: bool,
    ) -> Result<Option<Box<dyn Plan>>> {
        let settings = Settings::for_model(draft, version_folder)?;
        let (model, revision) = (settings.model.as_deref(), settings.revision.as_deref());
        // A path that is missing is named too, so that a poll sees it appear.
        if let Some(path) = model.map(Path::new).filter(|path| path.is_absolute() && !path.exists())
        {
            draft.reads(path);
        }
        let mut source =
            Source::find(model, revision, version_folder, may_download, &draft.cancellation)?;
        if let Some(folder) = source.folder().filter(|_| model.is_some()) {
            draft.reads(folder);
        }
        let mut recipe = match Recipe::read(&mut source, &settings, &self.onnx) {
            Err(error) if !may_download && error.kind() == ErrorKind::Unavailable => {
                draft.warn("", "the model has not been downloaded, so its files were not checked");
                return Ok(None);
            }
            outcome => outcome?,
        };
        if let Some(file) = source.reference.filter(|file| file.exists()) {
            draft.reads(&file);
        }
        recipe.warnings.drain(..).for_each(|warning| draft.warn("", warning));
        if settings.quantize.is_some() && recipe.blueprint.is_onnx() {
            draft.warn("parameters[quantize]", "'quantize' has no effect on an ONNX export");
        }
        tensors::complete(draft, &recipe.encoding);
        Ok(Some(Box::new(EncoderPlan { backend: self.clone(), settings, recipe })))
    }
}

struct EncoderPlan {
    backend: EncoderBackend,
    settings: Settings,
    recipe: Recipe,
}

impl Plan for EncoderPlan {
    fn likely_bytes(&self, _: &ModelConfig) -> usize {
        self.recipe.blueprint.likely_bytes(self.settings.quantize)
    }

    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started> {
        let Self { backend, settings, recipe: Recipe { mut encoding, blueprint, head, .. } } =
            *self;
        if backend.is_worker {
            encoding.identity = Some(head.extend_identity(blueprint.identity(settings.quantize)?));
        }
        let (engine, mut network) = Network::start(blueprint, head, &backend, settings.quantize)?;
        context.alive.count(network.weight_bytes());
        // This reads every weight of the layers, and shows whether any is not a number.
        let trial = Input { tokens: vec![0; 2], types: vec![0; 2] };
        network
            .run(&[&trial])?
            .into_iter()
            .try_for_each(|vector| worker::check(&vector, &encoding))?;
        let step_tokens =
            settings.max_num_batched_tokens.unwrap_or(packer::usual_budget(backend.threads));
        let encoding = Arc::new(encoding);
        Ok(Started {
            engine: format!("{engine}, with a context of {}", encoding.context),
            scheduler: Box::new(Worker::start(
                context,
                network,
                Arc::clone(&encoding),
                step_tokens,
            )?),
            text: Some(despina_text::TextInterface::Encoding(encoding)),
        })
    }
}
