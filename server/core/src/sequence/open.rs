//! The sequences that have begun at a model which only passes them on, and have not ended there.

use std::{collections::HashMap, time::Instant};

use lru::LruCache;

use super::{SequenceKey, gate::MAX_REMEMBERED};
use crate::Name;

#[derive(Default)]
pub(super) struct OpenSequences {
    /// For each model, the time of each sequence's last step.
    by_model: HashMap<Name, LruCache<SequenceKey, Instant>>,
    count: usize,
}

impl OpenSequences {
    pub fn contains(&self, model: &str, sequence: &SequenceKey) -> bool {
        self.by_model.get(model).is_some_and(|open| open.contains(sequence))
    }

    /// The time of the latest step of any of a model's open sequences.
    pub fn last_step(&self, model: &str) -> Option<Instant> {
        self.by_model.get(model)?.peek_mru().map(|(_, time)| *time)
    }

    pub fn note_step(&mut self, model: &Name, sequence: &SequenceKey, starts: bool, now: Instant) {
        if !starts && !self.contains(model, sequence) {
            return;
        }
        let open = self.by_model.entry(model.clone()).or_insert_with(LruCache::unbounded);
        self.count += usize::from(open.put(sequence.clone(), now).is_none());
        if self.count > MAX_REMEMBERED.get() {
            // A model whose callers never end their sequences pays for that itself.
            let largest = self.by_model.values_mut().max_by_key(|open| open.len());
            self.count -= usize::from(largest.and_then(LruCache::pop_lru).is_some());
        }
    }

    pub fn note_end(&mut self, model: &str, sequence: &SequenceKey) {
        let Some(open) = self.by_model.get_mut(model) else { return };
        self.count -= usize::from(open.pop(sequence).is_some());
        if open.is_empty() {
            self.by_model.remove(model);
        }
    }
}
