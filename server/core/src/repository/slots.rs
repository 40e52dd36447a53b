//! Limits how many models load at once, in such a way that loads which hang cannot keep others out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::load::CHECK_INTERVAL;

/// A load that has taken this long no longer counts, since nothing tells a slow one from a hung one.
const LEASE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Slots {
    state: Mutex<State>,
    freed: Condvar,
}

#[derive(Default)]
struct State {
    /// By serial, when each was taken.
    taken: BTreeMap<u64, Instant>,
    waiting: BTreeSet<u64>,
    serial: u64,
}

/// Dropping it lets the next load begin.
pub(super) struct Slot {
    slots: Arc<Slots>,
    serial: u64,
}

impl Slots {
    /// Waits, in the order of calls, until fewer than `count` are taken. Gives `None` as soon as
    /// `stops_waiting` holds.
    pub fn take(self: &Arc<Self>, count: usize, stops_waiting: impl Fn() -> bool) -> Option<Slot> {
        let mut state = self.state.lock();
        state.serial += 1;
        let slot = Slot { slots: Arc::clone(self), serial: state.serial };
        state.waiting.insert(slot.serial);
        loop {
            if state.waiting.first() == Some(&slot.serial) {
                state.taken.retain(|_, since| since.elapsed() < LEASE);
                if state.taken.len() < count.max(1) {
                    state.waiting.pop_first();
                    state.taken.insert(slot.serial, Instant::now());
                    self.freed.notify_all();
                    return Some(slot);
                }
            }
            self.freed.wait_for(&mut state, CHECK_INTERVAL);
            drop(state);
            if stops_waiting() {
                return None;
            }
            state = self.state.lock();
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut state = self.slots.state.lock();
        state.waiting.remove(&self.serial);
        state.taken.remove(&self.serial);
        self.slots.freed.notify_all();
    }
}
