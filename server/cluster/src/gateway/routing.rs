//! The header that picks a worker, and names the one that was picked.
//!
//! It goes with the task that serves a call, so that no frontend need know of it.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use despina_tensor::{Error, Result};
use http::{HeaderMap, HeaderValue};
use http_body::{Body, Frame};
use tokio::sync::watch;

pub const WORKER_HEADER: &str = "x-despina-worker";

tokio::task_local! {
    static CURRENT: Routing;
}

/// One call's, however many requests it makes.
#[derive(Clone)]
pub struct Routing(Arc<Inner>);

struct Inner {
    pin: Option<String>,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    /// Requests that no worker has accepted, and that have not ended.
    unsettled: usize,
    worker: Option<HeaderValue>,
    refusal: Option<Error>,
}

/// One request's part in a [`Routing`].
pub(super) struct Notice {
    routing: Routing,
    is_settled: bool,
}

impl Routing {
    pub fn new(request: &HeaderMap) -> Self {
        let pin = request.get(WORKER_HEADER).filter(|name| !name.is_empty());
        let pin = pin.map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
        Self(Arc::new(Inner { pin, state: watch::Sender::default() }))
    }

    /// Applies to each request that `call` submits.
    pub async fn scope<T>(&self, call: impl Future<Output = T>) -> T {
        CURRENT.scope(self.clone(), call).await
    }

    /// For a body that submits requests as it is read. Its trailers name the last worker.
    pub fn scope_body<B>(self, body: B) -> Scoped<B> {
        Scoped(self, body)
    }

    /// Waits until each request has a worker, and names it. Fails if one ended before it had any.
    pub async fn sign(&self, response: &mut HeaderMap) -> Result<()> {
        let _ = self.0.state.subscribe().wait_for(|state| state.unsettled == 0).await;
        self.name_worker(response);
        self.0.state.borrow().refusal.clone().map_or(Ok(()), Err)
    }

    pub fn name_worker(&self, headers: &mut HeaderMap) {
        if let Some(worker) = self.0.state.borrow().worker.clone() {
            headers.insert(WORKER_HEADER, worker);
        }
    }
}

impl Notice {
    pub fn current() -> Option<Self> {
        let routing = CURRENT.try_with(Routing::clone).ok()?;
        routing.0.state.send_modify(|state| state.unsettled += 1);
        Some(Self { routing, is_settled: false })
    }

    pub fn pin(&self) -> Option<&str> {
        self.routing.0.pin.as_deref()
    }

    pub fn accepted_by(&mut self, worker: &str) {
        self.settle(|state| state.worker = HeaderValue::from_str(worker).ok());
    }

    pub fn ended_with(&mut self, error: &Error) {
        if !self.is_settled {
            self.settle(|state| _ = state.refusal.get_or_insert_with(|| error.clone()));
        }
    }

    fn settle(&mut self, change: impl FnOnce(&mut State)) {
        let is_first = !std::mem::replace(&mut self.is_settled, true);
        self.routing.0.state.send_modify(|state| {
            state.unsettled -= usize::from(is_first);
            change(state);
        });
    }
}

impl Drop for Notice {
    fn drop(&mut self) {
        self.settle(|_| ());
    }
}

pub struct Scoped<B>(Routing, B);

impl<B: Body + Unpin> Body for Scoped<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Self(routing, body) = &mut *self;
        let mut frame =
            ready!(CURRENT.sync_scope(routing.clone(), || Pin::new(body).poll_frame(context)));
        if let Some(trailers) = frame.as_mut().and_then(|it| it.as_mut().ok()?.trailers_mut()) {
            routing.name_worker(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.1.is_end_stream()
    }
}
