//! The scheduler of a model that may call other models, and so may pass its callers' sequences on.
//!
//! Its queue could reorder a sequence's steps, and its instances could run them together. So each step
//! waits outside the queue until the one before it has been run.

use std::{
    future::poll_fn,
    sync::{Arc, OnceLock},
    task::{self, Poll, Waker},
};

use despina_tensor::Result;
use parking_lot::Mutex;

use super::{Backlog, Cost, Instance, Instances, Latitude};
use crate::{
    Name,
    backend::{Context, Job, Scheduler},
    config,
    reply::cancelled,
    sequence::{SequenceGate, SequenceKey, Statefulness, Turn},
    tasks::Tasks,
};

/// [`super::start`] for such a model. It must call [`SequenceGate::note_state`] whenever it passes a sequence on.
pub fn start_calling(
    context: &Context<'_>,
    mut instances: Instances,
    gate: Arc<SequenceGate>,
) -> Result<Box<dyn Scheduler>> {
    if config::sequence_batching(context.config).is_some() {
        return super::start(context, instances, Latitude::default());
    }
    if context.config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
        instances = instances.into_iter().map(|it| Box::new(Decoupled(it)) as _).collect();
    }
    Ok(Box::new(Calling {
        pool: super::start(context, instances, Latitude::default())?.into(),
        gate,
        backlog: Backlog::new(context.limits),
        name: context.signature.name().clone(),
        tasks: OnceLock::new(),
    }))
}

/// A turn that is settled by whichever comes first: a response, the request's end, or the end of `execute`.
#[derive(Clone)]
pub(crate) struct SharedTurn(Arc<Mutex<Option<Turn>>>);

impl SharedTurn {
    pub fn settle(&self, has_run: bool) {
        let turn = self.0.lock().take();
        if let Some(turn) = turn.filter(|_| has_run) {
            turn.pass();
        }
    }
}

struct Calling {
    pool: Arc<dyn Scheduler>,
    gate: Arc<SequenceGate>,
    /// The steps that wait for their turn.
    backlog: Backlog,
    name: Name,
    /// Its thread starts with the first sequence.
    tasks: OnceLock<Result<Tasks>>,
}

impl Scheduler for Calling {
    fn submit(&self, mut job: Job) {
        // A recursive call would wait for the step that waits for it.
        let turn = (!job.request.is_recursive).then(|| self.gate.join(&job.request));
        let Some(turn) = turn.flatten() else { return self.pool.submit(job) };
        let tasks = self.tasks.get_or_init(|| Tasks::start(&self.name)).as_ref();
        // A step whose turn has come does not wait here, so those of other sequences cannot keep it out.
        let must_wait = turn.poll(&task::Context::from_waker(Waker::noop())).is_pending();
        let place = must_wait.then(|| self.backlog.enter(job.request.byte_size())).transpose();
        let (tasks, place) = match (tasks, place) {
            (Ok(tasks), Ok(place)) => (tasks, place),
            (Err(error), _) => return job.reply.finish(Err(error.clone())),
            (_, Err(full)) => return job.reply.finish(Err(full)),
        };
        let pool = Arc::clone(&self.pool);
        let step = async move {
            let outcome = poll_fn(|context| match job.reply.poll_change(context, false) {
                Poll::Ready(()) => Poll::Ready(Err(cancelled())),
                Poll::Pending => turn.poll(context),
            });
            let outcome = outcome.await;
            drop(place);
            job.reply.turn = Some(SharedTurn(Arc::new(Mutex::new(Some(turn)))));
            match outcome {
                Ok(()) => pool.submit(job),
                Err(error) => job.reply.finish(Err(error)),
            }
        };
        tasks.run(step).detach();
    }

    fn stop_delaying(&self) {
        self.pool.stop_delaying();
    }

    fn statefulness(&self) -> Statefulness {
        if self.gate.has_state() { Statefulness::Stateful } else { Statefulness::Unknown }
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        self.gate.abort(sequence);
    }
}

/// A decoupled model may hold back a step's responses until later steps have come, so those must not wait for them.
struct Decoupled(Box<dyn Instance>);

impl Instance for Decoupled {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
        let turns = Vec::from_iter(jobs.iter().filter_map(|job| job.reply.turn.clone()));
        let cost = self.0.execute(jobs);
        turns.iter().for_each(|turn| turn.settle(true));
        cost
    }

    fn poll_ready(&mut self, waker: &Waker) -> bool {
        self.0.poll_ready(waker)
    }

    fn rest(&mut self) {
        self.0.rest();
    }

    fn incarnation(&self) -> u64 {
        self.0.incarnation()
    }
}
