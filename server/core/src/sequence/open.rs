//! Tracks the sequences that are open at models which only pass them on.
//!
//! A stopping server lets open sequences finish. A sequence batcher knows which of its own are
//! open. A remote model or a proxy model can only infer that from the steps that go through its
//! gate.

use std::{collections::HashMap, time::Instant};

use lru::LruCache;

use super::parameters::SequenceKey;
use crate::Name;

/// The most sequences that the server remembers as open. The same limit applies to those that it
/// remembers as started, and to those that it remembers as aborted.
pub(super) const MAX_REMEMBERED: usize = 1 << 18;

/// The sequences that have started at each model's gates, and have not ended there.
#[derive(Default)]
pub(super) struct OpenSequences {
    by_model: HashMap<Name, LruCache<SequenceKey, OpenSequence>>,
    /// The number of sequences of all models together.
    count: usize,
}

struct OpenSequence {
    /// The time of the latest step, or `None` if that step was lost. A sequence with a lost step
    /// counts as less recently used than all the others of its model.
    last_step: Option<Instant>,
    /// The serial number of the turn that last started the sequence.
    start_serial: u64,
}

impl OpenSequences {
    pub fn contains(&self, model: &str, sequence: &SequenceKey) -> bool {
        self.start_serial(model, sequence).is_some()
    }

    /// Returns the time of the latest step of any of a model's open sequences.
    pub fn last_step(&self, model: &str) -> Option<Instant> {
        let (_, most_recent) = self.by_model.get(model)?.peek_mru()?;
        most_recent.last_step
    }

    /// Notes a step. `start_serial` is the serial number of the step's turn if the step is a start.
    /// Any other step is ignored unless its sequence is open.
    pub fn note_step(&mut self, model: &Name, sequence: &SequenceKey, start_serial: Option<u64>) {
        // `None` is less than any number, so this is the later of the two starts, if there is any.
        let latest_start = start_serial.max(self.start_serial(model, sequence));
        let Some(start_serial) = latest_start else { return };
        let open = OpenSequence { last_step: Some(Instant::now()), start_serial };
        let sequences = self.by_model.entry(model.clone()).or_insert_with(LruCache::unbounded);
        if sequences.put(sequence.clone(), open).is_none() {
            self.count += 1;
        }
        if self.count > MAX_REMEMBERED {
            // The model with the most sequences loses one, so that a model whose callers never end
            // their sequences does not push out those of other models.
            let largest = self.by_model.values_mut().max_by_key(|sequences| sequences.len());
            if largest.and_then(LruCache::pop_lru).is_some() {
                self.count -= 1;
            }
        }
    }

    /// Notes that the step whose turn had this serial number was lost. The sequence then counts as
    /// over until it has another step. Nothing changes if the sequence has started again since that
    /// turn.
    pub fn note_loss(&mut self, model: &str, sequence: &SequenceKey, serial: u64) {
        let Some(sequences) = self.by_model.get_mut(model) else { return };
        if let Some(open) = sequences.peek_mut(sequence)
            && open.start_serial <= serial
        {
            open.last_step = None;
            sequences.demote(sequence);
        }
    }

    pub fn note_end(&mut self, model: &str, sequence: &SequenceKey) {
        let Some(sequences) = self.by_model.get_mut(model) else { return };
        if sequences.pop(sequence).is_some() {
            self.count -= 1;
        }
        if sequences.is_empty() {
            self.by_model.remove(model);
        }
    }

    fn start_serial(&self, model: &str, sequence: &SequenceKey) -> Option<u64> {
        Some(self.by_model.get(model)?.peek(sequence)?.start_serial)
    }
}
