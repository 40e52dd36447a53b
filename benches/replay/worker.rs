//! The real scheduler and the real table of pages, over a model of what a step costs.

use despina_engine::{Engine, OnLogits, PAGE_TOKENS, Pages, Sequence, Table, Token};
use despina_llm::scheduler::{Limits, Scheduler};
use despina_tensor::Result;

/// The trace's. A page stands for one such block.
pub const BLOCK_TOKENS: usize = 512;
const STRIDE: usize = BLOCK_TOKENS / PAGE_TOKENS;

// In milliseconds: about a model of 8 billion weights on one large GPU.
/// Reading the weights.
const STEP: f64 = 8.0;
const TOKEN: f64 = 0.05;
/// Reading one token's keys and values, once for each chunk.
const KV_READ: f64 = 5e-5;
/// Attention, for each pair of a new token and an earlier one.
const PAIR: f64 = 1e-6;

const MAX_SEQUENCES: usize = 256;
const STEP_TOKENS: usize = 2048;

pub struct Worker {
    /// A sequence's owner is its request's number.
    pub scheduler: Scheduler<usize>,
    pub engine: Model,
}

pub struct Model {
    pub pages: Pages,
    sequences: Vec<Option<Held>>,
    /// Of the chunks that have been enlisted.
    cost: f64,
    /// For each of those, whether it ends with its sequence's last known token.
    pub samples: Vec<bool>,
}

struct Held {
    table: Table,
    thinned: Vec<Token>,
    computed: usize,
}

/// As many tokens for each block as a page has.
pub fn thin(tokens: &[Token]) -> Vec<Token> {
    tokens.chunks_exact(STRIDE).map(|run| run[STRIDE - 1]).collect()
}

impl Worker {
    pub fn new(kv_tokens: usize) -> Self {
        let mut pages = Pages::new(kv_tokens / BLOCK_TOKENS);
        pages.changes();
        let engine = Model { pages, sequences: Vec::new(), cost: 0.0, samples: Vec::new() };
        Self {
            scheduler: Scheduler::new(Limits {
                sequences: MAX_SEQUENCES,
                step_tokens: STEP_TOKENS,
                kv_tokens,
            }),
            engine,
        }
    }

    /// Plans a step. Gives the places of its chunks, and its length.
    pub fn plan(&mut self) -> (Vec<usize>, f64) {
        (self.engine.cost, self.engine.samples) = (STEP, Vec::new());
        (self.scheduler.plan(&mut self.engine), self.engine.cost)
    }
}

impl Held {
    fn know(&mut self, tokens: &[Token]) {
        self.thinned.extend(thin(tokens.get(self.thinned.len() * STRIDE..).unwrap_or_default()));
    }
}

const LIVE: &str = "the scheduler uses only what it has admitted";

impl Engine for Model {
    fn admit(&mut self, tokens: &[Token], reusable: usize, salt: &[u8]) -> Option<Sequence> {
        let thinned = thin(tokens);
        let padded = [&thinned[..], &[0]].concat();
        let table = self.pages.admit(&padded, reusable / STRIDE, salt)?;
        let at = self.sequences.iter().position(Option::is_none).unwrap_or(self.sequences.len());
        self.sequences.resize_with(self.sequences.len().max(at + 1), || None);
        self.sequences[at] = Some(Held { computed: table.computed * STRIDE, table, thinned });
        Some(Sequence(at))
    }

    fn reuse(&mut self, sequence: Sequence, tokens: &[Token]) -> usize {
        let held = self.sequences[sequence.0].as_mut().expect(LIVE);
        if tokens.len() / BLOCK_TOKENS > held.computed / BLOCK_TOKENS {
            held.know(tokens);
            self.pages.reuse(&mut held.table, &held.thinned[..tokens.len() / STRIDE]);
            held.computed = held.computed.max(held.table.computed * STRIDE);
        }
        held.computed
    }

    fn grow(&mut self, sequence: Sequence, length: usize) -> bool {
        let held = self.sequences[sequence.0].as_mut().expect(LIVE);
        self.pages.grow(&mut held.table, length.div_ceil(STRIDE))
    }

    fn enlist(&mut self, sequence: Sequence, tokens: &[Token], logits_from: usize) {
        let held = self.sequences[sequence.0].as_mut().expect(LIVE);
        let (start, end) = (held.computed as f64, tokens.len() as f64);
        self.cost += (end - start) * (TOKEN + PAIR * (start + end) / 2.0) + KV_READ * end;
        self.samples.push(tokens.len() > logits_from);
        if tokens.len() / BLOCK_TOKENS > held.computed / BLOCK_TOKENS {
            held.know(tokens);
            self.pages.advance(&mut held.table, &held.thinned[..tokens.len() / STRIDE]);
        }
        held.computed = tokens.len();
    }

    fn step(&mut self, _: OnLogits<'_>) -> Result<()> {
        unreachable!("the simulation makes up the tokens")
    }

    fn free(&mut self, sequence: Sequence) {
        self.pages.free(self.sequences[sequence.0].take().expect(LIVE).table);
    }

    fn usage(&self) -> f64 {
        self.pages.held() as f64 / self.pages.capacity() as f64
    }
}
