//! The sequence batcher. A sequence's requests run one at a time, in order, on one instance.

mod controls;
mod seats;
mod table;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Instant,
};

use despina_base::threads;
use despina_proto::ModelSequenceBatching;
use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

pub(super) use self::controls::Controls;
use self::table::{Next, Table};
use super::{
    Instance, InstanceId, Ticket,
    handover::{Identified, Resizable},
};
use crate::{
    Name, Named, Request, Responses, Sequence, SequenceKey,
    backend::{Alive, Context, Job, Scheduler},
    channel::Withdraw,
    sequence::{SequenceLanes, Statefulness},
};

pub struct Sequences(Arc<Shared>, Alive);

struct Shared {
    name: Name,
    lanes: Arc<SequenceLanes>,
    controls: Controls,
    /// The model may ask for a request again, and one with no id is a sequence of its own.
    is_iterative: bool,
    state: Mutex<State>,
    timer: Condvar,
}

struct State {
    table: Table,
    /// What wakes each instance's thread.
    work: BTreeMap<InstanceId, Arc<Condvar>>,
    /// When the timer will look next.
    alarm: Option<Instant>,
    closed: bool,
}

/// A request that is being run.
struct Turn {
    serial: u64,
    sequence: Sequence,
    /// Those that its caller gave.
    inputs: usize,
}

impl Sequences {
    pub fn start(
        context: &Context<'_>,
        batching: &ModelSequenceBatching,
        controls: Controls,
        instances: Identified,
    ) -> Result<Self> {
        let max_rows = context.config.max_batch_size.max(1) as usize;
        let table = Table::new(batching, max_rows, context.limits);
        let shared = Arc::new(Shared {
            name: context.config.name.as_str().into(),
            lanes: Arc::clone(context.lanes),
            controls,
            is_iterative: batching.iterative_sequence,
            state: Mutex::new(State { table, work: BTreeMap::new(), alarm: None, closed: false }),
            timer: Condvar::new(),
        });
        let sequences = Self(Arc::clone(&shared), context.alive.clone());
        let ids = Vec::from_iter(instances.iter().map(|(id, _)| *id));
        sequences.resize(&ids, instances)?;
        threads::spawn(&context.config.name, move || shared.watch_deadlines()).map(|()| sequences)
    }
}

impl Resizable for Sequences {
    fn resize(&self, ids: &[InstanceId], added: Identified) -> Result<()> {
        let mut outcome = Ok(());
        // The new threads wait for this lock, by when the table has their instances.
        let mut state = self.0.state.lock();
        for (id, instance) in added {
            let shared = Arc::clone(&self.0);
            let alive = self.1.clone();
            let started = threads::spawn(&self.0.name, move || {
                shared.serve(id, instance);
                drop(alive);
            });
            match started {
                Ok(()) => _ = state.work.insert(id, Arc::default()),
                Err(error) => outcome = Err(error),
            }
        }
        let running = Vec::from_iter(ids.iter().copied().filter(|id| state.work.contains_key(id)));
        // Without a thread for any of them, the old instances are better than none.
        if !running.is_empty() {
            state.table.set_instances(&running);
        }
        self.0.wake_all(&state);
        outcome
    }

    fn end_unversioned_sequences(&self) {
        let mut state = self.0.state.lock();
        state.table.close_unversioned();
        self.0.wake_all(&state);
    }
}

