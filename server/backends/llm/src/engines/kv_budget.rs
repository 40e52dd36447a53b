//! Decides how much KV memory a model gets, and how long a context that allows.

use despina_base::memory::machine_bytes;
use despina_core::config::ConfigDraft;
use despina_engine::PAGE_TOKENS;
use despina_tensor::{Error, Result};

use crate::settings::Settings;

/// By default there is room for this many tokens, or for one context if that is more.
const DEFAULT_TOKENS: usize = 32_768;
/// By default KV memory takes at most the machine's memory divided by this.
const MACHINE_MEMORY_DIVISOR: usize = 4;

/// What a model needs of KV memory.
#[derive(Clone, Copy)]
pub struct KvDemand {
    /// The longest context that the model was made for.
    pub max_context: usize,
    pub page_bytes: usize,
}

/// The KV memory that a model gets.
pub struct KvBudget {
    pub pages: usize,
    /// The context that is served. A lone sequence of this length always fits, so every request
    /// can finish.
    pub context: usize,
}

impl KvBudget {
    /// Sizes KV memory by `kv_cache_memory_bytes`, or else within `max_default_bytes`. If a whole
    /// context does not fit, this shortens it, unless `max_model_len` asks for it.
    pub fn new(
        demand: KvDemand,
        max_default_bytes: usize,
        settings: &Settings,
        draft: &mut ConfigDraft,
    ) -> Result<Self> {
        let KvDemand { max_context, page_bytes } = demand;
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
        let needed_pages = context.div_ceil(PAGE_TOKENS);
        let pages = match settings.kv_cache_memory_bytes {
            Some(byte_size) => byte_size / page_bytes,
            None => {
                needed_pages.max(DEFAULT_TOKENS / PAGE_TOKENS).min(max_default_bytes / page_bytes)
            }
        };
        // A page's id has 32 bits.
        let pages = pages.min(u32::MAX as usize);
        if pages >= needed_pages {
            return Ok(Self { pages, context });
        }
        let finding = format!(
            "a context of {context} tokens takes {} bytes of KV memory, and there is room for {} tokens",
            needed_pages.saturating_mul(page_bytes),
            pages * PAGE_TOKENS
        );
        let advice = "raise --kv-cache-memory-bytes, or lower --max-model-len";
        if pages == 0 || settings.max_model_len.is_some() {
            return Err(Error::invalid(finding).with_advice(advice));
        }
        draft.warn("", format_args!("{finding}, so that is the context; {advice}"));
        Ok(Self { pages, context: pages * PAGE_TOKENS })
    }
}

/// Returns the most of the machine's memory that a model's KV memory takes by default.
pub fn max_default_host_bytes(weight_bytes: usize) -> usize {
    let total = machine_bytes();
    // Weights that do not fit are refused as they load, with a clearer error than this could give.
    let left = total.checked_sub(weight_bytes).unwrap_or(total);
    (total / MACHINE_MEMORY_DIVISOR).min(left / 2)
}
