//! The sequences that gateways have open on this worker.
//!
//! A gateway that has lost its connection may have failed some of their steps, and could not say so.
//! They therefore end when it connects again.

use std::sync::Arc;

use despina_core::{Model, Models, Name, Request, Sequence, SequenceKey, sequence::Statefulness};
use lru::LruCache;
use parking_lot::Mutex;

/// Beyond this, the one that has been quiet for longest ends.
const MAX_SEQUENCES: usize = 1 << 18;

/// With its model's name and version.
type Key = (Name, u64, SequenceKey);

pub struct Sequences {
    models: Arc<Models>,
    /// Each with the gateway that sent its latest step.
    open: Mutex<LruCache<Key, u64>>,
}

impl Sequences {
    pub fn new(models: Arc<Models>) -> Self {
        Self { models, open: Mutex::new(LruCache::unbounded()) }
    }

    pub fn note(&self, gateway: u64, model: &Model, request: &Request) {
        let sequence = SequenceKey::of(request);
        let Some(sequence) = sequence.filter(|_| model.statefulness() > Statefulness::Stateless)
        else {
            return;
        };
        let key = (model.name().clone(), model.version(), sequence);
        let mut open = self.open.lock();
        match Sequence::read(&request.parameters).is_ok_and(|it| it.ends) {
            true => open.pop(&key),
            false => open.put(key, gateway),
        };
        let oldest = (open.len() > MAX_SEQUENCES).then(|| open.pop_lru()).flatten();
        drop(open);
        oldest.into_iter().for_each(|(key, _)| self.abort(&key));
    }

    pub fn abort(&self, key @ (name, version, sequence): &Key) {
        self.open.lock().pop(key);
        self.models.abort_sequence(name, Some(*version), sequence);
    }

    pub fn abort_all_of(&self, gateway: u64) {
        let open = self.open.lock();
        let own = Vec::from_iter(open.iter().filter(|it| *it.1 == gateway).map(|it| it.0.clone()));
        drop(open);
        own.iter().for_each(|key| self.abort(key));
    }
}
