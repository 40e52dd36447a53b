//! The sequence batcher, which schedules a stateful model.
//!
//! A *sequence* is a series of requests with one `sequence_id`, and each request is a *step*. The
//! steps of a sequence must run one at a time, in order, on the instance that holds its state. So
//! each instance has a fixed number of *batch slots*. A sequence takes a slot when it starts, and
//! keeps it until it ends or has been idle for too long. If no slot is free, it waits in the
//! *backlog*. A batch is made of one step from each of several of an instance's sequences.
//!
//! A step that fails or is cancelled ends its sequence, since the later steps would otherwise run
//! on a state that lacks it. They are refused, up to the next step that has `sequence_start`.
//!
//! | File | Holds |
//! |---|---|
//! | This one | The [`Scheduler`] that a model holds, and what it does on the caller's thread |
//! | [`runner`] | The lock, each instance's thread, and the timeout thread |
//! | [`table`] | The decisions: which sequence has which slot, what runs next, and what ends |
//! | [`live_sequence`] | One sequence and its queued steps |
//! | [`slots`] | The batch slots of all the instances |
//! | [`strategy`] | The direct and oldest strategies, which form the batches |
//! | [`inputs`], [`controls`], [`implicit_state`] | The inputs that the batcher adds to each step |

mod controls;
mod implicit_state;
mod inputs;
mod live_sequence;
mod runner;
mod slots;
mod strategy;
mod table;

use std::sync::{Arc, Weak};

use despina_base::threads;
use despina_proto::ModelSequenceBatching;
use despina_tensor::{Error, Result};

pub(super) use self::inputs::ImplicitInputs;
use self::runner::SequenceRunner;
use super::{
    handover::Resizable,
    instance::{IdentifiedInstances, InstanceId},
};
use crate::{
    Sequence, SequenceKey,
    backend::{Job, ModelLease, Scheduler, StartContext},
    channel::Withdraw,
    sequence::Statefulness,
};

/// The scheduler of a stateful model. When it is dropped, each sequence ends with the steps that it
/// has queued, and the threads then free the instances.
pub(super) struct SequenceBatcher {
    runner: Arc<SequenceRunner>,
    /// The model's lease, of which each instance's thread holds a clone.
    lease: ModelLease,
}

impl SequenceBatcher {
    pub fn start(
        context: &StartContext<'_>,
        batching: &ModelSequenceBatching,
        implicit_inputs: ImplicitInputs,
        instances: IdentifiedInstances,
    ) -> Result<Self> {
        let runner = Arc::new(SequenceRunner::new(context, batching, implicit_inputs));
        // If a thread fails to start, dropping this value ends those that have started.
        let batcher = Self { runner: Arc::clone(&runner), lease: context.lease.clone() };
        let ids: Vec<InstanceId> = instances.iter().map(|(id, _)| *id).collect();
        batcher.resize(&ids, instances)?;
        threads::spawn(&context.config.name, move || runner.watch_deadlines())?;
        Ok(batcher)
    }

    /// Reads a job's sequence parameters, and checks that the model can take the job.
    fn check(&self, job: &Job) -> Result<Sequence> {
        let sequence = Sequence::read(&job.request.parameters)?;
        if job.rows > 1 {
            return Err(Error::invalid(format!(
                "a request in a sequence must have a batch of 1, not {}",
                job.rows
            )));
        }
        if sequence.id.is_none() && !self.runner.is_iterative {
            return Err(Error::invalid(
                "the model takes sequences; give a 'sequence_id' that is not 0 or empty",
            ));
        }
        // Making the control inputs fails if the id does not fit the type that the model takes.
        self.runner.implicit_inputs.controls.tensors(&sequence)?;
        Ok(sequence)
    }
}

impl Scheduler for SequenceBatcher {
    fn submit(&self, mut job: Job) {
        let mut sequence = match self.check(&job) {
            Ok(sequence) => sequence,
            Err(error) => {
                if let Some(key) = SequenceKey::of(&job.request) {
                    self.abort_sequence(&key);
                }
                return job.reply.finish(Err(error));
            }
        };
        let mut state = self.runner.state.lock();
        let id = match &sequence.id {
            Some(id) => id.clone(),
            None => {
                // At an iterative model, a request with no id is a sequence of its own. The table
                // knows that it is the last step, but the model is not told so, since the model
                // itself decides how often the request runs.
                let id = state.table.unused_id();
                sequence = Sequence { id: Some(id.clone()), starts: true, ends: false };
                sequence.write(&mut job.request.parameters);
                sequence.ends = true;
                id
            }
        };
        let key = SequenceKey { tenant: job.request.tenant, id };
        if let Some((ticket, job)) = state.table.push(key, sequence, job) {
            job.reply.set_queue(Arc::downgrade(&self.runner) as Weak<dyn Withdraw>, ticket);
        }
        self.runner.apply_effects(&mut state);
    }

    fn statefulness(&self) -> Statefulness {
        Statefulness::Stateful
    }

    fn abort_sequence(&self, sequence: &SequenceKey) {
        let mut state = self.runner.state.lock();
        state.table.abort(sequence);
        self.runner.apply_effects(&mut state);
    }

    fn waits_for_slot(&self, sequence: &SequenceKey) -> Option<bool> {
        self.runner.state.lock().table.waits_for_slot(sequence)
    }

    fn has_open_sequences(&self) -> bool {
        !self.runner.state.lock().table.is_empty()
    }

    fn stop_delaying(&self) {
        let mut state = self.runner.state.lock();
        state.table.stop_delaying();
        if self.lease.0.is_retired() {
            state.table.shorten_idle_timeout();
        }
        self.runner.wake_all(&state);
    }
}

impl Resizable for SequenceBatcher {
    fn resize(&self, ids: &[InstanceId], added: IdentifiedInstances) -> Result<()> {
        let mut result = Ok(());
        // The new threads wait for this lock, so the table has their instances before they look.
        let mut state = self.runner.state.lock();
        for (id, instance) in added {
            let runner = Arc::clone(&self.runner);
            let lease = self.lease.clone();
            let spawned = threads::spawn(&self.runner.model_name, move || {
                runner.serve(id, instance);
                drop(lease);
            });
            match spawned {
                Ok(()) => {
                    state.work_available.insert(id, Arc::default());
                }
                Err(error) => result = Err(error),
            }
        }
        let has_thread = |id: &InstanceId| state.work_available.contains_key(id);
        let running_ids: Vec<InstanceId> = ids.iter().copied().filter(has_thread).collect();
        // If none of the instances has a thread, the old instances are better than none.
        if !running_ids.is_empty() {
            state.table.set_instances(&running_ids);
        }
        self.runner.wake_all(&state);
        result
    }

    fn end_unversioned_sequences(&self) {
        let mut state = self.runner.state.lock();
        state.table.close_unversioned();
        self.runner.wake_all(&state);
    }
}

impl Drop for SequenceBatcher {
    fn drop(&mut self) {
        let mut state = self.runner.state.lock();
        state.is_closed = true;
        state.table.stop_delaying();
        state.table.close_all();
        self.runner.wake_all(&state);
    }
}
