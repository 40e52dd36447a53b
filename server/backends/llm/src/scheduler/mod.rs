//! Decides which tokens each step computes. The scheduler has no thread, lock or clock.
//!
//! A sequence is *running* while it holds KV memory, and *waiting* otherwise. Some of its tokens
//! are computed, and the others are not yet. Each step first schedules one token of every sequence
//! that is decoding, and spends the rest of its token budget on chunks of prompts (chunked prefill).
//!
//! The sequences of one request are a *group*. When the batch or KV memory is full, the groups that
//! have the fewest sequences come first, so a request with many choices cannot keep out later ones.
//! `admission` decides which sequences run, and which are pre-empted.

mod admission;
mod group_counts;
mod sequence;

use std::collections::VecDeque;

use despina_engine::Engine;

pub use self::{group_counts::GroupCounts, sequence::ScheduledSequence};

/// The most positions of one chunk that get logits. Each takes a row as large as the vocabulary,
/// so a prompt whose log-probabilities are wanted goes in small chunks.
const MAX_LOGIT_ROWS: usize = 32;

/// What the engine can hold and compute at once.
#[derive(Clone, Copy)]
pub struct SchedulerLimits {
    /// The most sequences that may be running at once (`max_num_seqs`).
    pub sequences: usize,
    /// The number of tokens that a step aims to compute at most (`max_num_batched_tokens`).
    pub token_budget: usize,
    /// The size of the engine's KV memory, in the unit of [`Engine::slots_to_run`].
    pub kv_slots: usize,
}

/// Returns the most rows in a step, draft tokens included, under these [limits](SchedulerLimits).
/// `keeps_drafts` is the engine's [`Engine::keeps_drafts`].
pub fn max_step_rows(sequences: usize, token_budget: usize, keeps_drafts: bool) -> usize {
    let decoding_rows = max_decoding_rows(sequences, token_budget, keeps_drafts);
    token_budget.max(decoding_rows + token_budget.div_ceil(4))
}

/// An engine that does not keep accepted drafts computes them again beside each sequence's new token.
fn max_decoding_rows(sequences: usize, token_budget: usize, keeps_drafts: bool) -> usize {
    if keeps_drafts { sequences } else { sequences.max(token_budget) }
}

/// A continuous-batching scheduler for one engine.
pub struct Scheduler<T> {
    limits: SchedulerLimits,
    /// The sequences that hold KV memory, in the order in which they were admitted.
    pub running: Vec<ScheduledSequence<T>>,
    /// The sequences that are new, pre-empted or paused.
    waiting: VecDeque<ScheduledSequence<T>>,
    /// The number of sequences that have been added.
    arrivals: u64,
    /// The number of times that a running sequence has ended or been paused.
    departures: u64,
    /// The number of times that a running sequence has been pre-empted.
    pub preemptions: u64,
    /// The number of tokens in the step that was scheduled last, without its draft tokens.
    pub scheduled_tokens: usize,
}

impl<T> Scheduler<T> {
    pub fn new(limits: SchedulerLimits) -> Self {
        Self {
            limits,
            running: Vec::new(),
            waiting: VecDeque::new(),
            arrivals: 0,
            departures: 0,
            preemptions: 0,
            scheduled_tokens: 0,
        }
    }

    pub fn limits(&self) -> SchedulerLimits {
        self.limits
    }

    /// Notes that the engine's KV memory has another size.
    pub fn set_kv_slots(&mut self, kv_slots: usize) {
        self.limits.kv_slots = kv_slots;
    }

    /// Counts each group's running and waiting sequences, apart from those that are paused.
    pub fn group_counts(&self) -> GroupCounts {
        let all = self.running.iter().chain(&self.waiting);
        GroupCounts::of(all.filter(|sequence| !sequence.is_paused))
    }

    /// Adds a sequence to the end of the waiting ones.
    pub fn add(&mut self, mut sequence: ScheduledSequence<T>) {
        self.arrivals += 1;
        sequence.arrival = self.arrivals;
        self.waiting.push_back(sequence);
    }

    /// Returns the index of a sequence, where the waiting sequences follow the running ones.
    pub fn position(&self, is_wanted: impl Fn(&T) -> bool) -> Option<usize> {
        self.running.iter().chain(&self.waiting).position(|sequence| is_wanted(&sequence.state))
    }

    /// Returns the sequence at an index that [`Self::position`] returned, or at an index of `running`.
    pub fn sequence_mut(&mut self, index: usize) -> &mut ScheduledSequence<T> {
        match index.checked_sub(self.running.len()) {
            Some(waiting_index) => &mut self.waiting[waiting_index],
            None => &mut self.running[index],
        }
    }

    /// Drops each sequence for which `keep` returns false. `keep` may also pause or resume a
    /// sequence. A running sequence that it pauses frees its KV memory, and waits.
    pub fn retain_sequences(
        &mut self,
        engine: &mut dyn Engine,
        mut keep: impl FnMut(&mut ScheduledSequence<T>) -> bool,
    ) {
        self.waiting.retain_mut(&mut keep);
        for index in (0..self.running.len()).rev() {
            let is_kept = keep(&mut self.running[index]);
            if !is_kept || self.running[index].is_paused {
                let mut sequence = self.running.remove(index);
                sequence.free(engine);
                self.departures += 1;
                if is_kept {
                    self.waiting.push_front(sequence);
                }
            }
        }
    }