impl Scheduler for Sequences {
    fn submit(&self, mut job: Job) {
        let shared = &self.0;
        let sequence = Sequence::read(&job.request.parameters).and_then(|sequence| {
            if job.rows > 1 {
                Err(Error::invalid(format!(
                    "a request in a sequence must have a batch of 1, not {}",
                    job.rows
                )))
            } else if sequence.id.is_none() && !shared.is_iterative {
                Err(Error::invalid(
                    "the model takes sequences; give a 'sequence_id' that is not 0 or empty",
                ))
            } else {
                shared.controls.tensors(&sequence).map(|_| sequence)
            }
        });
        let sequence = match sequence {
            Ok(sequence) => sequence,
            Err(error) => {
                SequenceKey::of(&job.request).iter().for_each(|key| self.abort_sequence(key));
                return job.reply.finish(Err(error));
            }
        };
        let mut state = shared.state.lock();
        let (id, mut queued) = (sequence.id.clone(), sequence);
        let id = id.unwrap_or_else(|| {
            let id = state.table.unused_id();
            queued = Sequence { id: Some(id.clone()), starts: true, ends: false };
            queued.write(&mut job.request.parameters);
            queued.ends = true;
            id
        });
        let key = SequenceKey { tenant: job.request.tenant, id };
        if let Some((ticket, job)) = state.table.push(key, queued, job) {
            job.reply.set_place(Arc::downgrade(shared) as Weak<dyn Withdraw>, ticket);
        }
        shared.follow_up(&mut state);
    }

    fn statefulness(&self) -> Statefulness {
        Statefulness::Stateful
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        let mut state = self.0.state.lock();
        state.table.abort(sequence);
        self.0.follow_up(&mut state);
    }

    fn waits_for_slot(&self, sequence: &SequenceKey) -> Option<bool> {
        self.0.state.lock().table.waits_for_slot(sequence)
    }

    fn has_open_sequences(&self) -> bool {
        !self.0.state.lock().table.is_empty()
    }

    fn stop_delaying(&self) {
        let mut state = self.0.state.lock();
        state.table.stop_delaying();
        if self.1.0.is_retired() {
            state.table.retire();
        }
        self.0.wake_all(&state);
    }
}

impl Drop for Sequences {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        state.table.stop_delaying();
        state.table.close();
        self.0.wake_all(&state);
    }
}

impl Withdraw for Shared {
    fn withdraw(&self, ticket: Ticket) {
        let mut state = self.state.lock();
        state.table.withdraw(ticket);
        self.follow_up(&mut state);
    }
}

struct Alarm(Weak<Shared>, InstanceId);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            shared.state.lock().work.get(&self.1).map(|work| work.notify_one());
        }
    }
}

impl Shared {
    fn serve(self: &Arc<Self>, at: InstanceId, mut instance: Box<dyn Instance>) {
        let waker = Waker::from(Arc::new(Alarm(Arc::downgrade(self), at)));
        let mut state = self.state.lock();
        let mut incarnation = instance.incarnation();
        let work = Arc::clone(&state.work[&at]);
        while !(state.table.release_if_left(at) || (state.closed && state.table.is_empty())) {
            let next = state.table.next(at, Instant::now());
            if !matches!(next, Next::Run(_)) {
                instance.rest();
            }
            match next {
                Next::WaitUntil(due) => _ = work.wait_until(&mut state, due),
                Next::Run(rows) if instance.poll_ready(&waker) => {
                    let now = instance.incarnation();
                    // Implicit state is here, and so outlasts a process.
                    if std::mem::replace(&mut incarnation, now) != now
                        && self.controls.initial().is_empty()
                    {
                        state.table.lose(at);
                        self.follow_up(&mut state);
                    } else {
                        self.run(&mut state, &mut *instance, &rows);
                    }
                }
                _ => work.wait(&mut state),
            }
        }
        state.work.remove(&at);
        self.wake_all(&state);
        // The instance is freed after the lock, since that may take long.
        drop(state);
    }

