//! The threads that run a model's instances. Each pulls its next batch from the queue itself, so
//! there is no scheduler thread, and one hand-off each way.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    task::{Wake, Waker},
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{
    Cost, Instance,
    batcher::{Batcher, Next, Ticket, Work},
    order::Order,
    policy::Policy,
    quick::{self, Quick},
};
use crate::{
    backend::{Alive, Context, Job, Scheduler},
    channel::{Hold, Withdraw},
    tasks,
};

/// How many finished batches `preserve_ordering` holds before instances wait for the slow one.
const MAX_HELD_BATCHES: usize = 64;

/// A queue with dynamic batching in front of some instances.
pub struct Pool(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// There may be a batch to run.
    work: Condvar,
    /// The earliest deadline has changed.
    timer: Condvar,
    has_one_instance: bool,
}

struct State {
    batcher: Batcher<Job>,
    /// An instance is not tied to a thread, so that a quick request can borrow one.
    idle: Vec<Slot>,
    quick: Quick,
    order: Option<Order<Vec<Hold>>>,
    closed: bool,
    /// For an instance that was not ready.
    waker: Waker,
}

/// An instance, and a list for its batches that is allocated once.
struct Slot {
    instance: Box<dyn Instance>,
    jobs: Vec<Job>,
}

impl Pool {
    pub fn start(context: &Context<'_>, instances: Vec<Box<dyn Instance>>) -> Result<Self> {
        let policy = Policy::new(context.config, context.limits);
        let (count, has_timeouts) = (instances.len(), policy.has_timeouts());
        let state = |waker| State {
            order: (policy.preserve_ordering && count > 1).then(Order::new),
            batcher: Batcher::new(policy),
            idle: instances
                .into_iter()
                .map(|instance| Slot { instance, jobs: Vec::new() })
                .collect(),
            quick: Quick::default(),
            closed: false,
            waker,
        };
        let pool = Self(Arc::new_cyclic(|shared| Shared {
            state: Mutex::new(state(Arc::new(Alarm(shared.clone())).into())),
            work: Condvar::new(),
            timer: Condvar::new(),
            has_one_instance: count == 1,
        }));
        for _ in 0..count {
            pool.spawn(context, Shared::serve)?;
        }
        if has_timeouts {
            // Its own thread, because a timeout must fire while every instance is busy.
            pool.spawn(context, Shared::watch_deadlines)?;
        }
        Ok(pool)
    }

