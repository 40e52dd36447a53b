//! Decides how much KV memory a model gets, and how long a context that allows.

use despina_base::memory::machine_bytes;
use despina_core::config::ConfigDraft;
use despina_engine::{CHECKPOINT_TOKENS, KvGeometry, PAGE_TOKENS};
use despina_tensor::{Error, Result};

use crate::settings::Settings;

/// By default there is room to cache this many tokens, or to run one context if that is more.
const DEFAULT_TOKENS: usize = 32_768;
/// By default KV memory takes at most the machine's memory divided by this.
const MACHINE_MEMORY_DIVISOR: usize = 4;

/// What a model needs of KV memory.
#[derive(Clone, Copy)]
pub struct KvDemand<'a> {
    /// The longest context that the model was made for.
    pub max_context: usize,
    pub geometry: &'a KvGeometry,
}

/// The KV memory that a model gets.
pub struct KvBudget {
    pub pages: usize,
    /// The context that is served. A lone sequence of this length always fits, so every request
    /// can finish.
    pub context: usize,
    /// The number of tokens that there is room for: in the prefix cache, or else in one sequence.
    pub tokens: usize,
}

impl KvBudget {
    /// Sizes KV memory by `kv_cache_memory_bytes`, or else within `max_default_bytes`. If a whole
    /// context does not fit, this shortens it, unless `max_model_len` asks for it.
    pub fn new(
        demand: KvDemand<'_>,
        max_default_bytes: usize,
        settings: &Settings,
        draft: &mut ConfigDraft,
    ) -> Result<Self> {
        let KvDemand { max_context, geometry } = demand;
        let page_bytes = geometry.page_bytes;
        let context = settings.max_model_len.unwrap_or(usize::MAX).min(max_context);
        if let Some(asked) = settings.max_model_len
            && asked > context
        {
            let warning = format!(
                "max_model_len is {asked}, but the model was made for {context} tokens, so that is \
                 its context"
            );
            draft.warn("", warning);
        }
        let pages_to_run = |length| geometry.pages_to_run(length, settings.max_num_batched_tokens);
        let needed_pages = pages_to_run(context);
        let interval_pages = geometry.pages_between_checkpoints();
        let pages = match settings.kv_cache_memory_bytes {
            Some(byte_size) => byte_size / page_bytes,
            None => {
                let pages_to_cache = DEFAULT_TOKENS / CHECKPOINT_TOKENS * interval_pages;
                needed_pages.max(pages_to_cache).min(max_default_bytes / page_bytes)
            }
        };
        // A page's id has 32 bits.
        let pages = pages.min(u32::MAX as usize);
        if pages >= needed_pages {
            let cached_blocks = pages * (CHECKPOINT_TOKENS / PAGE_TOKENS) / interval_pages;
            return Ok(Self { pages, context, tokens: context.max(cached_blocks * PAGE_TOKENS) });
        }
        // The pages only grow with the length, so each bit of the longest that fits is found in turn.
        let bits = (PAGE_TOKENS.ilog2()..usize::BITS).rev().map(|bit| 1 << bit);
        let tokens = bits.fold(0, |length, bit| {
            let fits = length + bit < context && pages_to_run(length + bit) <= pages;
            if fits { length + bit } else { length }
        });
        let finding = format!(
            "a context of {context} tokens takes {} bytes of KV memory, and there is room for {tokens} tokens",
            needed_pages.saturating_mul(page_bytes),
        );
        let advice = "raise --kv-cache-memory-bytes, or lower --max-model-len";
        if tokens == 0 || settings.max_model_len.is_some() {
            return Err(Error::invalid(finding).with_advice(advice));
        }
        draft.warn("", format_args!("{finding}, so that is the context; {advice}"));
        Ok(Self { pages, context: tokens, tokens })
    }
}

/// Returns the most of the machine's memory that a model's KV memory takes by default.
pub fn max_default_host_bytes(weight_bytes: usize) -> usize {
    let total = machine_bytes();
    // Weights that do not fit are refused as they load, with a clearer error than this could give.
    let left = total.checked_sub(weight_bytes).unwrap_or(total);
    (total / MACHINE_MEMORY_DIVISOR).min(left / 2)
}
