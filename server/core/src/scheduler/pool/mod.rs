//! The threads that run a model's instances. Each pulls its next batch from the queue itself, so
//! there is no scheduler thread, and one hand-off each way.

mod resize;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::{Duration, Instant},
};

use despina_base::threads;
use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    Cost, Instance, InstanceId, Latitude, Narrow,
    batcher::{Batcher, Next, Ticket, Work},
    handover::Identified,
    order::Order,
    policy::Policy,
    quick::{self, Quick},
    tuner::Tuner,
};
use crate::{
    backend::{Alive, Context, Job, Scheduler},
    channel::{Hold, Withdraw},
};

/// How many finished batches `preserve_ordering` holds before instances wait for the slow one.
const MAX_HELD_BATCHES: usize = 64;

/// A queue with dynamic batching in front of some instances.
pub struct Pool(Arc<Shared>, Alive);

struct Shared {
    state: Mutex<State>,
    /// There may be a batch to run.
    work: Condvar,
    /// The earliest deadline has changed.
    timer: Condvar,
    name: String,
}

struct State {
    batcher: Batcher<Job>,
    /// An instance is not tied to a thread, so that a quick request can borrow one.
    idle: Vec<Slot>,
    /// The config's instances, whether idle or running, in rising order.
    members: Vec<InstanceId>,
    /// Those that a reload has removed, and that have finished their batches.
    leaving: Vec<Slot>,
    quick: Quick,
    /// `None` if the config leaves nothing open.
    tuner: Option<Tuner>,
    /// Until they are first wanted.
    unloaded: Option<(Narrow, Alive)>,
    has_narrow: bool,
    /// Of the config's instances, and of the narrow ones.
    running: [usize; 2],
    order: Option<Order<Vec<Hold>>>,
    /// The config has `preserve_ordering`, and a lone instance has kept the order so far.
    is_order_implied: bool,
    closed: bool,
    /// For an instance that was not ready.
    waker: Waker,
}

/// An instance, and a list for its batches that is allocated once.
struct Slot {
    instance: Box<dyn Instance>,
    jobs: Vec<Job>,
    /// `None` for a narrow one.
    id: Option<InstanceId>,
}

impl Pool {
    pub fn start(context: &Context<'_>, instances: Identified, latitude: Latitude) -> Result<Self> {
        let policy = Policy::new(context.config, context.limits);
        let (count, has_timeouts) = (instances.len(), policy.has_timeouts());
        let narrow = latitude.narrow.filter(|_| !policy.preserve_ordering);
        let narrow_count = narrow.as_ref().map_or(0, |narrow| narrow.count);
        let state = |waker| State {
            tuner: (latitude.batches || narrow_count > 0)
                .then(|| Tuner::new(narrow_count, latitude.batches)),
            unloaded: narrow.map(|narrow| (narrow, context.alive.clone())),
            has_narrow: false,
            running: [0; 2],
            order: (policy.preserve_ordering && count > 1).then(Order::new),
            is_order_implied: policy.preserve_ordering && count == 1,
            batcher: Batcher::new(policy),
            members: instances.iter().map(|(id, _)| *id).collect(),
            idle: instances
                .into_iter()
                .map(|(id, instance)| Slot::new(Some(id), instance))
                .collect(),
            leaving: Vec::new(),
            quick: Quick::default(),
            closed: false,
            waker,
        };
        let shared = Arc::new_cyclic(|shared| Shared {
            state: Mutex::new(state(Arc::new(Alarm(shared.clone())).into())),
            work: Condvar::new(),
            timer: Condvar::new(),
            name: context.config.name.clone(),
        });
        let pool = Self(shared, context.alive.clone());
        for _ in 0..count {
            pool.0.spawn(context.alive, Shared::serve)?;
        }
        if has_timeouts {
            // Its own thread, because a timeout must fire while every instance is busy.
            pool.0.spawn(context.alive, Shared::watch_deadlines)?;
        }
        Ok(pool)
    }
}

struct Alarm(Weak<Shared>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.0.upgrade() {
            let _state = shared.state.lock();
            shared.work.notify_all();
        }
    }
}

impl Scheduler for Pool {
    fn submit(&self, job: Job) {
        let shared = &self.0;
        let mut state = shared.state.lock();
        if state.batcher.would_run_at_once(&job)
            && state.quick.admits(&job.request)
            // A copy to or from a GPU can wait for whatever else runs there.
            && job.device_bytes() == 0
            && let Some(mut slot) = state.take_slot()
        {
            let now = job.reply.arrived();
            slot.jobs.push(job);
            shared.run(&mut state, slot, now);
            if !state.batcher.is_empty() || !state.leaving.is_empty() {
                shared.work.notify_one();
            }
            return;
        }

        let (arrived, deadline) = (job.reply.arrived(), state.batcher.next_deadline());
        match state.batcher.push(job, arrived) {
            Ok((ticket, job)) => {
                job.reply.set_place(Arc::downgrade(shared) as Weak<dyn Withdraw>, ticket)
            }
            Err((job, error)) => {
                drop(state);
                return job.reply.finish(Err(error));
            }
        }
        let deadline_moved = state.batcher.next_deadline() != deadline;
        drop(state);
        shared.work.notify_one();
        if deadline_moved {
            shared.timer.notify_one();
        }
    }

