//! Loads a model for the requests that wait for it, on one thread however many they are.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use despina_tensor::{Error, ErrorKind, Quoted, Result};
use parking_lot::{Condvar, Mutex};

use super::{Cause, ControlMode, Repository, Root, folder};
use crate::{
    Model, Name,
    backend::config_for,
    scheduler::{Backlog, QueueLimits},
    spelling, tasks,
    trace::{Call, SpanKind},
};

/// Different models that are waited for at once.
const MAX_LOADS: usize = 1024;
/// For this long a failure is repeated, unless a file changes, so that requests cannot keep a broken
/// model loading and others evicted.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Demand {
    backlog: Backlog,
    state: Mutex<State>,
    has_moved: Condvar,
}

#[derive(Default)]
struct State {
    /// In order of arrival. The first few run.
    loads: Vec<Load>,
    failures: BTreeMap<Name, (Instant, Error)>,
    serial: u64,
}

struct Load {
    name: Name,
    /// By serial, each with the model that it is, if it is one.
    waiters: BTreeMap<u64, (Waker, Option<Name>)>,
    outcome: Arc<OnceLock<Result<Arc<Model>>>>,
}

/// Leaves its load when it is dropped.
struct Waiter<'a> {
    demand: &'a Demand,
    serial: u64,
    outcome: Arc<OnceLock<Result<Arc<Model>>>>,
}

impl State {
    /// Whether `model`, as it loads, waits for `other` to.
    fn waits_for(&self, model: &str, other: &str) -> bool {
        let load = self.loads.iter().find(|load| load.name == other);
        model == other || load.is_some_and(|load| load.askers().any(|it| self.waits_for(model, it)))
    }
}

impl Load {
    fn askers(&self) -> impl Iterator<Item = &Name> {
        self.waiters.values().filter_map(|waiter| waiter.1.as_ref())
    }
}

impl Demand {
    pub fn new(limits: QueueLimits) -> Self {
        Self { backlog: Backlog::new(limits), state: Mutex::default(), has_moved: Condvar::new() }
    }

    /// Gives whether anyone still waits. If not, the load is gone.
    fn await_turn(&self, name: &Name, threads: usize) -> bool {
        let mut state = self.state.lock();
        loop {
            let at = state.loads.iter().position(|it| it.name == *name).expect("it has not ended");
            if state.loads[at].waiters.is_empty() {
                state.loads.remove(at);
                self.has_moved.notify_all();
                return false;
            } else if at < threads || state.loads[at].askers().next().is_some() {
                // A model that asks may itself be loading, and so hold up the line.
                return true;
            }
            self.has_moved.wait(&mut state);
        }
    }

    fn end(&self, name: &Name, outcome: Result<Arc<Model>>) {
        let mut state = self.state.lock();
        let Some(load) = state.loads.extract_if(.., |it| it.name == *name).last() else { return };
        load.outcome.get_or_init(|| outcome);
        drop(state);
        self.has_moved.notify_all();
        load.waiters.into_values().for_each(|waiter| waiter.0.wake());
    }
}

impl Repository {
    /// [`Models::summon`](crate::Models::summon), for a repository that loads on demand. `asker` is the
    /// model that wants it, if no client does.
    pub async fn summon(
        self: Arc<Self>,
        name: &str,
        byte_size: usize,
        asker: Option<&str>,
    ) -> Result<Arc<Model>> {
        let served =
            |name| self.models.resolve_for_model(name, None).inspect(|it| it.alive.0.touch());
        if let Ok(model) = served(name) {
            return Ok(model);
        }
        // A model that has no folder is also known by its source.
        let by_source = self.roots.loose.iter().find(|it| *it.1 == config_for(name));
        let name =
            by_source.filter(|_| !self.roots.loose.contains_key(name)).map_or(name, |it| it.0);
        if let Ok(model) = served(name) {
            return Ok(model);
        }
        let about = |error: Error| error.context(format_args!("model {}", Quoted(name)));
        folder::check_name(name).map_err(|error| about(Error::not_found(error.message())))?;
        let _place = self.demand.backlog.enter(byte_size).map_err(about)?;
        let waiter = self.join(name.into(), asker).map_err(about)?;
        let trace = Call::with_current(|call| call.map(|call| call.trace_for(name)));
        let span = trace.and_then(|trace| trace.span("load", SpanKind::Internal));
        let outcome = poll_fn(|context| {
            let mut state = self.demand.state.lock();
            let waker = state.loads.iter_mut().find_map(|it| it.waiters.get_mut(&waiter.serial));
            waker.into_iter().for_each(|waker| waker.0.clone_from(context.waker()));
            waiter.outcome.get().cloned().map_or(Poll::Pending, Poll::Ready)
        });
        let outcome = outcome.await;
        span.zip(outcome.as_ref().err())
            .into_iter()
            .for_each(|(mut span, why)| span.fail(why.message()));
        outcome
    }

