//! A model as a client finds it on a server that is stopping.

use std::sync::Arc;

use despina_tensor::Error;

use crate::{
    Model, Sequence, SequenceKey,
    backend::{Job, Scheduler},
    config,
    sequence::SequenceLanes,
};

/// Returns the error with which a stopping server refuses work.
pub(crate) fn shutting_down() -> Error {
    Error::unavailable("the server is shutting down; send the request to another")
}

/// A scheduler that passes on the later steps of sequences that have begun, and refuses all other requests.
/// Calls from other models do not come through here, since their own requests have been accepted.
struct OpenSequencesOnly {
    model: Arc<Model>,
    lanes: Arc<SequenceLanes>,
}

impl Model {
    /// Returns a model that stands in front of this one, and takes only the steps of its open sequences.
    pub(crate) fn only_for_open_sequences(self: Arc<Self>, lanes: &Arc<SequenceLanes>) -> Self {
        let front = self.sharing_scheduler();
        let scheduler = Arc::new(OpenSequencesOnly { model: self, lanes: Arc::clone(lanes) });
        Self { scheduler, cache: None, ..front }
    }
}

impl Scheduler for OpenSequencesOnly {
    fn submit(&self, job: Job) {
        let Some(sequence) = SequenceKey::of(&job.request) else {
            return job.reply.finish(Err(shutting_down()));
        };
        let is_later_step = Sequence::read(&job.request.parameters).is_ok_and(|step| !step.starts);
        // The sequence batcher itself refuses a sequence that it does not have.
        let may_be_open = config::sequence_batching(self.model.config()).is_some()
            || self.lanes.is_open(self.model.name(), &sequence);
        if is_later_step && may_be_open {
            return self.model.scheduler.submit(job);
        }
        // The steps that follow a refused start must not join an older sequence of that id.
        self.abort_sequence(&sequence);
        job.reply.finish(Err(shutting_down()));
    }

    /// Does nothing, because the model behind this one was told when the server began to stop.
    fn stop_delaying(&self) {}

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.model.abort_sequence(sequence);
    }
}
