//! The rate limiter, which makes the instances of all models share named, counted resources.
//!
//! An instance runs a batch only while it holds the resources that its `instance_group` asks for.
//! Instances that wait are served by stride scheduling. Each has a counter called its *pass*, the
//! lowest pass goes first, and each execution adds the instance's `priority` to its pass. So an
//! instance of priority 2 gets half as many executions as one of priority 1.

use std::{collections::BTreeMap, mem, sync::Arc, task::Waker};

use despina_proto::ModelRateLimiter;
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::instance::{ExecutionCost, Instance};
use crate::{backend::Job, tasks::Tasks};

/// The server's rate limiter.
pub struct RateLimiter {
    /// The counts that `--rate-limit-resource` gives. A count with no device applies to each
    /// device. A resource that is not listed has as much as its largest consumer needs.
    configured: BTreeMap<Resource, u32>,
    state: Mutex<LimiterState>,
    /// The thread that wakes waiting schedulers. Waking a scheduler takes its lock, and the
    /// scheduler that calls the limiter may be holding its own.
    tasks: Tasks,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Resource {
    name: String,
    /// The device that the resource belongs to, or `None` if the resource is global.
    device: Option<u32>,
}

#[derive(Default)]
struct LimiterState {
    /// The rate-limited instances, by their ids in the limiter.
    consumers: BTreeMap<u64, ResourceConsumer>,
    last_id: u64,
    /// The highest pass at which an instance has acquired its resources. An instance that has been
    /// idle resumes from here, so that it cannot save up executions.
    current_pass: u64,
}

/// What the limiter knows about one instance.
struct ResourceConsumer {
    needs: BTreeMap<Resource, u32>,
    /// What each execution adds to `pass`.
    priority: u64,
    pass: u64,
    /// Whether the instance holds all that it needs. It never holds only a part.
    is_holding: bool,
    /// The waker of the instance's scheduler, while the instance waits for its resources.
    waker: Option<Waker>,
}

/// An instance that is ready only while it holds its resources.
struct RateLimitedInstance {
    inner: Box<dyn Instance>,
    limiter: Arc<RateLimiter>,
    id: u64,
}

const EXPECT_REGISTERED: &str = "an instance stays registered until it is dropped";

impl RateLimiter {
    /// Starts a limiter. Each of `resources` is `NAME:COUNT` or `NAME:COUNT:DEVICE`.
    pub fn new(resources: &[String]) -> Result<Arc<Self>> {
        let mut configured = BTreeMap::new();
        for text in resources {
            let (resource, count) = parse_resource(text).ok_or_else(|| {
                Error::invalid(format!(
                    "--rate-limit-resource {text}: expected NAME:COUNT[:DEVICE]"
                ))
            })?;
            configured.insert(resource, count);
        }
        let tasks = Tasks::start("limiter")?;
        Ok(Arc::new(Self { configured, state: Mutex::default(), tasks }))
    }

    /// Registers an instance that runs on `device`, and wraps it so that it waits for its
    /// resources.
    pub(super) fn limit(
        self: &Arc<Self>,
        inner: Box<dyn Instance>,
        config: &ModelRateLimiter,
        device: u32,
    ) -> Result<Box<dyn Instance>> {
        let mut needs = BTreeMap::new();
        for need in config.resources.iter().filter(|need| need.count > 0) {
            let device = (!need.global).then_some(device);
            needs.insert(Resource { name: need.name.clone(), device }, need.count);
        }
        let mut state = self.state.lock();
        for (resource, &count) in &needs {
            self.check_need(&state, resource, count)?;
        }
        state.last_id += 1;
        let id = state.last_id;
        let priority = config.priority.max(1).into();
        let consumer =
            ResourceConsumer { needs, priority, pass: 0, is_holding: false, waker: None };
        state.consumers.insert(id, consumer);
        Ok(Box::new(RateLimitedInstance { inner, limiter: Arc::clone(self), id }))
    }

    /// Refuses a need that could never be met, or that conflicts with another instance's.
    fn check_need(&self, state: &LimiterState, resource: &Resource, count: u32) -> Result<()> {
        let name = &resource.name;
        if let Some(configured) = self.configured_count(resource)
            && configured < count
        {
            return Err(Error::invalid(format!(
                "an instance needs {count} of resource '{name}', but --rate-limit-resource gives {configured}"
            )));
        }
        let is_global = resource.device.is_none();
        let mut others = state.consumers.values().flat_map(|consumer| consumer.needs.keys());
        if others.any(|other| other.name == *name && other.device.is_none() != is_global) {
            return Err(Error::invalid(format!(
                "resource '{name}' is global for one instance and not for another; make them agree"
            )));
        }
        Ok(())
    }

