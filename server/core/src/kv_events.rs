//! What a language model tells its cluster without waiting for its engine: which pages of KV memory
//! it holds, and whether its steps still finish.

use std::{
    collections::{HashSet, VecDeque},
    num::NonZeroUsize,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A reader that falls further behind than this many events gets a snapshot instead.
const MAX_EVENTS: usize = 1 << 16;
/// No step of a sound engine takes this long.
const STALL_TIME: Duration = Duration::from_secs(120);

/// Is called on an engine's thread whenever the engine's pages have changed.
pub type OnChange = Arc<dyn Fn() + Send + Sync>;

/// The pages that one model holds, and its latest events.
///
/// An event is the short hash of a page, whose lowest bit is 1 if the page was stored and 0 if it
/// was evicted.
pub struct KvEventLog {
    /// Equal for engines whose pages are alike, and `None` if the pages cannot be shared.
    pub fingerprint: Option<[u8; 32]>,
    /// How many consecutive pages of those in the log a sequence needs in order to resume after
    /// them. It is `None` if it needs all from its start, as without windows or recurrent state.
    pub blocks_to_resume: Option<NonZeroUsize>,
    on_change: OnChange,
    pages: Mutex<Pages>,
    step_began: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Pages {
    stored: HashSet<u64>,
    latest_events: VecDeque<u64>,
    /// The number of all events ever, which a reader's cursor is compared with.
    event_count: u64,
}

/// What a reader of the log has not seen yet.
#[derive(Debug, PartialEq)]
pub struct KvEvents {
    pub events: Vec<u64>,
    /// Whether the events list every page that the model holds, and so replace all earlier ones.
    pub is_snapshot: bool,
}

impl KvEventLog {
    pub fn new(
        fingerprint: Option<[u8; 32]>,
        blocks_to_resume: Option<NonZeroUsize>,
        on_change: OnChange,
    ) -> Self {
        Self {
            fingerprint,
            blocks_to_resume,
            on_change,
            pages: Mutex::default(),
            step_began: Mutex::default(),
        }
    }

    /// Returns the events after `cursor`, and moves it past them. A new reader's cursor is `None`.
    pub fn read(&self, cursor: &mut Option<u64>) -> KvEvents {
        let pages = self.pages.lock();
        let already_read = cursor.replace(pages.event_count);
        let unread = already_read.map(|read| (pages.event_count - read) as usize);
        match unread.and_then(|unread| pages.latest_events.len().checked_sub(unread)) {
            Some(first) => KvEvents {
                events: pages.latest_events.range(first..).copied().collect(),
                is_snapshot: false,
            },
            None => KvEvents {
                events: pages.stored.iter().map(|hash| hash | 1).collect(),
                is_snapshot: true,
            },
        }
    }

    /// Returns whether the engine has been in one step for so long that it must be stuck.
    pub fn is_stalled(&self) -> bool {
        self.step_began.lock().is_some_and(|began| began.elapsed() > STALL_TIME)
    }

    pub fn set_stepping(&self, is_stepping: bool) {
        *self.step_began.lock() = is_stepping.then(Instant::now);
    }

    /// Adds changes, each as a page's short hash and whether the page is now stored.
    pub fn record(&self, changes: impl ExactSizeIterator<Item = (u64, bool)>) {
        if changes.len() == 0 || self.fingerprint.is_none() {
            return;
        }
        let mut pages = self.pages.lock();
        pages.event_count += changes.len() as u64;
        for (hash, is_stored) in changes {
            if is_stored {
                pages.stored.insert(hash);
            } else {
                pages.stored.remove(&hash);
            }
            if pages.latest_events.len() == MAX_EVENTS {
                pages.latest_events.pop_front();
            }
            pages.latest_events.push_back(hash | u64::from(is_stored));
        }
        drop(pages);
        (self.on_change)();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn changes(events: &[u64]) -> KvEvents {
        KvEvents { events: events.to_vec(), is_snapshot: false }
    }

    fn snapshot(events: &[u64]) -> KvEvents {
        KvEvents { events: events.to_vec(), is_snapshot: true }
    }

    #[test]
    fn a_reader_that_is_new_or_far_behind_gets_a_snapshot() {
        const A: u64 = 10;
        const B: u64 = 20;
        let log = KvEventLog::new(Some([0; 32]), None, Arc::new(|| ()));
        let cursor = &mut None;
        log.record([(A, true), (B, true), (B, false)].into_iter());
        assert_eq!(log.read(cursor), snapshot(&[A | 1]));
        log.record([(A, false), (B, true)].into_iter());
        assert_eq!(log.read(cursor), changes(&[A, B | 1]));
        assert_eq!(log.read(cursor), changes(&[]));
        log.record(std::iter::repeat_n((A, false), MAX_EVENTS + 1));
        assert_eq!(log.read(cursor), snapshot(&[B | 1]));
    }
}
