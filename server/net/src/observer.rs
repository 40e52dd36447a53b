//! Follows a call from its headers to its last byte, to give it a request id, a span, and a line in
//! the request log.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Instant,
};

use despina_core::trace::{self, CallKind, CallTrace, Trace, TraceSettings};
use hyper::{
    HeaderMap, Request, Response,
    body::{Body, Frame, SizeHint},
    header::HeaderName,
    http::request::Parts,
};
use tonic::{Code, Status};

use crate::activity::OpenCall;

const REQUEST_ID: HeaderName = HeaderName::from_static(trace::REQUEST_ID);
const MAX_ID_BYTES: usize = 128;
const MAX_PATH_BYTES: usize = 300;
/// This is nginx's status for a client that disconnected before it was answered.
const CLIENT_CLOSED_REQUEST: i32 = 499;

/// The settings that decide which calls are logged and traced.
pub struct CallObserver {
    pub traces: Arc<TraceSettings>,
    pub logs_requests: bool,
}

/// One call in progress. Its line is logged, and its span ends, when this is dropped.
#[derive(Default)]
pub struct ObservedCall {
    open_call: Option<OpenCall>,
    /// Whether the call stops counting as open once its response is ready, and not once that has been
    /// sent. A connection whose client reads no answers then counts as idle.
    pub is_done_when_answered: bool,
    /// Most calls are neither logged nor traced, and have no record.
    record: Option<Box<CallRecord>>,
}

/// What the request log and the span say about a call.
struct CallRecord {
    trace: Arc<CallTrace>,
    /// An HTTP request's method and path, or a gRPC call's service and method.
    title: String,
    protocol: CallProtocol,
    began: Instant,
    is_logged: bool,
    /// The HTTP status or the gRPC code. It stays `None` if the client disconnects first.
    status: Option<i32>,
}

#[derive(Clone, Copy)]
enum CallProtocol {
    Http,
    Grpc,
}

/// A response's body, which keeps its call open until it is dropped.
pub struct ObservedBody<B> {
    body: B,
    call: ObservedCall,
}

impl CallObserver {
    /// Begins to follow an HTTP request. `is_logged` is false for a route that the log leaves out.
    pub(crate) fn begin_http(&self, head: &Parts, is_logged: bool) -> ObservedCall {
        if !self.needs_record(&head.headers) {
            return ObservedCall::default();
        }
        let title = format!("{:.16} {}", head.method.as_str(), truncate(head.uri.path()));
        self.record(&head.headers, title, CallProtocol::Http, CallKind::Single, is_logged)
    }

    /// Begins to follow a gRPC call. `is_logged` is false for a method that the log leaves out.
    pub(crate) fn begin_grpc<B>(
        &self,
        request: &Request<B>,
        kind: CallKind,
        is_logged: bool,
    ) -> ObservedCall {
        if !self.needs_record(request.headers()) {
            return ObservedCall::default();
        }
        let title = truncate(request.uri().path()).trim_matches('/').to_owned();
        self.record(request.headers(), title, CallProtocol::Grpc, kind, is_logged)
    }

    /// A call needs a record if the server logs or traces calls, or if the caller has sent an id or
    /// a trace context to be passed on.
    fn needs_record(&self, headers: &HeaderMap) -> bool {
        self.logs_requests
            || self.traces.is_on()
            || headers.keys().any(|name| name == REQUEST_ID || name.as_str() == trace::TRACEPARENT)
    }

    fn record(
        &self,
        headers: &HeaderMap,
        title: String,
        protocol: CallProtocol,
        kind: CallKind,
        is_logged: bool,
    ) -> ObservedCall {
        let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
        let given_id = header(trace::REQUEST_ID);
        let id = if (1..=MAX_ID_BYTES).contains(&given_id.len()) {
            given_id.into()
        } else {
            format!("{:032x}", fastrand::u128(..)).into()
        };
        let parent = Trace::new(id, header(trace::TRACEPARENT), header(trace::TRACESTATE), false);
        let record = CallRecord {
            trace: CallTrace::new(parent, title.clone(), kind, Arc::clone(&self.traces)),
            title,
            protocol,
            began: Instant::now(),
            is_logged: self.logs_requests && is_logged,
            status: None,
        };
        ObservedCall { record: Some(Box::new(record)), ..ObservedCall::default() }
    }
}

