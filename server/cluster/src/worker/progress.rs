//! Whether a model answers the requests that gateways give it, as far as that shows from outside.
//!
//! Nothing here can tell a stuck model from a slow one, so nothing here ends a request. Gateways are
//! only told, and then prefer other workers.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_core::{Model, statistics::Failure};
use parking_lot::Mutex;

/// After this many stall timeouts with no request, a silent model gets a fresh start.
const FORGET_FACTOR: u32 = 5;
/// How long after its caller left a remote model is tried again. It doubles with each trial.
const FIRST_TRIAL_DELAY: Duration = Duration::from_secs(2);

/// One model's.
#[derive(Default)]
pub struct Progress(Mutex<State>);

/// What gateways are told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Status {
    /// The requests whose callers have left unanswered since the model last answered any. It may
    /// still be running them.
    pub abandoned: u64,
    /// Requests are waiting or still running, and the model has answered none for the stall timeout.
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
    /// The model's own [`Part::work`].
    work: u64,
    /// For each part that may still be stuck on an abandoned request, its work when that was
    /// abandoned. It is empty until the next review.
    suspects: Vec<Option<u64>>,
    /// Gateways are told of no abandoned requests until the next request comes.
    is_on_trial: bool,
    trials: u32,
    /// A trial has begun since the last review.
    has_begun_trial: bool,
    has_streamed: bool,
    /// While the model is stalled, the requests from this serial number on are in a queue.
    first_queued: Option<u64>,
}

/// What a review sees of the model, or of one that it runs or may call.
#[derive(Clone, Copy)]
pub struct Part {
    /// A count that rises whenever it finishes anything, for any caller. Refusals, cancellations and
    /// cache hits leave it alone, since a stuck model has those too.
    work: u64,
    is_busy: bool,
    /// It is not busy once its caller has left, even if the other server is stuck.
    is_remote: bool,
}

impl Part {
    pub fn of(model: &Model) -> Self {
        let totals = model.statistics().totals();
        let failures = totals.failures[Failure::Backend as usize];
        Self {
            work: totals.execution_count + totals.inference_count + failures,
            is_busy: model.statistics().is_busy(),
            is_remote: model.config().backend == "remote",
        }
    }
}

impl State {
    fn told(&self) -> Status {
        Status {
            abandoned: if self.is_on_trial { 0 } else { self.status.abandoned },
            ..self.status
        }
    }

    /// Whether each part has been idle or has finished something since the last request was abandoned.
    /// A sum of their work would not do, since a step that works would hide one that is stuck.
    fn has_got_over_abandoned(&mut self, parts: &[Part]) -> bool {
        if self.status.abandoned == 0 {
            return false;
        }
        if self.suspects.is_empty() {
            self.suspects.extend(parts.iter().map(|part| Some(part.work)));
        }
        for (suspect, part) in self.suspects.iter_mut().zip(parts) {
            suspect.take_if(|work| *work != part.work || !(part.is_busy || part.is_remote));
        }
        self.suspects.iter().all(Option::is_none)
    }
}

impl Progress {
    pub fn begin(self: &Arc<Self>) -> Unanswered {
        let mut state = self.0.lock();
        let serial = state.next_serial;
        state.next_serial += 1;
        state.waiting.insert(serial);
        if std::mem::take(&mut state.is_on_trial) {
            state.trials += 1;
            state.has_begun_trial = true;
        }
        Unanswered { progress: Arc::clone(self), serial }
    }

    /// The model has sent a response that is not a request's last, which no statistic counts.
    pub fn note_streamed(&self) {
        self.0.lock().has_streamed = true;
    }

    pub fn status(&self) -> Status {
        self.0.lock().told()
    }

    /// Whether the model owes nothing, so that there is no need to [`Self::review`] it.
    pub fn is_settled(&self) -> bool {
        let state = self.0.lock();
        state.waiting.is_empty()
            && state.status == Status::default()
            && state.silent_since.is_none()
    }

