//! Decides which sequences hold KV memory: which waiting one is admitted, and which running one is
//! pre-empted.

use std::collections::HashMap;

use despina_engine::{Engine, PAGE_TOKENS};

use super::{GroupCounts, ScheduledSequence, Scheduler};

/// A sequence may overtake one that waits for memory if that one is at least this many times as long.
const OVERTAKING_RATIO: usize = 4;

/// The running sequence that would be pre-empted next.
struct Victim {
    index: usize,
    group_size: usize,
}

impl<T> Scheduler<T> {
    /// Reserves KV memory for all tokens of each running sequence, and pre-empts sequences until
    /// there is enough. Returns whether any was pre-empted.
    pub(super) fn grow_running(&mut self, engine: &mut dyn Engine) -> bool {
        let earlier_preemptions = self.preemptions;
        let mut index = 0;
        while let Some(sequence) = self.running.get(index) {
            if sequence.handle.is_some_and(|handle| engine.grow(handle, sequence.tokens.len())) {
                index += 1;
            } else if let Some(victim) = self.victim() {
                let preempted = self.preempt(engine, victim.index);
                self.waiting.push_front(preempted);
                if victim.index < index {
                    index -= 1;
                }
            }
        }
        self.preemptions > earlier_preemptions
    }

    /// Pre-empts every running sequence. They are the first to be admitted again, in their order.
    pub fn preempt_all(&mut self, engine: &mut dyn Engine) {
        for index in (0..self.running.len()).rev() {
            let preempted = self.preempt(engine, index);
            self.waiting.push_front(preempted);
        }
    }

    /// Admits the sequences of groups that have far fewer running than another group, and pre-empts
    /// that group's sequences to make room.
    ///
    /// Returns whether sequences were pre-empted in vain, since the waiting one still did not fit.
    /// That is not tried again for the same sequence until a running one has departed.
    pub(super) fn rebalance_groups(&mut self, engine: &mut dyn Engine) -> bool {
        let mut admitted_tokens = 0;
        while admitted_tokens < self.limits.token_budget
            && let Some(next) = self.next_waiting()
            && self.victim_for(next).is_some()
        {
            admitted_tokens += self.waiting[next].tokens.len();
            if self.admit(engine, next) {
                continue;
            }
            let has_been_tried = self.waiting[next].preempted_in_vain_at == Some(self.departures);
            if has_been_tried || !self.may_fit_after_preemption(engine, next) {
                return false;
            }
            loop {
                let Some(victim) = self.victim_for(next) else {
                    self.waiting[next].preempted_in_vain_at = Some(self.departures);
                    return true;
                };
                let preempted = self.preempt(engine, victim);
                self.waiting.push_back(preempted);
                if self.admit(engine, next) {
                    break;
                }
            }
        }
        false
    }

    /// Admits the next waiting sequence. Returns whether a sequence was admitted.
    ///
    /// A sequence that finds no memory stays first. Far shorter ones may overtake it, but only
    /// while a sequence that came before it still runs, so they cannot starve it.
    pub(super) fn admit_next(&mut self, engine: &mut dyn Engine) -> bool {
        if self.is_batch_full() {
            return false;
        }
        let Some(next) = self.next_waiting() else { return false };
        if self.admit(engine, next) {
            return true;
        }
        let blocked = self.waiting.remove(next).expect("it was not admitted");
        let may_be_overtaken = self.running.iter().any(|other| other.arrival < blocked.arrival);
        let max_length = blocked.tokens.len() / OVERTAKING_RATIO;
        self.waiting.push_front(blocked);
        if !may_be_overtaken {
            return false;
        }
        let shorter = self
            .waiting
            .iter()
            .position(|other| other.can_be_admitted() && other.tokens.len() <= max_length);
        shorter.is_some_and(|index| self.admit(engine, index))
    }

