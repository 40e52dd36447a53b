//! Follows a call through the models that serve it, and on to other processes.
//!
//! Whoever owns the socket makes a [`CallTrace`], which the frontend passes on unread in a
//! [`CallContext`](crate::CallContext). From then on a [`Trace`] goes with each request. Spans go to OpenTelemetry's global provider.

mod call;
mod record;
mod settings;

use std::{borrow::Cow, sync::Arc, time::SystemTime};

use opentelemetry::{
    Context, KeyValue,
    global::{self, BoxedSpan},
    trace::{
        Span as _, SpanBuilder, SpanContext, SpanId, Status, TraceContextExt, TraceFlags, TraceId,
    },
};
pub use opentelemetry::{Value, trace::SpanKind};

pub(crate) use self::record::RequestSpans;
pub use self::{
    call::{CallKind, CallTrace},
    settings::{TraceSettings, TraceValues},
};
use crate::Name;

pub const REQUEST_ID: &str = "x-request-id";
pub const TRACEPARENT: &str = "traceparent";
pub const TRACESTATE: &str = "tracestate";
/// The most of a client's text that goes into a span. W3C asks that a `tracestate` of this size be
/// passed on.
const MAX_TEXT_BYTES: usize = 512;

/// Where a request's spans belong in a trace, and the id that its call has in the log.
#[derive(Clone, Debug)]
pub struct Trace {
    pub request_id: Name,
    /// The parent of the next span. Without one, that span begins a new trace.
    parent: Option<SpanContext>,
    /// Whether we record spans. If not, the caller's trace context is only passed on.
    pub is_recorded: bool,
}

/// A span that is being recorded. It ends when it is dropped.
pub struct Span {
    inner: BoxedSpan,
    /// Makes this span the parent of further ones.
    pub trace: Arc<Trace>,
}

impl Trace {
    /// Reads W3C's two trace headers. A malformed one counts as absent.
    pub fn new(request_id: Name, traceparent: &str, tracestate: &str, is_recorded: bool) -> Self {
        Self { request_id, parent: parse(traceparent, tracestate), is_recorded }
    }

    /// Returns the headers that carry the trace to another process.
    pub fn headers(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let state =
            self.parent.as_ref().map(|parent| parent.trace_state().header()).unwrap_or_default();
        let parent = self.parent.as_ref().map(|parent| {
            let flags = u8::from(parent.is_sampled());
            format!("00-{}-{}-{flags:02x}", parent.trace_id(), parent.span_id())
        });
        let id = self.request_id.to_string();
        [(REQUEST_ID, id), (TRACEPARENT, parent.unwrap_or_default()), (TRACESTATE, state)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
    }

    /// Begins a span now, or returns `None` if the request is not being recorded.
    pub fn span(&self, name: impl Into<Cow<'static, str>>, kind: SpanKind) -> Option<Span> {
        if !self.is_recorded {
            return None;
        }
        self.begin(name.into(), kind, SystemTime::now())
    }

    /// Begins a span at the time given, unless OpenTelemetry's own sampler drops it.
    fn begin(&self, name: Cow<'static, str>, kind: SpanKind, at: SystemTime) -> Option<Span> {
        let context =
            self.parent.clone().map(|parent| Context::new().with_remote_span_context(parent));
        let inner = SpanBuilder::from_name(name)
            .with_kind(kind)
            .with_start_time(at)
            .start_with_context(&global::tracer("despina"), &context.unwrap_or_default());
        if !inner.is_recording() {
            return None;
        }
        let parent = Some(inner.span_context().clone());
        Some(Span {
            inner,
            trace: Arc::new(Self {
                request_id: self.request_id.clone(),
                parent,
                is_recorded: true,
            }),
        })
    }

    fn with_recording(&self, is_recorded: bool) -> Arc<Self> {
        Arc::new(Self { is_recorded, ..self.clone() })
    }
}

impl Span {
    pub fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.inner.set_attribute(KeyValue::new(key, value));
    }

    pub fn set_text(&mut self, key: &'static str, text: &str) {
        self.set(key, clipped(text));
    }

    pub fn fail(&mut self, why: &str) {
        self.inner.set_status(Status::error(clipped(why)));
    }
}

fn clipped(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned()
}

/// Parses `VERSION-TRACE-SPAN-FLAGS`, whose fields are lower-case hex of fixed lengths.
fn parse(traceparent: &str, tracestate: &str) -> Option<SpanContext> {
    let mut fields = traceparent.trim().split('-');
    let mut hex = |digits: usize| {
        let field = fields.next()?;
        let is_hex = field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if field.len() != digits || !is_hex {
            return None;
        }
        u128::from_str_radix(field, 16).ok()
    };
    let version = hex(2)?;
    let trace = TraceId::from(hex(32)?);
    let span = SpanId::from(hex(16)? as u64);
    let flags = TraceFlags::new(hex(2)? as u8 & 1);
    // Later versions may have more fields.
    if version == 0xff || (version == 0 && fields.next().is_some()) {
        return None;
    }
    let state = (tracestate.len() <= MAX_TEXT_BYTES).then(|| tracestate.parse().ok()).flatten();
    let is_remote = true;
    Some(SpanContext::new(trace, span, flags, is_remote, state.unwrap_or_default()))
        .filter(SpanContext::is_valid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_passed_on() {
        let ids = "0af7651916cd43dd8448eb211c80319c-00ad6b7169203331";
        let passed = |header: &str| {
            let trace = Trace::new("".into(), header, "a=b", false);
            trace.headers().map(|(_, value)| value).collect::<Vec<_>>()
        };
        assert_eq!(passed(&format!("00-{ids}-03")), [&format!("00-{ids}-01"), "a=b"]);
        assert_eq!(passed(&format!("07-{ids}-00-more"))[0], format!("00-{ids}-00"));
        let zero = format!("00-{:032}-{:016}-01", 0, 1);
        let upper = format!("00-{}-01", ids.to_uppercase());
        for bad in [format!("ff-{ids}-01"), format!("00-{ids}-01-"), ids.into(), zero, upper] {
            assert!(passed(&bad).is_empty(), "{bad}");
        }
    }
}
