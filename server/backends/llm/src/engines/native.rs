//! Prepares a model for the native engine, and loads it on GPUs or else on the CPU.

use despina_core::{backend::StartContext, config::ConfigDraft};
use despina_cpu::{CpuExecutor, CpuOptions, Isa};
use despina_engine::{Engine, Executor, KvGeometry, PAGE_TOKENS, PagedEngine, Program};
use despina_models::{Checkpoint, ModelSpec, ResolvedModel};
use despina_placement::Placement;
use despina_tensor::Result;
use despina_text::{Language, LanguageParts, ModelIdentity};

use super::{
    cuda,
    kv_budget::{self, KvBudget, KvDemand},
    stages::{EngineSetup, LoadedInstance, LoadedModel, PreparedModel},
    warm_up::warm_up,
};
use crate::{gguf, language, settings::Settings};

/// What loading a model takes on either device, besides its weights.
pub struct NativeOptions {
    pub settings: Settings,
    pub isa: Isa,
    pub threads: usize,
    pub is_worker: bool,
    /// The context that is served if KV memory allows.
    pub context: usize,
}

/// Checks a model's files, without reading its weights.
pub fn prepare(
    setup: &EngineSetup<'_>,
    placement: Placement,
    draft: &mut ConfigDraft,
) -> Result<PreparedModel> {
    let EngineSetup { settings, files, .. } = *setup;
    let checkpoint = Checkpoint::open(&files.weights)?;
    let spec = &checkpoint.spec;
    let mut parts = language::read(files, settings, checkpoint.metadata.as_ref(), None)?;
    parts.warnings.extend(LanguageParts::unknown_config_keys(&spec.unknown_keys));
    parts.warnings.extend(checkpoint.metadata.as_ref().and_then(gguf::unknown_keys));

    let context = kv_budget::wanted_context(spec.max_context, settings, draft);
    let options = NativeOptions::new(setup, context);
    let weight_bytes = checkpoint.estimated_bytes(settings.quantize);
    let mut estimated_bytes = weight_bytes;
    match &placement {
        Placement::Gpus(request) => {
            request.check_required_gpus()?;
            // A size of KV memory that is too small for either device needs no measurement to refuse.
            if let Err(error) = cuda::check_kv_settings(spec, &options) {
                options.cpu_budget(spec, weight_bytes).map_err(|_| error)?;
            }
        }
        Placement::Cpu(_) => {
            let (geometry, budget) = options.cpu_budget(spec, weight_bytes)?;
            if let Some(warning) = &budget.warning {
                draft.warn("", warning);
            }
            estimated_bytes += budget.pages * geometry.page_bytes;
        }
    }
    let language = language::finish(parts, files, spec.vocab_size, context, draft)?;
    let language = Language { long_rope_after: spec.long_rope_after(), ..language };

    let load = move |context: &StartContext<'_>| {
        let model = checkpoint.resolve()?;
        // Reading a large tokenizer has left as much freed memory behind as a small model takes.
        despina_core::return_memory();
        if let Some(loaded) = cuda::load(&placement, context, &model, &options)? {
            return Ok(loaded);
        }
        let (_, budget) = options.cpu_budget(&model.spec, weight_bytes)?;
        if matches!(placement, Placement::Gpus(_)) {
            budget.log_warning(context);
        }
        load_on_cpu(&model, &options, &budget)
    };
    Ok(PreparedModel { language, load: Box::new(load), estimated_bytes })
}

fn load_on_cpu(
    model: &ResolvedModel,
    options: &NativeOptions,
    budget: &KvBudget,
) -> Result<LoadedModel> {
    let &NativeOptions { ref settings, isa, threads, .. } = options;
    let &KvBudget { pages, context, tokens, .. } = budget;
    let program = Program::lower(&model.spec, settings.kv_cache_dtype);
    let cpu_options = CpuOptions { isa, threads, quantization: settings.quantize, pages };
    let executor = CpuExecutor::load(program, &model.tensors, &cpu_options)?;
    let (fingerprint, identity) = options.identify(options.digest(model, &executor)?);
    let description =
        format!("{} {:?} {} kernels", model.spec.model_type, executor.weight_format(), isa.name());
    let kv_bytes = pages * executor.kv_geometry().page_bytes;
    let counted_bytes = executor.weight_bytes() + kv_bytes;
    let blocks_to_resume = executor.kv_geometry().blocks_to_resume();
    let token_budget = settings.cpu_token_budget();
    let engine = options.start_engine(executor, token_budget, context)?;
    let kv_slots = pages * PAGE_TOKENS;
    Ok(LoadedModel {
        instances: vec![LoadedInstance { engine, kv_slots, gpu_memory: None, reservation: None }],
        description,
        counted_bytes,
        context,
        kv_bytes,
        kv_tokens: tokens,
        blocks_to_resume,
        sequences: settings.max_num_seqs,
        token_budget,
        fingerprint,
        identity,
    })
}

impl NativeOptions {
    pub fn new(setup: &EngineSetup<'_>, context: usize) -> Self {
        let EngineSetup { settings, threads, is_worker, .. } = *setup;
        Self { settings: settings.clone(), isa: setup.isa(), threads, is_worker, context }
    }

    /// On a cluster's worker, returns the hash of all that decides the model's logits.
    pub fn digest(
        &self,
        model: &ResolvedModel,
        executor: &impl Executor,
    ) -> Result<Option<[u8; 32]>> {
        self.is_worker.then(|| despina_engine::fingerprint(model, executor)).transpose()
    }

    /// Returns the fingerprint and the identity of a [`LoadedModel`] that has this digest.
    pub fn identify(&self, digest: Option<[u8; 32]>) -> (Option<[u8; 32]>, Option<ModelIdentity>) {
        let identity = digest.map(|digest| ModelIdentity::of("native").with(&digest));
        (digest.filter(|_| self.settings.enable_prefix_caching), identity)
    }

    /// Makes an engine of an executor, and warms it up.
    pub fn start_engine(
        &self,
        executor: impl Executor + 'static,
        token_budget: usize,
        context: usize,
    ) -> Result<Box<dyn Engine>> {
        let vocab_size = executor.program().vocab_size;
        let mut engine = PagedEngine::new(executor, token_budget);
        if !self.settings.enable_prefix_caching {
            engine.evict_early();
        }
        warm_up(&mut engine, self.isa, context, vocab_size)?;
        Ok(Box::new(engine))
    }

    fn cpu_budget(&self, spec: &ModelSpec, weight_bytes: usize) -> Result<(KvGeometry, KvBudget)> {
        let settings = &self.settings;
        let program = Program::lower(spec, settings.kv_cache_dtype);
        let geometry = CpuExecutor::kv_geometry_for(&program.kv_layout);
        let chunk_tokens = settings.cpu_token_budget();
        let demand = KvDemand { context: self.context, geometry: &geometry, chunk_tokens };
        let budget =
            KvBudget::new(demand, kv_budget::max_default_host_bytes(weight_bytes), settings)?;
        Ok((geometry, budget))
    }
}
