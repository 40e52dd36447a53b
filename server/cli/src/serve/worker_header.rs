//! At a gateway, the header with which a caller picks a worker and is told which one it got.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use despina_cluster::WORKER_HEADER;
use despina_core::{CallContext, routing::Routing};
use hyper::{
    HeaderMap, Request,
    body::{Body, Frame},
    header::HeaderValue,
};

/// Reads the header, and adds the result to the request's [`CallContext`].
pub fn begin_routing<B>(request: &mut Request<B>) -> Arc<Routing> {
    let pinned_worker = (request.headers().get(WORKER_HEADER))
        .filter(|name| !name.is_empty())
        .map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
    let routing = Routing::new(pinned_worker);
    let context = request.extensions_mut().get_or_insert_default::<CallContext>();
    context.routing = Some(Arc::clone(&routing));
    routing
}

/// Sets the header to the worker that accepted the call's latest request, if one has.
pub fn name_worker(routing: &Routing, headers: &mut HeaderMap) {
    if let Some(worker) = routing.worker().and_then(|name| HeaderValue::try_from(name).ok()) {
        headers.insert(WORKER_HEADER, worker);
    }
}

/// A gRPC response's body, whose trailers name the last worker.
pub struct WorkerInTrailers<B> {
    pub routing: Arc<Routing>,
    pub body: B,
}

impl<B: Body + Unpin> Body for WorkerInTrailers<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let mut frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if let Some(Ok(frame)) = &mut frame
            && let Some(trailers) = frame.trailers_mut()
        {
            name_worker(&self.routing, trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
