//! The dynamic batcher: one queue in front of the instances of a stateless model.
//!
//! There is no scheduler thread. The model has a thread for each instance, and a thread that is
//! free takes the lock, forms the next batch itself, and runs it on any idle instance. So a request
//! crosses threads once on its way in and once on its way out. A request that is known to be very
//! quick skips even that, and runs on the thread that submits it.
//!
//! | File | Holds |
//! |---|---|
//! | This one | The [`Scheduler`] that a model holds, and what it does on the caller's thread |
//! | [`pool`] | The lock and the threads |
//! | [`state`] | What the lock guards, and the choice of an instance for a batch |
//! | [`queue`], [`policy`] | The choice of the requests for a batch, with priorities and timeouts |
//! | [`ordering`] | `preserve_ordering` |
//! | [`quick_path`] | The choice of the requests that run on their caller's thread |
//! | [`tuner`] | Auto-tuning of the batch size and the instances |
//!
//! The queue, the quick path and the tuner have no lock, thread or clock: they are given the time,
//! and return a decision.

mod ordering;
mod policy;
mod pool;
mod queue;
mod quick_path;
mod state;
#[cfg(test)]
mod tests;
mod tuner;

use std::sync::{Arc, Weak};

use despina_tensor::Result;

pub use self::tuner::{AutoTune, SingleThreadInstances};
use self::{policy::BatchPolicy, pool::InstancePool, state::PoolState};
use super::{
    handover::Resizable,
    instance::{IdentifiedInstances, InstanceId},
};
use crate::{
    backend::{Job, ModelLease, Scheduler, StartContext},
    channel::Withdraw,
};

/// The scheduler of a stateless model. When it is dropped, its threads finish the queue and then
/// free the instances.
pub(super) struct DynamicBatcher {
    pool: Arc<InstancePool>,
    /// The model's lease, of which each thread holds a clone.
    lease: ModelLease,
}

impl DynamicBatcher {
    pub fn start(
        context: &StartContext<'_>,
        instances: IdentifiedInstances,
        auto_tune: AutoTune,
    ) -> Result<Self> {
        let policy = BatchPolicy::new(context.config, context.limits);
        let instance_count = instances.len();
        let has_timeouts = policy.has_timeouts();
        let pool = InstancePool::new(&context.config.name, |waker| {
            PoolState::new(policy, instances, auto_tune, context.lease, waker)
        });
        // If a thread fails to start, dropping this value ends those that have started.
        let batcher = Self { pool, lease: context.lease.clone() };
        for _ in 0..instance_count {
            batcher.pool.spawn(context.lease, InstancePool::serve)?;
        }
        if has_timeouts {
            // Timeouts get their own thread, because one must fire while every instance is busy.
            batcher.pool.spawn(context.lease, InstancePool::watch_deadlines)?;
        }
        Ok(batcher)
    }
}

impl Scheduler for DynamicBatcher {
    fn submit(&self, job: Job) {
        let pool = &self.pool;
        let mut state = pool.state.lock();
        // On the quick path, this thread borrows an idle instance and runs the request itself.
        if state.queue.would_run_at_once(&job)
            && state.quick_path.admits(&job.request)
            // A copy to or from a GPU can wait for whatever else runs there.
            && job.device_bytes() == 0
            && let Some(mut instance) = state.take_instance()
        {
            let now = job.reply.arrived();
            instance.jobs.push(job);
            pool.run_batch(&mut state, instance, now);
            // Meanwhile, a request may have queued for this instance, or a reload may have removed
            // it.
            if !state.queue.is_empty() || !state.removed.is_empty() {
                pool.work_available.notify_one();
            }
            return;
        }

        let arrived = job.reply.arrived();
        let earlier_deadline = state.queue.next_deadline();
        match state.queue.push(job, arrived) {
            Ok((ticket, job)) => {
                job.reply.set_queue(Arc::downgrade(pool) as Weak<dyn Withdraw>, ticket)
            }
            Err((job, error)) => {
                drop(state);
                return job.reply.finish(Err(error));
            }
        }
        let has_deadline_changed = state.queue.next_deadline() != earlier_deadline;
        drop(state);
        pool.work_available.notify_one();
        if has_deadline_changed {
            pool.deadline_changed.notify_one();
        }
    }

    fn stop_delaying(&self) {
        self.pool.state.lock().queue.stop_delaying();
        self.pool.work_available.notify_all();
    }
}

impl Resizable for DynamicBatcher {
    fn resize(&self, ids: &[InstanceId], added: IdentifiedInstances) -> Result<()> {
        // Each removed instance ends a thread, so the new instances must get their threads first.
        for _ in &added {
            self.pool.spawn(&self.lease, InstancePool::serve)?;
        }
        self.pool.state.lock().set_instances(ids, added);
        self.pool.work_available.notify_all();
        Ok(())
    }
}

impl Drop for DynamicBatcher {
    fn drop(&mut self) {
        self.pool.state.lock().is_closed = true;
        self.stop_delaying();
        self.pool.deadline_changed.notify_one();
    }
}
