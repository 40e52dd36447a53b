//! Detects a model that does not answer the requests that gateways give it, as far as that shows
//! from outside the model.
//!
//! Nothing here can tell a stuck model from a slow one, so nothing here ends a request. Gateways
//! are only told, and then prefer other workers.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_core::{Model, statistics::Failure};
use parking_lot::Mutex;

/// After this many stall timeouts with no request, a silent model gets a fresh start.
const FORGET_FACTOR: u32 = 5;
/// How long after a request was abandoned a remote model is probed with another request. The delay
/// doubles with each probe.
const FIRST_PROBE_DELAY: Duration = Duration::from_secs(2);

/// Tracks whether one model answers its requests.
#[derive(Default)]
pub struct StallDetector(Mutex<DetectorState>);

/// What gateways are told of a model's health.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StallStatus {
    /// The number of requests whose callers left without an answer since the model last answered
    /// any. The model may still be running them.
    pub abandoned: u64,
    /// Requests are waiting or still running, and the model has answered none for the stall
    /// timeout.
    pub is_stalled: bool,
}

/// A request that has had no response. Dropping it counts the request as abandoned.
pub struct UnansweredRequest {
    detector: Arc<StallDetector>,
    serial: u64,
}

#[derive(Default)]
struct DetectorState {
    /// The serial numbers of the requests that have had no response.
    waiting: BTreeSet<u64>,
    next_serial: u64,
    status: StallStatus,
    /// The time since which the model has owed an answer.
    silent_since: Option<Instant>,
    /// The last check at which a request was waiting, or the model owed nothing.
    last_waited: Option<Instant>,
    /// The model's own [`ModelActivity::finished`] at the last check.
    finished: u64,
    /// For each part that may still be stuck on an abandoned request, its count of finished work
    /// when the request was abandoned. The next check after an abandonment fills the list.
    suspects: Vec<Option<u64>>,
    /// While this is set, gateways are told of no abandoned requests, so that they send another.
    /// That request is the probe.
    wants_probe: bool,
    probes: u32,
    /// Whether a probe has begun since the last check.
    has_begun_probe: bool,
    /// Whether the model has streamed a response since the last check.
    has_streamed: bool,
    /// While the model is stalled, the requests from this serial number on are in a queue.
    first_queued: Option<u64>,
}

/// What a check sees of one of a model's parts: the model itself, or a model that it runs or may
/// call.
#[derive(Clone, Copy)]
pub struct ModelActivity {
    /// A count that rises whenever the part finishes anything, for any caller. Refusals,
    /// cancellations and cache hits leave it alone, since a stuck model has those too.
    finished: u64,
    is_busy: bool,
    /// A remote model is not busy once its caller has left, even if the other server is stuck.
    is_remote: bool,
}

impl ModelActivity {
    pub fn of(model: &Model) -> Self {
        let totals = model.statistics().totals();
        let failures = totals.failures[Failure::Backend as usize];
        Self {
            finished: totals.execution_count + totals.inference_count + failures,
            is_busy: model.statistics().is_busy(),
            is_remote: model.config().backend == "remote",
        }
    }
}

impl DetectorState {
    fn reported_status(&self) -> StallStatus {
        StallStatus {
            abandoned: if self.wants_probe { 0 } else { self.status.abandoned },
            ..self.status
        }
    }

    /// Returns whether each part has been idle or has finished something since the last request was
    /// abandoned. A sum of their work would not do, since a part that works would hide one that is
    /// stuck.
    fn has_recovered(&mut self, parts: &[ModelActivity]) -> bool {
        if self.status.abandoned == 0 {
            return false;
        }
        if self.suspects.is_empty() {
            self.suspects.extend(parts.iter().map(|part| Some(part.finished)));
        }
        for (suspect, part) in self.suspects.iter_mut().zip(parts) {
            let may_be_stuck = part.is_busy || part.is_remote;
            if *suspect != Some(part.finished) || !may_be_stuck {
                *suspect = None;
            }
        }
        self.suspects.iter().all(Option::is_none)
    }
}

impl StallDetector {
    /// Starts to track a request that has been submitted to the model.
    pub fn track(self: &Arc<Self>) -> UnansweredRequest {
        let mut state = self.0.lock();
        let serial = state.next_serial;
        state.next_serial += 1;
        state.waiting.insert(serial);
        if std::mem::take(&mut state.wants_probe) {
            state.probes += 1;
            state.has_begun_probe = true;
        }
        UnansweredRequest { detector: Arc::clone(self), serial }
    }

    /// Notes that the model has sent a response that is not a request's last, which no statistic
    /// counts.
    pub fn note_streamed(&self) {
        self.0.lock().has_streamed = true;
    }

    pub fn status(&self) -> StallStatus {
        self.0.lock().reported_status()
    }

    /// Returns whether the model owes no answer, so that there is no need to [`Self::check`] it.
    pub fn is_idle(&self) -> bool {
        let state = self.0.lock();
        state.waiting.is_empty()
            && state.status == StallStatus::default()
            && state.silent_since.is_none()
    }

