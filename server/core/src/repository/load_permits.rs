//! Limits how many models load at once, in such a way that loads which hang cannot keep others out.
//!
//! Loads get their permits in the order in which they asked. While a slow load is running, the queue
//! may be full of others that will hang too. So there is then one extra permit, for the newest load.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::active_load::CHECK_INTERVAL;

/// A load that has run for this long no longer counts against the limit, because nothing tells a slow
/// load from a hung one.
const PERMIT_EXPIRY: Duration = Duration::from_secs(5);

/// A semaphore for loads, whose permits expire.
#[derive(Default)]
pub(super) struct LoadPermits {
    queue: Mutex<PermitQueue>,
    changed: Condvar,
}

/// The right to run one load. Dropping it lets the next load begin.
pub(super) struct LoadPermit {
    permits: Arc<LoadPermits>,
    ticket: u64,
}

/// The loads that have a permit or wait for one. Each is known by its ticket, a rising number.
#[derive(Default)]
struct PermitQueue {
    /// When each running load got its permit.
    running: BTreeMap<u64, Instant>,
    /// The load that has the extra permit.
    extra_holder: Option<u64>,
    waiting: BTreeSet<u64>,
    last_ticket: u64,
}

impl LoadPermits {
    /// Waits for one of `limit` permits. Returns `None` as soon as `stops_waiting` is true.
    pub fn acquire(
        self: &Arc<Self>,
        limit: usize,
        stops_waiting: impl Fn() -> bool,
    ) -> Option<LoadPermit> {
        let mut queue = self.queue.lock();
        queue.last_ticket += 1;
        // The permit is made now, so that dropping it also takes the ticket out of the queue.
        let permit = LoadPermit { permits: Arc::clone(self), ticket: queue.last_ticket };
        queue.waiting.insert(permit.ticket);
        loop {
            if queue.try_admit(permit.ticket, limit) {
                self.changed.notify_all();
                return Some(permit);
            }
            self.changed.wait_for(&mut queue, CHECK_INTERVAL);
            drop(queue);
            if stops_waiting() {
                return None;
            }
            queue = self.queue.lock();
        }
    }
}

impl Drop for LoadPermit {
    fn drop(&mut self) {
        let mut queue = self.permits.queue.lock();
        queue.waiting.remove(&self.ticket);
        queue.running.remove(&self.ticket);
        self.permits.changed.notify_all();
    }
}

impl PermitQueue {
    /// Lets a waiting load run if it may, and returns whether it did.
    fn try_admit(&mut self, ticket: u64, limit: usize) -> bool {
        let is_oldest = self.waiting.first() == Some(&ticket);
        let is_newest = self.waiting.last() == Some(&ticket);
        if !is_oldest && !is_newest {
            return false;
        }
        let unexpired: Vec<u64> = self
            .running
            .iter()
            .filter(|(_, since)| since.elapsed() < PERMIT_EXPIRY)
            .map(|(ticket, _)| *ticket)
            .collect();
        let has_slow_load = unexpired.len() < self.running.len();
        if self.extra_holder.is_some_and(|holder| !unexpired.contains(&holder)) {
            self.extra_holder = None;
        }
        let ordinary_permits = unexpired.len() - usize::from(self.extra_holder.is_some());
        if ordinary_permits < limit.max(1) {
            if !is_oldest {
                return false;
            }
        } else if is_newest && has_slow_load && self.extra_holder.is_none() {
            self.extra_holder = Some(ticket);
        } else {
            return false;
        }
        self.waiting.remove(&ticket);
        self.running.insert(ticket, Instant::now());
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_queue_admits_its_oldest_loads_and_its_newest() {
        let mut queue = PermitQueue { waiting: (0..100).collect(), ..PermitQueue::default() };
        let admit = |queue: &mut PermitQueue| -> Vec<u64> {
            (0..100).filter(|&ticket| queue.try_admit(ticket, 2)).collect()
        };
        assert_eq!(admit(&mut queue), [0, 1]);
        for admitted in [[2, 3, 99], [4, 5, 98]] {
            for since in queue.running.values_mut() {
                *since -= PERMIT_EXPIRY;
            }
            assert_eq!(admit(&mut queue), admitted);
            assert!(admit(&mut queue).is_empty());
        }
    }
}
