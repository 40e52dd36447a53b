//! The `llm` backend: a decoupled model that takes text or tokens, and streams what follows them.
//!
//! [`scheduler`] decides what each step computes, [`sampler`] and [`choice`] turn logits into
//! text, and [`worker`] owns the threads. This crate knows no frontend, and renders no template.

mod choice;
mod generator;
mod language;
mod memory;
mod metrics;
mod order;
mod sampler;
mod scheduler;
mod settings;
mod source;
mod stream;
mod tensors;
mod worker;

use std::{path::Path, sync::Arc};

use despina_core::{
    backend::{Backend, BackendInfo, Context, Plan, Started},
    config::Draft,
};
use despina_engine::{Checkpoint, Engine, Isa, Native, Options, PAGE_TOKENS};
use despina_tensor::{Error, Result};
use despina_text::Language;

use self::{generator::Generator, memory::Budget, scheduler::Limits, worker::Worker};
pub use self::{
    memory::parse_byte_size,
    settings::Settings,
    source::{config_for, default_name},
};

const NAME: &str = "llm";

pub struct LlmBackend {
    pub threads: usize,
    pub isa: Isa,
    /// For what a model does not set itself.
    pub defaults: Settings,
}

impl Backend for LlmBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: NAME,
            platform: NAME,
            default_file: "model.json",
            default_instances: 1,
            // As the clients of TensorRT-LLM send them.
            takes_batch_of_one: true,
        }
    }

    fn recognises(&self, version_folder: &Path) -> bool {
        source::holds_weights(version_folder)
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
        let settings = self.defaults.for_model(draft, version_folder)?;
        tensors::complete(&mut draft.config);
        let Some(files) = source::locate(&settings, version_folder, may_download)? else {
            draft.warn("", "the model has not been downloaded, so its files were not checked");
            return Ok(None);
        };
        let checkpoint = Checkpoint::open(&files.weights)?;
        let budget = Budget::new(&checkpoint.shape, &settings, draft)?;
        let language = language::read(&files, &checkpoint, budget.context, draft)?;
        let options = Options {
            isa: self.isa,
            threads: self.threads,
            quantize: settings.quantize,
            pages: budget.pages,
        };
        Ok(Some(Box::new(LlmPlan { checkpoint, language, settings, options })))
    }
}

struct LlmPlan {
    checkpoint: Checkpoint,
    language: Language,
    settings: Settings,
    options: Options,
}

impl Plan for LlmPlan {
    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started> {
        let Self { checkpoint, language, settings, options } = *self;
        let kv_bytes = options.pages * checkpoint.shape.page_bytes();
        let mut engine = Native::load(checkpoint, &options)?;
        warm_up(&mut engine, options.isa, &language)?;
        let description = format!(
            "{} {} kernels, with a context of {} and {} MiB of KV memory for {} tokens",
            engine.describe(),
            options.isa.name(),
            language.context,
            kv_bytes.div_ceil(1 << 20),
            options.pages * PAGE_TOKENS
        );
        let limits = Limits {
            sequences: settings.max_num_seqs,
            step_tokens: settings.max_num_batched_tokens,
        };
        let language = Arc::new(language);
        let generator =
            Generator::new(Box::new(engine), options.isa, Arc::clone(&language), limits);
        let worker = Worker::start(context, generator, settings.enable_prefix_caching)?;
        Ok(Started { engine: description, scheduler: Box::new(worker), attachment: Some(language) })
    }
}

/// Reads every weight once, which also shows whether any is not a number.
fn warm_up(engine: &mut dyn Engine, isa: Isa, language: &Language) -> Result<()> {
    let length = language.context.min(PAGE_TOKENS - 1);
    let tokens = Vec::from_iter((0..length).map(|at| (at % language.vocabulary) as u32));
    let sequence = engine.admit(&tokens, 0, b"").expect("KV memory holds the context");
    let is_sound = std::sync::atomic::AtomicBool::new(false);
    engine.enlist(sequence, &tokens, length - 1);
    let outcome = engine.step(&|_, _, logits| {
        let top = despina_engine::maximum(isa, logits);
        is_sound.store(top.is_finite(), std::sync::atomic::Ordering::Relaxed);
    });
    engine.free(sequence);
    outcome?;
    match is_sound.into_inner() {
        true => Ok(()),
        false => Err(Error::invalid(
            "the model's logits are not finite; its weights are damaged, so download them again",
        )),
    }
}
