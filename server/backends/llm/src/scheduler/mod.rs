//! Decides which tokens each step computes. It has no thread, lock or clock.
//!
//! A sequence has tokens that are known and tokens that are computed. Each step first gives one
//! token to every sequence that lacks only one, and spends what is left of its budget on prompts.

use std::{collections::VecDeque, sync::Arc};

use despina_engine::{Engine, Sequence};
use despina_text::Token;

/// Each takes a row of logits, so a prompt that is scored goes in small chunks.
const MAX_SCORED_TOKENS: usize = 32;

#[derive(Clone, Copy)]
pub struct Limits {
    /// That hold KV memory at once.
    pub sequences: usize,
    pub step_tokens: usize,
}

pub struct Entry<T> {
    pub owner: T,
    pub tokens: Vec<Token>,
    /// How many of the last tokens are guesses. There are none between steps.
    pub guessed: usize,
    /// The first position whose logits are still wanted. It cannot come from the cache.
    logits_from: usize,
    salt: Arc<[u8]>,
    sequence: Option<Sequence>,
    computed: usize,
    /// The tokens that it has not had to compute.
    pub reused: usize,
    /// While set, the sequence holds no memory and gets no turn.
    pub is_paused: bool,
}

impl<T> Entry<T> {
    pub fn new(owner: T, tokens: Vec<Token>, logits_from: usize, salt: Arc<[u8]>) -> Self {
        Self {
            owner,
            tokens,
            guessed: 0,
            logits_from,
            salt,
            sequence: None,
            computed: 0,
            reused: 0,
            is_paused: false,
        }
    }

    /// Whether the step that is planned reaches its last token.
    pub fn is_due(&self) -> bool {
        self.missing() == 0
    }

    /// Adds guesses to the entry's `chunk` of the planned step, if there is memory for them.
    pub fn guess(&mut self, engine: &mut dyn Engine, chunk: usize, guesses: &[Token]) {
        if !guesses.is_empty() && engine.guess(chunk, guesses) {
            self.tokens.extend_from_slice(guesses);
            self.guessed = guesses.len();
        }
    }

    /// Takes the next token that the step gave. Gives whether it had been guessed.
    pub fn extend(&mut self, engine: &mut dyn Engine, token: Token) -> bool {
        let known = self.tokens.len() - self.guessed;
        let Some(sequence) = self.sequence.filter(|_| self.tokens.get(known) == Some(&token))
        else {
            self.tokens.splice(known.., [token]);
            self.guessed = 0;
            return false;
        };
        (self.guessed, self.computed, self.logits_from) = (self.guessed - 1, known + 1, known + 1);
        engine.confirm(sequence, &self.tokens[..=known]);
        true
    }

    pub fn known(&self) -> &[Token] {
        &self.tokens[..self.tokens.len() - self.guessed]
    }

    fn missing(&self) -> usize {
        self.tokens.len() - self.computed
    }

    fn release(&mut self, engine: &mut dyn Engine) {
        self.sequence.take().into_iter().for_each(|sequence| engine.free(sequence));
        self.computed = 0;
    }
}

pub struct Scheduler<T> {
    limits: Limits,
    /// In the order of admission, and the last is the first to be pre-empted.
    pub running: Vec<Entry<T>>,
    waiting: VecDeque<Entry<T>>,
    pub preemptions: u64,
    /// The tokens in the last plan.
    pub planned: usize,
}

impl<T> Scheduler<T> {
    pub fn new(limits: Limits) -> Self {
        Self { limits, running: Vec::new(), waiting: VecDeque::new(), preemptions: 0, planned: 0 }
    }

    /// Whether the next step could run out of sequences to admit.
    pub fn wants_more(&self) -> bool {
        let waiting = self.waiting.iter().filter(|entry| !entry.is_paused).count();
        self.running.len() + waiting < self.limits.sequences
    }

    pub fn add(&mut self, entry: Entry<T>) {
        self.waiting.push_back(entry);
    }