/// Shortens a path for the log. The query is never logged, since some clients put a key there.
fn truncate(path: &str) -> &str {
    &path[..path.floor_char_boundary(MAX_PATH_BYTES)]
}

impl ObservedCall {
    /// Keeps `open_call`, so that the connection does not count as idle during this call.
    pub fn holding(self, open_call: OpenCall) -> Self {
        Self { open_call: Some(open_call), ..self }
    }

    pub fn trace(&self) -> Option<Arc<CallTrace>> {
        self.record.as_ref().map(|record| Arc::clone(&record.trace))
    }

    /// Awaits the call's response, notes its status, and adds the request id to its headers.
    pub async fn answer<B>(
        mut self,
        mut response: impl Future<Output = Result<Response<B>, Infallible>> + Unpin,
    ) -> Result<Response<ObservedBody<B>>, Infallible> {
        let Ok(mut response) =
            poll_fn(|context| self.in_log_scope(|| Pin::new(&mut response).poll(context))).await;
        if let Some(record) = &mut self.record {
            record.status = match record.protocol {
                CallProtocol::Http => Some(response.status().as_u16().into()),
                CallProtocol::Grpc => grpc_status(response.headers()),
            };
            if let Ok(id) = record.trace.request_id().parse() {
                response.headers_mut().insert(REQUEST_ID, id);
            }
        }
        if self.is_done_when_answered {
            self.open_call = None;
        }
        Ok(response.map(|body| ObservedBody { body, call: self }))
    }

    /// Runs `work` so that whatever it logs carries this call's ids.
    fn in_log_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        match &self.record {
            Some(record) => record.trace.log_scope(work),
            None => work(),
        }
    }
}

fn grpc_status(headers: &HeaderMap) -> Option<i32> {
    headers.get(Status::GRPC_STATUS).map(|code| Code::from_bytes(code.as_bytes()).into())
}

impl CallProtocol {
    /// Returns the name that OpenTelemetry gives to the attribute for a call's status.
    fn status_attribute(self) -> &'static str {
        match self {
            Self::Http => "http.response.status_code",
            Self::Grpc => "rpc.grpc.status_code",
        }
    }

    fn status_of_disconnect(self) -> i32 {
        match self {
            Self::Http => CLIENT_CLOSED_REQUEST,
            Self::Grpc => Code::Cancelled.into(),
        }
    }

    fn is_server_error(self, status: i32) -> bool {
        match self {
            Self::Http => status >= 500,
            Self::Grpc => {
                matches!(status.into(), Code::Internal | Code::Unavailable | Code::Unimplemented)
            }
        }
    }
}

impl Drop for CallRecord {
    fn drop(&mut self) {
        let status = self.status.unwrap_or(self.protocol.status_of_disconnect());
        if self.is_logged {
            let duration_ms = self.began.elapsed().as_micros() as f64 / 1e3;
            self.trace.log_scope(|| tracing::info!(status, duration_ms, "{}", self.title));
        }
        if let Some(mut span) = self.trace.end() {
            span.set(self.protocol.status_attribute(), i64::from(status));
            if self.protocol.is_server_error(status) {
                span.fail("");
            }
        }
    }
}

impl<B: Body + Unpin> Body for ObservedBody<B> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let Self { body, call } = &mut *self;
        let frame = ready!(call.in_log_scope(|| Pin::new(body).poll_frame(context)));
        // A gRPC call that has sent a message has its status in its trailers.
        if let Some(record) = &mut call.record
            && let Some(Ok(frame)) = &frame
            && let Some(trailers) = frame.trailers_ref()
        {
            record.status = grpc_status(trailers);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
