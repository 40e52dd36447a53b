//! The bounded queues in which inference requests wait for their models to load.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    sync::{Arc, OnceLock},
    task::{Poll, Waker},
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use crate::{Model, Name, scheduler::QueueLimits};

/// The most models that requests may wait for at once.
const MAX_QUEUES: usize = 1024;

/// For this long, a failed load's error is repeated unless a file changes. Otherwise requests could
/// keep a broken model loading, and other models evicted.
const RETRY_AFTER: Duration = Duration::from_secs(10);

/// The result of a load, which every request in its queue gets a copy of.
type SharedLoadResult = Arc<OnceLock<Result<Arc<Model>>>>;

/// A queue for each model that requests wait for. A queue exists for as long as its load's thread runs.
pub(in crate::repository) struct WaitingRequests {
    limits: QueueLimits,
    state: Mutex<WaitingState>,
}

#[derive(Default)]
struct WaitingState {
    queues: BTreeMap<Name, WaitQueue>,
    /// The memory that the requests in all the queues hold.
    byte_size: usize,
    recent_failures: BTreeMap<Name, RecentFailure>,
    last_request_id: u64,
}

/// The requests that wait for one model.
#[derive(Default)]
struct WaitQueue {
    requests: BTreeMap<u64, WaitingRequest>,
    /// For each of those requests that another model made, the name of that model.
    calling_models: BTreeMap<u64, Name>,
    /// The memory that the requests hold.
    byte_size: usize,
    result: SharedLoadResult,
}

struct WaitingRequest {
    waker: Waker,
    byte_size: usize,
}

struct RecentFailure {
    failed_at: Instant,
    error: Error,
}

/// A request's position in a queue. Dropping it takes the request out.
pub(super) struct LoadWaiter<'a> {
    waiting: &'a WaitingRequests,
    name: Name,
    request_id: u64,
    result: SharedLoadResult,
}

impl WaitingRequests {
    pub fn new(limits: QueueLimits) -> Self {
        Self { limits, state: Mutex::default() }
    }

    /// Adds a request to a model's queue. If the model has no queue yet, `start_load` is called first,
    /// and must see to it that [`Self::finish`] or [`Self::remove_if_empty`] removes the queue.
    pub(super) fn join(
        &self,
        name: Name,
        byte_size: usize,
        calling_model: Option<&str>,
        start_load: impl FnOnce(&Name) -> Result<()>,
    ) -> Result<LoadWaiter<'_>> {
        let state = &mut *self.state.lock();
        if let Some(caller) = calling_model
            && state.waits_for(&name, caller)
        {
            return Err(Error::invalid(format!(
                "it is waiting for '{caller}' to load; call it from execute, and not from initialize"
            )));
        }
        state.check_limits(&name, byte_size, self.limits)?;
        if !state.queues.contains_key(&name) {
            if state.queues.len() >= MAX_QUEUES {
                let problem = format!("{MAX_QUEUES} models are waiting to load; try again later");
                return Err(Error::unavailable(problem));
            }
            start_load(&name)?;
        }
        state.last_request_id += 1;
        state.byte_size += byte_size;
        let request_id = state.last_request_id;
        let queue = state.queues.entry(name.clone()).or_default();
        queue.byte_size += byte_size;
        let request = WaitingRequest { waker: Waker::noop().clone(), byte_size };
        queue.requests.insert(request_id, request);
        if let Some(caller) = calling_model {
            queue.calling_models.insert(request_id, Name::from(caller));
        }
        Ok(LoadWaiter { waiting: self, name, request_id, result: Arc::clone(&queue.result) })
    }

    /// Returns whether a request from another model waits for this model.
    pub fn has_model_caller(&self, name: &str) -> bool {
        self.state.lock().queues.get(name).is_some_and(|queue| !queue.calling_models.is_empty())
    }

    /// Returns whether no request waits for this model.
    pub(super) fn is_empty(&self, name: &str) -> bool {
        self.state.lock().queues.get(name).is_none_or(|queue| queue.requests.is_empty())
    }

    /// Removes a model's queue if no request is in it, and returns whether it did.
    pub(super) fn remove_if_empty(&self, name: &str) -> bool {
        let mut state = self.state.lock();
        let is_empty = state.queues.get(name).is_some_and(|queue| queue.requests.is_empty());
        if is_empty {
            state.queues.remove(name);
        }
        is_empty
    }

    /// Removes a model's queue, and wakes its requests with the load's result.
    pub(super) fn finish(&self, name: &Name, result: Result<Arc<Model>>) {
        let mut state = self.state.lock();
        let Some(queue) = state.queues.remove(name) else { return };
        state.byte_size -= queue.byte_size;
        queue.result.get_or_init(|| result);
        drop(state);
        for request in queue.requests.into_values() {
            request.waker.wake();
        }
    }

    pub(super) fn remember_failure(&self, name: &Name, error: Error) {
        let failure = RecentFailure { failed_at: Instant::now(), error };
        self.state.lock().recent_failures.insert(name.clone(), failure);
    }

    /// Returns the error of the model's last load, if that failed within [`RETRY_AFTER`].
    pub(super) fn recent_failure(&self, name: &Name) -> Option<Error> {
        let mut state = self.state.lock();
        state.recent_failures.retain(|_, failure| failure.failed_at.elapsed() < RETRY_AFTER);
        state.recent_failures.get(name).map(|failure| failure.error.clone())
    }
}

