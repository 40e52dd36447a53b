//! The batch slots of a model's instances: which sequence has each, and which have a step to run.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use crate::scheduler::instance::InstanceId;

/// The slots of all of a model's instances. Sequences are known here by their serial numbers.
pub(super) struct BatchSlots {
    slots_per_instance: usize,
    instances: BTreeMap<InstanceId, InstanceSlots>,
}

/// One slot of one instance.
#[derive(Clone, Copy)]
pub(super) struct BatchSlot {
    pub instance: InstanceId,
    pub index: usize,
}

/// A slot whose sequence has a step waiting.
pub(super) struct ReadySlot {
    pub index: usize,
    /// The serial number of the slot's sequence.
    pub serial: u64,
}

#[derive(Default)]
struct InstanceSlots {
    /// The sequence in each slot. The list ends with the highest slot that has ever been used.
    sequences: Vec<Option<u64>>,
    /// The indices of the empty slots in `sequences`.
    free: BTreeSet<usize>,
    /// The indices of the slots that have a step waiting, ordered by when that step arrived.
    ready: BTreeSet<(Instant, usize)>,
    /// Whether a reload has removed the instance. It keeps its sequences, and gets no new ones.
    is_draining: bool,
}

impl BatchSlots {
    pub fn new(slots_per_instance: usize) -> Self {
        Self { slots_per_instance, instances: BTreeMap::new() }
    }

    /// From now on, only these instances get new sequences.
    pub fn set_instances(&mut self, ids: &[InstanceId]) {
        for slots in self.instances.values_mut() {
            slots.is_draining = true;
        }
        for &id in ids {
            self.instances.entry(id).or_default().is_draining = false;
        }
    }

    /// Forgets the instance if a reload has removed it and its last sequence has ended. Returns
    /// whether it was forgotten.
    pub fn forget_if_drained(&mut self, instance: InstanceId) -> bool {
        let slots = &self.instances[&instance];
        let is_drained = slots.is_draining && slots.free.len() == slots.sequences.len();
        if is_drained {
            self.instances.remove(&instance);
        }
        is_drained
    }

    /// Returns the free slot with the lowest index on any instance. That choice spreads the
    /// sequences over the instances, and keeps batches short under the direct strategy.
    pub fn first_free(&self) -> Option<BatchSlot> {
        self.instances
            .iter()
            .filter(|(_, slots)| !slots.is_draining)
            .map(|(&instance, slots)| {
                let index = slots.free.first().copied().unwrap_or(slots.sequences.len());
                BatchSlot { instance, index }
            })
            .filter(|slot| slot.index < self.slots_per_instance)
            .min_by_key(|slot| slot.index)
    }

    /// Gives a free slot to the sequence with this serial number.
    pub fn assign(&mut self, slot: BatchSlot, serial: u64) {
        let slots = self.instance_mut(slot.instance);
        slots.free.remove(&slot.index);
        if slots.sequences.len() <= slot.index {
            slots.sequences.resize(slot.index + 1, None);
        }
        slots.sequences[slot.index] = Some(serial);
    }

    pub fn release(&mut self, slot: BatchSlot) {
        let slots = self.instance_mut(slot.instance);
        slots.sequences[slot.index] = None;
        slots.free.insert(slot.index);
    }

    /// Replaces the arrival time of the step that a slot would run next. `None` stands for no step.
    pub fn set_next_arrival(
        &mut self,
        slot: BatchSlot,
        old: Option<Instant>,
        new: Option<Instant>,
    ) {
        let ready = &mut self.instance_mut(slot.instance).ready;
        if let Some(old) = old {
            ready.remove(&(old, slot.index));
        }
        if let Some(new) = new {
            ready.insert((new, slot.index));
        }
    }

    /// Returns the instance's slots that have a step waiting, from the oldest step.
    pub fn ready(&self, instance: InstanceId) -> impl ExactSizeIterator<Item = ReadySlot> {
        let slots = &self.instances[&instance];
        slots.ready.iter().map(move |&(_, index)| {
            let serial = slots.sequences[index].expect("an empty slot is never ready");
            ReadySlot { index, serial }
        })
    }

    /// Returns the serial numbers of the instance's sequences.
    pub fn sequences(&self, instance: InstanceId) -> Vec<u64> {
        self.instances[&instance].sequences.iter().flatten().copied().collect()
    }

    fn instance_mut(&mut self, instance: InstanceId) -> &mut InstanceSlots {
        self.instances.get_mut(&instance).expect("an instance stays while it has a sequence")
    }
}
