//! Decides which sequence has which slot, and who runs together. It has no thread or clock.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use despina_proto::{ModelSequenceBatching, model_sequence_batching::StrategyChoice};
use despina_tensor::{Error, ErrorKind};
use parking_lot::Mutex;

use super::controls::Memory;
use crate::{
    Name, Named, Sequence, SequenceId, SequenceKey,
    backend::Job,
    scheduler::{Backlog, Place, QueueLimits, batcher::Work, policy::micros},
};

pub struct Table {
    /// A sequence keeps its row of the batch.
    is_direct: bool,
    max_rows: usize,
    /// The sizes of batch that do not wait, in rising order.
    preferred: Vec<usize>,
    max_delay: Duration,
    max_idle: Duration,
    /// The slots of an instance.
    capacity: usize,
    /// For each instance, the serial in each slot.
    slots: Vec<Vec<Option<u64>>>,
    entries: BTreeMap<u64, Entry>,
    serials: HashMap<SequenceKey, u64>,
    /// The ids by which the model knows its sequences.
    shown: HashSet<Name>,
    serial: u64,
    /// Those that wait for a slot.
    backlog: BTreeSet<u64>,
    /// Limits for those with a slot and for those without. They are apart, so that a full backlog
    /// cannot keep out the request that would free a slot.
    queues: [Backlog; 2],
    /// To be answered once the lock has been released.
    pub refused: Vec<(Job, Error)>,
    /// The instances that have a new sequence to look at.
    pub seated: Vec<usize>,
}

struct Entry {
    key: SequenceKey,
    /// What the model is told. It is the caller's id, unless another tenant's sequence had that.
    shown_id: SequenceId,
    seat: Option<(usize, usize)>,
    queue: VecDeque<Waiting>,
    /// Whether a request that is no start may follow.
    is_open: bool,
    is_running: bool,
    active: Instant,
    memory: Arc<Mutex<Memory>>,
}

struct Waiting {
    job: Job,
    sequence: Sequence,
    _place: Option<Place>,
}

pub enum Next {
    Idle,
    WaitUntil(Instant),
    /// A serial for each row, or `None` for one that only fills a place.
    Run(Vec<Option<u64>>),
}

