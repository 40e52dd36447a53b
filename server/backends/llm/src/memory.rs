//! How much KV memory a model gets, and how long a context that allows.

use despina_base::memory::machine_bytes;
use despina_core::config::Draft;
use despina_engine::PAGE_TOKENS;
use despina_tensor::{Error, Result};

use crate::Settings;

/// By default there is room for this many tokens, or for one context if that is more.
const DEFAULT_TOKENS: usize = 32_768;
/// The default takes at most one part in so many of the machine's memory.
const DEFAULT_SHARE: usize = 4;

#[derive(Clone, Copy)]
pub struct Demand {
    /// The most tokens that the model was made for.
    pub context: usize,
    pub page_bytes: usize,
}

pub struct Budget {
    pub pages: usize,
    /// A lone sequence of this length always fits, so every request can finish.
    pub context: usize,
}

impl Budget {
    /// The default takes at most `share` bytes.
    pub fn new(
        demand: Demand,
        share: usize,
        settings: &Settings,
        draft: &mut Draft,
    ) -> Result<Self> {
        let wanted = settings.max_model_len.unwrap_or(usize::MAX).min(demand.context);
        if let Some(asked) = settings.max_model_len.filter(|&asked| asked > wanted) {
            draft.warn("", format_args!("max_model_len is {asked}, but the model was made for {wanted} tokens, so that is its context"));
        }
        let (page_bytes, needed) = (demand.page_bytes, wanted.div_ceil(PAGE_TOKENS));
        let pages = match settings.kv_cache_memory_bytes {
            Some(byte_size) => byte_size / page_bytes,
            None => needed.max(DEFAULT_TOKENS / PAGE_TOKENS).min(share / page_bytes),
        };
        let pages = pages.min(u32::MAX as usize);
        if pages >= needed {
            return Ok(Self { pages, context: wanted });
        }
        let finding = format!(
            "a context of {wanted} tokens takes {} bytes of KV memory, and there is room for {} tokens",
            needed.saturating_mul(page_bytes),
            pages * PAGE_TOKENS
        );
        let advice = "raise --kv-cache-memory-bytes, or lower --max-model-len";
        if pages == 0 || settings.max_model_len.is_some() {
            return Err(Error::invalid(format!("{finding}; {advice}")));
        }
        draft.warn("", format_args!("{finding}, so that is the context; {advice}"));
        Ok(Self { pages, context: pages * PAGE_TOKENS })
    }
}

/// The most of the machine's memory that a model's KV memory takes by default.
pub fn host_share(weight_bytes: usize) -> usize {
    let total = machine_bytes();
    // Weights that do not fit are refused as they load, with a clearer error than this could give.
    let left = total.checked_sub(weight_bytes).unwrap_or(total);
    (total / DEFAULT_SHARE).min(left / 2)
}
