//! The capability of a language model to take over a generation from another process.
//!
//! Only the cluster uses it. It is apart from a model's inputs and outputs, so that no client can
//! reach it. A gateway sends a [`Resumption`], and the worker answers with [`Progress`] in tokens.
//! To spare that worker the prompt, the pages of another worker's [`KvCache`] can be moved to it.

use std::sync::Arc;

use despina_tensor::{Buffer, Device, Lease, Result};
use despina_text::{SamplingParams, Token, TokenLogprobs};

use crate::{Name, Reply, Tenant, kv_events::KvEventLog, trace::Trace};

/// What a model implements if its generations can move between workers.
pub trait Resumable: Sync {
    /// Starts a generation without waiting. Each response to it carries only [`Progress`].
    fn resume(&self, request: ResumeRequest, reply: Reply);

    /// Returns the log that tells gateways which pages the model holds.
    fn kv_events(&self) -> &Arc<KvEventLog>;

    /// Runs `task` on the engine's thread between two steps, or drops it if the engine has no such
    /// cache or has stopped. The caller bounds the number of tasks that wait.
    ///
    /// `keys` are the chain or the blocks that the task is about. If the model has several copies,
    /// they tell which copy's cache is meant.
    fn with_cache(&self, keys: &[PageKey], task: CacheTask);

    /// Counts a batch of pages that came from another worker.
    fn count_transfer(&self, count: TransferCount);

    /// Counts a transfer that failed, and returns how many have failed so far.
    fn count_failed_transfer(&self) -> u64;
}

/// A [`Resumption`], and whose it is.
pub struct ResumeRequest {
    pub id: Name,
    pub tenant: Tenant,
    pub trace: Option<Arc<Trace>>,
    pub resumption: Resumption,
    /// The size of the message that it came in, which counts against the limit of the queue.
    pub byte_size: usize,
}

/// A generation that has been checked and tokenised, with what has been generated so far.
pub struct Resumption {
    pub prompt: Vec<Token>,
    pub sampling: SamplingParams,
    pub seed: u64,
    pub max_tokens: usize,
    /// The tokens that end a choice.
    pub end_tokens: Vec<Token>,
    /// No choice may generate one of these sequences.
    pub banned: Vec<Vec<Token>>,
    pub state: ResumeState,
}

/// Where one worker's part of a generation begins, and how far it goes.
pub struct ResumeState {
    /// The tokens that each choice has so far, or `None` for a choice that has finished.
    pub generated: Vec<Option<Vec<Token>>>,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The worker computes the prompt, and gives each choice one token and no more.
    Prefill,
    /// The worker goes on until every choice has finished.
    Decode,
}

/// What a worker has generated since its last response.
#[derive(Clone, Debug, Default)]
pub struct Progress {
    pub tokens: Vec<GeneratedToken>,
    /// The number of the prompt's tokens that came from the worker's prefix cache.
    pub cached_tokens: usize,
    /// The log-probabilities of the prompt from its second token on, if they were asked for.
    pub prompt_scores: Vec<TokenLogprobs>,
}

#[derive(Clone, Debug)]
pub struct GeneratedToken {
    /// The index of the choice that it belongs to.
    pub choice: usize,
    /// `None` ends a choice that asked for no token.
    pub token: Option<Token>,
    pub score: Option<TokenLogprobs>,
    /// Whether the request's constraint lets nothing follow it.
    pub is_last: bool,
}

impl Progress {
    /// Returns how much memory it holds while it is unread.
    pub(crate) fn byte_size(&self) -> usize {
        let scores = self.tokens.iter().flat_map(|token| &token.score).chain(&self.prompt_scores);
        let top_bytes: usize = scores.map(|score| size_of_val(&score.top[..])).sum();
        size_of_val(&self.tokens[..]) + size_of_val(&self.prompt_scores[..]) + top_bytes
    }
}

/// Names a page of KV memory by a hash of the prompt up to the page's end.
pub type PageKey = [u8; 16];

pub type CacheTask = Box<dyn FnOnce(&mut dyn KvCache) + Send>;

/// A model's prefix cache, as another process sees it.
///
/// A `chain` has the key of each 16 tokens of a prompt. What the cache holds for those are `blocks`,
/// which have keys of their own. A batch of them has at most `max_bytes`, unless one alone is larger.
pub trait KvCache {
    /// Returns the next batch of blocks that the cache lacks for a sequence to resume after `chain`.
    fn missing(&self, chain: &[PageKey], max_bytes: usize) -> Vec<PageKey>;

    /// Returns the GPU that holds the cache, or `None` if it is in host memory.
    fn gpu(&self) -> Option<Device>;

    /// Returns a copy of a batch of blocks, up to the first that the cache lacks. A cache on a GPU
    /// asks `staging` for so many bytes of that GPU's memory, and copies to the host if it gets none.
    fn export(
        &self,
        blocks: &[PageKey],
        max_bytes: usize,
        staging: &dyn Fn(usize, Device) -> Option<Lease>,
    ) -> Result<Buffer>;

    /// Stores the `pages` that were exported for some `blocks` of a chain, as far as the cache has
    /// memory that no sequence needs. If they cannot be copied, or do not verify, it stores none.
    fn import(&mut self, chain: &[PageKey], blocks: &[PageKey], pages: &Buffer)
    -> Result<Imported>;
}

/// What one batch of pages adds to a model's metrics. Pages that were mapped count only as tokens.
pub struct TransferCount {
    pub tokens: usize,
    pub streamed_bytes: usize,
    pub cuda_ipc_bytes: usize,
}

/// What came of [`KvCache::import`].
pub struct Imported {
    /// The number of tokens whose keys and values were stored.
    pub tokens: usize,
    /// Whether there was memory for all that came.
    pub had_room: bool,
}
