//! Starts a model whose files have been checked: loads its weights and starts its threads.

use std::sync::Arc;

use despina_core::{
    backend::{LoadPlan, StartContext, StartedModel},
    kv_events::{KvEventLog, OnChange},
};
use despina_cpu::Isa;
use despina_proto::ModelConfig;
use despina_tensor::Result;
use despina_text::{Language, TextInterface};

use crate::{
    engine_client::EngineClient,
    engine_core::{EngineCore, InstanceSetup},
    engines::{LoadedModel, PreparedModel},
    settings::Settings,
    threads::ModelThreads,
};

/// Everything that is needed to start one language model.
pub struct LlmPlan {
    pub prepared: PreparedModel,
    pub settings: Settings,
    /// The instruction set for sampling on the CPU, with any engine.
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
        let PreparedModel { language, load, .. } = prepared;
        let LoadedModel {
            instances,
            description,
            counted_bytes,
            context: served_context,
            kv_bytes,
            kv_tokens,
            blocks_to_resume,
            sequences,
            token_budget,
            fingerprint,
            identity,
        } = load(context)?;
        context.lease.add_bytes(counted_bytes);

        let description = format!(
            "{description}, with a context of {served_context} and {} MiB of KV memory for {kv_tokens} tokens",
            kv_bytes.div_ceil(1 << 20),
        );
        let language =
            Language { identity, context: served_context, takes_token_ids: true, ..language };
        let setup = InstanceSetup {
            language: Arc::new(language),
            isa,
            sequences,
            token_budget,
            max_draft_tokens: settings.num_speculative_tokens,
            kv_events: on_change.map(|on_change| {
                Arc::new(KvEventLog::new(fingerprint, blocks_to_resume, on_change))
            }),
            threads,
        };
        let numbered = instances.into_iter().enumerate();
        let cores = numbered.map(|(number, instance)| EngineCore::new(number, instance, &setup));
        let client =
            EngineClient::start(context, cores.collect(), &setup, settings.enable_prefix_caching)?;
        Ok(StartedModel {
            engine: description,
            scheduler: Box::new(client),
            text: Some(TextInterface::Language(setup.language)),
        })
    }
}
