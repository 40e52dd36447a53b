//! A model on our own engine.

use despina_core::config::Draft;
use despina_engine::{Checkpoint, Native, Options, PAGE_TOKENS};
use despina_tensor::Result;

use super::{Candidate, Loaded, Prepared};
use crate::{
    language,
    memory::{self, Budget, Demand},
};

pub fn prepare(model: &Candidate<'_>, draft: &mut Draft) -> Result<Prepared> {
    let Candidate { backend, settings, files } = *model;
    let mut checkpoint = Checkpoint::open(&files.weights)?;
    checkpoint.shape.kv_format = settings.kv_cache_dtype;
    let parts = language::read(files, checkpoint.metadata.as_ref(), None)?;
    let (shape, page_bytes) = (&checkpoint.shape, checkpoint.shape.page_bytes());
    let demand = Demand { context: shape.context, page_bytes };
    let Budget { pages, context } = Budget::new(demand, memory::host_share(), settings, draft)?;
    let language = language::finish(parts, files, shape.vocabulary, context, draft)?;
    let options = Options {
        isa: backend.isa(),
        threads: backend.threads,
        quantize: settings.quantize,
        pages,
    };
    let sequences = settings.max_num_seqs;
    let shares_pages = backend.on_change.is_some() && settings.enable_prefix_caching;
    let likely_bytes = checkpoint.likely_bytes(settings.quantize) + pages * page_bytes;
    let load = move || {
        let fingerprint =
            shares_pages.then(|| checkpoint.fingerprint(options.quantize)).transpose()?;
        let engine = Native::load(checkpoint, &options)?;
        Ok(Loaded {
            description: format!("{} {} kernels", engine.describe(), options.isa.name()),
            weight_bytes: engine.weight_bytes(),
            engine: Box::new(engine),
            kv_bytes: pages * page_bytes,
            kv_tokens: pages * PAGE_TOKENS,
            sequences,
            fingerprint,
        })
    };
    Ok(Prepared { language, load: Box::new(load), reason: None, is_on_gpu: false, likely_bytes })
}
