//! The sequence batcher's decisions: which sequence has which slot, what runs next, and what ends.
//!
//! The table has no thread or clock, and answers no request itself. It leaves what must be done in
//! [`SequenceTable::refused`] and [`SequenceTable::instances_to_wake`], for whoever holds its lock.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    iter, mem,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_proto::ModelSequenceBatching;
use despina_tensor::{Error, ErrorKind, Result};
use parking_lot::Mutex;

use super::{
    implicit_state::SequenceMemory,
    live_sequence::{LiveSequence, QueuedStep},
    slots::BatchSlots,
    strategy::{BatchStrategy, NextSequenceBatch},
};
use crate::{
    Name, Sequence, SequenceId, SequenceKey,
    backend::Job,
    scheduler::{
        duration::capped_micros,
        instance::InstanceId,
        quota::{QueueLimits, QueuePermit, SequenceHoldings, SequenceQuota},
        ticket::QueueTicket,
    },
};

/// How many steps of other shapes are skipped, at most, in the search for a batch.
const MAX_SKIPPED_STEPS: usize = 256;
/// The idle timeout of a model that no client can reach any more.
const RETIRED_IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The shortest extension of an idle timeout. A tiny timeout would otherwise keep the timer
/// spinning.
const MIN_IDLE_EXTENSION: Duration = Duration::from_millis(10);
/// The ids that the batcher makes up. They fit every type in which a model may take ids, and are
/// far from those of callers that count up from 1.
const GENERATED_IDS: Range<u64> = 1 << 30..1 << 31;

/// The sequences of one model. Each is known by a serial number, which is never used again.
pub(super) struct SequenceTable {
    strategy: BatchStrategy,
    idle_timeout: Duration,
    slots: BatchSlots,
    sequences: BTreeMap<u64, LiveSequence>,
    serials_by_key: HashMap<SequenceKey, u64>,
    /// The ids by which the model knows its sequences, as text.
    model_facing_ids: HashSet<Name>,
    /// The last serial number that a sequence or a step was given.
    last_serial: u64,
    /// When each sequence will have been idle, or in the backlog, for too long.
    deadlines: BTreeSet<(Instant, u64)>,
    /// The sequences that wait for a slot, from the oldest.
    backlog: BTreeSet<u64>,
    quota: SequenceQuota,
    /// The jobs to answer with an error, once the lock has been released.
    pub refused: Vec<(Job, Error)>,
    /// The instances whose slots have changed, and whose threads must look at the table again.
    pub instances_to_wake: Vec<InstanceId>,
}

/// A step that has left its queue in order to run.
pub(super) struct PoppedStep {
    /// The serial number of the step's sequence.
    pub serial: u64,
    pub job: Job,
    pub sequence: Sequence,
    pub memory: Arc<Mutex<SequenceMemory>>,
}

impl SequenceTable {
    pub fn new(
        batching: &ModelSequenceBatching,
        max_batch_size: usize,
        limits: QueueLimits,
    ) -> Self {
        let strategy = BatchStrategy::new(batching, max_batch_size);
        Self {
            slots: BatchSlots::new(strategy.slots_per_instance),
            strategy,
            idle_timeout: capped_micros(batching.max_sequence_idle_microseconds),
            sequences: BTreeMap::new(),
            serials_by_key: HashMap::new(),
            model_facing_ids: HashSet::new(),
            last_serial: 0,
            deadlines: BTreeSet::new(),
            backlog: BTreeSet::new(),
            quota: SequenceQuota::new(limits),
            refused: Vec::new(),
            instances_to_wake: Vec::new(),
        }
    }

    /// From now on, only these instances get new sequences. The others keep those that they have.
    pub fn set_instances(&mut self, ids: &[InstanceId]) {
        self.slots.set_instances(ids);
        self.assign_free_slots();
    }

    /// See [`BatchSlots::forget_if_drained`].
    pub fn forget_if_drained(&mut self, instance: InstanceId) -> bool {
        self.slots.forget_if_drained(instance)
    }