    fn configured_count(&self, resource: &Resource) -> Option<u32> {
        let for_every_device =
            || self.configured.get(&Resource { name: resource.name.clone(), device: None });
        self.configured.get(resource).or_else(for_every_device).copied()
    }

    /// Tries to acquire an instance's resources, and returns whether the instance now holds them.
    /// If it does not, it waits in line, and `waker` is woken when another instance releases any.
    fn acquire(&self, id: u64, waker: &Waker) -> bool {
        let state = &mut *self.state.lock();
        let consumer = &state.consumers[&id];
        let is_in_line = consumer.waker.is_some();
        let pass = if is_in_line { consumer.pass } else { consumer.pass.max(state.current_pass) };
        let was_holding = consumer.is_holding;
        let is_holding = was_holding
            || consumer.needs.iter().all(|(resource, &count)| {
                let claimed = state.claimed_ahead_of(resource, pass, id);
                claimed + u64::from(count) <= u64::from(self.total_count(state, resource))
            });

        let consumer = state.consumers.get_mut(&id).expect(EXPECT_REGISTERED);
        consumer.is_holding = is_holding;
        consumer.waker = if is_holding { None } else { Some(waker.clone()) };
        if !is_holding {
            consumer.pass = pass;
        } else if !was_holding {
            consumer.pass = pass + consumer.priority;
            state.current_pass = state.current_pass.max(pass);
        }
        is_holding
    }

    /// Returns how much of a resource there is.
    fn total_count(&self, state: &LimiterState, resource: &Resource) -> u32 {
        self.configured_count(resource).unwrap_or_else(|| {
            let needs =
                state.consumers.values().filter_map(|consumer| consumer.needs.get(resource));
            needs.copied().max().unwrap_or(0)
        })
    }

    /// Releases what an instance holds or waits for, and wakes the other instances that wait.
    /// With a `waker`, the instance stays in line for its next execution.
    fn release(&self, id: u64, waker: Option<Waker>) {
        let mut state = self.state.lock();
        let consumer = state.consumers.get_mut(&id).expect(EXPECT_REGISTERED);
        let was_waiting = mem::replace(&mut consumer.waker, waker).is_some();
        let was_holding = mem::take(&mut consumer.is_holding);
        if !was_holding && !was_waiting {
            return;
        }
        let others = state.consumers.iter().filter(|&(&other_id, _)| other_id != id);
        let wakers: Vec<Waker> = others.filter_map(|(_, other)| other.waker.clone()).collect();
        if !wakers.is_empty() {
            let wake_all = async move {
                for waker in wakers {
                    waker.wake();
                }
            };
            self.tasks.run_later(wake_all).detach();
        }
    }
}

impl LimiterState {
    /// Returns how much of a resource is out of reach for the instance with this pass and id. That
    /// is what other instances hold, and also what those ahead of it in line need. Without the
    /// second part, an instance that needs much would starve.
    fn claimed_ahead_of(&self, resource: &Resource, pass: u64, id: u64) -> u64 {
        let mut claimed = 0;
        for (&other_id, other) in &self.consumers {
            let is_ahead = other.waker.is_some() && (other.pass, other_id) < (pass, id);
            if (other.is_holding || is_ahead)
                && let Some(&count) = other.needs.get(resource)
            {
                claimed += u64::from(count);
            }
        }
        claimed
    }
}

/// Parses `NAME:COUNT` or `NAME:COUNT:DEVICE` into the resource and its count.
fn parse_resource(text: &str) -> Option<(Resource, u32)> {
    let mut parts = text.splitn(3, ':');
    let name = parts.next()?.to_owned();
    let count = parts.next()?.parse().ok()?;
    let device = parts.next().map(str::parse).transpose().ok()?;
    Some((Resource { name, device }, count))
}

impl Instance for RateLimitedInstance {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> ExecutionCost {
        self.inner.execute(jobs);
        // The scheduler will now either poll this instance again or release its reservation. Until
        // then, a waker that does nothing keeps the instance's position in line.
        self.limiter.release(self.id, Some(Waker::noop().clone()));
        ExecutionCost::Unknown
    }

    fn poll_ready(&mut self, waker: &Waker) -> bool {
        if self.inner.poll_ready(waker) {
            return self.limiter.acquire(self.id, waker);
        }
        self.release_reservation();
        false
    }

    fn release_reservation(&mut self) {
        self.limiter.release(self.id, None);
    }

    fn incarnation(&self) -> u64 {
        self.inner.incarnation()
    }
}

impl Drop for RateLimitedInstance {
    fn drop(&mut self) {
        self.release_reservation();
        self.limiter.state.lock().consumers.remove(&self.id);
    }
}
