//! Decides whether a request is sent to another worker, waits for one, or fails.
//!
//! The policy has no lock, socket or clock. The dispatcher tells it what happened, and carries out
//! its decisions.

#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use despina_core::Response;
use despina_tensor::{Error, Result};

/// How long a request waits while no worker accepts it.
const WORKER_WAIT_TIMEOUT: Duration = Duration::from_secs(30);
/// The most workers that may die under a request that makes no progress, since the request may be
/// what kills them.
const MAX_LOST_WORKERS: usize = 6;

/// The retry state of one request.
pub struct RetryPolicy {
    position: SequencePosition,
    /// Whether the request waits when no worker is left to try. It does once a worker has accepted
    /// it or has been lost. A new request that every worker refuses fails at once.
    may_wait: bool,
    may_disaggregate: bool,
    /// The error to report if no other worker takes the request.
    last_error: Option<Error>,
    /// When the request began to wait, if no worker has accepted it since.
    waiting_since: Option<Instant>,
    /// The number of streams that have broken since the last response.
    lost_workers: usize,
}

/// Where a request stands in a sequence for which its model may keep state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequencePosition {
    /// The request is in no such sequence.
    Outside,
    /// The request starts a sequence, so any worker can take it.
    Start,
    /// The request relies on earlier steps. Only the worker that has its sequence can take it, and
    /// only once.
    Bound,
}

/// How a call to a worker ended, other than with an error of the request itself.
pub enum CallOutcome {
    /// The request is complete. This holds its last response, if that has not been sent.
    Finished(Option<Response>),
    /// The worker ended a generation that is not complete, as a prefill worker does.
    Prefilled,
    /// The worker is reachable, but its queue is full or stalled, or it is stopping.
    Refused(Error),
    /// The worker could not be reached, or its stream broke.
    Lost(Error),
    /// The worker does not have the request's sequence.
    SequenceNotFound(Error),
}

/// What was true of a request when an attempt ended. An attempt is one call to a worker, or a call
/// to a prefill worker followed by one to a decode worker.
#[derive(Clone, Copy, Default)]
pub struct AttemptFacts {
    /// The outcome is a prefill worker's.
    pub ended_in_prefill: bool,
    /// The caller pinned the request to the worker that was chosen to answer it.
    pub was_on_pinned_worker: bool,
    /// Later steps of the request's sequence may have gone ahead of it.
    pub has_passed_gate: bool,
    /// The caller has had a response that another worker could not continue from.
    pub has_streamed_tensors: bool,
}

/// What the dispatcher is to do after an attempt.
pub enum RetryDecision {
    /// End the request, with this last response if there is one.
    Finish(Option<Response>),
    /// Choose among the workers that have not been tried.
    Retry,
    Fail(Error),
    /// Fail, and forget which worker has the request's sequence, since that has proved wrong.
    FailAndForgetWorker(Error),
}

impl RetryPolicy {
    pub fn new(position: SequencePosition) -> Self {
        Self {
            position,
            may_wait: false,
            may_disaggregate: true,
            last_error: None,
            waiting_since: None,
            lost_workers: 0,
        }
    }

    /// Returns whether the next attempt may send the prompt to a prefill worker.
    pub fn may_disaggregate(&self) -> bool {
        self.may_disaggregate
    }

    /// Notes that a worker has accepted the request.
    pub fn note_accepted(&mut self) {
        self.may_wait = true;
        self.waiting_since = None;
    }

    /// Notes that a worker has sent a response, so the request is making progress.
    pub fn note_response(&mut self) {
        self.lost_workers = 0;
    }

    /// Notes that a worker's stream broke while the worker had the request.
    pub fn note_broken_stream(&mut self) {
        self.lost_workers += 1;
    }

    /// Decides what follows an attempt.
    pub fn after_attempt(&mut self, outcome: CallOutcome, facts: AttemptFacts) -> RetryDecision {
        match outcome {
            CallOutcome::Finished(last) => RetryDecision::Finish(last),
            CallOutcome::Prefilled => RetryDecision::Fail(Error::internal(
                "the worker ended its stream before each choice had finished",
            )),
            CallOutcome::Refused(error) => self.after_refusal(error, facts),
            CallOutcome::Lost(error) => self.after_loss(error, facts),
            CallOutcome::SequenceNotFound(error) if facts.has_passed_gate => {
                RetryDecision::FailAndForgetWorker(error)
            }
            CallOutcome::SequenceNotFound(error) => {
                self.last_error.get_or_insert(error);
                RetryDecision::Retry
            }
        }
    }

    fn after_refusal(&mut self, error: Error, facts: AttemptFacts) -> RetryDecision {
        if self.position == SequencePosition::Bound {
            let error = error.context("its worker refused it, which ends its sequence");
            return RetryDecision::Fail(error);
        }
        if facts.ended_in_prefill {
            // When the prefill workers are full, a decode worker may get to the prompt sooner.
            self.may_disaggregate = false;
        } else if facts.was_on_pinned_worker && !self.may_wait {
            return RetryDecision::Fail(error);
        }
        self.last_error = Some(error);
        RetryDecision::Retry
    }

    fn after_loss(&mut self, error: Error, facts: AttemptFacts) -> RetryDecision {
        // A step that may have run, or that later steps may have overtaken, is not sent again.
        if self.position == SequencePosition::Bound || facts.has_passed_gate {
            return RetryDecision::Fail(
                error.context("its worker was lost, which ends its sequence"),
            );
        }
        if facts.has_streamed_tensors {
            return RetryDecision::Fail(error.context("its worker was lost in mid-stream"));
        }
        if self.lost_workers >= MAX_LOST_WORKERS {
            return RetryDecision::Fail(error.context(format_args!(
                "{MAX_LOST_WORKERS} workers were lost while they had the request"
            )));
        }
        self.may_wait = true;
        self.last_error = Some(error);
        RetryDecision::Retry
    }

    /// Decides whether the request may wait, now that no worker is left to try. Returns the error
    /// that ends the request if it may not.
    pub fn check_may_wait(&mut self, are_workers_leaving: impl FnOnce() -> bool) -> Result<()> {
        // Only one worker can take a bound step, so there is no other to wait for.
        let must_report = !self.may_wait || self.position == SequencePosition::Bound;
        if must_report && let Some(error) = self.last_error.take() {
            return Err(error);
        }
        if self.may_wait {
            return Ok(());
        }
        if are_workers_leaving() {
            return Err(Error::unavailable("its workers are shutting down; try again later"));
        }
        if self.position != SequencePosition::Outside {
            // The steps behind this one would each wait as long again.
            return Err(Error::unavailable(
                "no worker has the model now, which ends the request's sequence",
            ));
        }
        Ok(())
    }

    /// Starts the wait for a worker, or fails if that wait has lasted too long.
    pub fn check_wait_timeout(&mut self, now: Instant) -> Result<()> {
        let waiting_since = *self.waiting_since.get_or_insert(now);
        if now - waiting_since <= WORKER_WAIT_TIMEOUT {
            return Ok(());
        }
        let reason = self.last_error.take().map(|error| format!(" ({error})")).unwrap_or_default();
        Err(Error::unavailable(format!(
            "no worker took the request in {WORKER_WAIT_TIMEOUT:?}{reason}; start one"
        )))
    }
}
