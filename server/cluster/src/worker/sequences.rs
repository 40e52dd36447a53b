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
    max_open: usize,
}

impl Sequences {
    pub fn new(models: Arc<Models>) -> Self {
        Self { models, open: Mutex::new(LruCache::unbounded()), max_open: MAX_SEQUENCES }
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
        let oldest = (open.len() > self.max_open).then(|| open.pop_lru()).flatten();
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

#[cfg(test)]
mod tests {
    use despina_core::{
        SequenceId, TensorInterface,
        backend::{Job, Scheduler, Started},
    };
    use despina_proto::ModelConfig;
    use despina_tensor::Error;

    use super::*;

    /// A stateful model that notes which sequences it is told to end.
    struct Recorder(Arc<Mutex<Vec<SequenceId>>>);

    impl Scheduler for Recorder {
        fn submit(&self, _: Job) {}

        fn stop_delaying(&self) {}

        fn statefulness(&self) -> Statefulness {
            Statefulness::Stateful
        }

        fn abort_sequence(&self, sequence: &SequenceKey) {
            self.0.lock().push(sequence.id.clone());
        }
    }

    // Exceeds the limit "Sequences that gateways have open on a worker".
    #[test]
    fn beyond_the_limit_the_sequence_that_has_been_quiet_longest_ends() {
        let ended = Arc::<Mutex<Vec<SequenceId>>>::default();
        let config = ModelConfig { name: "m".to_owned(), ..Default::default() };
        let interface = TensorInterface { config, labels: Vec::new(), takes_batch_of_one: false };
        let scheduler = Box::new(Recorder(Arc::clone(&ended)));
        let start = |_| Started { engine: String::new(), scheduler, text: None };
        let model = Arc::new(Model::proxy(interface, 1, true, Arc::default(), start).unwrap());
        let models = Arc::<Models>::default();
        models.install("m", vec![Arc::clone(&model)], Error::unavailable("has gone"));
        let sequences = Sequences { max_open: 2, ..Sequences::new(models) };
        for id in [1, 2, 1, 3] {
            let mut request = Request::default();
            let step = Sequence { id: Some(SequenceId::Number(id)), starts: false, ends: false };
            step.write(&mut request.parameters);
            sequences.note(7, &model, &request);
        }
        assert_eq!(*ended.lock(), [SequenceId::Number(2)]);
    }
}
