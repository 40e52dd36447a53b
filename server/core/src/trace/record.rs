//! The spans of one request to one model.

use std::{
    sync::Arc,
    time::{Instant, SystemTime},
};

use despina_tensor::Error;
use opentelemetry::trace::Span as _;

use super::{Span, SpanKind, Trace};
use crate::Model;

/// A request's span, which gets a `queue` span and a `compute` span inside it when the request ends.
pub(crate) struct RequestSpans {
    span: Span,
    /// The request's arrival on both clocks, so that later instants can be turned into wall time.
    arrived: Instant,
    arrived_wall_time: SystemTime,
    has_responded: bool,
}

impl RequestSpans {
    /// Begins the request's span if it is recorded, and moves `trace` inside that span, which is
    /// where the model's own calls belong.
    pub fn begin(model: &Model, request_id: &str, trace: &mut Arc<Trace>) -> Option<Box<Self>> {
        if !trace.is_recorded {
            return None;
        }
        let arrived = Instant::now();
        let arrived_wall_time = SystemTime::now();
        let mut span =
            trace.begin(model.name().to_string().into(), SpanKind::Internal, arrived_wall_time)?;
        *trace = Arc::clone(&span.trace);
        // These attributes have Triton's names.
        span.set_text("model_name", model.name());
        span.set("model_version", model.version() as i64);
        span.set_text("request_id", request_id);
        Some(Box::new(Self { span, arrived, arrived_wall_time, has_responded: false }))
    }

    pub fn note_response(&mut self) {
        if !std::mem::replace(&mut self.has_responded, true) {
            self.span.inner.add_event("first response", Vec::new());
        }
    }

    /// Ends the request's spans. `started` is `None` if the request never left the queue.
    pub fn end(mut self, started: Option<Instant>, failure: Option<&Error>) {
        let ended = Instant::now();
        self.add_phase("queue", self.arrived, started.unwrap_or(ended));
        if let Some(started) = started {
            self.add_phase("compute", started, ended);
        }
        if let Some(error) = failure {
            self.span.fail(error.message());
        }
    }

    fn add_phase(&self, name: &'static str, from: Instant, to: Instant) {
        let wall_time = |moment: Instant| self.arrived_wall_time + (moment - self.arrived);
        if let Some(mut phase) =
            self.span.trace.begin(name.into(), SpanKind::Internal, wall_time(from))
        {
            phase.inner.end_with_timestamp(wall_time(to));
        }
    }
}
