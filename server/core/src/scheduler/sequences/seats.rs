//! The slots of a model's instances: which sequence has each, and which of those have a step to run.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use crate::scheduler::InstanceId;

#[derive(Clone, Copy)]
pub struct Seat {
    pub instance: InstanceId,
    pub slot: usize,
}

pub struct Seats {
    /// The slots of each instance.
    pub capacity: usize,
    instances: BTreeMap<InstanceId, Slots>,
}

#[derive(Default)]
struct Slots {
    /// The serial of the sequence in each slot that has ever been used.
    serials: Vec<Option<u64>>,
    /// Those of them that are empty.
    free: BTreeSet<usize>,
    /// The slots whose sequences have a step waiting, by when that step arrived.
    ready: BTreeSet<(Instant, usize)>,
    /// A reload has removed the instance, so it gets no new sequence.
    is_leaving: bool,
}

impl Seats {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, instances: BTreeMap::new() }
    }

    /// From now on, only these instances get new sequences.
    pub fn set_instances(&mut self, ids: &[InstanceId]) {
        self.instances.values_mut().for_each(|slots| slots.is_leaving = true);
        ids.iter().for_each(|&id| self.instances.entry(id).or_default().is_leaving = false);
    }

    /// Forgets an instance that has been removed and has no sequence left, and gives whether it did.
    pub fn release_if_left(&mut self, instance: InstanceId) -> bool {
        let slots = &self.instances[&instance];
        let has_left = slots.is_leaving && slots.free.len() == slots.serials.len();
        has_left && self.instances.remove(&instance).is_some()
    }

    /// The lowest of any instance, which spreads sequences and keeps batches short.
    pub fn free(&self) -> Option<Seat> {
        let staying = self.instances.iter().filter(|(_, slots)| !slots.is_leaving);
        let lowest = staying.map(|(&instance, slots)| Seat {
            instance,
            slot: slots.free.first().copied().unwrap_or(slots.serials.len()),
        });
        lowest.filter(|seat| seat.slot < self.capacity).min_by_key(|seat| seat.slot)
    }

    pub fn take(&mut self, seat: Seat, serial: u64) {
        let slots = self.slots(seat);
        slots.free.remove(&seat.slot);
        slots.serials.resize(slots.serials.len().max(seat.slot + 1), None);
        slots.serials[seat.slot] = Some(serial);
    }

    pub fn vacate(&mut self, seat: Seat) {
        let slots = self.slots(seat);
        slots.serials[seat.slot] = None;
        slots.free.insert(seat.slot);
    }

    /// Replaces the arrival of the step that a seat's sequence would run next.
    pub fn set_ready(&mut self, seat: Seat, old: Option<Instant>, new: Option<Instant>) {
        let ready = &mut self.slots(seat).ready;
        if let Some(old) = old {
            ready.remove(&(old, seat.slot));
        }
        ready.extend(new.map(|new| (new, seat.slot)));
    }

    /// The slot and the serial of each sequence that has a step waiting, from the oldest step.
    pub fn ready(&self, instance: InstanceId) -> impl ExactSizeIterator<Item = (usize, u64)> {
        let slots = &self.instances[&instance];
        let serial = |slot: usize| slots.serials[slot].expect("an empty slot is never ready");
        slots.ready.iter().map(move |&(_, slot)| (slot, serial(slot)))
    }

    pub fn sequences(&self, instance: InstanceId) -> Vec<u64> {
        self.instances[&instance].serials.iter().flatten().copied().collect()
    }

    fn slots(&mut self, seat: Seat) -> &mut Slots {
        self.instances.get_mut(&seat.instance).expect("an instance stays while it has a sequence")
    }
}