    /// Returns whether the sequence is in the backlog, or `None` if the table does not have it.
    pub fn waits_for_slot(&self, key: &SequenceKey) -> Option<bool> {
        let serial = self.serials_by_key.get(key)?;
        Some(self.sequences[serial].slot.is_none())
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    /// From now on, no batch waits to grow.
    pub fn stop_delaying(&mut self) {
        self.strategy.stop_delaying();
    }

    /// Makes idle sequences give their slots to the backlog soon. This is for a model that no
    /// client can reach any more, where they would wait in vain.
    pub fn shorten_idle_timeout(&mut self) {
        self.idle_timeout = self.idle_timeout.min(RETIRED_IDLE_TIMEOUT);
        self.refresh_all();
    }

    /// Makes each sequence end with the steps that it has queued.
    pub fn close_all(&mut self) {
        for live in self.sequences.values_mut() {
            live.is_open = false;
        }
        self.refresh_all();
    }

    /// Does what [`Self::close_all`] does, for the sequences whose callers name no version.
    pub fn close_unversioned(&mut self) {
        for live in self.sequences.values_mut().filter(|live| !live.names_version) {
            live.is_open = false;
        }
        self.refresh_all();
    }

    /// Returns a random id by which the model knows none of its sequences.
    pub fn unused_id(&self) -> SequenceId {
        loop {
            let id = SequenceId::Number(fastrand::u64(GENERATED_IDS));
            if !self.model_facing_ids.contains(&id.to_text()) {
                return id;
            }
        }
    }

    /// Queues a step, and returns its ticket and its job. If the step is refused, this ends its
    /// sequence and returns `None`.
    pub fn push(
        &mut self,
        key: SequenceKey,
        mut sequence: Sequence,
        mut job: Job,
    ) -> Option<(QueueTicket, &Job)> {
        // A decoupled model may fail a step long after its execution, when `finish` has already
        // looked.
        if let Some(&serial) = self.serials_by_key.get(&key) {
            self.end_if_step_was_lost(serial);
        }
        let known_serial = self.serials_by_key.get(&key).copied();
        let known = known_serial.map(|serial| &self.sequences[&serial]);
        let permit = match self.admit(&key, known, &sequence, &job) {
            Ok(permit) => permit,
            Err(error) => {
                self.refused.push((job, error));
                self.abort(&key);
                return None;
            }
        };

        let serial = known_serial.unwrap_or_else(|| self.open(key, job.reply.arrived()));
        let live = self.sequences.get_mut(&serial)?;
        if live.model_facing_id != live.key.id {
            sequence.id = Some(live.model_facing_id.clone());
            sequence.write(&mut job.request.parameters);
        }
        live.is_open = !sequence.ends;
        live.names_version = job.request.names_version;
        self.last_serial += 1;
        let step = QueuedStep { serial: self.last_serial, job, sequence, _permit: Some(permit) };
        match live.slot {
            Some(slot) => self.instances_to_wake.push(slot.instance),
            None => live.backlog_timeouts.extend(step.timeout()),
        }
        live.queue.push_back(step);
        self.reindex(serial);
        let step = self.sequences[&serial].queue.back()?;
        Some((QueueTicket::for_step(serial, step.serial), &step.job))
    }

    /// Returns a permit for a step, if the step starts its sequence or that is open, and there is
    /// room. `known` is the sequence, if the table has it already.
    fn admit(
        &self,
        key: &SequenceKey,
        known: Option<&LiveSequence>,
        sequence: &Sequence,
        job: &Job,
    ) -> Result<QueuePermit> {
        let is_open = known.is_some_and(|live| live.is_open);
        if !sequence.starts && !is_open {
            return Err(Sequence::not_open(
                &key.id,
                format_args!(
                    "it never began, or it has ended, been idle for over {:?}, had a request fail or be cancelled, or lost its instance",
                    self.idle_timeout
                ),
            ));
        }
        let holdings = match known {
            Some(live) => SequenceHoldings {
                has_slot: live.slot.is_some(),
                has_queued_steps: !live.queue.is_empty(),
            },
            // A new sequence is about to take a free slot, if there is one.
            None => SequenceHoldings {
                has_slot: self.slots.first_free().is_some(),
                has_queued_steps: false,
            },
        };
        self.quota.enter(job.request.byte_size(), holdings)
    }

    /// Adds a sequence, gives it a slot if one is free, and returns its serial number.
    fn open(&mut self, key: SequenceKey, now: Instant) -> u64 {
        // Two tenants may use the same id, and the model must not take their sequences for one.
        let model_facing_id = match &key.id {
            id if !self.model_facing_ids.contains(&id.to_text()) => id.clone(),
            SequenceId::Number(_) => self.unused_id(),
            SequenceId::Text(_) => SequenceId::Text(self.unused_id().to_text()),
        };
        self.model_facing_ids.insert(model_facing_id.to_text());
        self.last_serial += 1;
        let serial = self.last_serial;
        self.serials_by_key.insert(key.clone(), serial);
        self.sequences.insert(serial, LiveSequence::new(key, model_facing_id, now));
        self.backlog.insert(serial);
        self.assign_free_slots();
        serial
    }

    /// Lets a sequence's queued steps run, and refuses later ones up to its next start.
    pub fn abort(&mut self, key: &SequenceKey) {
        let Some(&serial) = self.serials_by_key.get(key) else { return };
        if let Some(live) = self.sequences.get_mut(&serial) {
            live.is_open = false;
        }
        self.refresh(serial);
    }

    /// Decides on an instance's next batch. It is built around the oldest waiting step.
    pub fn next_batch(&self, instance: InstanceId, now: Instant) -> NextSequenceBatch {
        let max_batch_size = self.strategy.max_batch_size;
        let mut ready = self.slots.ready(instance);
        let ready_count = ready.len();
        let Some(oldest_slot) = ready.next() else { return NextSequenceBatch::Idle };
        let oldest = &self.sequences[&oldest_slot.serial];
        let compatible = ready
            .take(max_batch_size + MAX_SKIPPED_STEPS)
            .filter(|slot| self.sequences[&slot.serial].can_batch_with(oldest));
        let batch = iter::once(oldest_slot).chain(compatible).take(max_batch_size).collect();
        self.strategy.decide(batch, ready_count, oldest.queue[0].job.reply.arrived(), now)
    }

    /// Takes a sequence's next step out of its queue. [`Self::finish`] must follow.
    pub fn pop(&mut self, serial: u64) -> Option<PoppedStep> {
        let live = self.sequences.get_mut(&serial)?;
        let QueuedStep { job, sequence, .. } = live.queue.pop_front()?;
        live.is_running = true;
        if sequence.starts {
            // The memory is replaced and not cleared, so that a late response or failure from the
            // sequence that had this id before cannot reach the new one.
            live.memory = Arc::default();
        }
        let memory = Arc::clone(&live.memory);
        self.reindex(serial);
        Some(PoppedStep { serial, job, sequence, memory })
    }

    /// Notes that a sequence's step has been executed. `rescheduled` is that step, if an iterative
    /// model wants to run it again.
    pub fn finish(&mut self, serial: u64, rescheduled: Option<(Job, Sequence)>, now: Instant) {
        let Some(live) = self.sequences.get_mut(&serial) else { return };
        live.is_running = false;
        live.last_active = now;
        if let Some((job, sequence)) = rescheduled {
            live.queue.push_front(QueuedStep { serial: 0, job, sequence, _permit: None });
        }
        self.end_if_step_was_lost(serial);
        // If a rescheduled step was cancelled while it ran, there was nothing to withdraw at the
        // time.
        self.withdraw_cancelled_at(serial, 0);
    }

    /// Ends a sequence if one of its steps has failed in the model.
    fn end_if_step_was_lost(&mut self, serial: u64) {
        let Some(live) = self.sequences.get(&serial) else { return };
        let has_lost_step = mem::take(&mut live.memory.lock().has_lost_step);
        if has_lost_step {
            let message =
                "an earlier request of the sequence failed or was cancelled, which ends it";
            self.refuse_until_next_start(serial, 0, &Error::new(ErrorKind::Cancelled, message));
            self.refresh(serial);
        }
    }

    /// Ends a sequence at a step whose caller has gone, since the later steps would miss that one.
    pub fn withdraw(&mut self, ticket: QueueTicket) {
        let (serial, step_serial) = ticket.sequence_and_step();
        let Some(live) = self.sequences.get(&serial) else { return };
        // A step that is not found may have been rescheduled, which puts it at the front.
        let index = live.queue.binary_search_by_key(&step_serial, |step| step.serial).unwrap_or(0);
        self.withdraw_cancelled_at(serial, index);
    }

    /// If the step at `index` has been cancelled, refuses it and those that follow, up to the next
    /// start. That start may have been cancelled too, and is then treated in the same way.
    fn withdraw_cancelled_at(&mut self, serial: u64, index: usize) {
        while let Some(live) = self.sequences.get(&serial)
            && live.queue.get(index).is_some_and(|step| step.job.reply.is_cancelled())
        {
            let message = "an earlier request of the sequence was cancelled, which ends it";
            let error = Error::new(ErrorKind::Cancelled, message);
            self.refuse(serial, index..index + 1, &error);
            self.refuse_until_next_start(serial, index, &error);
        }
        self.refresh(serial);
    }

    /// Ends the sequences that had begun on an instance which has since lost its state.
    pub fn end_sequences_on(&mut self, instance: InstanceId) {
        let error =
            Error::unavailable("the instance that held the sequence was restarted; begin it again");
        for serial in self.slots.sequences(instance) {
            self.refuse_until_next_start(serial, 0, &error);
            self.refresh(serial);
        }
    }

    /// Ends the sequences that have been idle, or in the backlog, for too long. A sequence gets
    /// more time if it `has_step_in_transit`, which means that its next step is inside an ensemble.
    pub fn expire(&mut self, now: Instant, has_step_in_transit: impl Fn(&SequenceKey) -> bool) {
        while let Some(&(deadline, serial)) = self.deadlines.first()
            && deadline <= now
        {
            let live = self.sequences.get_mut(&serial).expect("only sequences have deadlines");
            if live.slot.is_some() && has_step_in_transit(&live.key) {
                live.last_active = now + MIN_IDLE_EXTENSION.saturating_sub(self.idle_timeout);
            } else {
                live.is_open = false;
                // An idle sequence has no steps, so only one in the backlog has any to refuse.
                let message = "the request's timeout expired while its sequence waited for a slot";
                let all_steps = 0..live.queue.len();
                self.refuse(serial, all_steps, &Error::unavailable(message));
            }
            self.refresh(serial);
        }
    }

    /// Returns when [`Self::expire`] next has work to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Refuses a sequence's steps from `index` up to its next start. If no start is queued, this
    /// also closes the sequence.
    fn refuse_until_next_start(&mut self, serial: u64, index: usize, error: &Error) {
        let Some(live) = self.sequences.get_mut(&serial) else { return };
        let end = match live.queue.range(index..).position(|step| step.sequence.starts) {
            Some(offset) => index + offset,
            None => {
                live.is_open = false;
                live.queue.len()
            }
        };
        self.refuse(serial, index..end, error);
    }

    /// Moves a range of a sequence's queue to [`Self::refused`].
    fn refuse(&mut self, serial: u64, range: Range<usize>, error: &Error) {
        let Some(live) = self.sequences.get_mut(&serial) else { return };
        for step in live.queue.drain(range) {
            if let Some(timeout) = step.timeout() {
                live.backlog_timeouts.remove(&timeout);
            }
            self.refused.push((step.job, error.clone()));
        }
    }

    /// Brings the table up to date after a change that may have ended a sequence. A sequence that
    /// is over is forgotten, and its slot goes to the backlog.
    fn refresh(&mut self, serial: u64) {
        self.reindex(serial);
        if self.sequences.get(&serial).is_some_and(LiveSequence::is_over)
            && let Some(live) = self.sequences.remove(&serial)
        {
            self.serials_by_key.remove(&live.key);
            self.model_facing_ids.remove(&live.model_facing_id.to_text());
            self.backlog.remove(&serial);
            if let Some(slot) = live.slot {
                self.slots.release(slot);
                self.instances_to_wake.push(slot.instance);
                self.assign_free_slots();
            }
        }
    }

    fn refresh_all(&mut self) {
        let serials: Vec<u64> = self.sequences.keys().copied().collect();
        for serial in serials {
            self.refresh(serial);
        }
    }

    /// Updates a sequence's entries among the ready slots and among the deadlines.
    fn reindex(&mut self, serial: u64) {
        let Some(live) = self.sequences.get_mut(&serial) else { return };
        let deadline = match live.slot {
            None => live.backlog_timeouts.first().map(|(deadline, _)| *deadline),
            Some(slot) => {
                let arrival = live.queue.front().map(|step| step.job.reply.arrived());
                let old_arrival = mem::replace(&mut live.indexed_arrival, arrival);
                self.slots.set_next_arrival(slot, old_arrival, arrival);
                live.is_idle().then(|| live.last_active + self.idle_timeout)
            }
        };
        if let Some(old_deadline) = mem::replace(&mut live.indexed_deadline, deadline) {
            self.deadlines.remove(&(old_deadline, serial));
        }
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, serial));
        }
    }

    /// Gives each free slot to the sequence that has been in the backlog longest.
    fn assign_free_slots(&mut self) {
        while !self.backlog.is_empty()
            && let Some(slot) = self.slots.first_free()
            && let Some(serial) = self.backlog.pop_first()
        {
            self.slots.assign(slot, serial);
            if let Some(live) = self.sequences.get_mut(&serial) {
                live.slot = Some(slot);
                live.backlog_timeouts.clear();
            }
            self.reindex(serial);
            self.instances_to_wake.push(slot.instance);
        }
    }
}
