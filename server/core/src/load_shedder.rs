//! Learns how long a model's callers wait, from the runs that were wasted on them.
//!
//! Under overload, the oldest request in a queue is the one whose caller is about to give up. Taking
//! requests in order would then spend all of the model's time on answers that nobody reads. So once that
//! is seen to happen, and until the queue is empty, requests of about that age go behind the others. One
//! that has waited far longer has shown that its caller stays, and has its place again.

use std::{
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

/// Wasted runs in a row. Fewer may be chance.
const EVIDENCE: u64 = 3;
/// Of those who ask first, so many may queue for each that starts. That keeps the queue from emptying.
const PLACES_A_START: u64 = 2;
const MAX_PLACES: u64 = 256;
/// A shorter queue needs no places. Only a start makes them, so an empty one would never get any.
const SHORT_QUEUE: u64 = 16;

#[derive(Default)]
pub struct LoadShedder {
    wasted: AtomicU64,
    /// In nanoseconds. An end of 0 means that nothing is known.
    start: AtomicU64,
    end: AtomicU64,
    places: AtomicU64,
}

impl LoadShedder {
    /// The times in the queue after which a request is not worth starting before others.
    pub fn likely_abandoned(&self) -> Option<Range<Duration>> {
        let end = Some(self.end.load(Relaxed)).filter(|&end| end > 0)?;
        Some(Duration::from_nanos(self.start.load(Relaxed))..Duration::from_nanos(end))
    }

    /// Takes a place, if the model is overloaded.
    pub(crate) fn admits(&self, queued: u64) -> bool {
        let take = |places: u64| places.checked_sub(1);
        queued < SHORT_QUEUE
            || self.likely_abandoned().is_none()
            || self.places.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    pub(crate) fn note_started(&self) {
        if self.likely_abandoned().is_some() && self.places.load(Relaxed) < MAX_PLACES {
            self.places.fetch_add(PLACES_A_START, Relaxed);
        }
    }

    pub(crate) fn note_answered(&self) {
        self.wasted.store(0, Relaxed);
    }

    /// A caller has left while its request ran, which `waited` for that much of its `life`.
    pub(crate) fn note_wasted(&self, waited: Duration, life: Duration) {
        if waited < life / 4 || self.wasted.fetch_add(1, Relaxed) + 1 < EVIDENCE {
            return;
        }
        let start = self.likely_abandoned().map_or(waited / 2, |known| known.start.min(waited / 2));
        self.start.store(start.as_nanos() as u64, Relaxed);
        self.end.fetch_max(2 * life.as_nanos() as u64, Relaxed);
    }

    pub(crate) fn note_empty_queue(&self) {
        self.end.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn only_a_row_of_runs_that_were_wasted_after_a_wait_teaches_it() {
        let load_shedder = LoadShedder::default();
        let waste = |count, waited| {
            (0..count).for_each(|_| load_shedder.note_wasted(waited * MS, 100 * MS))
        };
        waste(9, 10);
        waste(2, 90);
        load_shedder.note_answered();
        waste(2, 90);
        assert_eq!(load_shedder.likely_abandoned(), None);
        waste(1, 90);
        assert_eq!(load_shedder.likely_abandoned(), Some(45 * MS..200 * MS));
        assert_eq!([0, 15, 16].map(|queued| load_shedder.admits(queued)), [true, true, false]);
        load_shedder.note_started();
        assert_eq!([16; 3].map(|queued| load_shedder.admits(queued)), [true, true, false]);
        load_shedder.note_empty_queue();
        assert_eq!((load_shedder.likely_abandoned(), load_shedder.admits(16)), (None, true));
    }
}