    fn run(
        &self,
        state: &mut MutexGuard<'_, State>,
        instance: &mut dyn Instance,
        rows: &[Option<u64>],
    ) {
        let taken =
            Vec::from_iter(rows.iter().map(|row| Some(((*row)?, state.table.pop((*row)?)?))));
        let (turns, mut again) = MutexGuard::unlocked(state, || {
            let (mut turns, started) = (Vec::new(), Instant::now());
            let rows = Vec::from_iter(taken.into_iter().map(|row| {
                let (serial, (mut job, sequence, memory)) = row?;
                let inputs = job.request.inputs.len();
                job.reply.start(started);
                self.controls.supply(&mut job, &memory);
                turns.push(Turn { serial, sequence, inputs });
                Some(job)
            }));
            let (mut jobs, _unread) = self.fill(rows);
            // After a panic, dropping the jobs answers them.
            if catch_unwind(AssertUnwindSafe(|| instance.execute(&mut jobs))).is_err() {
                jobs.clear();
            }
            let id = |job: &Job| Sequence::read(&job.request.parameters).ok()?.id;
            (turns, Vec::from_iter(jobs.into_iter().filter_map(|job| Some((id(&job)?, job)))))
        });
        let now = Instant::now();
        for Turn { serial, sequence, inputs } in &turns {
            let at = again.iter().position(|it| Some(&it.0) == sequence.id.as_ref());
            let again = at.map(|at| {
                let (id, mut job) = again.swap_remove(at);
                job.request.inputs.truncate(*inputs);
                Sequence { id: Some(id), starts: false, ends: false }
                    .write(&mut job.request.parameters);
                (job, Sequence { starts: false, ..sequence.clone() })
            });
            state.table.finish(*serial, again, now);
        }
        self.follow_up(state);
    }

    /// Puts zeros, marked as not ready, in the empty rows. Those stay valid while their responses are held.
    fn fill(&self, rows: Vec<Option<Job>>) -> (Vec<Job>, Vec<Responses>) {
        let mut unread = Vec::new();
        let mut filler = |like: &Job| {
            let idle = self.controls.tensors(&Sequence::default()).ok()?;
            let blank = |Named { name, tensor }: &Named| {
                let zeros = || controls::zeros(tensor.data_type(), tensor.shape().clone()).ok();
                let control = idle.iter().find(|it| it.name == *name).map(|it| it.tensor.clone());
                Some(Named { name: name.clone(), tensor: control.or_else(zeros)? })
            };
            let inputs = like.request.inputs.iter().map(blank).collect::<Option<_>>()?;
            let (reply, responses) = like.reply.filler();
            unread.push(responses);
            Some(Job { request: Request { inputs, ..Request::default() }, rows: 1, reply })
        };
        let like = rows.iter().flatten().next();
        let fillers = rows.iter().filter(|row| row.is_none()).map(|_| filler(like?));
        let mut fillers = Vec::from_iter(fillers).into_iter();
        (rows.into_iter().filter_map(|row| row.or_else(|| fillers.next()?)).collect(), unread)
    }

    fn watch_deadlines(&self) {
        let mut state = self.state.lock();
        while !(state.closed && state.table.is_empty()) {
            state.table.expire(Instant::now(), |key| self.lanes.is_on_its_way(&self.name, key));
            state.alarm = state.table.next_deadline();
            if self.follow_up(&mut state) {
                continue;
            }
            match state.alarm {
                Some(alarm) => _ = self.timer.wait_until(&mut state, alarm),
                None => self.timer.wait(&mut state),
            }
        }
    }

    /// Acts on a change to the table. Gives whether the lock was released for that.
    fn follow_up(&self, state: &mut MutexGuard<'_, State>) -> bool {
        let deadline = state.table.next_deadline();
        if deadline.is_some_and(|it| state.alarm.is_none_or(|alarm| it < alarm)) {
            self.timer.notify_one();
        }
        let State { table, work, .. } = &mut **state;
        table.seated.drain(..).filter_map(|id| work.get(&id)).for_each(|it| _ = it.notify_one());
        let refused = std::mem::take(&mut state.table.refused);
        let has_any = !refused.is_empty();
        if has_any {
            MutexGuard::unlocked(state, || {
                refused.into_iter().for_each(|(job, why)| job.reply.finish(Err(why)))
            });
        }
        has_any
    }

    fn wake_all(&self, state: &State) {
        state.work.values().for_each(|work| _ = work.notify_one());
        self.timer.notify_one();
    }
}
