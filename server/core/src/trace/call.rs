//! One HTTP request or gRPC call, from its headers to its last byte.

use std::{cell::Cell, sync::Arc, time::SystemTime};

use parking_lot::Mutex;

use super::{Span, SpanKind, Trace, TraceSettings};
use crate::Name;

thread_local! {
    /// Only the log reads this, to put a request id on each line.
    static CURRENT: Cell<Option<Arc<CallTrace>>> = const { Cell::new(None) };
}

/// The ids of one call, and its span if it is traced.
pub struct CallTrace {
    /// The request id and the parent span, as the call's headers gave them.
    origin: Trace,
    title: String,
    kind: CallKind,
    began: SystemTime,
    settings: Arc<TraceSettings>,
    span: Mutex<Sampled>,
}

/// Whether a call is traced. Its first request decides that, so that only inference is traced, and
/// by the settings of that request's model.
enum Sampled {
    Undecided,
    No,
    Yes(Span),
}

#[derive(Clone, Copy, PartialEq)]
pub enum CallKind {
    /// An HTTP request or a unary gRPC call.
    Single,
    /// A gRPC stream may last for days, so it has no span, and each of its requests is sampled by itself.
    Stream,
    /// A call from a gateway, which has done the sampling.
    Relayed,
}

impl CallTrace {
    pub fn new(
        origin: Trace,
        title: String,
        kind: CallKind,
        settings: Arc<TraceSettings>,
    ) -> Arc<Self> {
        let began = SystemTime::now();
        let span = Mutex::new(Sampled::Undecided);
        Arc::new(Self { origin, title, kind, began, settings, span })
    }

    /// Runs `work`, whose lines in the log get this call's ids.
    pub fn log_scope<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        let _outer = OuterScope(CURRENT.replace(Some(Arc::clone(self))));
        work()
    }

    /// Passes the call of the current [log scope](Self::log_scope) to `work`, and leaves that scope
    /// meanwhile.
    pub fn outside_log_scope<T>(work: impl FnOnce(Option<&Self>) -> T) -> T {
        let outer = OuterScope(CURRENT.try_with(Cell::take).ok().flatten());
        work(outer.0.as_deref())
    }

    pub fn request_id(&self) -> &Name {
        &self.origin.request_id
    }

    /// Returns the trace id of our span, or else of the caller's.
    pub fn trace_id(&self) -> Option<String> {
        // The log asks for this, and may do so while this thread holds the lock to begin the span.
        let sampled = self.span.try_lock()?;
        let trace = match &*sampled {
            Sampled::Yes(span) => &span.trace,
            Sampled::Undecided | Sampled::No => &self.origin,
        };
        trace.parent.as_ref().map(|parent| parent.trace_id().to_string())
    }

    /// Returns the place in the trace for a request to `model`.
    pub fn trace_for(&self, model: &str) -> Arc<Trace> {
        let has_trace = self.origin.parent.is_some();
        let is_wanted = || {
            (has_trace || self.kind != CallKind::Relayed) && self.settings.wants(model, has_trace)
        };
        if self.kind == CallKind::Stream {
            return self.origin.with_recording(is_wanted());
        }
        let begin = || {
            let mut span =
                self.origin.begin(self.title.clone().into(), SpanKind::Server, self.began)?;
            span.set_text("despina.request_id", self.request_id());
            Some(span)
        };
        let mut sampled = self.span.lock();
        if let Sampled::Undecided = *sampled {
            let span = if is_wanted() { begin() } else { None };
            *sampled = span.map_or(Sampled::No, Sampled::Yes);
        }
        match &*sampled {
            Sampled::Yes(span) => Arc::clone(&span.trace),
            Sampled::Undecided | Sampled::No => self.origin.with_recording(false),
        }
    }

    /// Returns the call's span, if it has one, so that it can get its last attributes and end.
    pub fn end(&self) -> Option<Span> {
        match std::mem::replace(&mut *self.span.lock(), Sampled::No) {
            Sampled::Yes(span) => Some(span),
            Sampled::Undecided | Sampled::No => None,
        }
    }
}

/// Restores the log scope that was current before, when it is dropped.
struct OuterScope(Option<Arc<CallTrace>>);

impl Drop for OuterScope {
    fn drop(&mut self) {
        let _ = CURRENT.try_with(|current| current.set(self.0.take()));
    }
}
