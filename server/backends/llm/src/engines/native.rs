//! Prepares and loads a model on the native engine, with the CPU as its executor.

use despina_core::config::ConfigDraft;
use despina_cpu::{CpuExecutor, CpuOptions, Isa};
use despina_engine::{PAGE_TOKENS, PagedEngine, Program};
use despina_models::Checkpoint;
use despina_tensor::Result;
use despina_text::{Language, LanguageParts, ModelIdentity};

use super::{
    kv_budget::{self, KvBudget, KvDemand},
    stages::{EngineSetup, LoadedEngine, PreparedModel},
};
use crate::{gguf, language};

/// Checks a model's files and sizes its KV memory, without reading its weights.
pub fn prepare(setup: &EngineSetup<'_>, draft: &mut ConfigDraft) -> Result<PreparedModel> {
    let EngineSetup { settings, files, threads, kernels, is_worker } = *setup;
    let checkpoint = Checkpoint::open(&files.weights)?;
    let spec = &checkpoint.spec;
    let mut parts = language::read(files, settings, checkpoint.metadata.as_ref(), None)?;
    parts.warnings.extend(LanguageParts::unknown_config_keys(&spec.unknown_keys));
    parts.warnings.extend(checkpoint.metadata.as_ref().and_then(gguf::unknown_keys));

    let kv_format = settings.kv_cache_dtype;
    let geometry = CpuExecutor::kv_geometry_for(&Program::lower(spec, kv_format).kv_layout);
    let demand = KvDemand { max_context: spec.max_context, geometry: &geometry };
    let weight_bytes = checkpoint.estimated_bytes(settings.quantize);
    let max_default_bytes = kv_budget::max_default_host_bytes(weight_bytes);
    let KvBudget { pages, context, tokens } =
        KvBudget::new(demand, max_default_bytes, settings, draft)?;
    let language = language::finish(parts, files, spec.vocab_size, context, draft)?;
    let language = Language { long_rope_after: spec.long_rope_after(), ..language };

    let options = CpuOptions {
        isa: kernels.unwrap_or_else(Isa::best),
        threads,
        quantization: settings.quantize,
        pages,
    };
    let sequences = settings.max_num_seqs;
    let shares_pages = settings.enable_prefix_caching;
    let chunk_tokens = settings.max_num_batched_tokens;
    let kv_bytes = pages * geometry.page_bytes;
    let estimated_bytes = weight_bytes + kv_bytes;
    let load = move || {
        let model = checkpoint.resolve()?;
        // Reading a large tokenizer has left as much freed memory behind as a small model takes.
        despina_core::return_memory();
        let program = Program::lower(&model.spec, kv_format);
        let executor = CpuExecutor::load(program, &model.tensors, &options)?;
        let fingerprint =
            if is_worker { Some(despina_engine::fingerprint(&model, &executor)?) } else { None };
        Ok(LoadedEngine {
            description: format!(
                "{} {:?} {} kernels",
                model.spec.model_type,
                executor.weight_format(),
                options.isa.name()
            ),
            weight_bytes: executor.weight_bytes(),
            engine: {
                let mut engine = PagedEngine::new(executor, chunk_tokens);
                if !shares_pages {
                    engine.evict_early();
                }
                Box::new(engine)
            },
            kv_bytes,
            kv_tokens: tokens,
            kv_slots: pages * PAGE_TOKENS,
            blocks_to_resume: geometry.blocks_to_resume(),
            sequences,
            reservation: None,
            fingerprint: fingerprint.filter(|_| shares_pages),
            identity: fingerprint.map(|digest| ModelIdentity::of("native").with(&digest)),
        })
    };
    Ok(PreparedModel {
        language,
        load: Box::new(load),
        engine_reason: None,
        is_on_gpu: false,
        estimated_bytes,
    })
}
