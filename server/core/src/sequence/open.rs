//! The sequences that have begun at a model which only passes them on, and have not ended there.

use std::{collections::HashMap, time::Instant};

use lru::LruCache;

use super::{SequenceKey, gate::MAX_REMEMBERED};
use crate::Name;

#[derive(Default)]
pub(super) struct OpenSequences {
    by_model: HashMap<Name, LruCache<SequenceKey, Open>>,
    count: usize,
}

struct Open {
    /// `None` if that step was lost. Such sequences come after all others in their model's cache.
    last_step: Option<Instant>,
    /// The serial number of the turn that last started it.
    start: u64,
}

impl OpenSequences {
    pub fn contains(&self, model: &str, sequence: &SequenceKey) -> bool {
        self.start(model, sequence).is_some()
    }

    /// The time of the latest step of any of a model's open sequences.
    pub fn last_step(&self, model: &str) -> Option<Instant> {
        self.by_model.get(model)?.peek_mru().and_then(|(_, open)| open.last_step)
    }

    /// `start` is the serial number of the step's turn, if the step is a start.
    pub fn note_step(&mut self, model: &Name, sequence: &SequenceKey, start: Option<u64>) {
        let Some(start) = start.max(self.start(model, sequence)) else { return };
        let step = Open { last_step: Some(Instant::now()), start };
        let open = self.by_model.entry(model.clone()).or_insert_with(LruCache::unbounded);
        self.count += usize::from(open.put(sequence.clone(), step).is_none());
        if self.count > MAX_REMEMBERED.get() {
            // A model whose callers never end their sequences pays for that itself.
            let largest = self.by_model.values_mut().max_by_key(|open| open.len());
            self.count -= usize::from(largest.and_then(LruCache::pop_lru).is_some());
        }
    }

    /// Takes the sequence to be over until it has another step, unless it has started again since
    /// the turn with this serial number.
    pub fn note_loss(&mut self, model: &str, sequence: &SequenceKey, serial: u64) {
        let Some(sequences) = self.by_model.get_mut(model) else { return };
        if let Some(open) = sequences.peek_mut(sequence).filter(|open| open.start <= serial) {
            open.last_step = None;
            sequences.demote(sequence);
        }
    }

    fn start(&self, model: &str, sequence: &SequenceKey) -> Option<u64> {
        Some(self.by_model.get(model)?.peek(sequence)?.start)
    }

    pub fn note_end(&mut self, model: &str, sequence: &SequenceKey) {
        let Some(open) = self.by_model.get_mut(model) else { return };
        self.count -= usize::from(open.pop(sequence).is_some());
        if open.is_empty() {
            self.by_model.remove(model);
        }
    }
}
