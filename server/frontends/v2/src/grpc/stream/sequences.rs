//! The sequences that a stream has lately carried.

use std::collections::{BTreeMap, HashSet};

use despina_core::Models;
use lru::LruCache;

use super::admission::{Route, Ticket};
use crate::step::{Address, PendingStep};

const MAX_SEQUENCES: usize = 4096;

pub struct Sequences {
    /// Those whose last step has not come.
    unfinished: LruCache<Address, ()>,
    /// The first steps that have no response yet. Their sequences may be waiting for slots.
    unanswered_starts: BTreeMap<Ticket, Address>,
    /// Those that have lost a step, and have not been ended yet.
    broken: HashSet<Address>,
}

impl Sequences {
    pub fn new() -> Self {
        Self {
            unfinished: LruCache::unbounded(),
            unanswered_starts: BTreeMap::new(),
            broken: HashSet::new(),
        }
    }

    pub fn note_step(&mut self, ticket: Ticket, address: Address, starts: bool, ends: bool) {
        if starts {
            self.unanswered_starts.insert(ticket, address.clone());
        }
        match ends {
            true => self.unfinished.pop(&address),
            false => self.unfinished.put(address, ()),
        };
        if self.unfinished.len() > MAX_SEQUENCES {
            self.unfinished.pop_lru();
        }
    }

    pub fn note_response(&mut self, ticket: Ticket, route: &Route) {
        if route.starts {
            self.unanswered_starts.remove(&ticket);
        }
    }

    /// The oldest sequence that may be waiting for a slot, if one that has a slot needs more steps.
    pub fn waiter_in_the_way(&self) -> Option<Address> {
        let waiters = HashSet::<&Address>::from_iter(self.unanswered_starts.values());
        let is_one_starving =
            self.unfinished.iter().any(|(address, ())| !waiters.contains(address));
        self.unanswered_starts.values().next().filter(|_| is_one_starving).cloned()
    }

    /// For a message that was refused unread, and so may have been a step of any of them.
    pub fn lose_a_step(&mut self) {
        self.broken.extend(self.unfinished.iter().map(|(address, ())| address.clone()));
    }

    /// For a step that was discarded. Dropping one that the stream does not know ends its sequence.
    pub fn lose_step(&mut self, mut step: PendingStep) {
        if let Some(address) = step.address().filter(|address| self.unfinished.contains(address)) {
            self.broken.insert(address);
            step.submitted();
        }
    }

    /// Ends the sequences that have lost a step. The steps that came before must be with their models.
    pub fn abort_broken(&mut self, models: &Models) {
        if !self.broken.is_empty() {
            for (model, version, sequence) in self.broken.drain() {
                models.abort_sequence(&model, version, &sequence);
            }
        }
    }
}
