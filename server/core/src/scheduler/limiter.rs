//! The rate limiter: instances of any models take turns at named, counted resources.

use std::{collections::BTreeMap, sync::Arc, task::Waker};

use despina_proto::ModelRateLimiter;
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::{Cost, Instance};
use crate::{backend::Job, tasks::Tasks};

/// A name, and its device unless it is global.
type Resource = (String, Option<u32>);

pub struct Limiter {
    /// By name, for one device or for each. Any other resource has what its largest user needs.
    stated: BTreeMap<Resource, u32>,
    state: Mutex<State>,
    /// Wakes schedulers, since one may hold its lock when it calls us.
    tasks: Tasks,
}

#[derive(Default)]
struct State {
    members: BTreeMap<u64, Member>,
    serial: u64,
    /// The pass of the instance that last began, so that an idle one saves up no turns.
    clock: u64,
}

struct Member {
    needs: BTreeMap<Resource, u32>,
    /// What each run adds to its pass. The lowest pass goes first.
    priority: u64,
    pass: u64,
    is_holding: bool,
    waiter: Option<Waker>,
}

impl Limiter {
    /// Takes `NAME:COUNT` or `NAME:COUNT:DEVICE`.
    pub fn new(resources: &[String]) -> Result<Arc<Self>> {
        let parse = |text: &str| {
            let mut parts = text.splitn(3, ':');
            let (name, count) = (parts.next()?.to_owned(), parts.next()?.parse().ok()?);
            Some(((name, parts.next().map(str::parse).transpose().ok()?), count))
        };
        let stated = resources.iter().map(|text| {
            let problem = || format!("--rate-limit-resource {text}: expected NAME:COUNT[:DEVICE]");
            parse(text).ok_or_else(|| Error::invalid(problem()))
        });
        let (stated, tasks) = (stated.collect::<Result<_>>()?, Tasks::start("limiter")?);
        Ok(Arc::new(Self { stated, state: Mutex::default(), tasks }))
    }

    pub(super) fn limit(
        self: &Arc<Self>,
        inner: Box<dyn Instance>,
        config: &ModelRateLimiter,
        device: u32,
    ) -> Result<Box<dyn Instance>> {
        let needs = config.resources.iter().filter(|it| it.count > 0);
        let needs = needs.map(|it| ((it.name.clone(), (!it.global).then_some(device)), it.count));
        let (needs, mut state) = (BTreeMap::from_iter(needs), self.state.lock());
        for (resource @ (name, device), &count) in &needs {
            let mut others = state.members.values().flat_map(|member| member.needs.keys());
            if let Some(stated) = self.stated(resource).filter(|&stated| stated < count) {
                return Err(Error::invalid(format!(
                    "an instance needs {count} of resource '{name}', but --rate-limit-resource gives {stated}"
                )));
            } else if others.any(|it| it.0 == *name && it.1.is_some() != device.is_some()) {
                return Err(Error::invalid(format!(
                    "resource '{name}' is global for one instance and not for another; make them agree"
                )));
            }
        }
        state.serial += 1;
        let (id, priority) = (state.serial, config.priority.max(1).into());
        let member = Member { needs, priority, pass: 0, is_holding: false, waiter: None };
        state.members.insert(id, member);
        Ok(Box::new(Limited { inner, limiter: Arc::clone(self), id }))
    }

    fn stated(&self, resource: &Resource) -> Option<u32> {
        self.stated.get(resource).or_else(|| self.stated.get(&(resource.0.clone(), None))).copied()
    }

    fn acquire(&self, id: u64, waker: &Waker) -> bool {
        let State { members, clock, .. } = &mut *self.state.lock();
        let own = &members[&id];
        let pass = if own.waiter.is_some() { own.pass } else { own.pass.max(*clock) };
        let is_free = |(resource, &count): (&Resource, &u32)| {
            let users =
                members.iter().filter_map(|(id, it)| Some((id, it, *it.needs.get(resource)?)));
            let total = self.stated(resource).or(users.clone().map(|it| it.2).max());
            // What an earlier waiter needs is kept for it, or one that needs much would starve.
            let claims = users.filter(|&(&other, it, _)| {
                it.is_holding || (it.waiter.is_some() && (it.pass, other) < (pass, id))
            });
            claims.map(|it| u64::from(it.2)).sum::<u64>() + u64::from(count)
                <= total.unwrap_or(0).into()
        };
        let (had, has) = (own.is_holding, own.is_holding || own.needs.iter().all(is_free));
        let own = members.get_mut(&id).expect("it leaves only when dropped");
        (own.is_holding, own.waiter) = (has, (!has).then(|| waker.clone()));
        if !had {
            own.pass = pass + if has { own.priority } else { 0 };
            *clock = if has { pass.max(*clock) } else { *clock };
        }
        has
    }

    /// Gives back what an instance holds or waits for. With `waker`, it waits for its next turn.
    fn release(&self, id: u64, waker: Option<Waker>) {
        let mut state = self.state.lock();
        let own = state.members.get_mut(&id).expect("it leaves only when dropped");
        let waited = std::mem::replace(&mut own.waiter, waker).is_some();
        if std::mem::take(&mut own.is_holding) || waited {
            let others = state.members.iter().filter(|it| *it.0 != id);
            let waiters = Vec::from_iter(others.filter_map(|it| it.1.waiter.clone()));
            if !waiters.is_empty() {
                self.tasks.run_later(async { waiters.into_iter().for_each(Waker::wake) }).detach();
            }
        }
    }
}

struct Limited {
    inner: Box<dyn Instance>,
    limiter: Arc<Limiter>,
    id: u64,
}

impl Instance for Limited {
    fn execute(&mut self, jobs: &mut Vec<Job>) -> Cost {
        self.inner.execute(jobs);
        // Its scheduler now either asks again or rests it. Until then it keeps its place in line.
        self.limiter.release(self.id, Some(Waker::noop().clone()));
        Cost::Unknown
    }

    fn poll_ready(&mut self, waker: &Waker) -> bool {
        if self.inner.poll_ready(waker) {
            return self.limiter.acquire(self.id, waker);
        }
        self.rest();
        false
    }

    fn rest(&mut self) {
        self.limiter.release(self.id, None);
    }

    fn incarnation(&self) -> u64 {
        self.inner.incarnation()
    }
}

impl Drop for Limited {
    fn drop(&mut self) {
        self.rest();
        self.limiter.state.lock().members.remove(&self.id);
    }
}
