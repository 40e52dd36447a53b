//! Decides which sequence has which slot, and who runs together. It has no thread or clock.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque},
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_proto::{ModelSequenceBatching, model_sequence_batching::StrategyChoice};
use despina_tensor::{Error, ErrorKind};
use parking_lot::Mutex;

use super::{
    controls::Memory,
    seats::{Seat, Seats},
};
use crate::{
    Name, Named, Sequence, SequenceId, SequenceKey,
    backend::Job,
    scheduler::{
        InstanceId, QueueLimits, QueuePermit, Ticket, backlog::SequenceBacklog, batcher::Work,
        policy::micros,
    },
};

/// How many steps of other shapes are passed over in the search for a batch.
const MAX_PASSED_OVER: usize = 256;

pub struct Table {
    /// A sequence keeps its row of the batch.
    is_direct: bool,
    max_rows: usize,
    /// The sizes of batch that do not wait, in rising order.
    preferred: Vec<usize>,
    max_delay: Duration,
    max_idle: Duration,
    seats: Seats,
    entries: BTreeMap<u64, Entry>,
    serials: HashMap<SequenceKey, u64>,
    /// The ids by which the model knows its sequences.
    shown: HashSet<Name>,
    /// Numbers the sequences, and their steps.
    serial: u64,
    /// When each sequence has been idle, or without a slot, for too long.
    deadlines: BTreeSet<(Instant, u64)>,
    /// Those that wait for a slot.
    backlog: BTreeSet<u64>,
    limits: SequenceBacklog,
    /// To be answered once the lock has been released.
    pub refused: Vec<(Job, Error)>,
    /// The instances that have a new sequence to look at.
    pub seated: Vec<InstanceId>,
}

struct Entry {
    key: SequenceKey,
    /// What the model is told. It is the caller's id, unless another tenant's sequence had that.
    shown_id: SequenceId,
    seat: Option<Seat>,
    queue: VecDeque<Waiting>,
    /// Whether a request that is no start may follow.
    is_open: bool,
    is_running: bool,
    /// Whether its last request did.
    names_version: bool,
    active: Instant,
    /// While it has no slot, the timeouts of its requests, each with the request's number.
    timeouts: BTreeSet<(Instant, u64)>,
    /// As it is listed among the ready ones, and among the deadlines.
    listed_arrival: Option<Instant>,
    listed_deadline: Option<Instant>,
    memory: Arc<Mutex<Memory>>,
}

struct Waiting {
    /// Rises along a queue.
    number: u64,
    job: Job,
    sequence: Sequence,
    _place: Option<QueuePermit>,
}

pub enum Next {
    Idle,
    WaitUntil(Instant),
    /// A serial for each row, or `None` for one that only fills a place.
    Run(Vec<Option<u64>>),
}

impl Table {
    pub fn new(batching: &ModelSequenceBatching, max_rows: usize, limits: QueueLimits) -> Self {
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
        Self {
            is_direct: !matches!(batching.strategy_choice, Some(StrategyChoice::Oldest(_))),
            max_rows,
            preferred,
            max_delay: micros(delay),
            max_idle: micros(batching.max_sequence_idle_microseconds),
            seats: Seats::new(capacity),
            entries: BTreeMap::new(),
            serials: HashMap::new(),
            shown: HashSet::new(),
            serial: 0,
            deadlines: BTreeSet::new(),
            backlog: BTreeSet::new(),
            limits: SequenceBacklog::new(limits),
            refused: Vec::new(),
            seated: Vec::new(),
        }
    }

    /// From now on, only these instances get new sequences. The others keep those that they have.
    pub fn set_instances(&mut self, ids: &[InstanceId]) {
        self.seats.set_instances(ids);
        self.seat_backlog();
    }

    /// Forgets an instance that has been removed and has no sequence left, and gives whether it did.
    pub fn release_if_left(&mut self, instance: InstanceId) -> bool {
        self.seats.release_if_left(instance)
    }

    pub fn waits_for_slot(&self, key: &SequenceKey) -> Option<bool> {
        Some(self.entries[self.serials.get(key)?].seat.is_none())
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// No batch waits to grow.
    pub fn stop_delaying(&mut self) {
        self.max_delay = Duration::ZERO;
    }

    /// No client can reach the model any more, so a quiet sequence soon makes way for the backlog.
    pub fn retire(&mut self) {
        self.max_idle = self.max_idle.min(Duration::from_secs(1));
        self.settle_all();
    }

    /// Each sequence ends with the requests that it has.
    pub fn close(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.is_open = false);
        self.settle_all();
    }

