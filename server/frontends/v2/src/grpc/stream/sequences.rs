//! Tracks the sequences that a stream has lately carried.
//!
//! A sequence that has lost a step must be aborted, or its later steps would run on the wrong
//! state. The stream also needs to know which sequences may be waiting for a slot.

use std::collections::{BTreeMap, HashSet};

use despina_core::Models;
use lru::LruCache;

use super::target::{RequestNumber, RequestTarget};
use crate::sequence_abort::{PendingStep, SequenceAddress};

/// The most unfinished sequences that a stream remembers. The least recently used is forgotten.
const MAX_SEQUENCES: usize = 4096;

/// What one stream knows about its sequences.
pub struct SequenceTracker {
    /// The sequences whose last step has not come.
    unfinished: LruCache<SequenceAddress, ()>,
    /// The first steps that have no response yet. Their sequences may be waiting for slots.
    unanswered_starts: BTreeMap<RequestNumber, SequenceAddress>,
    /// The sequences that have lost a step, and have not been aborted yet.
    broken: HashSet<SequenceAddress>,
}

impl SequenceTracker {
    pub fn new() -> Self {
        Self {
            unfinished: LruCache::unbounded(),
            unanswered_starts: BTreeMap::new(),
            broken: HashSet::new(),
        }
    }

    /// Records a step that has arrived, with its `sequence_start` and `sequence_end` flags.
    pub fn note_step(
        &mut self,
        number: RequestNumber,
        address: SequenceAddress,
        starts_sequence: bool,
        ends_sequence: bool,
    ) {
        if starts_sequence {
            self.unanswered_starts.insert(number, address.clone());
        }
        if ends_sequence {
            self.unfinished.pop(&address);
        } else {
            self.unfinished.put(address, ());
        }
        if self.unfinished.len() > MAX_SEQUENCES {
            self.unfinished.pop_lru();
        }
    }

    /// Records a response to a request. A sequence whose first step has failed never began.
    pub fn note_response(
        &mut self,
        number: RequestNumber,
        target: &RequestTarget,
        has_failed: bool,
    ) {
        if target.starts_sequence
            && let Some(address) = self.unanswered_starts.remove(&number)
            && has_failed
        {
            self.unfinished.pop(&address);
        }
    }

    /// Returns whether the sequence that the request `start` begins is waiting for a slot, or
    /// `None` if its model cannot tell.
    pub fn waits_for_slot(&self, start: RequestNumber, models: &Models) -> Option<bool> {
        waits_for_slot(self.unanswered_starts.get(&start)?, models)
    }

    /// Returns a sequence that waits for a slot, while a sequence that has a slot needs more steps
    /// from the client. With `may_guess`, a first step that has no response counts as such a wait
    /// if its model cannot tell.
    pub fn blocking_sequence(&self, models: &Models, may_guess: bool) -> Option<SequenceAddress> {
        let waiters: HashSet<&SequenceAddress> = self.unanswered_starts.values().collect();
        let begun = self.unfinished.iter().filter(|(address, ())| !waiters.contains(address));
        let starving_models: HashSet<&str> = begun.map(|(address, ())| &*address.model).collect();
        let is_blocking = |waiter: &&SequenceAddress| match waits_for_slot(waiter, models) {
            Some(waits) => waits && !starving_models.is_empty(),
            None => may_guess && starving_models.contains(&*waiter.model),
        };
        self.unanswered_starts.values().find(is_blocking).cloned()
    }

    /// Marks every unfinished sequence as broken. This is for a message that was refused unread,
    /// and so may have been a step of any of them.
    pub fn mark_all_broken(&mut self) {
        self.broken.extend(self.unfinished.iter().map(|(address, ())| address.clone()));
    }

    /// Marks the sequence of a discarded step as broken. If the stream does not know the sequence,
    /// dropping `step` aborts it at once.
    pub fn mark_broken(&mut self, mut step: PendingStep) {
        if let Some(address) = step.address().filter(|address| self.unfinished.contains(address)) {
            self.broken.insert(address);
            step.submitted();
        }
    }

    /// Aborts the sequences that have lost a step. Their earlier steps must have been submitted.
    pub fn abort_broken(&mut self, models: &Models) {
        if !self.broken.is_empty() {
            for SequenceAddress { model, version, key } in self.broken.drain() {
                models.abort_sequence(&model, version, &key);
            }
        }
    }
}

fn waits_for_slot(address: &SequenceAddress, models: &Models) -> Option<bool> {
    models.resolve_for_model(&address.model, address.version).ok()?.waits_for_slot(&address.key)
}
