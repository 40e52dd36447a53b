//! Loads a model for the requests that wait for it, on one thread however many they are.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use crate::CallContext;
use despina_base::threads;
use despina_tensor::{Error, ErrorKind, Quoted, Result};
use parking_lot::Mutex;

use super::{
    ControlMode, Repository, Root, folder,
    load::{self, Cause, Load},
};
use crate::{
    Model, Name, backend::config_for, scheduler::QueueLimits, spelling, stopping::shutting_down,
    trace::SpanKind,
};

/// Different models that are waited for at once.
const MAX_LOADS: usize = 1024;
/// For this long a failure is repeated, unless a file changes, so that requests cannot keep a broken
/// model loading and others evicted.
const RETRY_AFTER: Duration = Duration::from_secs(10);

pub(super) struct Demand {
    limits: QueueLimits,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    queues: BTreeMap<Name, Queue>,
    /// What the requests in all of them hold.
    byte_size: usize,
    failures: BTreeMap<Name, (Instant, Error)>,
    serial: u64,
}

/// The requests that wait for one model.
#[derive(Default)]
struct Queue {
    /// By serial, each with what it holds.
    waiters: BTreeMap<u64, (Waker, usize)>,
    /// For those that are models' calls, the model.
    askers: BTreeMap<u64, Name>,
    byte_size: usize,
    outcome: Arc<OnceLock<Result<Arc<Model>>>>,
}

/// Leaves its queue when it is dropped.
struct Waiter<'a> {
    demand: &'a Demand,
    name: Name,
    serial: u64,
    outcome: Arc<OnceLock<Result<Arc<Model>>>>,
}

impl State {
    /// Whether `model`, as it loads, waits for `other` to.
    fn waits_for(&self, model: &str, other: &str) -> bool {
        let mut askers = self.queues.get(other).into_iter().flat_map(|it| it.askers.values());
        model == other || askers.any(|asker| self.waits_for(model, asker))
    }

    /// Each model has a count of its own. The bytes are shared, but a model that has less than an equal
    /// part of them is not refused for what the others hold, and nor is a model's first request.
    fn check_room(&self, name: &str, byte_size: usize, limits: QueueLimits) -> Result<()> {
        let Some(queue) = self.queues.get(name).filter(|it| !it.waiters.is_empty()) else {
            return Ok(());
        };
        let has_bytes = self.byte_size + byte_size <= limits.bytes
            || queue.byte_size + byte_size <= limits.bytes / self.queues.len();
        let full = if queue.waiters.len() >= limits.requests {
            format!("{} requests; try again later, or raise --max-queue-size", queue.waiters.len())
        } else if !has_bytes {
            format!("{} bytes; try again later, or raise --max-queue-bytes", queue.byte_size)
        } else {
            return Ok(());
        };
        Err(Error::unavailable(format!("the queue is full, with {full}")))
    }
}

impl Demand {
    pub fn new(limits: QueueLimits) -> Self {
        Self { limits, state: Mutex::default() }
    }

    /// Whether another model's call waits for this one.
    pub fn is_asked_by_model(&self, name: &str) -> bool {
        self.state.lock().queues.get(name).is_some_and(|queue| !queue.askers.is_empty())
    }

    fn is_deserted(&self, name: &str) -> bool {
        self.state.lock().queues.get(name).is_none_or(|queue| queue.waiters.is_empty())
    }

    /// Removes the model's queue if no one is in it, and gives whether it did.
    fn close_if_deserted(&self, name: &str) -> bool {
        let mut state = self.state.lock();
        let is_deserted = state.queues.get(name).is_some_and(|queue| queue.waiters.is_empty());
        is_deserted && state.queues.remove(name).is_some()
    }

    fn end(&self, name: &Name, outcome: Result<Arc<Model>>) {
        let mut state = self.state.lock();
        let Some(queue) = state.queues.remove(name) else { return };
        state.byte_size -= queue.byte_size;
        queue.outcome.get_or_init(|| outcome);
        drop(state);
        queue.waiters.into_values().for_each(|(waker, _)| waker.wake());
    }
}

impl Repository {
    /// [`Models::ensure_loaded`](crate::Models::ensure_loaded), for a repository that loads on demand. `asker` is the
    /// model that wants it, if no client does.
    pub async fn ensure_loaded(
        self: Arc<Self>,
        name: &str,
        byte_size: usize,
        asker: Option<&str>,
        context: &CallContext,
    ) -> Result<Arc<Model>> {
        let served = |name| self.models.highest(name).inspect(|model| model.alive.0.touch());
        if let Some(model) = served(name) {
            return Ok(model);
        }
        // A model that has no folder is also known by its source.
        let by_source = self.roots.loose.iter().find(|it| *it.1 == config_for(name));
        let name =
            by_source.filter(|_| !self.roots.loose.contains_key(name)).map_or(name, |it| it.0);
        if let Some(model) = served(name) {
            return Ok(model);
        }
        let about = |error: Error| error.context(format_args!("model {}", Quoted(name)));
        folder::check_name(name).map_err(|error| about(Error::not_found(error.message())))?;
        let waiter = self.join(name.into(), byte_size, asker).map_err(about)?;
        let trace = context.trace_for(name);
        let span = trace.and_then(|trace| trace.span("load", SpanKind::Internal));
        let outcome = poll_fn(|context| {
            let mut state = self.demand.state.lock();
            let queue = state.queues.get_mut(name);
            if let Some((waker, _)) = queue.and_then(|it| it.waiters.get_mut(&waiter.serial)) {
                waker.clone_from(context.waker());
            }
            waiter.outcome.get().cloned().map_or(Poll::Pending, Poll::Ready)
        });
        let outcome = outcome.await;
        if let (Some(mut span), Err(why)) = (span, &outcome) {
            span.fail(why.message());
        }
        outcome
    }

