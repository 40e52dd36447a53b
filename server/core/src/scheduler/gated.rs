//! Keeps sequences in order at a model that has no sequence batcher but may call one that has.
//!
//! A Python model can pass its caller's sequence on to another model. Its own dynamic batcher could
//! reorder the sequence's steps, and its instances could run two of them at once. So each step
//! waits at a [`SequenceGate`], outside the queue, until the step before it has been run.

use std::{
    future::poll_fn,
    sync::{Arc, OnceLock},
    task::{self, Poll, Waker},
};

use despina_tensor::Result;

use super::{
    instance::{ExecutionCost, Instance},
    quota::QueueQuota,
};
use crate::{
    Name,
    backend::{Job, Scheduler, StartContext},
    reply::cancelled,
    sequence::{SequenceGate, SequenceKey, SharedTurn, Statefulness},
    tasks::Tasks,
};

/// A gate in front of another scheduler. A request that is in no sequence goes straight through.
pub(super) struct GatedScheduler {
    inner: Arc<dyn Scheduler>,
    gate: Arc<SequenceGate>,
    /// The quota for the steps that wait at the gate.
    quota: QueueQuota,
    model_name: Name,
    /// The thread on which steps wait. It starts when the first sequence arrives.
    tasks: OnceLock<Result<Tasks>>,
}

impl GatedScheduler {
    pub fn new(
        context: &StartContext<'_>,
        inner: Arc<dyn Scheduler>,
        gate: Arc<SequenceGate>,
    ) -> Self {
        Self {
            inner,
            gate,
            quota: QueueQuota::new(context.limits),
            model_name: context.signature.name().clone(),
            tasks: OnceLock::new(),
        }
    }
}

impl Scheduler for GatedScheduler {
    fn submit(&self, mut job: Job) {
        // A recursive request takes no turn, since it would wait for the step that is waiting for
        // it.
        let turn = if job.request.is_recursive { None } else { self.gate.join(&job.request) };
        let Some(turn) = turn else { return self.inner.submit(job) };
        let tasks = self.tasks.get_or_init(|| Tasks::start(&self.model_name)).as_ref();
        // A step whose turn has come needs no permit, so the steps of other sequences that fill the
        // quota cannot keep it out.
        let must_wait = turn.poll(&task::Context::from_waker(Waker::noop())).is_pending();
        let permit =
            if must_wait { self.quota.enter(job.request.byte_size()).map(Some) } else { Ok(None) };
        let tasks = match tasks {
            Ok(tasks) => tasks,
            Err(error) => return job.reply.finish(Err(error.clone())),
        };
        let permit = match permit {
            Ok(permit) => permit,
            Err(queue_full) => return job.reply.finish(Err(queue_full)),
        };
        let inner = Arc::clone(&self.inner);
        let wait_and_submit = async move {
            let turn_or_cancellation = poll_fn(|context| {
                let or_room = false;
                match job.reply.poll_change(context, or_room) {
                    Poll::Ready(()) => Poll::Ready(Err(cancelled())),
                    Poll::Pending => turn.poll(context),
                }
            });
            let result = turn_or_cancellation.await;
            drop(permit);
            // From here on, the reply passes the turn or drops it.
            job.reply.turn = Some(SharedTurn::new(turn));
            match result {
                Ok(()) => inner.submit(job),
                Err(error) => job.reply.finish(Err(error)),
            }
        };
        tasks.run(wait_and_submit).detach();
    }

    fn stop_delaying(&self) {
        self.inner.stop_delaying();
    }

    fn statefulness(&self) -> Statefulness {
        if self.gate.is_stateful() { Statefulness::Stateful } else { Statefulness::Unknown }
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.gate.abort(sequence);
    }
}

/// An instance of a decoupled model, which passes each step's turn as soon as `execute` returns.
///
/// Such a model may hold back a step's responses until later steps have arrived, so those steps
/// must not wait for a response.
pub(super) struct DecoupledInstance(Box<dyn Instance>);

impl DecoupledInstance {
    pub fn wrap(instance: Box<dyn Instance>) -> Box<dyn Instance> {
        Box::new(Self(instance))
    }
}

impl Instance for DecoupledInstance {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> ExecutionCost {
        let turns: Vec<SharedTurn> = jobs.iter().filter_map(|job| job.reply.turn.clone()).collect();
        let cost = self.0.execute(jobs);
        let has_run = true;
        for turn in &turns {
            turn.settle(has_run);
        }
        cost
    }

    fn poll_ready(&mut self, waker: &Waker) -> bool {
        self.0.poll_ready(waker)
    }

    fn release_reservation(&mut self) {
        self.0.release_reservation();
    }

    fn incarnation(&self) -> u64 {
        self.0.incarnation()
    }
}
