//! What a language model tells its cluster without waiting for its engine: which pages of KV memory
//! it holds, and whether its steps still finish.

use std::{
    collections::{HashMap, VecDeque},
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
/// was evicted. A model with several instances holds a page for as long as any of them does.
pub struct KvEventLog {
    /// Equal for engines whose pages are alike, and `None` if the pages cannot be shared.
    pub fingerprint: Option<[u8; 32]>,
    /// How many consecutive pages of those in the log a sequence needs in order to resume after
    /// them. It is `None` if it needs all from its start, as without windows or recurrent state.
    pub blocks_to_resume: Option<NonZeroUsize>,
    on_change: OnChange,
    pages: Mutex<Pages>,
    /// When each instance that is in a step began it.
    steps_began: Mutex<HashMap<usize, Instant>>,
}

#[derive(Default)]
struct Pages {
    /// Each page that is stored, with a bit for each instance that holds it.
    stored: HashMap<u64, u64>,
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
    /// The most instances that can share a log.
    pub const MAX_INSTANCES: usize = u64::BITS as usize;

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
            steps_began: Mutex::default(),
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
                events: pages.stored.keys().map(|hash| hash | 1).collect(),
                is_snapshot: true,
            },
        }
    }

    /// Returns whether an instance has been in one step for so long that it must be stuck.
    pub fn is_stalled(&self) -> bool {
        self.steps_began.lock().values().any(|began| began.elapsed() > STALL_TIME)
    }

    pub fn set_stepping(&self, instance: usize, is_stepping: bool) {
        let mut steps_began = self.steps_began.lock();
        if is_stepping {
            steps_began.insert(instance, Instant::now());
        } else {
            steps_began.remove(&instance);
        }
    }

    /// Adds an instance's changes, each as a page's short hash and whether the page is now stored.
    pub fn record(&self, instance: usize, changes: impl ExactSizeIterator<Item = (u64, bool)>) {
        if changes.len() == 0 || self.fingerprint.is_none() {
            return;
        }
        let mut pages = self.pages.lock();
        for (hash, is_stored) in changes {
            let holders = pages.stored.entry(hash).or_default();
            *holders = *holders & !(1 << instance) | u64::from(is_stored) << instance;
            if *holders == 0 {
                pages.stored.remove(&hash);
            } else if !is_stored {
                continue;
            }
            if pages.latest_events.len() == MAX_EVENTS {
                pages.latest_events.pop_front();
            }
            pages.latest_events.push_back(hash | u64::from(is_stored));
            pages.event_count += 1;
        }
        drop(pages);
        (self.on_change)();
    }

    /// Records that an instance has lost all of its pages.
    pub fn clear(&self, instance: usize) {
        let pages = self.pages.lock();
        let held = pages.stored.iter().filter(|(_, holders)| *holders >> instance & 1 == 1);
        let evictions: Vec<_> = held.map(|(&hash, _)| (hash, false)).collect();
        drop(pages);
        self.record(instance, evictions.into_iter());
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
        log.record(0, [(A, true), (B, true), (B, false)].into_iter());
        assert_eq!(log.read(cursor), snapshot(&[A | 1]));
        log.record(0, [(A, false), (B, true)].into_iter());
        assert_eq!(log.read(cursor), changes(&[A, B | 1]));
        assert_eq!(log.read(cursor), changes(&[]));
        log.record(0, std::iter::repeat_n((A, false), MAX_EVENTS + 1));
        assert_eq!(log.read(cursor), snapshot(&[B | 1]));
    }

    #[test]
    fn a_page_is_evicted_only_once_no_instance_holds_it() {
        let log = KvEventLog::new(Some([0; 32]), None, Arc::new(|| ()));
        let cursor = &mut None;
        log.record(0, [(10, true), (20, true)].into_iter());
        log.record(63, [(10, true)].into_iter());
        log.read(cursor);
        log.clear(0);
        assert_eq!(log.read(cursor), changes(&[20]));
        log.record(63, [(10, false)].into_iter());
        assert_eq!(log.read(cursor), changes(&[10]));
    }
}