    /// Keeps the sequences that `review` says to, and lets it pause and resume them.
    pub fn review(
        &mut self,
        engine: &mut dyn Engine,
        mut review: impl FnMut(&mut Entry<T>) -> bool,
    ) {
        self.waiting.retain_mut(&mut review);
        for at in (0..self.running.len()).rev() {
            let stays = review(&mut self.running[at]);
            if !stays || self.running[at].is_paused {
                let mut entry = self.running.remove(at);
                entry.release(engine);
                if stays {
                    self.waiting.push_front(entry);
                }
            }
        }
    }

    /// Enlists the next step's chunks. Gives the place in `running` of each one's sequence.
    pub fn plan(&mut self, engine: &mut dyn Engine) -> Vec<usize> {
        self.planned = 0;
        let preempted = self.make_room(engine);
        let mut chunks: Vec<_> =
            (0..self.running.len()).filter(|&at| self.running[at].missing() == 1).collect();
        chunks.iter().for_each(|&at| _ = self.enlist(engine, at, 1));
        // However many are decoding, prompts make progress.
        let step_tokens = self.limits.step_tokens;
        let mut budget = step_tokens.saturating_sub(chunks.len()).max(step_tokens.div_ceil(4));
        let mut at = 0;
        while budget > 0 && (at < self.running.len() || (!preempted && self.admit(engine))) {
            if self.running[at].missing() > 0 {
                // A long prompt leaves a quarter to those behind it, so that it holds none up for long.
                let is_last = at + 1 == self.running.len() && self.waiting.is_empty();
                let is_long = self.running[at].missing() > 2 * step_tokens;
                budget -= self.enlist(
                    engine,
                    at,
                    if is_long && !is_last { budget - budget / 4 } else { budget },
                );
                chunks.push(at);
            }
            at += 1;
        }
        chunks
    }

    /// What the last plan left of a step's budget. None while a sequence waits, which may be for memory.
    pub fn spare(&self) -> usize {
        if self.waiting.iter().all(|entry| entry.is_paused) {
            self.limits.step_tokens.saturating_sub(self.planned)
        } else {
            0
        }
    }

    /// Gives each running sequence memory for all its tokens, at the cost of the youngest. Gives
    /// whether any lost its place.
    fn make_room(&mut self, engine: &mut dyn Engine) -> bool {
        let (before, mut at) = (self.preemptions, 0);
        while let Some(entry) = self.running.get(at) {
            if entry.sequence.is_some_and(|sequence| engine.grow(sequence, entry.tokens.len())) {
                at += 1;
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(engine);
                self.waiting.push_front(youngest);
                self.preemptions += 1;
            }
        }
        self.preemptions > before
    }

    /// Strictly in order, so that short prompts cannot starve a long one.
    fn admit(&mut self, engine: &mut dyn Engine) -> bool {
        let next = self.waiting.iter().position(|entry| !entry.is_paused);
        let Some(at) = next.filter(|_| self.running.len() < self.limits.sequences) else {
            return false;
        };
        let entry = &mut self.waiting[at];
        entry.sequence = engine.admit(&entry.tokens, entry.logits_from, &entry.salt);
        let is_admitted = entry.sequence.is_some();
        if is_admitted {
            self.running.extend(self.waiting.remove(at));
        }
        is_admitted
    }

    /// Gives how many tokens it took, from 1 to `budget`.
    fn enlist(&mut self, engine: &mut dyn Engine, at: usize, budget: usize) -> usize {
        let entry = &mut self.running[at];
        let sequence = entry.sequence.expect("a running sequence has been admitted");
        let start = engine.reuse(sequence, &entry.tokens[..entry.logits_from]);
        let end = entry.tokens.len().min(start + budget).min(entry.logits_from + MAX_SCORED_TOKENS);
        engine.enlist(sequence, &entry.tokens[..end], entry.logits_from);
        entry.reused += start - entry.computed;
        (entry.computed, entry.logits_from) = (end, entry.logits_from.max(end));
        self.planned += end - start;
        end - start
    }
}

#[cfg(test)]
mod tests;
