//! What a model tells its cluster, without waiting for its engine: which pages it has, and whether it
//! still works.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use despina_engine::Prefix;
use parking_lot::Mutex;

/// A reader that falls further behind gets a snapshot.
const MAX_CHANGES: usize = 1 << 16;
/// No step of a sound engine takes this long.
const STALL: Duration = Duration::from_secs(120);

/// Called on an engine's thread, whenever its pages have changed.
pub type OnChange = Arc<dyn Fn() + Send + Sync>;

pub struct Ledger {
    /// Equal for engines whose pages are alike, and `None` if they cannot be shared.
    pub fingerprint: Option<[u8; 32]>,
    pub page_bytes: usize,
    on_change: OnChange,
    pages: Mutex<Pages>,
    step_began: Mutex<Option<Instant>>,
}

/// A change is a [`Prefix::short`], plus 1 if it was stored.
#[derive(Default)]
struct Pages {
    stored: HashSet<u64>,
    latest: VecDeque<u64>,
    /// Of all changes ever.
    count: u64,
}

impl Ledger {
    pub(crate) fn new(
        fingerprint: Option<[u8; 32]>,
        page_bytes: usize,
        on_change: OnChange,
    ) -> Self {
        let (pages, step_began) = Default::default();
        Self { fingerprint, page_bytes, on_change, pages, step_began }
    }

    /// Gives the changes after `cursor`, and moves that. With true, they are all that it has.
    pub fn read(&self, cursor: &mut Option<u64>) -> (Vec<u64>, bool) {
        let pages = self.pages.lock();
        let unread = cursor.replace(pages.count).map(|read| (pages.count - read) as usize);
        match unread.and_then(|unread| pages.latest.len().checked_sub(unread)) {
            Some(first) => (pages.latest.range(first..).copied().collect(), false),
            None => (pages.stored.iter().map(|block| block | 1).collect(), true),
        }
    }

    pub fn is_stalled(&self) -> bool {
        self.step_began.lock().is_some_and(|began| began.elapsed() > STALL)
    }

    pub(crate) fn set_stepping(&self, is_stepping: bool) {
        *self.step_began.lock() = is_stepping.then(Instant::now);
    }

    pub(crate) fn record(&self, changes: &[(Prefix, bool)]) {
        if changes.is_empty() || self.fingerprint.is_none() {
            return;
        }
        let mut pages = self.pages.lock();
        for &(prefix, is_stored) in changes {
            let block = prefix.short();
            _ = if is_stored { pages.stored.insert(block) } else { pages.stored.remove(&block) };
            if pages.latest.len() == MAX_CHANGES {
                pages.latest.pop_front();
            }
            pages.latest.push_back(block | u64::from(is_stored));
        }
        pages.count += changes.len() as u64;
        drop(pages);
        (self.on_change)();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_is_new_or_far_behind_gets_a_snapshot() {
        let (ledger, cursor) = (Ledger::new(Some([0; 32]), 1, Arc::new(|| ())), &mut None);
        let [a, b] = Prefix::chain(b"", &[0; 32])[..] else { panic!() };
        ledger.record(&[(a, true), (b, true), (b, false)]);
        assert_eq!(ledger.read(cursor), (vec![a.short() | 1], true));
        ledger.record(&[(a, false), (b, true)]);
        assert_eq!(ledger.read(cursor), (vec![a.short(), b.short() | 1], false));
        assert_eq!(ledger.read(cursor), (vec![], false));
        ledger.record(&[(a, false); MAX_CHANGES + 1]);
        assert_eq!(ledger.read(cursor), (vec![b.short() | 1], true));
    }
}
