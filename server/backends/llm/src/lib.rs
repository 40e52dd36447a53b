//! The `llm` backend: a decoupled model that takes text or tokens, and streams what follows them.
//!
//! [`scheduler`] decides what each step computes, [`sampler`] turns logits into
//! tokens, and [`worker`] owns the threads. This crate knows no frontend, and renders no template.

mod engines;
mod generator;
mod gguf;
mod guesser;
mod guided;
mod language;
mod memory;
mod metrics;
mod owner;
mod queue;
mod sampler;
pub mod scheduler;
mod settings;
mod source;
mod stream;
mod threads;
mod worker;

use std::{path::Path, sync::Arc};

use despina_core::{
    backend::{Backend, BackendInfo, Context, Plan, Started, source_of},
    config::Draft,
    kv_events::{KvEventLog, OnChange},
};
use despina_cpu::Isa;
use despina_engine::{Engine, PAGE_TOKENS, Prompt};
use despina_generation::tensors;
#[cfg(feature = "llama-cpp")]
pub use despina_llama::{REHEARSAL_TIME, REHEARSE, allow_rehearsals, rehearse};
use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};
use despina_text::{Language, TextInterface};

pub use self::{engines::EngineChoice, settings::Settings, source::default_name, threads::Threads};
use self::{
    engines::{Candidate, Loaded, Prepared},
    generator::Generator,
    scheduler::Limits,
    worker::Worker,
};

const NAME: &str = "llm";

pub struct LlmBackend {
    pub threads: usize,
    /// Without any, the fastest that the CPU has.
    pub kernels: Option<Isa>,
    /// For what a model does not set itself.
    pub defaults: Settings,
    pub started: Threads,
    /// Set in a cluster, whose models keep a [`KvEventLog`].
    pub on_change: Option<OnChange>,
}

impl LlmBackend {
    pub fn isa(&self) -> Isa {
        self.kernels.unwrap_or_else(Isa::best)
    }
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

    fn recognises(&self, config: &ModelConfig, version_folder: &Path) -> bool {
        source_of(config, version_folder).is_some() || source::holds_weights(version_folder)
    }

    fn gpus(&self) -> Result<u32> {
        #[cfg(feature = "llama-cpp")]
        if let count @ 1.. = despina_llama::gpus().len() {
            return Ok(count as u32);
        }
        Err(Error::unsupported(
            "none was found by llama.cpp, which takes a build with the feature 'cuda' or 'metal'",
        ))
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
        let settings = self.defaults.for_model(draft, version_folder)?;
        tensors::complete(&mut draft.config);
        let Some(files) = source::locate(&settings, draft, version_folder, may_download)? else {
            draft.warn("", "the model has not been downloaded, so its files were not checked");
            return Ok(None);
        };
        let candidate = Candidate { backend: self, settings: &settings, files: &files };
        let prepared = engines::prepare(&candidate, draft)?;
        prepared.correct_placement(draft);
        Ok(Some(Box::new(LlmPlan {
            prepared,
            settings,
            isa: self.isa(),
            threads: self.started.clone(),
            on_change: self.on_change.clone(),
        })))
    }
}

struct LlmPlan {
    prepared: Prepared,
    settings: Settings,
    /// For sampling.
    isa: Isa,
    threads: Threads,
    on_change: Option<OnChange>,
}

impl Plan for LlmPlan {
    fn likely_bytes(&self, _: &ModelConfig) -> usize {
        self.prepared.likely_bytes
    }

    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started> {
        let Self {
            prepared: Prepared { language, load, reason, .. },
            settings,
            isa,
            threads,
            on_change,
        } = *self;
        if let Some(reason) = reason {
            tracing::info!("model '{}' takes {reason}", context.signature.name());
        }
        let Loaded {
            mut engine,
            description,
            weight_bytes,
            kv_bytes,
            kv_tokens,
            sequences,
            fingerprint,
            identity,
            reservation,
        } = load()?;
        context.alive.count(weight_bytes + kv_bytes);
        warm_up(&mut *engine, isa, &language)?;
        let description = format!(
            "{description}, with a context of {} and {} MiB of KV memory for {kv_tokens} tokens",
            language.context,
            kv_bytes.div_ceil(1 << 20),
        );
        let limits = Limits { sequences, step_tokens: settings.max_num_batched_tokens, kv_tokens };
        let language = Arc::new(Language { identity, takes_token_ids: true, ..language });
        let can_guess = engine.supports_drafts();
        let mut generator =
            Generator::new(engine, isa, Arc::clone(&language), limits, threads.clone());
        let page_bytes = kv_bytes / kv_tokens.div_ceil(PAGE_TOKENS);
        generator.kv_events =
            on_change.map(|it| Arc::new(KvEventLog::new(fingerprint, page_bytes, it)));
        generator.max_guesses = if can_guess { settings.num_speculative_tokens } else { 0 };
        generator.publish();
        let worker = Worker::start(
            context,
            generator,
            reservation,
            settings.enable_prefix_caching,
            &threads,
        )?;
        Ok(Started {
            engine: description,
            scheduler: Box::new(worker),
            text: Some(TextInterface::Language(language)),
        })
    }
}

/// Reads every weight once, which also shows whether any is not a number.
fn warm_up(engine: &mut dyn Engine, isa: Isa, language: &Language) -> Result<()> {
    let length = language.context.min(PAGE_TOKENS - 1);
    let tokens = Vec::from_iter((0..length).map(|at| (at % language.vocabulary) as u32));
    let prompt = Prompt { tokens: &tokens, salt: b"" };
    let sequence = engine.admit(prompt, 0).expect("KV memory holds the context");
    let is_sound = std::sync::atomic::AtomicBool::new(false);
    engine.add_chunk(sequence, prompt, length - 1);
    let outcome = engine.step(&|_, _, logits| {
        let top = despina_cpu::maximum(isa, logits);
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