    /// The same, for the sequences whose callers name no version.
    pub fn close_unversioned(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.is_open &= entry.names_version);
        self.settle_all();
    }

    /// It fits every type that a model may take ids in, and is far from those that callers count up.
    pub fn unused_id(&self) -> SequenceId {
        let numbers =
            std::iter::repeat_with(|| SequenceId::Number(fastrand::u64(1 << 30..1 << 31)));
        let is_free = |id: &SequenceId| !self.shown.contains(&id.to_text());
        numbers.into_iter().find(is_free).expect("there is no end of numbers")
    }

    /// Gives the job and its place, unless that is refused.
    pub fn push(
        &mut self,
        key: SequenceKey,
        mut sequence: Sequence,
        mut job: Job,
    ) -> Option<(Ticket, &Job)> {
        // A decoupled model may fail a request long after its execution.
        self.serials.get(&key).copied().into_iter().for_each(|serial| self.end_at_gap(serial));
        let known = self.serials.get(&key).copied();
        let entry = known.map(|serial| &self.entries[&serial]);
        let has_slot = entry.map_or_else(|| self.seats.free().is_some(), |it| it.seat.is_some());
        let has_steps = entry.is_some_and(|entry| !entry.queue.is_empty());
        let place = match sequence.starts || entry.is_some_and(|entry| entry.is_open) {
            true => self.limits.enter(job.request.byte_size(), has_slot, has_steps),
            false => Err(Sequence::not_open(
                &key.id,
                format_args!(
                    "it never began, or it has ended, been idle for over {:?}, had a request fail or be cancelled, or lost its instance",
                    self.max_idle
                ),
            )),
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
        entry.names_version = job.request.names_version;
        self.seated.extend(entry.seat.map(|seat| seat.instance));
        self.serial += 1;
        let waiting = Waiting { number: self.serial, job, sequence, _place: Some(place) };
        entry.timeouts.extend(waiting.timeout().filter(|_| entry.seat.is_none()));
        entry.queue.push_back(waiting);
        self.relist(serial);
        let waiting = self.entries[&serial].queue.back()?;
        Some((Ticket::for_step(serial, waiting.number), &waiting.job))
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
            names_version: false,
            active: now,
            timeouts: BTreeSet::new(),
            listed_arrival: None,
            listed_deadline: None,
            memory: Arc::default(),
        };
        self.entries.insert(self.serial, entry);
        self.backlog.insert(self.serial);
        self.seat_backlog();
        self.serial
    }

    pub fn next(&self, instance: InstanceId, now: Instant) -> Next {
        let mut ready = self.seats.ready(instance);
        let count = ready.len();
        let Some(oldest) = ready.next() else { return Next::Idle };
        let first = &self.entries[&oldest.1];
        let others = ready.take(self.max_rows + MAX_PASSED_OVER);
        let others = others.filter(|(_, serial)| self.entries[serial].can_join(first));
        let mut batch = Vec::from_iter([oldest].into_iter().chain(others).take(self.max_rows));
        let can_grow = batch.len() == count && count < self.max_rows.min(self.seats.capacity);

        let due = first.queue[0].job.reply.arrived() + self.max_delay;
        match self.preferred.iter().rfind(|&&rows| rows <= batch.len()) {
            _ if now >= due && !self.max_delay.is_zero() => {}
            Some(&rows) if !self.is_direct => batch.truncate(rows),
            None if can_grow && now < due => return Next::WaitUntil(due),
            _ => {}
        }
        if !self.is_direct {
            return Next::Run(batch.into_iter().map(|(_, serial)| Some(serial)).collect());
        }
        let mut rows = vec![None; batch.iter().map(|(slot, _)| slot + 1).max().unwrap_or(0)];
        batch.into_iter().for_each(|(slot, serial)| rows[slot] = Some(serial));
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
        let memory = Arc::clone(&entry.memory);
        self.relist(serial);
        Some((job, sequence, memory))
    }

    /// `again` is its request, if the model wants that once more.
    pub fn finish(&mut self, serial: u64, again: Option<(Job, Sequence)>, now: Instant) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        entry.is_running = false;
        entry.active = now;
        if let Some((job, sequence)) = again {
            entry.queue.push_front(Waiting { number: 0, job, sequence, _place: None });
        }
        self.end_at_gap(serial);
        // A request that comes again has no ticket by which it could have been withdrawn.
        self.withdraw_at(serial, 0);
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

    /// Ends a sequence at a request whose caller has gone, since the rest would miss a step.
    pub fn withdraw(&mut self, ticket: Ticket) {
        let (serial, number) = ticket.sequence_and_step();
        let Some(entry) = self.entries.get(&serial) else { return };
        // One that has left the queue may be at its front again, in an iterative sequence.
        let at = entry.queue.binary_search_by_key(&number, |waiting| waiting.number);
        self.withdraw_at(serial, at.unwrap_or(0));
    }

    fn withdraw_at(&mut self, serial: u64, at: usize) {
        while let Some(entry) = self.entries.get(&serial)
            && entry.queue.get(at).is_some_and(|waiting| waiting.job.reply.is_cancelled())
        {
            self.refuse(serial, at..at + 1, &after_cancelling());
            self.cut(serial, at, &after_cancelling());
        }
        self.settle(serial);
    }

    /// Ends the sequences that had begun on an instance.
    pub fn lose(&mut self, instance: InstanceId) {
        let error =
            Error::unavailable("the instance that held the sequence was restarted; begin it again");
        for serial in self.seats.sequences(instance) {
            self.cut(serial, 0, &error);
            self.settle(serial);
        }
    }

    /// Ends what has been idle, or without a slot, for too long. A sequence is not idle while its next
    /// step `is_on_its_way` through an ensemble.
    pub fn expire(&mut self, now: Instant, is_on_its_way: impl Fn(&SequenceKey) -> bool) {
        while let Some(&(_, serial)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            let entry = self.entries.get_mut(&serial).expect("only sequences have deadlines");
            if entry.seat.is_some() && is_on_its_way(&entry.key) {
                // At the least a moment, so that a tiny limit cannot keep the timer spinning.
                entry.active = now + Duration::from_millis(10).saturating_sub(self.max_idle);
            } else {
                entry.is_open = false;
                let problem = "the request's timeout expired while its sequence waited for a slot";
                let all = 0..entry.queue.len();
                self.refuse(serial, all, &Error::unavailable(problem));
            }
            self.settle(serial);
        }
    }

    /// When to call [`Self::expire`].
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(due, _)| *due)
    }

    /// Refuses a sequence's requests from `at` up to its next start.
    fn cut(&mut self, serial: u64, at: usize, error: &Error) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        let next = entry.queue.range(at..).position(|it| it.sequence.starts);
        entry.is_open &= next.is_some();
        let end = next.map_or(entry.queue.len(), |next| at + next);
        self.refuse(serial, at..end, error);
    }

    fn refuse(&mut self, serial: u64, range: Range<usize>, error: &Error) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        for waiting in entry.queue.drain(range) {
            if let Some(timeout) = waiting.timeout() {
                entry.timeouts.remove(&timeout);
            }
            self.refused.push((waiting.job, error.clone()));
        }
    }

    /// Follows any change to a sequence, and forgets it if it is over.
    fn settle(&mut self, serial: u64) {
        self.relist(serial);
        if self.entries.get(&serial).is_some_and(Entry::is_over)
            && let Some(entry) = self.entries.remove(&serial)
        {
            self.serials.remove(&entry.key);
            self.shown.remove(&entry.shown_id.to_text());
            self.backlog.remove(&serial);
            if let Some(seat) = entry.seat {
                self.seats.vacate(seat);
                self.seated.push(seat.instance);
                self.seat_backlog();
            }
        }
    }

    fn settle_all(&mut self) {
        Vec::from_iter(self.entries.keys().copied()).into_iter().for_each(|it| self.settle(it));
    }

    /// Brings a sequence's places among the ready ones and among the deadlines up to date.
    fn relist(&mut self, serial: u64) {
        let Some(entry) = self.entries.get_mut(&serial) else { return };
        let deadline = match entry.seat {
            None => entry.timeouts.first().map(|(due, _)| *due),
            Some(seat) => {
                let arrival = entry.queue.front().map(|waiting| waiting.job.reply.arrived());
                let old = std::mem::replace(&mut entry.listed_arrival, arrival);
                self.seats.set_ready(seat, old, arrival);
                let is_idle = entry.is_open && !entry.is_running && entry.queue.is_empty();
                is_idle.then(|| entry.active + self.max_idle)
            }
        };
        if let Some(old) = std::mem::replace(&mut entry.listed_deadline, deadline) {
            self.deadlines.remove(&(old, serial));
        }
        self.deadlines.extend(deadline.map(|due| (due, serial)));
    }

    fn seat_backlog(&mut self) {
        while !self.backlog.is_empty()
            && let Some(seat) = self.seats.free()
            && let Some(serial) = self.backlog.pop_first()
        {
            self.seats.take(seat, serial);
            self.entries.entry(serial).and_modify(|entry| {
                entry.seat = Some(seat);
                entry.timeouts.clear();
            });
            self.relist(serial);
            self.seated.push(seat.instance);
        }
    }
}

impl Waiting {
    /// When its caller stops waiting for a slot, and its number.
    fn timeout(&self) -> Option<(Instant, u64)> {
        Some((self.job.reply.arrived().checked_add(self.job.request.timeout?)?, self.number))
    }
}

impl Entry {
    fn is_over(&self) -> bool {
        !self.is_open && !self.is_running && self.queue.is_empty()
    }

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