    fn join(self: &Arc<Self>, name: Name, asker: Option<&str>) -> Result<Waiter<'_>> {
        let mut state = self.demand.state.lock();
        if let Some(asker) = asker.filter(|asker| state.waits_for(&name, asker)) {
            return Err(Error::invalid(format!(
                "it is waiting for '{asker}' to load; call it from execute, and not from initialize"
            )));
        }
        if !state.loads.iter().any(|it| it.name == name) {
            if state.loads.len() >= MAX_LOADS {
                let problem = format!("{MAX_LOADS} models are waiting to load; try again later");
                return Err(Error::unavailable(problem));
            }
            let (repository, own) = (Arc::clone(self), name.clone());
            tasks::spawn("load", move || {
                let outcome = catch_unwind(AssertUnwindSafe(|| repository.supply(&own)));
                let outcome = outcome.unwrap_or(Err(Error::internal("the load panicked")));
                outcome.transpose().into_iter().for_each(|it| repository.demand.end(&own, it));
                repository.budget_bytes().into_iter().for_each(|limit| repository.trim(limit));
            })?;
            let (waiters, outcome) = Default::default();
            state.loads.push(Load { name: name.clone(), waiters, outcome });
        }
        state.serial += 1;
        let serial = state.serial;
        let load = state.loads.iter_mut().find(|it| it.name == name).expect("it is there by now");
        load.waiters.insert(serial, (Waker::noop().clone(), asker.map(Name::from)));
        asker.inspect(|_| _ = self.demand.has_moved.notify_all());
        Ok(Waiter { demand: &self.demand, serial, outcome: Arc::clone(&load.outcome) })
    }

    /// `None` if all its callers have gone.
    fn supply(&self, name: &Name) -> Result<Option<Arc<Model>>> {
        let (found, quoted) = (self.roots.scan()?, Quoted(name));
        let ControlMode::OnDemand { budget_bytes, threads } = self.mode else {
            return Err(Error::internal("models do not load on demand"));
        };
        if !found.contains_key(name) {
            let advice = spelling::advice(name, found.keys().map(Name::as_str));
            return Err(Error::not_found(format!("model {quoted} is in no repository; {advice}")));
        } else if !self.demand.await_turn(name, threads) {
            return Ok(None);
        } else if let Ok(model) = self.models.resolve_for_model(name, None) {
            return Ok(Some(model));
        }
        let closed =
            || Error::unavailable("the server is shutting down; send the request to another");
        let is_asked = |load: &Load| load.name == *name && load.askers().next().is_some();
        if self.models.is_closed() && !self.demand.state.lock().loads.iter().any(is_asked) {
            return Err(closed());
        }
        let source = self.roots.locate(name, &found);
        let has_changed = self.change(name, &source).is_some();
        let mut state = self.demand.state.lock();
        state.failures.retain(|_, failure| failure.0.elapsed() < RETRY_AFTER);
        if let Some((_, error)) = state.failures.get(name).filter(|_| !has_changed) {
            return Err(error.clone());
        }
        drop(state);
        let outcome = self.load_within(budget_bytes, name, source, &found, Cause::Demand);
        outcome.map(|it| Some(it.0)).map_err(|error| {
            let message = format!("model {quoted} failed to load: {error}");
            if self.models.is_closed() {
                return closed();
            } else if error.kind() == ErrorKind::Unavailable {
                return Error::unavailable(message);
            }
            let failure = (Instant::now(), Error::not_found(&message));
            self.demand.state.lock().failures.insert(name.clone(), failure);
            Error::not_found(message)
        })
    }

    /// Those in buckets are left out, since only a download would tell.
    pub(crate) fn dormant(&self) -> Vec<Name> {
        let found = self.roots.scan().unwrap_or_default();
        let has_text = |name: &&Name| match &found[*name][..] {
            [] => true,
            [Root::Folder(_)] => {
                self.roots.locate(name, &found).is_ok_and(|it| self.loader.has_text(name, &it))
            }
            _ => false,
        };
        let absent = found.keys().filter(|name| self.models.versions(name).is_err());
        absent.filter(has_text).cloned().collect()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut state = self.demand.state.lock();
        let _waker = state.loads.iter_mut().find_map(|it| it.waiters.remove(&self.serial));
        drop(state);
    }
}