    fn stop_delaying(&self) {
        self.0.state.lock().batcher.stop_delaying();
        self.0.work.notify_all();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.stop_delaying();
        self.0.timer.notify_one();
    }
}

impl Withdraw for Shared {
    fn withdraw(&self, ticket: Ticket) {
        let job = self.state.lock().batcher.withdraw(ticket);
        if let Some(job) = job {
            job.reply.abandon();
            // What is left may now make a preferred batch.
            self.work.notify_one();
        }
    }
}

impl Shared {
    fn spawn(
        self: &Arc<Self>,
        alive: &Alive,
        body: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) -> Result<()> {
        let (shared, alive) = (Arc::clone(self), alive.clone());
        threads::spawn(&self.name, move || {
            body(&shared);
            drop(alive);
        })
    }

    /// Loads the narrow instances, and then serves with them. If that fails, the model goes on as it was.
    fn widen(self: &Arc<Self>, narrow: Narrow, alive: &Alive) {
        let instances = match (narrow.load)() {
            Ok(instances) => instances,
            Err(error) => {
                return tracing::warn!("model '{}' gets no more instances: {error}", self.name);
            }
        };
        tracing::info!(
            "model '{}' takes {} narrow instances while it is crowded",
            self.name,
            narrow.count
        );
        let mut state = self.state.lock();
        let threads = state.idle.len() + state.running[0] + 1;
        state.idle.extend(instances.into_iter().map(|instance| Slot::new(None, instance)));
        state.has_narrow = true;
        drop(state);
        (threads..narrow.count).for_each(|_| _ = self.spawn(alive, Self::serve));
        self.serve();
    }

    fn serve(self: &Arc<Self>) {
        let mut state = self.state.lock();
        loop {
            // There is a thread for each instance, so one ends with each that is removed.
            if let Some(slot) = state.leaving.pop() {
                drop(state);
                self.work.notify_all();
                return drop(slot);
            }
            let now = Instant::now();
            if self.expire(&mut state, now) {
                continue;
            }
            state.batcher.triage(now);
            let next = state.batcher.next(now);
            if !matches!(next, Next::Run(_)) {
                state.rest();
            }
            match next {
                Next::Idle if state.closed => break,
                Next::Idle => self.work.wait(&mut state),
                Next::WaitUntil(due) => _ = self.work.wait_until(&mut state, due),
                Next::Run(count) => {
                    if state.wants_narrow()
                        && let Some((narrow, alive)) = state.unloaded.take()
                    {
                        let _ = self.spawn(&alive.clone(), move |own| own.widen(narrow, &alive));
                    }
                    let Some(mut slot) = state.take_slot() else {
                        self.work.wait(&mut state);
                        continue;
                    };
                    let count = state.batch(count, &slot);
                    slot.jobs.extend(std::iter::from_fn(|| state.batcher.pop()).take(count));
                    if state.batcher.is_empty() {
                        state.rest();
                    } else {
                        self.work.notify_one();
                    }
                    self.run(&mut state, slot, now);
                }
            }
        }
        // Freed here, since the last holder of `Shared` could be an async worker.
        let idle = (std::mem::take(&mut state.idle), state.unloaded.take());
        drop(state);
        self.work.notify_all();
        self.timer.notify_one();
        drop(idle);
    }

    /// Executes the slot's jobs with the lock released, and puts the slot back.
    fn run(&self, state: &mut MutexGuard<'_, State>, mut slot: Slot, started: Instant) {
        let turn = state
            .order
            .as_mut()
            .map(|order| (order.start(), slot.jobs.iter().map(|job| job.reply.hold()).collect()));
        let first = slot.jobs.first().filter(|_| state.members.len() == 1);
        let allowance = first.map_or(Duration::ZERO, |job| quick::allowance(&job.request));
        let (requests, kind) = (slot.jobs.len(), usize::from(slot.is_narrow()));
        let demand = state.demand() + requests;
        let bytes = state.tuner.as_ref().map(|_| slot.jobs.iter().map(Work::byte_size).sum());
        state.running[kind] += 1;
        let timing = MutexGuard::unlocked(state, || slot.execute(started));
        state.running[kind] -= 1;
        if let Some((tuner, bytes)) = state.tuner.as_mut().zip(bytes) {
            let took = timing.as_ref().map_or_else(|| started.elapsed(), |timing| timing.1);
            tuner.observe(requests, bytes, took, demand);
        }
        if let Some((dims, took)) = timing {
            state.quick.observe(dims, took, allowance);
        }
        if let (Some(order), Some((turn, holds))) = (&mut state.order, turn) {
            order.finish(turn, holds);
        }
        match slot.id.is_none_or(|id| state.members.binary_search(&id).is_ok()) {
            true => state.idle.push(slot),
            false => state.leaving.push(slot),
        }
    }

