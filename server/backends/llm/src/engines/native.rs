//! A model on our own engine.

use despina_core::config::{Draft, read_text};
use despina_engine::{Checkpoint, Native, Options, PAGE_TOKENS};
use despina_tensor::Result;
use despina_text::{Parts, portable::Identity};

use super::{Candidate, Loaded, Prepared};
use crate::{
    gguf, language,
    memory::{self, Budget, Demand},
};

pub fn prepare(model: &Candidate<'_>, draft: &mut Draft) -> Result<Prepared> {
    let Candidate { backend, settings, files } = *model;
    let mut checkpoint = Checkpoint::open_with(&files.weights, read_text)?;
    checkpoint.shape.kv_format = settings.kv_cache_dtype;
    let mut parts = language::read(files, settings, checkpoint.metadata.as_ref(), None)?;
    parts.warnings.extend(Parts::unknown_config_keys(&checkpoint.shape.unknown_keys));
    parts.warnings.extend(checkpoint.metadata.as_ref().and_then(gguf::unknown_keys));
    let (shape, page_bytes) = (&checkpoint.shape, checkpoint.shape.page_bytes());
    let demand = Demand { context: shape.context, page_bytes };
    let weight_bytes = checkpoint.likely_bytes(settings.quantize);
    let share = memory::host_share(weight_bytes);
    let Budget { pages, context } = Budget::new(demand, share, settings, draft)?;
    let language = language::finish(parts, files, shape.vocabulary, context, draft)?;
    let options = Options {
        isa: backend.isa(),
        threads: backend.threads,
        quantize: settings.quantize,
        pages,
    };
    let sequences = settings.max_num_seqs;
    let is_worker = backend.on_change.is_some();
    let shares_pages = settings.enable_prefix_caching;
    let likely_bytes = weight_bytes + pages * page_bytes;
    let load = move || {
        let fingerprint =
            is_worker.then(|| checkpoint.fingerprint(options.quantize)).transpose()?;
        let engine = Native::load(checkpoint, &options)?;
        Ok(Loaded {
            description: format!("{} {} kernels", engine.describe(), options.isa.name()),
            weight_bytes: engine.weight_bytes(),
            engine: Box::new(engine),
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
