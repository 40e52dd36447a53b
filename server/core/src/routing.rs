//! At a gateway, the worker that a caller asks for, and the worker that it got.
//!
//! Whoever reads a call's headers makes a [`Routing`], and each request of the call carries it to
//! its model. Only a gateway's proxy models look at it.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

/// The routing of one call, however many requests the call makes.
#[derive(Debug)]
pub struct Routing {
    pinned_worker: Option<String>,
    state: Mutex<RoutingState>,
}

#[derive(Debug, Default)]
struct RoutingState {
    /// The number of requests that no worker has accepted, and that have not ended.
    unrouted: usize,
    /// The worker that accepted a request last.
    worker: Option<String>,
    /// The error of the first request that ended before any worker had accepted it.
    refusal: Option<Error>,
    waiter: Option<Waker>,
}

impl Routing {
    pub fn new(pinned_worker: Option<String>) -> Arc<Self> {
        Arc::new(Self { pinned_worker, state: Mutex::default() })
    }

    /// Returns the name of the worker that accepted one of the call's requests last.
    pub fn worker(&self) -> Option<String> {
        self.state.lock().worker.clone()
    }

    /// Waits until each request so far has a worker or has ended. Fails if one ended before it had
    /// a worker. Only one task may wait at a time.
    pub async fn wait(&self) -> Result<()> {
        poll_fn(|context| {
            let mut state = self.state.lock();
            if state.unrouted > 0 {
                state.waiter = Some(context.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(state.refusal.clone().map_or(Ok(()), Err))
        })
        .await
    }
}

/// One request's part in a [`Routing`]. The call waits for it until it has a worker or is dropped.
pub struct RoutingNotice {
    routing: Arc<Routing>,
    is_routed: bool,
}

impl RoutingNotice {
    pub fn new(routing: Arc<Routing>) -> Self {
        routing.state.lock().unrouted += 1;
        Self { routing, is_routed: false }
    }

    /// Returns the name of the worker that the caller has asked for, if it has.
    pub fn pinned_worker(&self) -> Option<&str> {
        self.routing.pinned_worker.as_deref()
    }

    pub fn accepted_by(&mut self, worker: &str) {
        self.update(|state| state.worker = Some(worker.to_owned()));
    }

    /// Fails the call, unless a worker had accepted the request. The error loses its field, as it
    /// does in a [`Reply`](crate::Reply).
    pub fn ended_with(&mut self, error: &Error) {
        if !self.is_routed {
            self.update(|state| {
                state.refusal.get_or_insert_with(|| error.clone().without_field());
            });
        }
    }

    fn update(&mut self, change: impl FnOnce(&mut RoutingState)) {
        let mut state = self.routing.state.lock();
        if !std::mem::replace(&mut self.is_routed, true) {
            state.unrouted -= 1;
        }
        change(&mut state);
        let waiter = state.waiter.take();
        drop(state);
        if let Some(waiter) = waiter {
            waiter.wake();
        }
    }
}

impl Drop for RoutingNotice {
    fn drop(&mut self) {
        self.update(|_| ());
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, task::Context};

    use super::*;

    fn poll(routing: &Routing) -> Poll<Result<()>> {
        pin!(routing.wait()).poll(&mut Context::from_waker(Waker::noop()))
    }

    #[test]
    fn a_call_waits_until_each_of_its_requests_has_a_worker_or_has_gone() {
        let routing = Routing::new(None);
        let mut first = RoutingNotice::new(Arc::clone(&routing));
        let second = RoutingNotice::new(Arc::clone(&routing));
        first.accepted_by("a");
        first.accepted_by("b");
        first.ended_with(&Error::internal("after it had a worker"));
        assert!(poll(&routing).is_pending());
        drop(second);
        assert_eq!(poll(&routing), Poll::Ready(Ok(())));
        assert_eq!(routing.worker().as_deref(), Some("b"));
    }

    #[test]
    fn a_request_that_no_worker_took_fails_its_call() {
        let routing = Routing::new(None);
        let full = Error::unavailable("every queue is full");
        RoutingNotice::new(Arc::clone(&routing)).ended_with(&full);
        assert_eq!(poll(&routing), Poll::Ready(Err(full)));
    }
}