impl Table {
    pub fn new(
        batching: &ModelSequenceBatching,
        max_rows: usize,
        instances: usize,
        limits: QueueLimits,
    ) -> Self {
        let (mut capacity, mut preferred, mut delay) = (max_rows, Vec::new(), 0);
        match &batching.strategy_choice {
            Some(StrategyChoice::Oldest(oldest)) => {
                capacity = usize::try_from(oldest.max_candidate_sequences)
                    .ok()
                    .filter(|&it| it > 0)
                    .unwrap_or(max_rows);
                preferred.extend(oldest.preferred_batch_size.iter().map(|&rows| rows as usize));
                preferred.sort_unstable();
                delay = oldest.max_queue_delay_microseconds;
            }
            Some(StrategyChoice::Direct(direct)) => {
                preferred.push((direct.minimum_slot_utilization * max_rows as f32).ceil() as usize);
                delay = direct.max_queue_delay_microseconds;
            }
            None => {}
        }
        let (entries, serials, shown, backlog, refused, seated) = Default::default();
        Self {
            is_direct: !matches!(batching.strategy_choice, Some(StrategyChoice::Oldest(_))),
            max_rows,
            preferred,
            max_delay: micros(delay),
            max_idle: micros(batching.max_sequence_idle_microseconds),
            capacity,
            slots: vec![Vec::new(); instances],
            entries,
            serials,
            shown,
            serial: 0,
            backlog,
            queues: [Backlog::new(limits), Backlog::new(limits)],
            refused,
            seated,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// No batch waits to grow.
    pub fn hurry(&mut self) {
        self.max_delay = Duration::ZERO;
    }

    /// No client can reach the model any more, so a quiet sequence soon makes way for the backlog.
    pub fn retire(&mut self) {
        self.max_idle = self.max_idle.min(Duration::from_secs(1));
    }

    /// Each sequence ends with the requests that it has.
    pub fn close(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.is_open = false);
        Vec::from_iter(self.entries.keys().copied()).into_iter().for_each(|it| self.settle(it));
    }

    /// It fits every type that a model may take ids in, and is far from those that callers count up.
    pub fn unused_id(&self) -> SequenceId {
        let numbers =
            std::iter::repeat_with(|| SequenceId::Number(fastrand::u64(1 << 30..1 << 31)));
        let is_free = |id: &SequenceId| !self.shown.contains(&id.to_text());
        numbers.into_iter().find(is_free).expect("there is no end of numbers")
    }

    /// Gives the sequence's serial and the job, unless that is refused.
    pub fn push(
        &mut self,
        key: SequenceKey,
        mut sequence: Sequence,
        mut job: Job,
    ) -> Option<(u64, &Job)> {
        // A decoupled model may fail a request long after its execution.
        self.serials.get(&key).copied().into_iter().for_each(|serial| self.end_at_gap(serial));
        let known = self.serials.get(&key).copied();
        let entry = known.map(|serial| &self.entries[&serial]);
        let has_slot = entry.map_or_else(|| self.free_seat().is_some(), |it| it.seat.is_some());
        let place = match sequence.starts || entry.is_some_and(|entry| entry.is_open) {
            true => self.queues[usize::from(has_slot)].enter(job.request.byte_size()),
            false => Err(Error::invalid(format!(
                "sequence {} {}: it never began, or it has ended, been idle for over {:?}, had a request fail or be cancelled, or lost its instance; begin one with 'sequence_start'",
                key.id,
                Sequence::NOT_OPEN,
                self.max_idle
            ))),
        };
        let place = match place {
            Ok(place) => place,
            Err(error) => {
                self.refused.push((job, error));
                self.abort(&key);
                return None;
            }
        };
        let serial = known.unwrap_or_else(|| self.open(key, job.reply.arrived()));
        let entry = self.entries.get_mut(&serial)?;
        if entry.shown_id != entry.key.id {
            sequence.id = Some(entry.shown_id.clone());
            sequence.write(&mut job.request.parameters);
        }
        entry.is_open = !sequence.ends;
        self.seated.extend(entry.seat.map(|seat| seat.0));
        entry.queue.push_back(Waiting { job, sequence, _place: Some(place) });
        entry.queue.back().map(|waiting| (serial, &waiting.job))
    }

    /// Lets a sequence's queued requests run, and takes no more of it.
    pub fn abort(&mut self, key: &SequenceKey) {
        if let Some(&serial) = self.serials.get(key) {
            self.entries.entry(serial).and_modify(|entry| entry.is_open = false);
            self.settle(serial);
        }
    }

    fn open(&mut self, key: SequenceKey, now: Instant) -> u64 {
        let shown_id = match &key.id {
            id if !self.shown.contains(&id.to_text()) => id.clone(),
            SequenceId::Number(_) => self.unused_id(),
            SequenceId::Text(_) => SequenceId::Text(self.unused_id().to_text()),
        };
        self.shown.insert(shown_id.to_text());
        self.serial += 1;
        self.serials.insert(key.clone(), self.serial);
        let entry = Entry {
            key,
            shown_id,
            seat: None,
            queue: VecDeque::new(),
            is_open: true,
            is_running: false,
            active: now,
            memory: Arc::default(),
        };
        self.entries.insert(self.serial, entry);
        self.backlog.insert(self.serial);
        self.seat_backlog();
        self.serial
    }

    pub fn next(&self, instance: usize, now: Instant) -> Next {
        let ready = self.slots[instance].iter().enumerate().filter_map(|(slot, serial)| {
            let entry = &self.entries[&(*serial)?];
            Some((entry.queue.front()?.job.reply.arrived(), slot, entry))
        });
        let mut ready = Vec::from_iter(ready);
        ready.sort_unstable_by_key(|it| (it.0, it.1));
        let Some(&(oldest, _, first)) = ready.first() else { return Next::Idle };
        let count = ready.len();
        ready.retain(|it| std::ptr::eq(it.2, first) || it.2.can_join(first));
        let can_grow = ready.len() == count && count < self.max_rows.min(self.capacity);
        ready.truncate(self.max_rows);

        let due = oldest + self.max_delay;
        match self.preferred.iter().rfind(|&&rows| rows <= ready.len()) {
            _ if now >= due && !self.max_delay.is_zero() => {}
            Some(&rows) if !self.is_direct => ready.truncate(rows),
            None if can_grow && now < due => return Next::WaitUntil(due),
            _ => {}
        }
        let serial = |slot: usize| self.slots[instance][slot];
        if !self.is_direct {
            return Next::Run(ready.iter().map(|it| serial(it.1)).collect());
        }
        let mut rows = vec![None; ready.iter().map(|it| it.1 + 1).max().unwrap_or(0)];
        ready.iter().for_each(|it| rows[it.1] = serial(it.1));
        Next::Run(rows)
    }

    /// Takes a sequence's next request. [`Self::finish`] must follow.
    pub fn pop(&mut self, serial: u64) -> Option<(Job, Sequence, Arc<Mutex<Memory>>)> {
        let entry = self.entries.get_mut(&serial)?;
        let Waiting { job, sequence, .. } = entry.queue.pop_front()?;
        entry.is_running = true;
        if sequence.starts {
            // A late word from the sequence that had this id must not reach the new one.
            entry.memory = Arc::default();
        }
        Some((job, sequence, Arc::clone(&entry.memory)))
    }

    /// `again` is its request, if the model wants that once more.
    pub fn finish(&mut self, serial: u64, again: Option<(Job, Sequence)>, now: Instant) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        (entry.is_running, entry.active) = (false, now);
        if let Some((job, sequence)) = again {
            entry.queue.push_front(Waiting { job, sequence, _place: None });
        }
        self.end_at_gap(serial);
        self.withdraw(serial);
    }

