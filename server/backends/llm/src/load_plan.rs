//! Starts a model whose files have been checked: loads its weights, warms it up and starts its threads.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use despina_core::{
    backend::{LoadPlan, StartContext, StartedModel},
    kv_events::{KvEventLog, OnChange},
};
use despina_cpu::Isa;
use despina_engine::{Engine, PAGE_TOKENS, Prompt, Token};
use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};
use despina_text::{Language, TextInterface};

use crate::{
    engine_client::EngineClient,
    engine_core::EngineCore,
    engines::{LoadedEngine, PreparedModel},
    scheduler::SchedulerLimits,
    settings::Settings,
    threads::ModelThreads,
};

/// Everything that is needed to start one language model.
pub struct LlmPlan {
    pub prepared: PreparedModel,
    pub settings: Settings,
    /// The instruction set for sampling, which runs on the CPU with any engine.
    pub isa: Isa,
    pub threads: ModelThreads,
    pub on_change: Option<OnChange>,
}

impl LoadPlan for LlmPlan {
    fn estimated_bytes(&self, _: &ModelConfig) -> usize {
        self.prepared.estimated_bytes
    }

    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel> {
        let Self { prepared, settings, isa, threads, on_change } = *self;
        let PreparedModel { language, load, engine_reason, .. } = prepared;
        if let Some(reason) = engine_reason {
            tracing::info!("model '{}' takes {reason}", context.signature.name());
        }
        let LoadedEngine {
            mut engine,
            description,
            weight_bytes,
            kv_bytes,
            kv_tokens,
            kv_slots,
            blocks_to_resume,
            sequences,
            fingerprint,
            identity,
            reservation,
        } = load()?;
        context.lease.add_bytes(weight_bytes + kv_bytes);
        warm_up(&mut *engine, isa, &language)?;

        let description = format!(
            "{description}, with a context of {} and {} MiB of KV memory for {kv_tokens} tokens",
            language.context,
            kv_bytes.div_ceil(1 << 20),
        );
        let limits =
            SchedulerLimits { sequences, token_budget: settings.max_num_batched_tokens, kv_slots };
        let language = Arc::new(Language { identity, takes_token_ids: true, ..language });
        let max_draft_tokens =
            if engine.supports_drafts() { settings.num_speculative_tokens } else { 0 };

        let mut core = EngineCore::new(engine, isa, Arc::clone(&language), limits, threads.clone());
        core.kv_events = on_change
            .map(|on_change| Arc::new(KvEventLog::new(fingerprint, blocks_to_resume, on_change)));
        core.max_draft_tokens = max_draft_tokens;
        // The engine records KV events only from the first time that it is asked for them.
        core.publish_kv_events();
        let shares_prefixes = settings.enable_prefix_caching;
        let client = EngineClient::start(context, core, reservation, shares_prefixes, &threads)?;
        Ok(StartedModel {
            engine: description,
            scheduler: Box::new(client),
            text: Some(TextInterface::Language(language)),
        })
    }
}

/// Runs a short prompt. That reads every weight once, and also shows whether any is not a number.
fn warm_up(engine: &mut dyn Engine, isa: Isa, language: &Language) -> Result<()> {
    // The prompt is shorter than a page, so it leaves no page in the prefix cache.
    let length = language.context.min(PAGE_TOKENS - 1);
    let tokens: Vec<_> = (0..length).map(|index| (index % language.vocabulary) as Token).collect();
    let prompt = Prompt::new(&tokens, b"");
    let sequence = engine.admit(prompt, 0).expect("KV memory holds the context");
    let is_finite = AtomicBool::new(false);
    engine.add_chunk(sequence, prompt, length - 1);
    let result = engine.step(&|_, _, logits| {
        is_finite.store(despina_cpu::maximum(isa, logits).is_finite(), Relaxed);
    });
    engine.free(sequence);
    result?;
    if !is_finite.into_inner() {
        return Err(Error::invalid("the model's logits are not finite")
            .with_advice("its weights are damaged, so download them again"));
    }
    Ok(())
}
