//! The dynamic batcher's lock, and the threads that run its batches and fire its timeouts.
//!
//! The lock is released whenever an instance runs or is freed, and whenever a request is refused.

use std::{
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::Instant,
};

use despina_base::threads;
use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    queue::NextBatch,
    state::{PoolState, PooledInstance},
    tuner::SingleThreadInstances,
};
use crate::{backend::ModelLease, channel::Withdraw, scheduler::ticket::QueueTicket};

/// What a dynamic batcher shares with its threads.
pub(super) struct InstancePool {
    pub state: Mutex<PoolState>,
    /// Wakes the serving threads when there may be a batch to run or an instance to free.
    pub work_available: Condvar,
    /// Wakes the timeout thread when the earliest deadline has changed, or the batcher has closed.
    pub deadline_changed: Condvar,
    model_name: String,
}

/// Wakes the serving threads when an instance that was not ready may have become so.
struct PoolWaker(Weak<InstancePool>);

impl InstancePool {
    /// Makes a pool with no threads. `make_state` is given the waker for the pool's instances.
    pub fn new(model_name: &str, make_state: impl FnOnce(Waker) -> PoolState) -> Arc<Self> {
        Arc::new_cyclic(|pool| {
            let waker = Waker::from(Arc::new(PoolWaker(pool.clone())));
            Self {
                state: Mutex::new(make_state(waker)),
                work_available: Condvar::new(),
                deadline_changed: Condvar::new(),
                model_name: model_name.to_owned(),
            }
        })
    }

    /// Starts a thread that runs `body`. The model counts as in memory until the thread ends.
    pub fn spawn(
        self: &Arc<Self>,
        lease: &ModelLease,
        body: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> Result<()> {
        let pool = Arc::clone(self);
        let lease = lease.clone();
        threads::spawn(&self.model_name, move || {
            body(&pool);
            drop(lease);
        })
    }

    /// The body of a serving thread. It runs batches until the batcher is closed and the queue is
    /// empty.
    pub fn serve(self: &Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            // There is a thread for each instance, so a thread ends with each removed instance.
            if let Some(instance) = state.removed.pop() {
                drop(state);
                self.work_available.notify_all();
                drop(instance);
                return;
            }
            let now = Instant::now();
            if self.refuse_expired(&mut state, now) {
                continue;
            }
            state.queue.demote_likely_abandoned(now);
            let next = state.queue.next_batch(now);
            if !matches!(next, NextBatch::Run(_)) {
                state.release_reservations();
            }
            match next {
                NextBatch::Idle if state.is_closed => break,
                NextBatch::Idle => self.work_available.wait(&mut state),
                NextBatch::WaitUntil(due) => {
                    self.work_available.wait_until(&mut state, due);
                }
                NextBatch::Run(count) => self.run_or_wait(&mut state, count, now),
            }
        }
        // The instances are freed here, since the last holder of the pool could be a thread of the
        // async runtime, where nothing slow may run.
        let instances = state.take_all_instances();
        drop(state);
        self.work_available.notify_all();
        self.deadline_changed.notify_one();
        drop(instances);
    }

    /// Runs up to `count` requests from the front of the queue, or waits if no instance can take
    /// them.
    fn run_or_wait(
        self: &Arc<Self>,
        state: &mut MutexGuard<'_, PoolState>,
        count: usize,
        now: Instant,
    ) {
        if let Some((instances, lease)) = state.take_single_threaded_to_load() {
            // If the thread cannot start, the model goes on with the instances that it has.
            let _ = self.spawn(&lease.clone(), move |pool| {
                pool.load_single_threaded_and_serve(instances, &lease);
            });
        }
        let Some(mut instance) = state.take_instance() else {
            self.work_available.wait(state);
            return;
        };
        state.fill_batch(&mut instance, count);
        if state.queue.is_empty() {
            state.release_reservations();
        } else {
            self.work_available.notify_one();
        }
        self.run_batch(state, instance, now);
    }

    /// Executes the instance's jobs with the lock released, and puts the instance back.
    pub fn run_batch(
        &self,
        state: &mut MutexGuard<'_, PoolState>,
        mut instance: PooledInstance,
        started: Instant,
    ) {
        let batch = state.begin_batch(&instance, started);
        let timing = MutexGuard::unlocked(state, || instance.execute(started));
        state.finish_batch(instance, batch, timing);
    }

    /// Loads the single-threaded instances, starts the further threads that they need, and then
    /// serves as one of those threads. If loading fails, the model goes on as it was.
    fn load_single_threaded_and_serve(
        self: &Arc<Self>,
        single_threaded: SingleThreadInstances,
        lease: &ModelLease,
    ) {
        let instances = match (single_threaded.load)() {
            Ok(instances) => instances,
            Err(error) => {
                tracing::warn!("model '{}' gets no more instances: {error}", self.model_name);
                return;
            }
        };
        tracing::info!(
            "model '{}' takes {} narrow instances while it is crowded",
            self.model_name,
            single_threaded.count
        );
        let mut state = self.state.lock();
        // Each instance so far has a thread, and this thread is one more.
        let thread_count = state.instances_in_service() + 1;
        state.add_single_threaded(instances);
        drop(state);
        for _ in thread_count..single_threaded.count {
            // A thread that cannot start only lowers the concurrency.
            let _ = self.spawn(lease, Self::serve);
        }
        self.serve();
    }

    /// The body of the timeout thread.
    pub fn watch_deadlines(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while !(state.is_closed && state.queue.is_empty()) {
            match state.queue.next_deadline() {
                Some(deadline) => {
                    self.deadline_changed.wait_until(&mut state, deadline);
                }
                None => self.deadline_changed.wait(&mut state),
            }
            let has_refused = self.refuse_expired(&mut state, Instant::now());
            if has_refused || !state.queue.is_empty() {
                self.work_available.notify_one();
            }
        }
    }

    /// Applies the timeouts that are due. Returns whether it refused any request, in which case it
    /// has released the lock for a moment.
    fn refuse_expired(&self, state: &mut MutexGuard<'_, PoolState>, now: Instant) -> bool {
        let expired = state.queue.expire(now);
        if expired.is_empty() {
            return false;
        }
        MutexGuard::unlocked(state, || {
            for (job, timeout) in expired {
                let message =
                    format!("the request's timeout expired after {timeout:?} in the queue");
                job.reply.finish(Err(Error::unavailable(message)));
            }
        });
        true
    }
}

impl Withdraw for InstancePool {
    fn withdraw(&self, ticket: QueueTicket) {
        let job = self.state.lock().queue.withdraw(ticket);
        if let Some(job) = job {
            job.reply.abandon();
            // The remaining requests may now make a preferred batch size.
            self.work_available.notify_one();
        }
    }
}

impl Wake for PoolWaker {
    fn wake(self: Arc<Self>) {
        if let Some(pool) = self.0.upgrade() {
            // Taking the lock ensures that the thread which polled the instance is waiting by now.
            let _state = pool.state.lock();
            pool.work_available.notify_all();
        }
    }
}
