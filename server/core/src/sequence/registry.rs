//! What a server's gates remember about sequences and models, apart from the steps that wait.
//!
//! Most of it serves a gate that cannot tell the model behind it to end a sequence. Such a gate
//! must itself refuse the steps that follow a missed one. It does so only where there may be state,
//! because a caller may give a stateless model a `sequence_id` too, and one failure there harms no
//! later request.

use std::collections::{HashMap, HashSet};

use lru::LruCache;

use super::{
    open::{MAX_REMEMBERED, OpenSequences},
    parameters::SequenceKey,
};
use crate::Name;

/// The name of a model, and a sequence at that model.
type ModelSequence = (Name, SequenceKey);

/// The records of all of a server's gates. Each is kept under the name of a model.
pub(super) struct SequenceRegistry {
    /// The sequences that have missed a step, and that their model must refuse until they start
    /// again.
    aborted: LruCache<ModelSequence, ()>,
    /// The sequences that a caller has started and not ended, at models that are not known to be
    /// stateful.
    started: LruCache<ModelSequence, ()>,
    /// The sequences that may go on while the server stops.
    pub open: OpenSequences,
    /// How many steps of each sequence are on their way to the model that holds its state.
    steps_in_transit: HashMap<ModelSequence, usize>,
    /// The models that have turned out to pass their steps on to a stateful model.
    pub stateful_models: HashSet<Name>,
    /// The models that have passed a step on under another sequence's id.
    pub id_changing_models: HashSet<Name>,
}

impl SequenceRegistry {
    pub fn new() -> Self {
        // A bounded `LruCache` would allocate its whole table at once, so `insert_bounded` keeps
        // the limit.
        Self {
            aborted: LruCache::unbounded(),
            started: LruCache::unbounded(),
            open: OpenSequences::default(),
            steps_in_transit: HashMap::new(),
            stateful_models: HashSet::new(),
            id_changing_models: HashSet::new(),
        }
    }

    /// Notes that a caller has started a sequence, which suggests that something keeps state for
    /// it.
    pub fn note_start(&mut self, model: &Name, sequence: &SequenceKey) {
        if !self.stateful_models.contains(model) {
            insert_bounded(&mut self.started, key(model, sequence));
        }
    }

    /// Notes that a caller has ended a sequence in the usual way.
    pub fn note_end(&mut self, model: &Name, sequence: &SequenceKey) {
        self.started.pop(&key(model, sequence));
        self.open.note_end(model, sequence);
    }

    /// Notes that a sequence has missed a step. It counts as aborted if there may be state for it.
    pub fn note_abort(&mut self, model: &Name, sequence: &SequenceKey) {
        let key = key(model, sequence);
        if self.stateful_models.contains(model) || self.started.contains(&key) {
            insert_bounded(&mut self.aborted, key);
        }
        self.open.note_end(model, sequence);
    }

    pub fn forget_abort(&mut self, model: &Name, sequence: &SequenceKey) {
        self.aborted.pop(&key(model, sequence));
    }

    /// Returns whether the sequence counts as aborted. Asking makes the record recently used.
    pub fn is_aborted(&mut self, model: &Name, sequence: &SequenceKey) -> bool {
        self.aborted.get(&key(model, sequence)).is_some()
    }

    pub fn begin_transit(&mut self, model: &Name, sequence: &SequenceKey) {
        *self.steps_in_transit.entry(key(model, sequence)).or_default() += 1;
    }

    pub fn end_transit(&mut self, model: &Name, sequence: &SequenceKey) {
        let key = key(model, sequence);
        match self.steps_in_transit.get_mut(&key) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                self.steps_in_transit.remove(&key);
            }
        }
    }

    pub fn is_in_transit(&self, model: &Name, sequence: &SequenceKey) -> bool {
        self.steps_in_transit.contains_key(&key(model, sequence))
    }

    #[cfg(test)]
    pub fn started_count(&self) -> usize {
        self.started.len()
    }
}

fn key(model: &Name, sequence: &SequenceKey) -> ModelSequence {
    (model.clone(), sequence.clone())
}

fn insert_bounded(sequences: &mut LruCache<ModelSequence, ()>, key: ModelSequence) {
    sequences.put(key, ());
    if sequences.len() > MAX_REMEMBERED {
        sequences.pop_lru();
    }
}