    /// Returns the index of the first waiting sequence among those whose groups have the fewest running.
    pub(super) fn next_waiting(&self) -> Option<usize> {
        let mut admissible =
            self.waiting.iter().enumerate().filter(|(_, sequence)| sequence.can_be_admitted());
        let (mut best_index, first) = admissible.next()?;
        let groups = GroupCounts::of(&self.running);
        let mut best_group_size = groups.count(first.group);
        while best_group_size > 0
            && let Some((index, sequence)) = admissible.next()
        {
            let group_size = groups.count(sequence.group);
            if group_size < best_group_size {
                best_index = index;
                best_group_size = group_size;
            }
        }
        Some(best_index)
    }

    /// Makes the waiting sequence at `index` run. Returns whether the batch and KV memory had room.
    fn admit(&mut self, engine: &mut dyn Engine, index: usize) -> bool {
        if self.is_batch_full() {
            return false;
        }
        let sequence = &mut self.waiting[index];
        sequence.handle = engine.admit(sequence.prompt(), sequence.logits_from);
        let is_admitted = sequence.handle.is_some();
        if is_admitted {
            self.running.extend(self.waiting.remove(index));
        }
        is_admitted
    }

    /// Takes the sequence at `index` out of the running ones, and frees its KV memory.
    fn preempt(&mut self, engine: &mut dyn Engine, index: usize) -> ScheduledSequence<T> {
        let mut sequence = self.running.remove(index);
        sequence.free(engine);
        self.preemptions += 1;
        sequence
    }

    /// Finds the youngest running sequence of the largest group.
    fn victim(&self) -> Option<Victim> {
        let groups = GroupCounts::of(&self.running);
        let group_sizes = self.running.iter().map(|sequence| groups.count(sequence.group).max(1));
        // Of several equal maxima, `max_by_key` returns the last.
        let (index, group_size) = group_sizes.enumerate().max_by_key(|&(_, size)| size)?;
        Some(Victim { index, group_size })
    }

    /// Returns the index of the running sequence that would give way to the waiting one at `index`.
    /// Its group must be larger by two, or else the groups would only trade places.
    fn victim_for(&self, index: usize) -> Option<usize> {
        let victim = self.victim()?;
        let group_size = GroupCounts::of(&self.running).count(self.waiting[index].group);
        (victim.group_size >= group_size + 2).then_some(victim.index)
    }

    /// Estimates whether the waiting sequence at `index` would find memory once every sequence that
    /// must give way to it has. Only the engine knows which pages are shared, so this errs towards yes.
    fn may_fit_after_preemption(&self, engine: &dyn Engine, index: usize) -> bool {
        let next = &self.waiting[index];
        let kept_per_group = GroupCounts::of(&self.running).count(next.group) + 1;
        let free_share = 1.0 - engine.kv_usage();
        let mut free_slots = (free_share * self.limits.kv_slots as f64).ceil() as usize;
        let mut groups = HashMap::new();
        for sequence in &self.running {
            let Some(group) = sequence.group else { continue };
            let (oldest, count) = groups.entry(group).or_insert((sequence, 0));
            *count += 1;
            if *count > kept_per_group {
                // The pages that it shares with the oldest of its group would stay in use.
                let computed_by_both = sequence.computed_tokens.min(oldest.computed_tokens);
                let shared_tokens = sequence.common_prefix(oldest, computed_by_both);
                // A window's pages are shared for a short while only.
                let slots = engine.slots_to_run(sequence.tokens.len());
                let shared_slots = shared_tokens / PAGE_TOKENS * PAGE_TOKENS;
                free_slots += slots.checked_sub(shared_slots).unwrap_or(slots);
            }
        }
        let prefixes = self.running.iter().map(|other| next.common_prefix(other, next.logits_from));
        let own_tokens = next.tokens.len() - prefixes.max().unwrap_or(0);
        own_tokens.min(engine.slots_to_run(own_tokens)) <= free_slots
    }
}
