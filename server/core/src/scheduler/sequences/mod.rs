//! The sequence batcher. A sequence's requests run one at a time, in order, on one instance.

mod controls;
mod table;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Instant,
};

use despina_proto::ModelSequenceBatching;
use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

pub(super) use self::controls::Controls;
use self::table::{Next, Table};
use super::{Instance, Ticket};
use crate::{
    Named, Request, Responses, Sequence, SequenceKey,
    backend::{Alive, Context, Job, Scheduler},
    channel::Withdraw,
    sequence::Statefulness,
    tasks,
};

pub struct Sequences(Arc<Shared>, Alive);

struct Shared {
    controls: Controls,
    /// The model may ask for a request again, and one with no id is a sequence of its own.
    is_iterative: bool,
    state: Mutex<State>,
    /// For each instance.
    work: Vec<Condvar>,
    timer: Condvar,
}

struct State {
    table: Table,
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
        instances: Vec<Box<dyn Instance>>,
    ) -> Result<Self> {
        let max_rows = context.config.max_batch_size.max(1) as usize;
        let table = Table::new(batching, max_rows, instances.len(), context.limits);
        let sequences = Self(
            Arc::new(Shared {
                controls,
                is_iterative: batching.iterative_sequence,
                state: Mutex::new(State { table, alarm: None, closed: false }),
                work: instances.iter().map(|_| Condvar::new()).collect(),
                timer: Condvar::new(),
            }),
            context.alive.clone(),
        );
        for (at, instance) in instances.into_iter().enumerate() {
            let (shared, alive) = (Arc::clone(&sequences.0), context.alive.clone());
            tasks::spawn(&context.config.name, move || {
                shared.serve(at, instance);
                drop(alive);
            })?;
        }
        let shared = Arc::clone(&sequences.0);
        tasks::spawn(&context.config.name, move || shared.watch_deadlines()).map(|()| sequences)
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
        let serial = state.table.push(key, queued, job).map(|(serial, job)| {
            job.reply
                .set_place(Arc::downgrade(shared) as Weak<dyn Withdraw>, Ticket::numbered(serial));
            serial
        });
        shared.follow_up(&mut state, serial);
    }

    fn statefulness(&self) -> Statefulness {
        Statefulness::Stateful
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        let mut state = self.0.state.lock();
        state.table.abort(sequence);
        self.0.follow_up(&mut state, None);
    }

    fn has_open_sequences(&self) -> bool {
        !self.0.state.lock().table.is_empty()
    }

    fn hurry(&self) {
        let mut state = self.0.state.lock();
        state.table.hurry();
        if self.1.0.is_retired() {
            state.table.retire();
        }
        self.0.wake_all();
    }
}

impl Drop for Sequences {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.closed = true;
        state.table.hurry();
        state.table.close();
        self.0.wake_all();
    }
}

impl Withdraw for Shared {
    fn withdraw(&self, ticket: Ticket) {
        let mut state = self.state.lock();
        state.table.withdraw(ticket.number());
        self.follow_up(&mut state, [ticket.number()]);
    }
}

struct Alarm(Weak<Shared>, usize);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            let _state = shared.state.lock();
            shared.work[self.1].notify_one();
        }
    }
}

impl Shared {
    fn serve(self: &Arc<Self>, at: usize, mut instance: Box<dyn Instance>) {
        let waker = Waker::from(Arc::new(Alarm(Arc::downgrade(self), at)));
        let (mut state, mut incarnation) = (self.state.lock(), instance.incarnation());
        while !(state.closed && state.table.is_empty()) {
            let next = state.table.next(at, Instant::now());
            if !matches!(next, Next::Run(_)) {
                instance.rest();
            }
            match next {
                Next::WaitUntil(due) => _ = self.work[at].wait_until(&mut state, due),
                Next::Run(rows) if instance.poll_ready(&waker) => {
                    let now = instance.incarnation();
                    // Implicit state is here, and so outlasts a process.
                    if std::mem::replace(&mut incarnation, now) != now
                        && self.controls.initial().is_empty()
                    {
                        state.table.lose(at);
                        self.follow_up(&mut state, None);
                    } else {
                        self.run(&mut state, &mut *instance, &rows);
                    }
                }
                _ => self.work[at].wait(&mut state),
            }
        }
        drop(state);
        self.wake_all();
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
        self.follow_up(state, turns.iter().map(|turn| turn.serial));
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
            state.alarm = state.table.expire(Instant::now());
            if self.follow_up(&mut state, None) {
                continue;
            }
            match state.alarm {
                Some(alarm) => _ = self.timer.wait_until(&mut state, alarm),
                None => self.timer.wait(&mut state),
            }
        }
    }

    /// Acts on a change to the table. Gives whether the lock was released for that.
    fn follow_up(
        &self,
        state: &mut MutexGuard<'_, State>,
        changed: impl IntoIterator<Item = u64>,
    ) -> bool {
        let deadline = changed.into_iter().filter_map(|serial| state.table.deadline(serial)).min();
        if deadline.is_some_and(|it| state.alarm.is_none_or(|alarm| it < alarm)) {
            self.timer.notify_one();
        }
        state.table.seated.drain(..).for_each(|instance| _ = self.work[instance].notify_one());
        let refused = std::mem::take(&mut state.table.refused);
        let has_any = !refused.is_empty();
        if has_any {
            MutexGuard::unlocked(state, || {
                refused.into_iter().for_each(|(job, why)| job.reply.finish(Err(why)))
            });
        }
        has_any
    }

    fn wake_all(&self) {
        self.work.iter().chain([&self.timer]).for_each(|it| _ = it.notify_one());
    }
}
