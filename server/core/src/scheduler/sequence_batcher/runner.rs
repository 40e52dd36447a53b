//! The sequence batcher's lock, and the threads that run its batches and fire its timeouts.
//!
//! Each instance has a thread of its own, because a sequence's steps can run on no other instance.
//! The lock is released whenever an instance runs or is freed, and whenever a request is refused.

use std::{
    collections::BTreeMap,
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Instant,
};

use despina_proto::ModelSequenceBatching;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    inputs::ImplicitInputs,
    strategy::NextSequenceBatch,
    table::{PoppedStep, SequenceTable},
};
use crate::{
    Name, Sequence, SequenceId,
    backend::{Job, StartContext},
    channel::Withdraw,
    scheduler::{
        instance::{Instance, InstanceId},
        ticket::QueueTicket,
    },
    sequence::SequenceLanes,
};

/// What a sequence batcher shares with its threads.
pub(super) struct SequenceRunner {
    pub model_name: Name,
    /// The server's gates, which know whether a sequence's next step is on its way to this model.
    lanes: Arc<SequenceLanes>,
    pub implicit_inputs: ImplicitInputs,
    /// Whether the config has `iterative_sequence`. The model may then ask to run a request again,
    /// and a request with no id is a sequence of its own.
    pub is_iterative: bool,
    pub state: Mutex<RunnerState>,
    /// Wakes the timeout thread.
    deadline_changed: Condvar,
}

/// What the sequence batcher's lock guards.
pub(super) struct RunnerState {
    pub table: SequenceTable,
    /// What wakes each instance's thread. An instance is listed for as long as it has a thread.
    pub work_available: BTreeMap<InstanceId, Arc<Condvar>>,
    /// When the timeout thread will next wake by itself.
    timer_due: Option<Instant>,
    /// Whether the batcher has been dropped, so that no more requests will come.
    pub is_closed: bool,
}

/// What the runner keeps of a step while an instance has its job.
struct RunningStep {
    /// The serial number of the step's sequence.
    serial: u64,
    sequence: Sequence,
    /// How many inputs the caller gave. The implicit inputs follow those.
    caller_input_count: usize,
}

/// What an instance has left after a batch.
struct ExecutedBatch {
    steps: Vec<RunningStep>,
    /// The jobs that an iterative model wants to run again, each with the id of its sequence.
    rescheduled: Vec<(SequenceId, Job)>,
}

/// Wakes an instance's thread when the instance, which was not ready, may have become so.
struct InstanceWaker {
    runner: Weak<SequenceRunner>,
    instance: InstanceId,
}

impl SequenceRunner {
    /// Makes a runner with no instances and no threads.
    pub fn new(
        context: &StartContext<'_>,
        batching: &ModelSequenceBatching,
        implicit_inputs: ImplicitInputs,
    ) -> Self {
        let max_batch_size = context.config.max_batch_size.max(1) as usize;
        let state = RunnerState {
            table: SequenceTable::new(batching, max_batch_size, context.limits),
            work_available: BTreeMap::new(),
            timer_due: None,
            is_closed: false,
        };
        Self {
            model_name: context.config.name.as_str().into(),
            lanes: Arc::clone(context.sequence_lanes),
            implicit_inputs,
            is_iterative: batching.iterative_sequence,
            state: Mutex::new(state),
            deadline_changed: Condvar::new(),
        }
    }

    /// The body of an instance's thread. It runs batches until a reload has removed the instance or
    /// the batcher has closed, and the remaining sequences have ended.
    pub fn serve(self: &Arc<Self>, id: InstanceId, mut instance: Box<dyn Instance>) {
        let waker = InstanceWaker { runner: Arc::downgrade(self), instance: id };
        let waker = Waker::from(Arc::new(waker));
        let mut state = self.state.lock();
        let mut incarnation = instance.incarnation();
        let work_available = Arc::clone(&state.work_available[&id]);
        while !(state.table.forget_if_drained(id) || state.is_finished()) {
            let next = state.table.next_batch(id, Instant::now());
            if !matches!(next, NextSequenceBatch::Run(_)) {
                instance.release_reservation();
            }
            match next {
                NextSequenceBatch::Run(rows) if instance.poll_ready(&waker) => {
                    let earlier = mem::replace(&mut incarnation, instance.incarnation());
                    // Implicit state is kept in the batcher, so it outlasts a restart of the
                    // instance.
                    if incarnation != earlier && self.implicit_inputs.states.is_empty() {
                        state.table.end_sequences_on(id);
                        self.apply_effects(&mut state);
                    } else {
                        self.run_batch(&mut state, &mut *instance, &rows);
                    }
                }
                NextSequenceBatch::WaitUntil(due) => {
                    work_available.wait_until(&mut state, due);
                }
                NextSequenceBatch::Run(_) | NextSequenceBatch::Idle => {
                    work_available.wait(&mut state);
                }
            }
        }
        state.work_available.remove(&id);
        self.wake_all(&state);
        // Freeing the instance may take long, so the lock is released first.
        drop(state);
    }

