//! Prepares and loads a model on the native engine, with the CPU as its executor.

use despina_core::config::Draft;
use despina_cpu::{CpuExecutor, CpuOptions};
use despina_engine::{KvLayout, PAGE_TOKENS, PagedEngine, Program};
use despina_models::Checkpoint;
use despina_tensor::Result;
use despina_text::{Parts, portable::Identity};

use super::{Candidate, Loaded, Prepared};
use crate::{
    gguf, language,
    memory::{self, Budget, Demand},
};

pub fn prepare(model: &Candidate<'_>, draft: &mut Draft) -> Result<Prepared> {
    let Candidate { backend, settings, files } = *model;
    let checkpoint = Checkpoint::open(&files.weights)?;
    let spec = &checkpoint.spec;
    let mut parts = language::read(files, settings, checkpoint.metadata.as_ref(), None)?;
    parts.warnings.extend(Parts::unknown_config_keys(&spec.unknown_keys));
    parts.warnings.extend(checkpoint.metadata.as_ref().and_then(gguf::unknown_keys));

    let kv_format = settings.kv_cache_dtype;
    let page_bytes = CpuExecutor::page_bytes_for(&KvLayout::new(spec, kv_format));
    let demand = Demand { context: spec.max_context, page_bytes };
    let weight_bytes = checkpoint.likely_bytes(settings.quantize);
    let share = memory::host_share(weight_bytes);
    let Budget { pages, context } = Budget::new(demand, share, settings, draft)?;
    parts.warnings.extend(spec.long_context_warning(context));
    let language = language::finish(parts, files, spec.vocab_size, context, draft)?;

    let options = CpuOptions {
        isa: backend.isa(),
        threads: backend.threads,
        quantization: settings.quantize,
        pages,
    };
    let sequences = settings.max_num_seqs;
    let is_worker = backend.on_change.is_some();
    let shares_pages = settings.enable_prefix_caching;
    let likely_bytes = weight_bytes + pages * page_bytes;
    let load = move || {
        let model = checkpoint.resolve(context)?;
        let program = Program::lower(&model.spec, kv_format);
        let executor = CpuExecutor::load(program, &model.tensors, &options)?;
        let fingerprint =
            if is_worker { Some(despina_engine::fingerprint(&model, &executor)?) } else { None };
        Ok(Loaded {
            description: format!(
                "{} {:?} {} kernels",
                model.spec.model_type,
                executor.weight_format(),
                options.isa.name()
            ),
            weight_bytes: executor.weight_bytes(),
            engine: Box::new(PagedEngine::new(executor)),
            kv_bytes: pages * page_bytes,
            kv_tokens: pages * PAGE_TOKENS,
            sequences,
            reservation: None,
            fingerprint: fingerprint.filter(|_| shares_pages),
            identity: fingerprint.map(|digest| Identity::of("native").with(&digest)),
        })
    };
    Ok(Prepared { language, load: Box::new(load), reason: None, is_on_gpu: false, likely_bytes })
}
