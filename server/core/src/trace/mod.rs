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
/// For a client's text in a span, and W3C's least for a `tracestate`.
const MAX_TEXT_BYTES: usize = 512;

/// A request's place in its call.
#[derive(Clone, Debug)]
pub struct Trace {
    pub request_id: Name,
    /// The span that further ones hang from. Without one, the next begins a trace.
    parent: Option<SpanContext>,
    /// If not, the caller's context is only passed on.
    pub is_recorded: bool,
}

/// It ends when it is dropped.
pub struct Span {
    inner: BoxedSpan,
    /// For what happens inside it.
    pub trace: Arc<Trace>,
}

impl Trace {
    /// From W3C's two headers. A malformed one counts as absent.
    pub fn new(request_id: Name, traceparent: &str, tracestate: &str, is_recorded: bool) -> Self {
        Self { request_id, parent: parse(traceparent, tracestate), is_recorded }
    }

    /// The headers that carry it to another process.
    pub fn headers(&self) -> impl Iterator<Item = (&'static str, String)> + use<> {
        let state = self.parent.as_ref().map(|it| it.trace_state().header()).unwrap_or_default();
        let parent = self.parent.as_ref().map(|it| {
            format!("00-{}-{}-{:02x}", it.trace_id(), it.span_id(), u8::from(it.is_sampled()))
        });
        let id = self.request_id.to_string();
        [(REQUEST_ID, id), (TRACEPARENT, parent.unwrap_or_default()), (TRACESTATE, state)]
            .into_iter()
            .filter(|(_, value)| !value.is_empty())
    }

    /// `None` if the request is not being recorded.
    pub fn span(&self, name: impl Into<Cow<'static, str>>, kind: SpanKind) -> Option<Span> {
        self.is_recorded.then(|| self.begin(name.into(), kind, SystemTime::now()))?
    }

    /// The provider's sampler has the last word.
    fn begin(&self, name: Cow<'static, str>, kind: SpanKind, at: SystemTime) -> Option<Span> {
        let context = self.parent.clone().map(|it| Context::new().with_remote_span_context(it));
        let inner = SpanBuilder::from_name(name)
            .with_kind(kind)
            .with_start_time(at)
            .start_with_context(&global::tracer("despina"), &context.unwrap_or_default());
        let parent = Some(inner.span_context().clone()).filter(|_| inner.is_recording());
        parent.as_ref()?;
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

fn parse(traceparent: &str, tracestate: &str) -> Option<SpanContext> {
    let mut fields = traceparent.trim().split('-');
    let mut hex = |digits: usize| {
        let is_hex = |it: &&str| it.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        u128::from_str_radix(fields.next().filter(|it| it.len() == digits).filter(is_hex)?, 16).ok()
    };
    let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)?, hex(2)?);
    // Later versions may have more fields.
    if version == 0xff || (version == 0 && fields.next().is_some()) {
        return None;
    }
    let state = (tracestate.len() <= MAX_TEXT_BYTES).then(|| tracestate.parse().ok()).flatten();
    let (trace, span) = (TraceId::from(trace), SpanId::from(span as u64));
    let flags = TraceFlags::new(flags as u8 & 1);
    Some(SpanContext::new(trace, span, flags, true, state.unwrap_or_default()))
        .filter(SpanContext::is_valid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_traceparent_is_passed_on() {
        let ids = "0af7651916cd43dd8448eb211c80319c-00ad6b7169203331";
        let passed = |header: &str| {
            Vec::from_iter(Trace::new("".into(), header, "a=b", false).headers().map(|it| it.1))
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
