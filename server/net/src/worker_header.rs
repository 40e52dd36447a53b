//! The header `x-despina-worker`. With it, the caller of a gateway can pick a worker, and is told
//! which worker had its request.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use despina_cluster::WORKER_HEADER;
use despina_core::routing::Routing;
use hyper::{
    HeaderMap,
    body::{Body, Frame},
    header::HeaderValue,
};

/// Reads a request's header, and returns the state in which the gateway routes the call.
pub fn read(headers: &HeaderMap) -> Arc<Routing> {
    let pinned_worker = headers
        .get(WORKER_HEADER)
        .filter(|name| !name.is_empty())
        .map(|name| String::from_utf8_lossy(name.as_bytes()).into_owned());
    Routing::new(pinned_worker)
}

/// Sets the header to the worker that accepted the call's latest request, if one has.
pub fn write(routing: &Routing, headers: &mut HeaderMap) {
    if let Some(worker) = routing.worker().and_then(|name| HeaderValue::try_from(name).ok()) {
        headers.insert(WORKER_HEADER, worker);
    }
}

/// A gRPC response's body, whose trailers name the worker that had the call's last request.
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
            write(&self.routing, trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}