    /// Ends a sequence if its model has failed one of its requests.
    fn end_at_gap(&mut self, serial: u64) {
        let has_gap = |entry: &Entry| std::mem::take(&mut entry.memory.lock().has_gap);
        if self.entries.get(&serial).is_some_and(has_gap) {
            let problem =
                "an earlier request of the sequence failed or was cancelled, which ends it";
            self.cut(serial, 0, &Error::new(ErrorKind::Cancelled, problem));
            self.settle(serial);
        }
    }

    /// Ends a sequence at its first request whose caller has gone, since the rest would miss a step.
    pub fn withdraw(&mut self, serial: u64) {
        while let Some(entry) = self.entries.get_mut(&serial)
            && let Some(at) = entry.queue.iter().position(|it| it.job.reply.is_cancelled())
        {
            self.refused.extend(entry.queue.remove(at).map(|it| (it.job, after_cancelling())));
            self.cut(serial, at, &after_cancelling());
        }
        self.settle(serial);
    }

    /// Ends the sequences that had begun on an instance.
    pub fn lose(&mut self, instance: usize) {
        let error =
            Error::unavailable("the instance that held the sequence was restarted; begin it again");
        for serial in self.slots[instance].clone().into_iter().flatten() {
            self.cut(serial, 0, &error);
            self.settle(serial);
        }
    }

    /// Ends what has been idle, or without a slot, for too long. Gives when to call again.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        let due = self.entries.keys().filter(|&&it| self.deadline(it).is_some_and(|it| it <= now));
        for serial in Vec::from_iter(due.copied()) {
            let error = Error::unavailable(
                "the request's timeout expired while its sequence waited for a slot",
            );
            // An earlier one in this list may have made way for it.
            if self.deadline(serial).is_some()
                && let Some(entry) = self.entries.get_mut(&serial)
            {
                entry.is_open = false;
                self.refused.extend(entry.queue.drain(..).map(|it| (it.job, error.clone())));
                self.settle(serial);
            }
        }
        self.entries.keys().filter_map(|&serial| self.deadline(serial)).min()
    }

    pub fn deadline(&self, serial: u64) -> Option<Instant> {
        let entry = self.entries.get(&serial)?;
        let timeout =
            |Waiting { job, .. }: &Waiting| job.reply.arrived().checked_add(job.request.timeout?);
        match entry.seat {
            None => entry.queue.iter().filter_map(timeout).min(),
            _ => {
                (entry.queue.is_empty() && !entry.is_running).then(|| entry.active + self.max_idle)
            }
        }
    }

    /// Refuses a sequence's requests from `at` up to its next start.
    fn cut(&mut self, serial: u64, at: usize, error: &Error) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        let next = entry.queue.iter().skip(at).position(|it| it.sequence.starts);
        entry.is_open &= next.is_some();
        let end = next.map_or(entry.queue.len(), |next| at + next);
        self.refused.extend(entry.queue.drain(at..end).map(|it| (it.job, error.clone())));
    }

    /// Forgets a sequence if it is over.
    fn settle(&mut self, serial: u64) {
        let is_over = |it: &Entry| !it.is_open && !it.is_running && it.queue.is_empty();
        if self.entries.get(&serial).is_some_and(is_over)
            && let Some(entry) = self.entries.remove(&serial)
        {
            self.serials.remove(&entry.key);
            self.shown.remove(&entry.shown_id.to_text());
            self.backlog.remove(&serial);
            if let Some((instance, slot)) = entry.seat {
                self.slots[instance][slot] = None;
                self.seated.push(instance);
                self.seat_backlog();
            }
        }
    }

    /// The lowest of any instance, which spreads sequences and keeps batches short.
    fn free_seat(&self) -> Option<(usize, usize)> {
        let free = |slots: &Vec<Option<u64>>| {
            slots.iter().position(Option::is_none).unwrap_or(slots.len())
        };
        self.slots
            .iter()
            .map(free)
            .enumerate()
            .filter(|it| it.1 < self.capacity)
            .min_by_key(|it| it.1)
    }

    fn seat_backlog(&mut self) {
        while !self.backlog.is_empty()
            && let Some((instance, slot)) = self.free_seat()
            && let Some(serial) = self.backlog.pop_first()
        {
            let slots = &mut self.slots[instance];
            slots.resize(slots.len().max(slot + 1), None);
            slots[slot] = Some(serial);
            self.entries.entry(serial).and_modify(|entry| entry.seat = Some((instance, slot)));
            self.seated.push(instance);
        }
    }
}

impl Entry {
    /// Whether the two sequences' next requests, with their states, fit in one batch.
    fn can_join(&self, other: &Self) -> bool {
        let shapes = |entry: &Self| {
            let memory = entry.memory.lock();
            let states = if entry.queue[0].sequence.starts { &[] } else { &memory.states[..] };
            let shape = |it: &Named| (it.tensor.data_type(), it.tensor.shape().clone());
            if memory.has_grown { Vec::from_iter(states.iter().map(shape)) } else { Vec::new() }
        };
        self.queue[0].job.can_join(&other.queue[0].job) && shapes(self) == shapes(other)
    }
}

fn after_cancelling() -> Error {
    Error::new(
        ErrorKind::Cancelled,
        "an earlier request of the sequence was cancelled, which ends it",
    )
}
