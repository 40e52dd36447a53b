//! Tracks the sequences that gateways have open on this worker.
//!
//! A gateway that has lost its connection may have failed some of their steps, and could not say
//! so. Its sequences are therefore aborted when it connects again.

use std::sync::Arc;

use despina_core::{Model, Models, Name, Request, Sequence, SequenceKey, sequence::Statefulness};
use lru::LruCache;
use parking_lot::Mutex;

/// Beyond this many open sequences, the one that has been quiet for longest is aborted.
const MAX_SEQUENCES: usize = 1 << 18;

/// A sequence of one version of one model.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct ModelSequence {
    pub model: Name,
    pub version: u64,
    pub sequence: SequenceKey,
}

/// The open sequences of all of a worker's stateful models.
pub struct GatewaySequences {
    models: Arc<Models>,
    /// The id of the gateway that sent each sequence's latest step.
    open: Mutex<LruCache<ModelSequence, u64>>,
    max_open: usize,
}

impl GatewaySequences {
    pub fn new(models: Arc<Models>) -> Self {
        Self { models, open: Mutex::new(LruCache::unbounded()), max_open: MAX_SEQUENCES }
    }

    /// Records a request from a gateway, if it is a step of a stateful model's sequence.
    pub fn note_step(&self, gateway: u64, model: &Model, request: &Request) {
        let sequence = SequenceKey::of(request);
        let Some(sequence) = sequence.filter(|_| model.statefulness() > Statefulness::Stateless)
        else {
            return;
        };
        let key = ModelSequence { model: model.name().clone(), version: model.version(), sequence };
        let mut open = self.open.lock();
        if Sequence::read(&request.parameters).is_ok_and(|step| step.ends) {
            open.pop(&key);
        } else {
            open.put(key, gateway);
        }
        let oldest = if open.len() > self.max_open { open.pop_lru() } else { None };
        drop(open);
        if let Some((key, _)) = oldest {
            self.abort(&key);
        }
    }

    pub fn abort(&self, key: &ModelSequence) {
        self.open.lock().pop(key);
        self.models.abort_sequence(&key.model, Some(key.version), &key.sequence);
    }

    /// Aborts each sequence whose latest step came from this gateway.
    pub fn abort_all_of(&self, gateway: u64) {
        let open = self.open.lock();
        let of_gateway = open.iter().filter(|(_, sender)| **sender == gateway);
        let keys: Vec<_> = of_gateway.map(|(key, _)| key.clone()).collect();
        drop(open);
        for key in &keys {
            self.abort(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use despina_core::{
        SequenceId, TensorInterface,
        backend::{Job, Scheduler, StartedModel},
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
        let start = |_| StartedModel { engine: String::new(), scheduler, text: None };
        let model = Arc::new(Model::proxy(interface, 1, true, Arc::default(), start).unwrap());
        let models = Arc::<Models>::default();
        models.set_proxy_models("m", vec![Arc::clone(&model)], Error::unavailable("has gone"));
        let sequences = GatewaySequences { max_open: 2, ..GatewaySequences::new(models) };
        for id in [1, 2, 1, 3] {
            let mut request = Request::default();
            let step = Sequence { id: Some(SequenceId::Number(id)), starts: false, ends: false };
            step.write(&mut request.parameters);
            sequences.note_step(7, &model, &request);
        }
        assert_eq!(*ended.lock(), [SequenceId::Number(2)]);
    }
}