impl WaitingState {
    /// Returns whether `model` is `other`, or waits for `other` to load, directly or through other
    /// models. If so, `other` would deadlock by waiting for `model`.
    fn waits_for(&self, model: &str, other: &str) -> bool {
        if model == other {
            return true;
        }
        let Some(queue) = self.queues.get(other) else { return false };
        queue.calling_models.values().any(|caller| self.waits_for(model, caller))
    }

    /// Refuses a request for which the queue has no room.
    ///
    /// Each model has its own limit on requests. The limit on bytes is shared, but a model that has less
    /// than an equal part of it is not refused for what the others hold. A model's first request is
    /// never refused.
    fn check_limits(&self, name: &str, byte_size: usize, limits: QueueLimits) -> Result<()> {
        let Some(queue) = self.queues.get(name).filter(|queue| !queue.requests.is_empty()) else {
            return Ok(());
        };
        let full = |content: String, flag: &str| {
            let cause = format!("the queue is full, with {content}");
            Error::unavailable(cause).with_advice(format_args!("try again later, or raise {flag}"))
        };
        if queue.requests.len() >= limits.requests {
            return Err(full(format!("{} requests", queue.requests.len()), "--max-queue-size"));
        }
        let fits_in_total = self.byte_size + byte_size <= limits.bytes;
        let fits_in_share = queue.byte_size + byte_size <= limits.bytes / self.queues.len();
        if !fits_in_total && !fits_in_share {
            return Err(full(format!("{} bytes", queue.byte_size), "--max-queue-bytes"));
        }
        Ok(())
    }
}

impl LoadWaiter<'_> {
    /// Waits for the load's result.
    pub fn wait(&self) -> impl Future<Output = Result<Arc<Model>>> {
        poll_fn(move |context| {
            let mut state = self.waiting.state.lock();
            if let Some(queue) = state.queues.get_mut(&self.name)
                && let Some(request) = queue.requests.get_mut(&self.request_id)
            {
                request.waker.clone_from(context.waker());
            }
            self.result.get().cloned().map_or(Poll::Pending, Poll::Ready)
        })
    }
}

impl Drop for LoadWaiter<'_> {
    fn drop(&mut self) {
        let mut state = self.waiting.state.lock();
        let Some(queue) = state.queues.get_mut(&self.name) else { return };
        let Some(request) = queue.requests.remove(&self.request_id) else { return };
        queue.calling_models.remove(&self.request_id);
        queue.byte_size -= request.byte_size;
        state.byte_size -= request.byte_size;
        // The lock is released before the request's waker, which may own anything, is dropped.
        drop(state);
    }
}
