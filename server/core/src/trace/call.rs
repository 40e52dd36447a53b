//! One HTTP request or gRPC call, from its headers to its last byte.

use std::{cell::Cell, sync::Arc, time::SystemTime};

use parking_lot::Mutex;

use super::{Span, SpanKind, Trace, TraceSettings};
use crate::Name;

thread_local! {
    /// Only the log reads this, to put a request id on each line.
    static CURRENT: Cell<Option<Arc<CallTrace>>> = const { Cell::new(None) };
}

pub struct CallTrace {
    /// As its headers gave it.
    origin: Trace,
    title: String,
    kind: CallKind,
    began: SystemTime,
    settings: Arc<TraceSettings>,
    /// Settled by its first request, so that only inference is traced, and by its model's settings.
    span: Mutex<Option<Option<Span>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CallKind {
    Single,
    /// It may last for days, so it has no span, and each of its requests is sampled by itself.
    Stream,
    /// From a gateway, which has done the sampling.
    Relayed,
}

impl CallTrace {
    pub fn new(
        origin: Trace,
        title: String,
        kind: CallKind,
        settings: Arc<TraceSettings>,
    ) -> Arc<Self> {
        let (began, span) = (SystemTime::now(), Mutex::default());
        Arc::new(Self { origin, title, kind, began, settings, span })
    }

    /// Runs `work`, whose lines in the log get this call's ids.
    pub fn log_scope<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        let _outer = Outer(CURRENT.replace(Some(Arc::clone(self))));
        work()
    }

    /// Passes the call of the current [log scope](Self::log_scope) to `work`, and leaves that scope
    /// meanwhile.
    pub fn outside_log_scope<T>(work: impl FnOnce(Option<&Self>) -> T) -> T {
        let outer = Outer(CURRENT.try_with(Cell::take).ok().flatten());
        work(outer.0.as_deref())
    }

    pub fn request_id(&self) -> &Name {
        &self.origin.request_id
    }

    /// Of our span, or else of the caller's.
    pub fn trace_id(&self) -> Option<String> {
        let span = self.span.try_lock()?;
        let trace = span.iter().flatten().next().map_or(&self.origin, |span| &span.trace);
        trace.parent.as_ref().map(|parent| parent.trace_id().to_string())
    }

    /// Where a request to `model` belongs.
    pub fn trace_for(&self, model: &str) -> Arc<Trace> {
        let is_followed = self.origin.parent.is_some();
        let is_wanted = || {
            (is_followed || self.kind != CallKind::Relayed)
                && self.settings.wants(model, is_followed)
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
        match self.span.lock().get_or_insert_with(|| is_wanted().then(begin)?) {
            Some(span) => Arc::clone(&span.trace),
            None => self.origin.with_recording(false),
        }
    }

    /// Gives its span, if it has one, for the last attributes.
    pub fn end(&self) -> Option<Span> {
        self.span.lock().as_mut()?.take()
    }
}

struct Outer(Option<Arc<CallTrace>>);

impl Drop for Outer {
    fn drop(&mut self) {
        let _ = CURRENT.try_with(|current| current.set(self.0.take()));
    }
}