    fn watch_deadlines(self: &Arc<Self>) {
        let mut state = self.state.lock();
        while !(state.closed && state.batcher.is_empty()) {
            match state.batcher.next_deadline() {
                Some(deadline) => _ = self.timer.wait_until(&mut state, deadline),
                None => self.timer.wait(&mut state),
            }
            if self.expire(&mut state, Instant::now()) || !state.batcher.is_empty() {
                self.work.notify_one();
            }
        }
    }

    /// Gives whether any request was refused, for which the lock was released.
    fn expire(&self, state: &mut MutexGuard<'_, State>, now: Instant) -> bool {
        let expired = state.batcher.expire(now);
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

impl State {
    fn take_slot(&mut self) -> Option<Slot> {
        let may_start = match &self.order {
            Some(order) => order.held() < MAX_HELD_BATCHES,
            None => !self.is_order_implied || self.keep_order(),
        };
        if !may_start {
            self.rest();
            return None;
        }
        let is_narrow = self.has_narrow && self.wants_narrow();
        // One of the config's instances takes every core while it runs.
        if is_narrow && self.running[0] > 0 {
            return None;
        }
        let suits = |slot: &mut Slot| {
            slot.is_narrow() == is_narrow && slot.instance.poll_ready(&self.waker)
        };
        let at = self.idle.iter_mut().rposition(suits)?;
        Some(self.idle.remove(at))
    }

    fn demand(&self) -> usize {
        self.batcher.len() + self.running[0] + self.running[1]
    }

    fn wants_narrow(&self) -> bool {
        self.tuner.as_ref().is_some_and(|tuner| tuner.wants_narrow(self.demand()))
    }

    /// How many of the `count` requests that could be joined go to `slot`.
    fn batch(&self, count: usize, slot: &Slot) -> usize {
        let free = 1 + self.idle.iter().filter(|it| it.is_narrow() && slot.is_narrow()).count();
        self.tuner.as_ref().map_or(count, |tuner| tuner.batch(count, self.batcher.len(), free))
    }

    fn rest(&mut self) {
        self.idle.iter_mut().for_each(|slot| slot.instance.rest());
    }
}

impl Slot {
    fn new(id: Option<InstanceId>, instance: Box<dyn Instance>) -> Self {
        Self { instance, jobs: Vec::new(), id }
    }

    fn is_narrow(&self) -> bool {
        self.id.is_none()
    }

    /// Gives the shapes and duration of a lone request, if they predict those of the next.
    fn execute(&mut self, started: Instant) -> Option<(quick::Dims, Duration)> {
        for job in self.jobs.extract_if(.., |job| job.reply.is_cancelled()) {
            job.reply.abandon();
        }
        self.jobs.iter_mut().for_each(|job| job.reply.start(started));
        let dims = match &self.jobs[..] {
            [] => return None,
            [job] => Some(quick::dims(&job.request)),
            _ => None,
        };
        // After a panic, dropping the jobs answers them.
        let cost = catch_unwind(AssertUnwindSafe(|| self.instance.execute(&mut self.jobs)));
        self.jobs.clear();
        match cost {
            Ok(Cost::FollowsShapes(took)) => dims.map(|dims| (dims, took)),
            _ => None,
        }
    }
}

impl Work for Job {
    fn likely_abandoned_waits(&self) -> Option<std::ops::Range<Duration>> {
        self.reply.likely_abandoned_waits()
    }

    fn rows(&self) -> usize {
        self.rows
    }

    fn byte_size(&self) -> usize {
        self.request.byte_size()
    }

    fn priority(&self) -> u64 {
        self.request.priority
    }

    fn timeout(&self) -> Option<Duration> {
        self.request.timeout
    }

    fn can_join(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.request.inputs, &other.request.inputs);
        let signature = self.reply.signature();
        let is_ragged = |name: &str| signature.input(name).is_ok_and(|it| it.is_ragged);
        !ours.is_empty()
            && ours.len() == theirs.len()
            && (!signature.separates_tenants || self.request.tenant == other.request.tenant)
            && ours.iter().enumerate().all(|(at, a)| {
                // It is in the same place, unless the model keeps each caller's order.
                let b = theirs[at..].iter().chain(&theirs[..at]).find(|b| b.name == a.name);
                b.is_some_and(|b| a.tensor.can_join(&b.tensor) || is_ragged(&a.name))
            })
    }
}

#[cfg(test)]
mod tests;
