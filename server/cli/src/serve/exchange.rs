//! What goes with a call from its headers to its last byte: its id, its span and its line in the log.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use despina_core::CallContext;
use despina_core::trace::{self, CallKind, CallTrace, Trace, TraceSettings};
use despina_v2::Grpc;
use hyper::{
    HeaderMap, Request, Response,
    body::{Body, Frame, SizeHint},
    header::HeaderName,
};
use tonic::{Code, Status};

use super::activity::Open;

const REQUEST_ID: HeaderName = HeaderName::from_static(trace::REQUEST_ID);
const MAX_ID_BYTES: usize = 128;
const MAX_PATH_BYTES: usize = 300;

pub struct Observer {
    pub traces: Arc<TraceSettings>,
    pub logs_requests: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Http,
    Grpc,
    /// Between members of a cluster.
    Relay,
}

#[derive(Default)]
pub struct Exchange {
    open: Option<Open>,
    /// So that a connection whose client takes no answers counts as idle.
    pub is_done_when_answered: bool,
    /// `None` for most, which nobody has asked to hear of.
    record: Option<Box<Record>>,
}

struct Record {
    call: Arc<CallTrace>,
    title: String,
    protocol: Protocol,
    began: Instant,
    is_logged: bool,
    /// HTTP's or gRPC's. `None` if the client left first.
    status: Option<i32>,
}

/// A response's body.
pub struct Followed<B>(B, Exchange);

impl Observer {
    pub fn begin<B>(&self, request: &mut Request<B>, protocol: Protocol) -> Exchange {
        let is_marked = || {
            request
                .headers()
                .keys()
                .any(|name| name == REQUEST_ID || name.as_str() == trace::TRACEPARENT)
        };
        if !(self.logs_requests || self.traces.is_on() || is_marked()) {
            return Exchange::default();
        }
        let header =
            |name| request.headers().get(name).and_then(|it| it.to_str().ok()).unwrap_or("");
        let id =
            Some(header(trace::REQUEST_ID)).filter(|id| (1..=MAX_ID_BYTES).contains(&id.len()));
        let id = id.map_or_else(|| format!("{:032x}", fastrand::u128(..)).into(), Into::into);
        let origin = Trace::new(id, header(trace::TRACEPARENT), header(trace::TRACESTATE), false);
        // Without its query, where some clients put a key.
        let path = request.uri().path();
        let path = &path[..path.floor_char_boundary(MAX_PATH_BYTES)];
        let (title, kind) = match protocol {
            Protocol::Http => {
                (format!("{:.16} {path}", request.method().as_str()), CallKind::Single)
            }
            Protocol::Grpc if Grpc::is_stream(path) => {
                (path.trim_matches('/').to_owned(), CallKind::Stream)
            }
            Protocol::Grpc => (path.trim_matches('/').to_owned(), CallKind::Single),
            Protocol::Relay => (path.trim_matches('/').to_owned(), CallKind::Relayed),
        };
        let is_routine = ["/v2/health/", "/grpc.health.", "/ui/"]
            .iter()
            .any(|it| path.starts_with(it))
            || ["Service/ServerLive", "Service/ServerReady"].iter().any(|it| path.ends_with(it));
        let call = CallTrace::new(origin, title.clone(), kind, Arc::clone(&self.traces));
        let context = CallContext { trace: Some(Arc::clone(&call)), routing: None };
        request.extensions_mut().insert(context);
        let (began, is_logged) = (Instant::now(), self.logs_requests && !is_routine);
        let record = Record { call, title, protocol, began, is_logged, status: None };
        Exchange { record: Some(Box::new(record)), ..Exchange::default() }
    }
}

impl Exchange {
    pub fn holding(self, open: Open) -> Self {
        Self { open: Some(open), ..self }
    }

    pub async fn answer<B>(
        mut self,
        mut work: impl Future<Output = Result<Response<B>, Infallible>> + Unpin,
    ) -> Result<Response<Followed<B>>, Infallible> {
        let Ok(mut response) =
            poll_fn(|context| self.scope(|| Pin::new(&mut work).poll(context))).await;
        if let Some(record) = &mut self.record {
            record.status = match record.protocol {
                Protocol::Http => Some(response.status().as_u16().into()),
                _ => grpc_status(response.headers()),
            };
            response
                .headers_mut()
                .extend(record.call.request_id().parse().map(|id| (REQUEST_ID, id)));
        }
        self.open.take_if(|_| self.is_done_when_answered);
        Ok(response.map(|body| Followed(body, self)))
    }

    fn scope<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.record {
            Some(record) => record.call.log_scope(work),
            None => work(),
        }
    }
}

fn grpc_status(headers: &HeaderMap) -> Option<i32> {
    headers.get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()).into())
}

impl Drop for Record {
    fn drop(&mut self) {
        // nginx's status for a client that left.
        let (key, status, is_ours) = match (self.protocol, self.status) {
            (Protocol::Http, status) => {
                ("http.response.status_code", status.unwrap_or(499), status >= Some(500))
            }
            (_, status) => {
                let code = status.map_or(Code::Cancelled, Code::from);
                let is_ours =
                    [Code::Internal, Code::Unavailable, Code::Unimplemented].contains(&code);
                ("rpc.grpc.status_code", code.into(), is_ours)
            }
        };
        if self.is_logged {
            let duration_ms = self.began.elapsed().as_micros() as f64 / 1e3;
            self.call.log_scope(|| tracing::info!(status, duration_ms, "{}", self.title));
        }
        if let Some(mut span) = self.call.end() {
            span.set(key, i64::from(status));
            is_ours.then(|| span.fail(""));
        }
    }
}

impl<B: Body + Unpin> Body for Followed<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Self(body, exchange) = &mut *self;
        let frame = ready!(exchange.scope(|| Pin::new(body).poll_frame(context)));
        if let Some(record) = &mut exchange.record
            && let Some(trailers) = frame.as_ref().and_then(|it| it.as_ref().ok()?.trailers_ref())
        {
            record.status = grpc_status(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