    /// Adds the next step's chunks to the engine. Returns, for each chunk in turn, the index of its
    /// sequence in `running`.
    pub fn schedule(&mut self, engine: &mut dyn Engine) -> Vec<usize> {
        self.scheduled_tokens = 0;
        self.restart_stale_sequences(engine);
        // After a pre-emption for lack of memory, a newly admitted sequence would only take that
        // memory back.
        let is_short_of_memory = self.grow_running(engine) || self.rebalance_groups(engine);

        // Each decoding sequence gets its one token.
        let SchedulerLimits { sequences, token_budget, .. } = self.limits;
        let decoding_rows = max_decoding_rows(sequences, token_budget, engine.keeps_drafts());
        let mut scheduled = Vec::new();
        for index in 0..self.running.len() {
            if self.running[index].is_decoding()
                && self.schedule_chunk(engine, index, decoding_rows - self.scheduled_tokens) > 0
            {
                scheduled.push(index);
            }
        }

        // Prompts get the rest of the budget, and at least a quarter, so that they make progress
        // however many sequences are decoding.
        let mut tokens_left =
            token_budget.saturating_sub(self.scheduled_tokens).max(token_budget.div_ceil(4));
        let mut has_long_prompt = false;
        let mut index = 0;
        while tokens_left > 0 {
            if index == self.running.len() && (is_short_of_memory || !self.admit_next(engine)) {
                break;
            }
            let uncomputed_tokens = self.running[index].uncomputed_tokens();
            let is_long = self.is_long_prompt(uncomputed_tokens);
            // A long prompt leaves a quarter of the tokens to the prompts behind it, and a second
            // long one gives way to a short one. So no short prompt is held up for long.
            let gives_way = is_long && has_long_prompt && self.has_short_prompt_after(index);
            if uncomputed_tokens > 0 && !gives_way && !scheduled.contains(&index) {
                let is_last = index + 1 == self.running.len() && self.waiting.is_empty();
                let held_back = if is_long && !is_last { tokens_left / 4 } else { 0 };
                let length = self.schedule_chunk(engine, index, tokens_left - held_back);
                if length > 0 {
                    tokens_left -= length;
                    scheduled.push(index);
                    has_long_prompt |= is_long;
                }
            }
            index += 1;
        }
        // A GPU's buffers have room for no more.
        debug_assert!(
            self.scheduled_tokens <= max_step_rows(sequences, token_budget, engine.keeps_drafts())
        );
        scheduled
    }

    /// Returns how much of the token budget the scheduled step leaves for draft tokens. That is 0
    /// while a sequence waits, since it may be waiting for the memory that drafts would take.
    pub fn spare_tokens(&self) -> usize {
        if self.waiting.iter().any(ScheduledSequence::can_be_admitted) {
            return 0;
        }
        self.limits.token_budget.saturating_sub(self.scheduled_tokens)
    }

    /// Sends each sequence whose keys are stale back to the front of the waiting ones, from where it
    /// is computed again like one that was pre-empted.
    fn restart_stale_sequences(&mut self, engine: &mut dyn Engine) {
        for mut sequence in self.running.extract_if(.., |sequence| sequence.has_stale_keys) {
            sequence.free(engine);
            self.departures += 1;
            self.waiting.push_front(sequence);
        }
    }

    /// Adds a chunk of the running sequence at `index` to the step, after skipping what the prefix
    /// cache has. Returns the chunk's length, which is at most `max_tokens`. If it is 0, the sequence
    /// waits for another that is computing its prefix, and no chunk was added.
    fn schedule_chunk(
        &mut self,
        engine: &mut dyn Engine,
        index: usize,
        max_tokens: usize,
    ) -> usize {
        let sequence = &mut self.running[index];
        let handle = sequence.handle.expect("a running sequence has been admitted");
        let logits_from = sequence.logits_from;
        let start = engine.reuse_prefix(handle, sequence.prompt().prefix(logits_from));
        let max_tokens = max_tokens.min(engine.max_chunk_tokens(handle));
        let end = sequence
            .tokens
            .len()
            .min(logits_from + MAX_LOGIT_ROWS)
            .min(start.saturating_add(max_tokens));
        if end > start {
            engine.add_chunk(handle, sequence.prompt().prefix(end), logits_from);
            sequence.unkept_drafts = 0;
        }
        sequence.reused_tokens += start - sequence.computed_tokens;
        sequence.computed_tokens = end;
        sequence.logits_from = logits_from.max(end);
        self.scheduled_tokens += end - start;
        end - start
    }

    /// Returns whether so many uncomputed tokens take more than two whole steps.
    fn is_long_prompt(&self, uncomputed_tokens: usize) -> bool {
        uncomputed_tokens > 2 * self.limits.token_budget
    }

    /// Returns whether a short prompt runs behind the sequence at `index`, or would be admitted next.
    fn has_short_prompt_after(&self, index: usize) -> bool {
        let next_admitted = self.next_waiting().filter(|_| !self.is_batch_full());
        let next_admitted = next_admitted.map(|next| &self.waiting[next]);
        let later = self.running[index + 1..].iter().chain(next_admitted);
        later
            .map(ScheduledSequence::uncomputed_tokens)
            .any(|tokens| tokens > 0 && !self.is_long_prompt(tokens))
    }

    fn is_batch_full(&self) -> bool {
        self.running.len() >= self.limits.sequences
    }
}

#[cfg(test)]
mod tests;
