//! Limits how many models load at once, in such a way that loads which hang cannot keep others out.
//!
//! Loads begin in the order of their calls. While a slow one is running, the line may be full of
//! others that hang, so there is one more slot, for the load that came last.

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
    /// The serial of the load that has the additional slot.
    express: Option<u64>,
    waiting: BTreeSet<u64>,
    serial: u64,
}

impl State {
    fn try_take(&mut self, serial: u64, count: usize) -> bool {
        let is_first = self.waiting.first() == Some(&serial);
        let is_last = self.waiting.last() == Some(&serial);
        if !is_first && !is_last {
            return false;
        }
        let leased = self.taken.iter().filter(|(_, since)| since.elapsed() < LEASE);
        let leased = Vec::from_iter(leased.map(|(serial, _)| *serial));
        let is_slow = leased.len() < self.taken.len();
        self.express.take_if(|express| !leased.contains(express));
        let has_room = leased.len() - usize::from(self.express.is_some()) < count.max(1);
        if !has_room && is_last && is_slow && self.express.is_none() {
            self.express = Some(serial);
        } else if !(has_room && is_first) {
            return false;
        }
        self.waiting.remove(&serial);
        self.taken.insert(serial, Instant::now());
        true
    }
}

/// Dropping it lets the next load begin.
pub(super) struct Slot {
    slots: Arc<Slots>,
    serial: u64,
}

impl Slots {
    /// Waits for one of `count` slots. Gives `None` as soon as `stops_waiting` holds.
    pub fn take(self: &Arc<Self>, count: usize, stops_waiting: impl Fn() -> bool) -> Option<Slot> {
        let mut state = self.state.lock();
        state.serial += 1;
        let slot = Slot { slots: Arc::clone(self), serial: state.serial };
        state.waiting.insert(slot.serial);
        loop {
            if state.try_take(slot.serial, count) {
                self.freed.notify_all();
                return Some(slot);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_line_lets_in_its_first_loads_and_its_last() {
        let mut state = State { waiting: (0..100).collect(), ..State::default() };
        let admit =
            |state: &mut State| Vec::from_iter((0..100).filter(|&it| state.try_take(it, 2)));
        assert_eq!(admit(&mut state), [0, 1]);
        for admitted in [[2, 3, 99], [4, 5, 98]] {
            state.taken.values_mut().for_each(|since| *since -= LEASE);
            assert_eq!(admit(&mut state), admitted);
            assert_eq!(admit(&mut state), [0; 0]);
        }
    }
}
