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

    pub fn note_response(&mut self, ticket: Ticket, route: &Route, has_failed: bool) {
        let address = route.starts.then(|| self.unanswered_starts.remove(&ticket)).flatten();
        if let Some(address) = address.filter(|_| has_failed) {
            self.unfinished.pop(&address);
        }
    }

    /// Whether the sequence that this request starts waits for a slot, if its model can tell.
    pub fn waits_for_slot(&self, start: Ticket, models: &Models) -> Option<bool> {
        waits_for_slot(self.unanswered_starts.get(&start)?, models)
    }

    /// A sequence that waits for a slot while one that has a slot needs more steps. With `may_guess`,
    /// a first step that has no response is taken for such a wait where the model cannot tell.
    pub fn waiter_in_the_way(&self, models: &Models, may_guess: bool) -> Option<Address> {
        let waiters = HashSet::<&Address>::from_iter(self.unanswered_starts.values());
        let begun = self.unfinished.iter().filter(|(address, ())| !waiters.contains(address));
        let starving_models = HashSet::<&str>::from_iter(begun.map(|((model, ..), ())| &**model));
        let is_in_the_way = |waiter: &&Address| match waits_for_slot(waiter, models) {
            Some(waits) => waits && !starving_models.is_empty(),
            None => may_guess && starving_models.contains(&*waiter.0),
        };
        self.unanswered_starts.values().find(is_in_the_way).cloned()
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

fn waits_for_slot((model, version, sequence): &Address, models: &Models) -> Option<bool> {
    models.resolve_for_model(model, *version).ok()?.waits_for_slot(sequence)
}
