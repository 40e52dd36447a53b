//! The spans of one request to one model.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use despina_tensor::Error;
use opentelemetry::trace::Span as _;

use super::{Span, SpanKind, Trace};
use crate::Model;

pub(crate) struct RequestSpans {
    span: Span,
    /// One moment on both clocks.
    arrived: (Instant, SystemTime),
    has_responded: bool,
}

impl RequestSpans {
    /// Begins the request's span if it is recorded, and moves `trace` inside that span, which is
    /// where the model's own calls belong.
    pub fn begin(model: &Model, request_id: &str, trace: &mut Arc<Trace>) -> Option<Box<Self>> {
        trace.is_recorded.then_some(())?;
        let arrived = (Instant::now(), SystemTime::now());
        let mut span =
            trace.begin(model.name().to_string().into(), SpanKind::Internal, arrived.1)?;
        *trace = Arc::clone(&span.trace);
        // Triton's names.
        span.set_text("model_name", model.name());
        span.set("model_version", model.version() as i64);
        span.set_text("request_id", request_id);
        Some(Box::new(Self { span, arrived, has_responded: false }))
    }

    pub fn respond(&mut self) {
        if !std::mem::replace(&mut self.has_responded, true) {
            self.span.inner.add_event("first response", Vec::new());
        }
    }

    /// `started` is `None` if it never left the queue.
    pub fn end(mut self, started: Option<Instant>, failure: Option<&Error>) {
        let at = |moment: Instant| self.arrived.1 + (moment - self.arrived.0);
        let (started, ended) = (started.map(at), at(Instant::now()));
        let queue = ("queue", self.arrived.1, started.unwrap_or(ended));
        for (name, from, to) in [queue].into_iter().chain(started.map(|it| ("compute", it, ended)))
        {
            if let Some(mut phase) = self.span.trace.begin(name.into(), SpanKind::Internal, from) {
                phase.inner.end_with_timestamp(to);
            }
        }
        failure.into_iter().for_each(|error| self.span.fail(error.message()));
    }
}