    /// Called several times a second. The model itself is the first of its `parts`, and `queued` is how
    /// many requests have not started. Gives whether the status has changed.
    pub fn review(
        &self,
        now: Instant,
        parts: &[Part],
        queued: u64,
        stall_timeout: Duration,
    ) -> bool {
        let state = &mut *self.0.lock();
        let before = state.told();
        let work = parts[0].work;
        let is_waited_for = !state.waiting.is_empty();
        if is_waited_for || state.silent_since.is_none() {
            state.last_waited = Some(now);
        }
        let is_forgotten =
            state.last_waited.is_some_and(|last| now - last > stall_timeout * FORGET_FACTOR);
        let has_answered = std::mem::take(&mut state.has_streamed) || work != state.work;
        state.work = work;
        if has_answered || is_forgotten || state.has_got_over_abandoned(parts) {
            state.suspects.clear();
            state.trials = 0;
            state.status.abandoned = 0;
            state.silent_since = None;
        }
        let owes = is_waited_for || state.status.abandoned > 0;
        state.silent_since = owes.then(|| state.silent_since.unwrap_or(now));
        let mut suspects = parts.iter().zip(&state.suspects);
        let is_stuck_here = suspects.any(|(part, work)| work.is_some() && !part.is_remote);
        state.status.is_stalled = (is_waited_for || is_stuck_here)
            && state.silent_since.is_some_and(|since| now - since > stall_timeout);
        // A queue is served from its oldest request on.
        let queued = if state.status.is_stalled { queued as usize } else { 0 };
        state.first_queued = state.waiting.iter().rev().take(queued).min().copied();
        // Only a request can show that another server is well. After the stall timeout, so few have
        // come that the other workers have no need of this one.
        let delay = FIRST_TRIAL_DELAY * (1 << state.trials.min(16));
        state.is_on_trial = state.status.abandoned > 0
            && !is_stuck_here
            && state.last_waited.is_some_and(|last| now - last > delay)
            && state.silent_since.is_some_and(|since| now - since < stall_timeout);
        std::mem::take(&mut state.has_begun_trial) || state.told() != before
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
        if state.waiting.remove(&self.serial) {
            state.status.abandoned += 1;
            state.suspects.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(120);

    const IDLE: Part = Part { work: 0, is_busy: false, is_remote: false };

    fn busy(work: u64) -> Part {
        Part { work, is_busy: true, is_remote: false }
    }

    #[test]
    fn a_step_that_works_does_not_hide_one_that_is_stuck() {
        let progress = Arc::<Progress>::default();
        let review = |first, second| {
            progress.review(Instant::now(), &[IDLE, first, second], 0, TIMEOUT);
            progress.status().abandoned
        };
        drop(progress.begin());
        assert_eq!([review(busy(0), busy(0)), review(busy(1), busy(0))], [1, 1]);
        assert_eq!(review(busy(1), IDLE), 0);
    }

    #[test]
    fn a_remote_model_is_tried_ever_less_often_until_the_stall_timeout() {
        let progress = Arc::<Progress>::default();
        let start = Instant::now();
        let review = |seconds| {
            let remote = Part { is_remote: true, ..IDLE };
            progress.review(start + Duration::from_secs(seconds), &[remote], 0, TIMEOUT);
            progress.status().abandoned
        };
        drop(progress.begin());
        assert_eq!([0, 2, 3].map(review), [1, 1, 0]);
        let trial = progress.begin();
        assert_eq!([progress.status().abandoned, review(4)], [1, 1]);
        drop(trial);
        assert_eq!([8, 9, 130].map(review), [2, 0, 2]);
    }

    #[test]
    fn a_silent_model_stalls_recovers_and_is_forgiven() {
        let progress = Arc::<Progress>::default();
        let start = Instant::now();
        let review = |seconds, work, queued| {
            progress.review(start + Duration::from_secs(seconds), &[busy(work)], queued, TIMEOUT);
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
        assert_eq!(review(500, 1, 0), (1, true), "it is busy still");
        let next = progress.begin();
        assert_eq!(review(501, 1, 1), (1, true), "its silence has gone on meanwhile");
        drop(next);
        assert_eq!([review(1101, 1, 0), review(1102, 1, 0)], [(2, true), (0, false)]);
        assert!(progress.is_settled());
    }
}