    fn join(&self, name: Name, byte_size: usize, asker: Option<&str>) -> Result<Waiter<'_>> {
        let state = &mut *self.demand.state.lock();
        if let Some(asker) = asker.filter(|asker| state.waits_for(&name, asker)) {
            return Err(Error::invalid(format!(
                "it is waiting for '{asker}' to load; call it from execute, and not from initialize"
            )));
        }
        state.check_room(&name, byte_size, self.demand.limits)?;
        if !state.queues.contains_key(&name) {
            if state.queues.len() >= MAX_LOADS {
                let problem = format!("{MAX_LOADS} models are waiting to load; try again later");
                return Err(Error::unavailable(problem));
            }
            let repository = self.shared();
            let name = name.clone();
            threads::spawn("demand", move || repository.serve_demand(&name))?;
        }
        state.serial += 1;
        state.byte_size += byte_size;
        let serial = state.serial;
        let queue = state.queues.entry(name.clone()).or_default();
        queue.byte_size += byte_size;
        queue.waiters.insert(serial, (Waker::noop().clone(), byte_size));
        queue.askers.extend(asker.map(|asker| (serial, Name::from(asker))));
        Ok(Waiter { demand: &self.demand, name, serial, outcome: Arc::clone(&queue.outcome) })
    }

    fn serve_demand(&self, name: &Name) {
        let outcome = catch_unwind(AssertUnwindSafe(|| self.supply(name)));
        let outcome = outcome.unwrap_or(Err(Error::internal("the load panicked")));
        if let Some(outcome) = outcome.transpose() {
            self.demand.end(name, outcome);
        }
        if let Some(limit) = self.budget_bytes() {
            self.trim(limit);
        }
    }

    /// `None` if all its callers have gone.
    fn supply(&self, name: &Name) -> Result<Option<Arc<Model>>> {
        let quoted = Quoted(name);
        let ControlMode::OnDemand { budget_bytes, threads } = self.mode else {
            return Err(Error::internal("models do not load on demand"));
        };
        let found = self.roots.find_or_scan(name)?;
        if !found.contains_key(name) {
            let advice = spelling::advice(name, found.keys().map(Name::as_str));
            return Err(Error::not_found(format!("model {quoted} is in no repository; {advice}")));
        }
        // A model that asks may itself be loading, and so hold up the line.
        let skips_line = || self.demand.is_asked_by_model(name) || self.models.is_closed();
        let slot = loop {
            let slot = self.slots.take(threads, || skips_line() || self.demand.is_deserted(name));
            if self.demand.close_if_deserted(name) {
                return Ok(None);
            } else if slot.is_some() || skips_line() {
                break slot;
            }
        };
        if let Some(model) = self.models.highest(name) {
            return Ok(Some(model));
        }
        let load = Load::new(self, name, Cause::Demand, None, Arc::default());
        load.check()?;
        let source = load.locate();
        let has_changed = self.change(name, &source).is_some();
        let mut state = self.demand.state.lock();
        state.failures.retain(|_, failure| failure.0.elapsed() < RETRY_AFTER);
        let failure = state.failures.get(name).filter(|_| !has_changed).cloned();
        drop(state);
        if let Some((_, error)) = failure {
            return Err(error);
        }
        let loaded = self.load_within(budget_bytes, load, source);
        if loaded.as_ref().is_err_and(load::is_replaced) {
            drop(slot);
            self.await_calls(name, || Ok(()))?;
            return self.supply(name);
        }
        loaded.map(Some).map_err(|error| {
            let message = format!("model {quoted} failed to load: {error}");
            if self.models.is_closed() {
                return shutting_down();
            } else if error.kind() == ErrorKind::Unavailable {
                return Error::unavailable(message);
            }
            let failure = (Instant::now(), Error::not_found(&message));
            self.demand.state.lock().failures.insert(name.clone(), failure);
            Error::not_found(message)
        })
    }

    /// Those in buckets are left out, since only a download would tell.
    pub(crate) fn loadable_text_models(&self) -> Vec<Name> {
        let found = self.roots.scan().unwrap_or_default();
        let has_text = |name: &&Name| match &found[*name][..] {
            [] => true,
            [Root::Folder(_)] => {
                self.roots.locate(name, &found).is_ok_and(|it| self.loader.has_text(name, &it))
            }
            _ => false,
        };
        let absent = found.keys().filter(|name| !self.models.is_served(name));
        absent.filter(has_text).cloned().collect()
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let mut state = self.demand.state.lock();
        let Some(queue) = state.queues.get_mut(&self.name) else { return };
        let Some((_waker, byte_size)) = queue.waiters.remove(&self.serial) else { return };
        queue.askers.remove(&self.serial);
        queue.byte_size -= byte_size;
        state.byte_size -= byte_size;
        drop(state);
    }
}
