//! Submits one forwarded request to its model, and turns its responses into events for the gateway.

use std::{
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use despina_core::{
    CallContext, Event, Request, RequestedOutput, Responses, Sequence,
    kv_events::KvEventLog,
    resume::{ResumeRequest, Resumption},
    trace::SpanKind,
};
use despina_proto::cluster::{self as message, CallEvent, CallRequest};
use despina_tensor::{Error, Result};
use tokio::{task::spawn_blocking, time::timeout};
use tonic::Status;

use super::{
    Worker,
    loads::RequestLoad,
    stall::{StallDetector, UnansweredRequest},
};
use crate::wire;

/// Sampling options that are smaller than this are parsed on the connection's thread.
const MAX_INLINE_OPTION_BYTES: usize = 16 << 10;
/// How often a request with no response checks whether its model has stalled.
const STALL_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A request that has been submitted to its model. It does not hold the model, so that the model
/// can be unloaded.
pub struct InFlightRequest {
    /// This is dropped before `load`, whose drop makes the worker report to its gateways.
    unanswered: Option<UnansweredRequest>,
    stall_detector: Arc<StallDetector>,
    responses: Responses,
    load: RequestLoad,
    kv_events: Option<Arc<KvEventLog>>,
}

/// An event for the gateway, with its request unless the event is the last.
type NextEvent = (CallEvent, Option<InFlightRequest>);

impl Worker {
    /// Submits a request to its model, after pulling its prompt's KV pages if it names a source.
    pub(super) async fn submit(
        &self,
        request: CallRequest,
        context: &CallContext,
    ) -> Result<InFlightRequest> {
        let CallRequest {
            key,
            gateway,
            load,
            id,
            content,
            outputs,
            priority,
            timeout_micros,
            resumption,
            kv_source,
            tenant,
            names_version,
            is_from_chat_layer,
        } = request;
        let key = key.unwrap_or_default();
        let offered = self.catalog.find(&key)?;
        let load = self.loads.add(&key, gateway, load);
        let trace = context.trace_for(&key.name);
        if let Some(source) = kv_source {
            let _span = trace.as_ref().and_then(|trace| trace.span("pull KV", SpanKind::Client));
            self.transfers.pull(&offered, source).await;
        }
        let tenant = wire::unpack_tenant(&tenant)?;
        let in_flight = |unanswered, responses| InFlightRequest {
            unanswered,
            stall_detector: Arc::clone(&offered.stall_detector),
            responses,
            load,
            kv_events: offered.kv_events.clone(),
        };
        if let Some(resumption) = resumption {
            let byte_size = resumption_bytes(&resumption);
            let resumption = read_resumption(resumption).await?;
            let request = ResumeRequest { id: id.into(), tenant, trace, resumption, byte_size };
            return Ok(in_flight(None, offered.model.resume(request)));
        }
        let (inputs, parameters) = wire::unpack_content(content.unwrap_or_default())?;
        let request = Request {
            id: id.into(),
            tenant,
            inputs,
            outputs: outputs.iter().map(|name| RequestedOutput::named(name.into())).collect(),
            parameters,
            priority,
            timeout: timeout_micros.map(Duration::from_micros),
            names_version,
            is_from_chat_layer,
            trace,
            ..Request::default()
        };
        let starts_sequence = || Sequence::read(&request.parameters).is_ok_and(|step| step.starts);
        if offered.description.may_have_state && self.models.is_closed() && starts_sequence() {
            return Err(Error::unavailable("the worker is shutting down; try again"));
        }
        self.sequences.note_step(gateway, &offered.model, &request);
        // A language model's engine detects its own stalls.
        let unanswered = offered.kv_events.is_none().then(|| offered.stall_detector.track());
        Ok(in_flight(unanswered, offered.model.submit(request)))
    }
}

impl InFlightRequest {
    /// Returns the first event without waiting. A full queue so refuses the request at once, and
    /// the gateway can try another worker. Otherwise an empty event says that the request was
    /// accepted.
    pub fn first_event(mut self) -> NextEvent {
        match self.responses.poll_event(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(event) => self.pack(event),
            Poll::Pending => (CallEvent::default(), Some(self)),
        }
    }

    /// Waits for the next event. Fails if the engine has stalled, so that the generation migrates.
    pub async fn next_event(mut self) -> Result<NextEvent, Status> {
        loop {
            if let Ok(event) = timeout(STALL_CHECK_INTERVAL, self.responses.next()).await {
                return Ok(self.pack(event));
            }
            if self.kv_events.as_ref().is_some_and(|log| log.is_stalled()) {
                return Err(Status::unavailable("its engine has stalled"));
            }
            if self.unanswered.as_ref().is_some_and(UnansweredRequest::is_held_up) {
                return Ok((CallEvent { is_held_up: true, ..Default::default() }, Some(self)));
            }
        }
    }

    /// Notes that the model has answered, and encodes its event.
    fn pack(mut self, event: Event) -> NextEvent {
        self.load.mark_prefill_complete();
        if let Some(unanswered) = self.unanswered.take() {
            unanswered.mark_answered();
        }
        if matches!(event, Event::Response(_)) {
            self.stall_detector.note_streamed();
        }
        let event = wire::pack_event(event);
        let rest = (!event.is_end).then_some(self);
        (event, rest)
    }
}

/// Returns about how much memory a resumed generation holds while it waits.
fn resumption_bytes(resumption: &message::Resumption) -> usize {
    let generated = resumption.choices.iter().map(|choice| choice.tokens.len());
    let banned = resumption.banned.iter().map(|banned| banned.tokens.len());
    let tokens = resumption.prompt.len() + generated.chain(banned).sum::<usize>();
    tokens * size_of::<u32>() + resumption.sampling.len()
}

/// Parses large sampling options, such as a long schema, away from the connection's thread.
async fn read_resumption(resumption: message::Resumption) -> Result<Resumption> {
    if resumption.sampling.len() < MAX_INLINE_OPTION_BYTES {
        return wire::unpack_resumption(resumption);
    }
    let parsing = spawn_blocking(move || wire::unpack_resumption(resumption));
    parsing.await.map_err(|error| Error::internal(error.to_string()))?
}
