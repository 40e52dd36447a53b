//! A simulated worker. It has the real scheduler and the real KV manager, over a model of what a
//! step costs.

use despina_engine::{
    Engine, KvGeometry, KvManager, OnLogits, PageTable, Prompt, SequenceHandle, Token,
};
use despina_llm::scheduler::{Scheduler, SchedulerLimits};
use despina_tensor::Result;

use crate::trace::{BLOCK_TOKENS, DOWNSAMPLING, downsample};

// These costs are about those of a model of 8 billion weights on one large GPU.
/// The time to read the weights, once for each step.
const STEP_MS: f64 = 8.0;
/// The time to compute one token.
const TOKEN_MS: f64 = 0.05;
/// The time to read one earlier token's keys and values, once for each chunk.
const KV_READ_MS: f64 = 5e-5;
/// The time of attention for each pair of a new token and an earlier one.
const ATTENTION_PAIR_MS: f64 = 1e-6;

const MAX_SEQUENCES: usize = 256;
const STEP_TOKENS: usize = 2048;

const IS_LIVE: &str = "the scheduler uses only the sequences that it has admitted";

pub struct SimulatedWorker {
    /// The scheduler, which knows each sequence by the number of its request.
    pub scheduler: Scheduler<usize>,
    pub engine: SimulatedEngine,
    /// For each chunk of the current step, the index of its sequence among those that run.
    pub chunks: Vec<usize>,
}

/// An engine that manages pages and adds up costs, and computes nothing.
pub struct SimulatedEngine {
    pub pool: KvManager,
    sequences: Vec<Option<SimulatedSequence>>,
    /// The cost of the chunks that have been added to the current step.
    step_ms: f64,
    /// For each of those chunks, whether it ends in a position that gives a new token.
    pub chunk_samples: Vec<bool>,
}

struct SimulatedSequence {
    /// The sequence's pages, which count downsampled tokens.
    table: PageTable,
    downsampled: Vec<Token>,
    /// The number of the trace's tokens that are computed.
    computed_tokens: usize,
}

/// Makes the pages of a cache that holds `kv_tokens` of the trace's tokens.
pub fn kv_manager(kv_tokens: usize) -> KvManager {
    KvManager::new(KvGeometry::plain(1), kv_tokens / BLOCK_TOKENS, STEP_TOKENS)
}

impl SimulatedWorker {
    pub fn new(kv_tokens: usize) -> Self {
        let mut pool = kv_manager(kv_tokens);
        // The first call starts the recording of events.
        pool.take_events();
        let limits = SchedulerLimits {
            sequences: MAX_SEQUENCES,
            token_budget: STEP_TOKENS,
            kv_slots: kv_tokens,
        };
        let engine = SimulatedEngine {
            pool,
            sequences: Vec::new(),
            step_ms: 0.0,
            chunk_samples: Vec::new(),
        };
        Self { scheduler: Scheduler::new(limits), engine, chunks: Vec::new() }
    }

    /// Plans the next step. Returns its length in milliseconds, or `None` if there is nothing to
    /// do.
    pub fn plan_step(&mut self) -> Option<f64> {
        self.engine.step_ms = STEP_MS;
        self.engine.chunk_samples.clear();
        self.chunks = self.scheduler.schedule(&mut self.engine);
        (!self.chunks.is_empty()).then_some(self.engine.step_ms)
    }
}

impl SimulatedSequence {
    /// If `prompt` fills a block that is not yet computed, returns it in downsampled tokens, with
    /// the sequence's pages. Otherwise the page pool has nothing to do.
    fn with_new_block<'a>(
        &'a mut self,
        prompt: Prompt<'a>,
    ) -> Option<(&'a mut PageTable, Prompt<'a>)> {
        if prompt.tokens.len() / BLOCK_TOKENS <= self.computed_tokens / BLOCK_TOKENS {
            return None;
        }
        let new_tokens = prompt.tokens.get(self.downsampled.len() * DOWNSAMPLING..);
        self.downsampled.extend(downsample(new_tokens.unwrap_or_default()));
        let tokens = &self.downsampled[..prompt.tokens.len() / DOWNSAMPLING];
        Some((&mut self.table, Prompt { tokens, ..prompt }))
    }
}

impl Engine for SimulatedEngine {
    fn admit(&mut self, prompt: Prompt<'_>, reusable: usize) -> Option<SequenceHandle> {
        let downsampled = downsample(prompt.tokens);
        // One more token stands for the prompt's last few, which downsampling drops.
        let padded = [&downsampled[..], &[0]].concat();
        let table =
            self.pool.admit(Prompt { tokens: &padded, ..prompt }, reusable / DOWNSAMPLING)?;
        let index = self.sequences.iter().position(Option::is_none).unwrap_or(self.sequences.len());
        if index == self.sequences.len() {
            self.sequences.push(None);
        }
        let computed_tokens = table.computed_tokens * DOWNSAMPLING;
        self.sequences[index] = Some(SimulatedSequence { table, downsampled, computed_tokens });
        Some(SequenceHandle(index))
    }

    fn reuse_prefix(&mut self, handle: SequenceHandle, prompt: Prompt<'_>) -> usize {
        let sequence = self.sequences[handle.0].as_mut().expect(IS_LIVE);
        if let Some((table, downsampled)) = sequence.with_new_block(prompt) {
            self.pool.reuse_prefix(table, downsampled);
            let cached_tokens = table.computed_tokens * DOWNSAMPLING;
            sequence.computed_tokens = sequence.computed_tokens.max(cached_tokens);
        }
        sequence.computed_tokens
    }

    fn grow(&mut self, handle: SequenceHandle, length: usize) -> bool {
        let sequence = self.sequences[handle.0].as_mut().expect(IS_LIVE);
        self.pool.grow(&mut sequence.table, length.div_ceil(DOWNSAMPLING))
    }

    fn add_chunk(&mut self, handle: SequenceHandle, prompt: Prompt<'_>, logits_from: usize) {
        let sequence = self.sequences[handle.0].as_mut().expect(IS_LIVE);
        let start = sequence.computed_tokens as f64;
        let end = prompt.tokens.len() as f64;
        let ms_per_token = TOKEN_MS + ATTENTION_PAIR_MS * (start + end) / 2.0;
        self.step_ms += (end - start) * ms_per_token + KV_READ_MS * end;
        self.chunk_samples.push(prompt.tokens.len() > logits_from);
        if let Some((table, downsampled)) = sequence.with_new_block(prompt) {
            self.pool.mark_computed(table, downsampled);
        }
        sequence.computed_tokens = prompt.tokens.len();
    }

    fn step(&mut self, _: OnLogits<'_>) -> Result<()> {
        unreachable!("the simulation makes up the tokens")
    }

    fn free(&mut self, handle: SequenceHandle) {
        self.pool.free(self.sequences[handle.0].take().expect(IS_LIVE).table);
    }

    fn kv_usage(&self) -> f64 {
        self.pool.usage()
    }
}
