//! The trait through which a running model takes requests, and reports on itself.

use std::any::Any;

use super::Job;
use crate::{
    metrics::Metric,
    resume::Resumable,
    sequence::{SequenceKey, Statefulness},
};

/// Queues and runs the requests of one version of a model.
///
/// Dropping a scheduler must not block. It finishes the jobs that it has, and then frees the model.
pub trait Scheduler: Any + Send + Sync {
    /// Takes a job. This does not wait, and keeps the order of calls.
    fn submit(&self, job: Job);

    /// Stops waiting for batches to fill, because no more work is coming.
    fn stop_delaying(&self);

    /// Returns the backend's own metrics, besides those that every model has.
    fn metrics(&self) -> Vec<Metric> {
        Vec::new()
    }

    fn health(&self) -> Health {
        Health::Ready
    }

    /// Returns whether the model is keeping state for callers between their requests. A stopping server
    /// waits until no model is, and meanwhile takes the later steps of sequences that have begun.
    fn has_open_sequences(&self) -> bool {
        false
    }

    /// Returns whether a sequence is open and has no slot, or `None` if the scheduler cannot tell.
    fn waits_for_slot(&self, _sequence: &SequenceKey) -> Option<bool> {
        None
    }

    fn statefulness(&self) -> Statefulness {
        Statefulness::Stateless
    }

    /// Ends a sequence, one of whose steps was lost on its way here. The steps that were submitted before
    /// it still run, and later ones are refused until the sequence starts again.
    fn abort_sequence(&self, _sequence: &SequenceKey) {}

    /// Returns the means to move the model's generations between workers, if it has them.
    fn resumable(&self) -> Option<&dyn Resumable> {
        None
    }

    /// Returns whether the model's code or config names another model, as one that it may call.
    fn names_model(&self, _name: &str) -> bool {
        false
    }

    /// Returns whether the model's requests may look up other models, which a stopping server then keeps
    /// loaded for them.
    fn may_call_models(&self) -> bool {
        false
    }
}

/// Whether a loaded model can serve, and if not, why. The variants are ordered from best to worst.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Ready,
    /// The model reports that it is not ready, but some of its instances still serve.
    Degraded(String),
    /// No instance serves.
    Down(String),
}

impl Health {
    pub fn is_down(&self) -> bool {
        matches!(self, Self::Down(_))
    }

    /// Returns why the model is not ready, or `None` if it is ready.
    pub fn problem(self) -> Option<String> {
        match self {
            Self::Ready => None,
            Self::Degraded(reason) | Self::Down(reason) => Some(reason),
        }
    }

    /// Puts the model's name in front of the reason, for a report about something that contains it.
    pub fn about(mut self, model: &str) -> Self {
        if let Self::Degraded(reason) | Self::Down(reason) = &mut self {
            *reason = format!("model '{model}' is not ready: {reason}");
        }
        self
    }
}