    /// Updates the status, and returns whether it has changed. This is called several times a
    /// second. The model itself is the first of its `parts`, and `queued` is how many requests have
    /// not started.
    pub fn check(
        &self,
        now: Instant,
        parts: &[ModelActivity],
        queued: u64,
        stall_timeout: Duration,
    ) -> bool {
        let state = &mut *self.0.lock();
        let before = state.reported_status();
        let finished = parts[0].finished;
        let is_waited_for = !state.waiting.is_empty();
        if is_waited_for || state.silent_since.is_none() {
            state.last_waited = Some(now);
        }
        let is_forgotten =
            state.last_waited.is_some_and(|last| now - last > stall_timeout * FORGET_FACTOR);
        let has_answered = std::mem::take(&mut state.has_streamed) || finished != state.finished;
        state.finished = finished;
        if has_answered || is_forgotten || state.has_recovered(parts) {
            state.suspects.clear();
            state.probes = 0;
            state.status.abandoned = 0;
            state.silent_since = None;
        }

        let owes_answer = is_waited_for || state.status.abandoned > 0;
        state.silent_since = owes_answer.then(|| state.silent_since.unwrap_or(now));
        let mut suspects = parts.iter().zip(&state.suspects);
        let is_stuck_here = suspects.any(|(part, finished)| finished.is_some() && !part.is_remote);
        state.status.is_stalled = (is_waited_for || is_stuck_here)
            && state.silent_since.is_some_and(|since| now - since > stall_timeout);
        // A queue is served from its oldest request on.
        let queued = if state.status.is_stalled { queued as usize } else { 0 };
        state.first_queued = state.waiting.iter().rev().take(queued).min().copied();

        // Only a request can show that another server has recovered. Probes stop at the stall
        // timeout: by then so few requests have come that the other workers do not need this one.
        let delay = FIRST_PROBE_DELAY * (1 << state.probes.min(16));
        state.wants_probe = state.status.abandoned > 0
            && !is_stuck_here
            && state.last_waited.is_some_and(|last| now - last > delay)
            && state.silent_since.is_some_and(|since| now - since < stall_timeout);
        std::mem::take(&mut state.has_begun_probe) || state.reported_status() != before
    }
}

impl UnansweredRequest {
    /// Returns whether the request is in the queue of a stalled model, so that it loses nothing by
    /// moving.
    pub fn is_held_up(&self) -> bool {
        self.detector.0.lock().first_queued.is_some_and(|first| self.serial >= first)
    }

    /// Notes that the request has had a response, or has ended.
    pub fn mark_answered(self) {
        self.detector.0.lock().waiting.remove(&self.serial);
    }
}

impl Drop for UnansweredRequest {
    fn drop(&mut self) {
        let mut state = self.detector.0.lock();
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

    const IDLE: ModelActivity = ModelActivity { finished: 0, is_busy: false, is_remote: false };

    fn busy(finished: u64) -> ModelActivity {
        ModelActivity { finished, is_busy: true, is_remote: false }
    }

    #[test]
    fn a_step_that_works_does_not_hide_one_that_is_stuck() {
        let detector = Arc::<StallDetector>::default();
        let check = |first, second| {
            detector.check(Instant::now(), &[IDLE, first, second], 0, TIMEOUT);
            detector.status().abandoned
        };
        drop(detector.track());
        assert_eq!([check(busy(0), busy(0)), check(busy(1), busy(0))], [1, 1]);
        assert_eq!(check(busy(1), IDLE), 0);
    }

    #[test]
    fn a_remote_model_is_tried_ever_less_often_until_the_stall_timeout() {
        let detector = Arc::<StallDetector>::default();
        let start = Instant::now();
        let check = |seconds| {
            let remote = ModelActivity { is_remote: true, ..IDLE };
            detector.check(start + Duration::from_secs(seconds), &[remote], 0, TIMEOUT);
            detector.status().abandoned
        };
        drop(detector.track());
        assert_eq!([0, 2, 3].map(check), [1, 1, 0]);
        let probe = detector.track();
        assert_eq!([detector.status().abandoned, check(4)], [1, 1]);
        drop(probe);
        assert_eq!([8, 9, 130].map(check), [2, 0, 2]);
    }

    #[test]
    fn a_silent_model_stalls_recovers_and_is_forgiven() {
        let detector = Arc::<StallDetector>::default();
        let start = Instant::now();
        let check = |seconds, finished, queued| {
            detector.check(
                start + Duration::from_secs(seconds),
                &[busy(finished)],
                queued,
                TIMEOUT,
            );
            let status = detector.status();
            (status.abandoned, status.is_stalled)
        };
        let running = detector.track();
        let queued = detector.track();
        assert_eq!([check(0, 0, 1), check(120, 0, 1)], [(0, false); 2]);
        assert!(!queued.is_held_up());
        assert_eq!(check(121, 0, 1), (0, true));
        assert_eq!([running.is_held_up(), queued.is_held_up()], [false, true]);

        running.mark_answered();
        assert_eq!(check(122, 1, 0), (0, false), "it was only slow");
        drop(queued);
        assert_eq!(check(500, 1, 0), (1, true), "it is busy still");
        let next = detector.track();
        assert_eq!(check(501, 1, 1), (1, true), "its silence has gone on meanwhile");
        drop(next);
        assert_eq!([check(1101, 1, 0), check(1102, 1, 0)], [(2, true), (0, false)]);
        assert!(detector.is_idle());
    }
}