    fn spawn(&self, context: &Context<'_>, body: fn(&Shared)) -> Result<()> {
        let (shared, alive): (_, Alive) = (Arc::clone(&self.0), context.alive.clone());
        tasks::spawn(&context.config.name, move || {
            body(&shared);
            drop(alive);
        })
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
            if !state.batcher.is_empty() {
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

    fn hurry(&self) {
        self.0.state.lock().batcher.hurry();
        self.0.work.notify_all();
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.hurry();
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
    fn serve(&self) {
        let mut state = self.state.lock();
        loop {
            let now = Instant::now();
            if self.expire(&mut state, now) {
                continue;
            }
            let next = state.batcher.next(now);
            if !matches!(next, Next::Run(_)) {
                state.rest();
            }
            match next {
                Next::Idle if state.closed => break,
                Next::Idle => self.work.wait(&mut state),
                Next::WaitUntil(due) => _ = self.work.wait_until(&mut state, due),
                Next::Run(count) => {
                    let Some(mut slot) = state.take_slot() else {
                        self.work.wait(&mut state);
                        continue;
                    };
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
        let idle = std::mem::take(&mut state.idle);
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
        let first = slot.jobs.first().filter(|_| self.has_one_instance);
        let allowance = first.map_or(Duration::ZERO, |job| quick::allowance(&job.request));
        let timing = MutexGuard::unlocked(state, || slot.execute(started));
        if let Some((dims, took)) = timing {
            state.quick.observe(dims, took, allowance);
        }
        if let (Some(order), Some((turn, holds))) = (&mut state.order, turn) {
            order.finish(turn, holds);
        }
        state.idle.push(slot);
    }

    fn watch_deadlines(&self) {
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
        let may_start = self.order.as_ref().is_none_or(|order| order.held() < MAX_HELD_BATCHES);
        if !may_start {
            self.rest();
            return None;
        }
        let at = self.idle.iter_mut().rposition(|slot| slot.instance.poll_ready(&self.waker))?;
        Some(self.idle.remove(at))
    }

    fn rest(&mut self) {
        self.idle.iter_mut().for_each(|slot| slot.instance.rest());
    }
}

impl Slot {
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
        let is_ragged =
            |name: &str| self.reply.signature().input(name).is_ok_and(|it| it.is_ragged);
        !ours.is_empty()
            && ours.len() == theirs.len()
            && ours.iter().zip(theirs).all(|(a, b)| {
                a.name == b.name && (a.tensor.can_join(&b.tensor) || is_ragged(&a.name))
            })
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::mpsc::{self, Receiver, Sender},
        task::Context,
        thread,
    };

    use despina_tensor::ErrorKind;

    use super::*;
    use crate::{
        Model,
        testing::{self, answer, request, response},
    };

    /// An execution that lasts until it is dropped.
    struct Running {
        values: Vec<u8>,
        _gate: Sender<()>,
    }

    /// Echoes X, after the test lets it. A value of 255 makes it panic.
    struct Gated(Sender<Running>);

    impl Instance for Gated {
        fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
            let values: Vec<u8> = jobs
                .iter()
                .map(|job| job.request.inputs[0].tensor.buffer().to_bytes()[0])
                .collect();
            assert!(!values.contains(&255));
            let (_gate, opened) = mpsc::channel();
            let _ = self.0.send(Running { values: values.clone(), _gate });
            let _ = opened.recv();
            for (job, value) in jobs.drain(..).zip(values) {
                job.reply.finish(Ok(Some(response(&[value]))));
            }
            Cost::Unknown
        }
    }

    fn gated(batching: &str, count: usize) -> (Model, Receiver<Running>) {
        let (sender, runs) = mpsc::channel();
        let instances = (0..count).map(|_| Box::new(Gated(sender.clone())) as _).collect();
        (
            testing::model(
                &format!("max_batch_size: 4 dynamic_batching {{ {batching} }}"),
                instances,
            ),
            runs,
        )
    }

    #[test]
    fn a_caller_that_leaves_frees_its_place_and_is_never_run() {
        let (model, runs) = gated("default_queue_policy { max_queue_size: 2 }", 1);
        let _first = model.submit(request(&[1]));
        let busy = runs.recv().unwrap();
        let (leaves, _stays) = (model.submit(request(&[2])), model.submit(request(&[3])));
        assert_eq!(answer(model.submit(request(&[4]))).unwrap_err().kind(), ErrorKind::Unavailable);
        drop(leaves);
        let _next = model.submit(request(&[5]));
        drop(busy);
        assert_eq!(runs.recv().unwrap().values, [3, 5]);
    }

    #[test]
    fn a_timeout_fires_while_the_instance_is_busy() {
        let (model, runs) = gated("default_queue_policy { allow_timeout_override: true }", 1);
        let _first = model.submit(request(&[1]));
        let _busy = runs.recv().unwrap();
        let hurried = crate::Request { timeout: Some(Duration::from_millis(1)), ..request(&[2]) };
        assert!(answer(model.submit(hurried)).unwrap_err().message().contains("timeout"));
    }

    #[test]
    fn a_dropped_model_finishes_its_queue_and_then_frees_its_instances() {
        let (model, runs) = gated("max_queue_delay_microseconds: 3600000000", 2);
        let responses = model.submit(request(&[7]));
        drop(model);
        assert_eq!(runs.iter().count(), 1);
        assert_eq!(answer(responses).unwrap(), [7]);
    }

    #[test]
    fn a_panic_fails_its_own_batch_alone() {
        let (model, runs) = gated("", 1);
        drop(runs);
        assert_eq!(answer(model.submit(request(&[255]))).unwrap_err().kind(), ErrorKind::Internal);
        assert_eq!(answer(model.submit(request(&[1]))).unwrap(), [1]);
    }

    #[test]
    fn preserve_ordering_holds_a_response_until_earlier_ones_have_left() {
        let (model, runs) = gated("preserve_ordering: true", 2);
        let first = model.submit(request(&[1]));
        let slow = runs.recv().unwrap();
        let mut second = model.submit(request(&[2]));
        drop(runs.recv().unwrap());
        // The third can only start once the second has finished.
        let _third = model.submit(request(&[3]));
        let _running = runs.recv().unwrap();
        assert!(second.poll_event(&mut Context::from_waker(Waker::noop())).is_pending());
        drop(slow);
        assert_eq!((answer(first).unwrap(), answer(second).unwrap()), (vec![1], vec![2]));
    }

    #[test]
    fn a_request_runs_on_its_callers_thread_only_once_it_is_known_to_be_quick() {
        struct Witness(Cost, thread::ThreadId);
        impl Instance for Witness {
            fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
                let on_caller = u8::from(thread::current().id() == self.1);
                jobs.remove(0).reply.finish(Ok(Some(response(&[on_caller]))));
                self.0
            }
        }
        for (cost, learns) in [(Cost::FollowsShapes(Duration::ZERO), true), (Cost::Unknown, false)]
        {
            let model = testing::model(
                "max_batch_size: 1",
                vec![Box::new(Witness(cost, thread::current().id()))],
            );
            let on_caller = |values: &[u8]| {
                thread::sleep(Duration::from_millis(1));
                answer(model.submit(request(values))).unwrap() == [1]
            };
            assert!(!on_caller(&[0]));
            assert_eq!((0..200).any(|_| on_caller(&[0])), learns);
            assert!(!on_caller(&[0, 0]));
        }
    }
}
