//! Whether a model answers the requests that gateways give it, as far as that shows from outside.
//!
//! Nothing here can tell a stuck model from a slow one, so nothing here ends a request. Gateways are
//! only told, and then prefer other workers.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_core::statistics::{Failure, Statistics};
use parking_lot::Mutex;

/// After this many stall timeouts with no request, a silent model gets a fresh start.
const FORGET_FACTOR: u32 = 5;

/// One model's.
#[derive(Default)]
pub struct Progress(Mutex<State>);

/// What gateways are told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status {
    /// The requests whose callers have left unanswered since the model last answered any. It may
    /// still be running them.
    pub abandoned: u64,
    /// Requests are waiting, and the model has answered none for the stall timeout.
    pub is_stalled: bool,
}

/// A request that has had no response. Dropping it counts the request as abandoned.
pub struct Unanswered {
    progress: Arc<Progress>,
    serial: u64,
}

#[derive(Default)]
struct State {
    /// The serial numbers of the requests that have had no response.
    waiting: BTreeSet<u64>,
    next_serial: u64,
    status: Status,
    /// Since when the model has owed an answer.
    silent_since: Option<Instant>,
    last_waited: Option<Instant>,
    /// The model's work so far, by [`work_done`].
    work: u64,
    has_streamed: bool,
    /// While the model is stalled, the requests from this serial number on are in a queue.
    first_queued: Option<u64>,
}

/// A count that rises whenever the model finishes anything, for any caller. Refusals, cancellations
/// and cache hits leave it alone, since a stuck model has those too.
pub fn work_done(statistics: &Statistics) -> u64 {
    let totals = statistics.totals();
    totals.execution_count + totals.inference_count + totals.failures[Failure::Backend as usize]
}

impl Progress {
    pub fn begin(self: &Arc<Self>) -> Unanswered {
        let mut state = self.0.lock();
        let serial = state.next_serial;
        state.next_serial += 1;
        state.waiting.insert(serial);
        Unanswered { progress: Arc::clone(self), serial }
    }

    /// The model has sent a response that is not a request's last, which no statistic counts.
    pub fn note_streamed(&self) {
        self.0.lock().has_streamed = true;
    }

    pub fn status(&self) -> Status {
        self.0.lock().status
    }

    /// Whether the model owes nothing, so that there is no need to [`Self::review`] it.
    pub fn is_settled(&self) -> bool {
        let state = self.0.lock();
        state.waiting.is_empty()
            && state.status == Status::default()
            && state.silent_since.is_none()
    }

    /// Called several times a second. `queued` is how many requests have not started. Gives whether
    /// the status has changed.
    pub fn review(&self, now: Instant, work: u64, queued: u64, stall_timeout: Duration) -> bool {
        let state = &mut *self.0.lock();
        let before = state.status;
        let is_waited_for = !state.waiting.is_empty();
        if is_waited_for || state.silent_since.is_none() {
            state.last_waited = Some(now);
        }
        let is_forgotten =
            state.last_waited.is_some_and(|last| now - last > stall_timeout * FORGET_FACTOR);
        let has_answered = std::mem::take(&mut state.has_streamed) || work != state.work;
        state.work = work;
        if has_answered || is_forgotten {
            state.status.abandoned = 0;
            state.silent_since = None;
        }
        let owes = is_waited_for || state.status.abandoned > 0;
        state.silent_since = owes.then(|| state.silent_since.unwrap_or(now));
        state.status.is_stalled =
            is_waited_for && state.silent_since.is_some_and(|since| now - since > stall_timeout);
        // A queue is served from its oldest request on.
        let queued = if state.status.is_stalled { queued as usize } else { 0 };
        state.first_queued = state.waiting.iter().rev().take(queued).min().copied();
        state.status != before
    }
}

impl Unanswered {
    /// Whether the request is in the queue of a stalled model, so that it loses nothing by moving.
    pub fn is_held_up(&self) -> bool {
        self.progress.0.lock().first_queued.is_some_and(|first| self.serial >= first)
    }

    /// The request has had a response, or has ended.
    pub fn settle(self) {
        self.progress.0.lock().waiting.remove(&self.serial);
    }
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        let mut state = self.progress.0.lock();
        state.status.abandoned += u64::from(state.waiting.remove(&self.serial));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(120);

    #[test]
    fn a_silent_model_stalls_recovers_and_is_forgiven() {
        let progress = Arc::<Progress>::default();
        let start = Instant::now();
        let review = |seconds, work, queued| {
            progress.review(start + Duration::from_secs(seconds), work, queued, TIMEOUT);
            let status = progress.status();
            (status.abandoned, status.is_stalled)
        };
        let running = progress.begin();
        let queued = progress.begin();
        assert_eq!([review(0, 0, 1), review(120, 0, 1)], [(0, false); 2]);
        assert!(!queued.is_held_up());
        assert_eq!(review(121, 0, 1), (0, true));
        assert_eq!([running.is_held_up(), queued.is_held_up()], [false, true]);

        running.settle();
        assert_eq!(review(122, 1, 0), (0, false), "it was only slow");
        drop(queued);
        assert_eq!(review(500, 1, 0), (1, false));
        let next = progress.begin();
        assert_eq!(review(501, 1, 1), (1, true), "its silence has gone on meanwhile");
        drop(next);
        assert_eq!([review(1101, 1, 0), review(1102, 1, 0)], [(2, false), (0, false)]);
        assert!(progress.is_settled());
    }
}
