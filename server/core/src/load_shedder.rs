//! Load shedding: learns how long a model's callers wait, from the runs that were wasted on them.
//!
//! Under overload, the oldest request in a queue is the one whose caller is about to give up. Taking
//! requests in order would then spend all of the model's time on answers that nobody reads. So once
//! that is seen to happen, and until the queue is empty, requests of about that age go behind the
//! others. A request that has waited far longer has shown that its caller stays, and is served in
//! order again.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// So many wasted runs in a row show overload. Fewer may be chance.
const MIN_WASTED_RUNS: u64 = 3;
/// Under overload, so many new requests are admitted for each that starts. Admitting more than one
/// keeps the queue from emptying.
const PERMITS_PER_START: u64 = 2;
const MAX_PERMITS: u64 = 256;
/// A shorter queue admits requests without permits. Only a start makes permits, so an empty queue
/// would never get any.
const SHORT_QUEUE: u64 = 16;

/// What one model has learnt of its callers' timeouts. It has no lock, since every request reads it.
#[derive(Default)]
pub struct LoadShedder {
    /// The number of runs in a row whose callers left before the answer.
    wasted_runs: AtomicU64,
    /// The range of [`Self::likely_abandoned`]. An end of 0 means that the model is not overloaded.
    start_nanos: AtomicU64,
    end_nanos: AtomicU64,
    permits: AtomicU64,
}

impl LoadShedder {
    /// Under overload, returns the range of waits after which a request should start behind others.
    pub fn likely_abandoned(&self) -> Option<Range<Duration>> {
        let end = self.end_nanos.load(Relaxed);
        if end == 0 {
            return None;
        }
        Some(Duration::from_nanos(self.start_nanos.load(Relaxed))..Duration::from_nanos(end))
    }

    /// Returns whether a new request should join a queue of this length. Under overload, that uses
    /// up a permit.
    pub(crate) fn admits(&self, queued: u64) -> bool {
        let take_one = |permits: u64| permits.checked_sub(1);
        queued < SHORT_QUEUE
            || self.likely_abandoned().is_none()
            || self.permits.fetch_update(Relaxed, Relaxed, take_one).is_ok()
    }

    pub(crate) fn note_started(&self) {
        if self.likely_abandoned().is_some() && self.permits.load(Relaxed) < MAX_PERMITS {
            self.permits.fetch_add(PERMITS_PER_START, Relaxed);
        }
    }

    pub(crate) fn note_answered(&self) {
        self.wasted_runs.store(0, Relaxed);
    }

    /// Notes that a caller left while its request ran. The request had been `queued` for a part of
    /// its whole `lifetime`.
    pub(crate) fn note_wasted(&self, queued: Duration, lifetime: Duration) {
        // A request that hardly waited was not given up because of the queue.
        if queued < lifetime / 4 {
            return;
        }
        let wasted_runs = self.wasted_runs.fetch_add(1, Relaxed) + 1;
        if wasted_runs < MIN_WASTED_RUNS {
            return;
        }
        let start = match self.likely_abandoned() {
            Some(known) => known.start.min(queued / 2),
            None => queued / 2,
        };
        self.start_nanos.store(start.as_nanos() as u64, Relaxed);
        self.end_nanos.fetch_max(2 * lifetime.as_nanos() as u64, Relaxed);
    }

    /// Ends the overload.
    pub(crate) fn note_empty_queue(&self) {
        self.end_nanos.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn only_a_row_of_runs_that_were_wasted_after_a_wait_shows_overload() {
        let shedder = LoadShedder::default();
        let waste = |count, queued_millis| {
            for _ in 0..count {
                shedder.note_wasted(queued_millis * MS, 100 * MS);
            }
        };
        waste(9, 10);
        waste(2, 90);
        shedder.note_answered();
        waste(2, 90);
        assert_eq!(shedder.likely_abandoned(), None);
        waste(1, 90);
        assert_eq!(shedder.likely_abandoned(), Some(45 * MS..200 * MS));
        assert_eq!([0, 15, 16].map(|queued| shedder.admits(queued)), [true, true, false]);
        shedder.note_started();
        assert_eq!([16; 3].map(|queued| shedder.admits(queued)), [true, true, false]);
        shedder.note_empty_queue();
        assert_eq!(shedder.likely_abandoned(), None);
        assert!(shedder.admits(16));
    }
}
