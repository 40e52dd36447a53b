//! Decides how much KV memory a model gets, and how long a context that allows.

use despina_base::memory::machine_bytes;
use despina_core::{backend::StartContext, config::ConfigDraft};
use despina_engine::{CHECKPOINT_TOKENS, KvGeometry, PAGE_TOKENS};
use despina_tensor::{Error, Result};

use crate::settings::Settings;

/// By default there is room to cache this many tokens, or to run one context if that is more.
const DEFAULT_TOKENS: usize = 32_768;
/// By default KV memory takes at most the machine's memory divided by this.
const MACHINE_MEMORY_DIVISOR: usize = 4;

/// A GPU is of no use to a model unless it has room for a context of this length.
const USEFUL_CONTEXT: usize = 4096;
/// On a GPU, the prefix cache holds at most this many tokens by default. Only a tiny model gets there.
const MAX_GPU_TOKENS: usize = 1 << 24;
/// A page's id has 32 bits.
const MAX_PAGES: usize = u32::MAX as usize;

/// What a model needs of KV memory.
#[derive(Clone, Copy)]
pub struct KvDemand<'a> {
    /// The result of [`wanted_context`].
    pub context: usize,
    pub geometry: &'a KvGeometry,
    /// The most tokens of one sequence that a step computes.
    pub chunk_tokens: usize,
}

/// The KV memory that a model gets.
pub struct KvBudget {
    pub pages: usize,
    /// The context that is served. A lone sequence of this length always fits, so every request
    /// can finish.
    pub context: usize,
    /// The number of tokens that there is room for: in the prefix cache, or else in one sequence.
    pub tokens: usize,
    /// Says that the context was shortened, if it was.
    pub warning: Option<String>,
}

/// Returns the context to serve if memory allows, for a model that was made for `max_context`.
pub fn wanted_context(max_context: usize, settings: &Settings, draft: &mut ConfigDraft) -> usize {
    let asked = settings.max_model_len.unwrap_or(max_context);
    if asked > max_context {
        let warning = format!(
            "max_model_len is {asked}, but the model was made for {max_context} tokens, so that is \
             its context"
        );
        draft.warn("", warning);
    }
    asked.min(max_context)
}

impl KvDemand<'_> {
    /// Returns the range of KV memory that the model can use on a GPU.
    pub fn on_gpu(self, settings: &Settings) -> Result<despina_placement::KvDemand> {
        let bytes_of = |pages: usize| pages.min(MAX_PAGES).saturating_mul(self.geometry.page_bytes);
        if let Some(byte_size) = settings.kv_cache_memory_bytes {
            let budget = KvBudget::of_pages(self, byte_size / self.geometry.page_bytes, settings)?;
            let byte_size = bytes_of(budget.pages);
            return Ok(despina_placement::KvDemand {
                least_bytes: byte_size,
                context_bytes: byte_size,
                max_bytes: byte_size,
                utilization: None,
            });
        }
        let least_context = settings.max_model_len.unwrap_or(USEFUL_CONTEXT).min(self.context);
        let context_pages = self.pages_to_run(self.context);
        Ok(despina_placement::KvDemand {
            least_bytes: bytes_of(self.pages_to_run(least_context)),
            context_bytes: bytes_of(context_pages),
            max_bytes: bytes_of(context_pages.max(self.pages_to_cache(MAX_GPU_TOKENS))),
            utilization: settings.gpu_memory_utilization,
        })
    }

    fn pages_to_run(self, length: usize) -> usize {
        self.geometry.pages_to_run(length, self.chunk_tokens)
    }

    fn pages_to_cache(self, tokens: usize) -> usize {
        tokens / CHECKPOINT_TOKENS * self.geometry.pages_between_checkpoints()
    }
}

impl KvBudget {
    /// Sizes KV memory by `kv_cache_memory_bytes`, or else within `max_default_bytes`.
    pub fn new(
        demand: KvDemand<'_>,
        max_default_bytes: usize,
        settings: &Settings,
    ) -> Result<Self> {
        let page_bytes = demand.geometry.page_bytes;
        let pages = match settings.kv_cache_memory_bytes {
            Some(byte_size) => byte_size / page_bytes,
            None => {
                let needed_pages = demand.pages_to_run(demand.context);
                let wanted_pages = needed_pages.max(demand.pages_to_cache(DEFAULT_TOKENS));
                wanted_pages.min(max_default_bytes / page_bytes)
            }
        };
        Self::of_pages(demand, pages, settings)
    }

    /// Returns what so many pages allow. If a whole context does not fit, this shortens it, unless
    /// `max_model_len` asks for it.
    pub fn of_pages(demand: KvDemand<'_>, pages: usize, settings: &Settings) -> Result<Self> {
        let KvDemand { context, geometry, .. } = demand;
        let pages = pages.min(MAX_PAGES);
        let needed_pages = demand.pages_to_run(context);
        if pages >= needed_pages {
            let cached_blocks =
                pages * (CHECKPOINT_TOKENS / PAGE_TOKENS) / geometry.pages_between_checkpoints();
            let tokens = context.max(cached_blocks * PAGE_TOKENS);
            return Ok(Self { pages, context, tokens, warning: None });
        }
        // The pages only grow with the length, so each bit of the longest that fits is found in turn.
        let bits = (PAGE_TOKENS.ilog2()..usize::BITS).rev().map(|bit| 1 << bit);
        let tokens = bits.fold(0, |length, bit| {
            let fits = length + bit < context && demand.pages_to_run(length + bit) <= pages;
            if fits { length + bit } else { length }
        });
        let finding = format!(
            "a context of {context} tokens takes {} bytes of KV memory, and there is room for {tokens} tokens",
            needed_pages.saturating_mul(geometry.page_bytes),
        );
        let advice = "raise --kv-cache-memory-bytes, or lower --max-model-len";
        if tokens == 0 || settings.max_model_len.is_some() {
            return Err(Error::invalid(finding).with_advice(advice));
        }
        let warning = Some(format!("{finding}, so that is the context; {advice}"));
        Ok(Self { pages, context: tokens, tokens, warning })
    }

    /// Logs the warning of a budget that was made only as its model started.
    pub fn log_warning(&self, context: &StartContext<'_>) {
        if let Some(warning) = &self.warning {
            tracing::warn!("model '{}': {warning}", context.signature.name());
        }
    }
}

/// Returns the most of the machine's memory that a model's KV memory takes by default.
pub fn max_default_host_bytes(weight_bytes: usize) -> usize {
    let total = machine_bytes();
    // Weights that do not fit are refused as they load, with a clearer error than this could give.
    let left = total.checked_sub(weight_bytes).unwrap_or(total);
    (total / MACHINE_MEMORY_DIVISOR).min(left / 2)
}