    /// Runs the next step of each of these sequences, with the lock released.
    fn run_batch(
        &self,
        state: &mut MutexGuard<'_, RunnerState>,
        instance: &mut dyn Instance,
        rows: &[Option<u64>],
    ) {
        let popped =
            rows.iter().map(|row| row.and_then(|serial| state.table.pop(serial))).collect();
        let ExecutedBatch { steps, mut rescheduled } =
            MutexGuard::unlocked(state, || self.execute(instance, popped));
        let now = Instant::now();
        for step in &steps {
            state.table.finish(step.serial, step.take_rescheduled(&mut rescheduled), now);
        }
        self.apply_effects(state);
    }

    /// Adds the implicit inputs to each step, pads the empty rows, and executes the batch.
    fn execute(&self, instance: &mut dyn Instance, rows: Vec<Option<PoppedStep>>) -> ExecutedBatch {
        let started = Instant::now();
        let mut steps = Vec::new();
        let prepare = |row: Option<PoppedStep>| {
            let PoppedStep { serial, mut job, sequence, memory } = row?;
            let caller_input_count = job.request.inputs.len();
            job.reply.start(started);
            self.implicit_inputs.add_to(&mut job, &memory);
            steps.push(RunningStep { serial, sequence, caller_input_count });
            Some(job)
        };
        let rows = rows.into_iter().map(prepare).collect();
        // Dropping the fillers' responses would cancel the fillers, so they are kept until the end.
        let (mut jobs, _filler_responses) = self.implicit_inputs.fill_empty_rows(rows);
        if catch_unwind(AssertUnwindSafe(|| instance.execute(&mut jobs))).is_err() {
            // Dropping the jobs answers them with an error.
            jobs.clear();
        }
        let with_sequence_id = |job: Job| {
            let id = Sequence::read(&job.request.parameters).ok()?.id?;
            Some((id, job))
        };
        ExecutedBatch {
            steps,
            rescheduled: jobs.into_iter().filter_map(with_sequence_id).collect(),
        }
    }

    /// The body of the timeout thread.
    pub fn watch_deadlines(&self) {
        let mut state = self.state.lock();
        while !state.is_finished() {
            let has_step_in_transit = |key: &_| self.lanes.is_in_transit(&self.model_name, key);
            state.table.expire(Instant::now(), has_step_in_transit);
            state.timer_due = state.table.next_deadline();
            let has_unlocked = self.apply_effects(&mut state);
            if has_unlocked {
                continue;
            }
            match state.timer_due {
                Some(due) => {
                    self.deadline_changed.wait_until(&mut state, due);
                }
                None => self.deadline_changed.wait(&mut state),
            }
        }
    }

    /// Does what a change to the table calls for: wakes the threads that it concerns, and answers
    /// the requests that it has refused. Returns whether the lock was released, which answering
    /// takes.
    pub fn apply_effects(&self, state: &mut MutexGuard<'_, RunnerState>) -> bool {
        if let Some(deadline) = state.table.next_deadline()
            && state.timer_due.is_none_or(|timer_due| deadline < timer_due)
        {
            self.deadline_changed.notify_one();
        }
        let RunnerState { table, work_available, .. } = &mut **state;
        for instance in table.instances_to_wake.drain(..) {
            if let Some(work_available) = work_available.get(&instance) {
                work_available.notify_one();
            }
        }
        let refused = mem::take(&mut table.refused);
        if refused.is_empty() {
            return false;
        }
        MutexGuard::unlocked(state, || {
            for (job, error) in refused {
                job.reply.finish(Err(error));
            }
        });
        true
    }

    /// Wakes every instance's thread, and the timeout thread.
    pub fn wake_all(&self, state: &RunnerState) {
        for work_available in state.work_available.values() {
            work_available.notify_one();
        }
        self.deadline_changed.notify_one();
    }
}

impl RunnerState {
    /// Returns whether the batcher has been dropped and its last sequence has ended.
    fn is_finished(&self) -> bool {
        self.is_closed && self.table.is_empty()
    }
}

impl RunningStep {
    /// Takes this step's job out of `rescheduled`, if it is there, and prepares it to be queued
    /// again. The job loses its implicit inputs, and no longer starts its sequence.
    fn take_rescheduled(
        &self,
        rescheduled: &mut Vec<(SequenceId, Job)>,
    ) -> Option<(Job, Sequence)> {
        let index = rescheduled.iter().position(|(id, _)| Some(id) == self.sequence.id.as_ref())?;
        let (id, mut job) = rescheduled.swap_remove(index);
        job.request.inputs.truncate(self.caller_input_count);
        Sequence { id: Some(id), starts: false, ends: false }.write(&mut job.request.parameters);
        Some((job, Sequence { starts: false, ..self.sequence.clone() }))
    }
}

impl Withdraw for SequenceRunner {
    fn withdraw(&self, ticket: QueueTicket) {
        let mut state = self.state.lock();
        state.table.withdraw(ticket);
        self.apply_effects(&mut state);
    }
}

impl Wake for InstanceWaker {
    fn wake(self: Arc<Self>) {
        let Some(runner) = self.runner.upgrade() else { return };
        let state = runner.state.lock();
        if let Some(work_available) = state.work_available.get(&self.instance) {
            work_available.notify_one();
        }
    }
}
