//! Makes one call to one worker, and passes its responses on to the caller.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use despina_core::{
    config,
    resume::Stage,
    trace::{SpanKind, Trace},
};
use despina_proto::cluster::{CallRequest, KvSource};
use despina_tensor::{Error, ErrorCode, ErrorKind, Result};

use super::{Dispatch, forwarded::ForwardedRequest, retry::CallOutcome};
use crate::{gateway::fleet::Assignment, link::root_cause, wire};

/// What a worker is asked to do.
pub enum CallPurpose {
    /// Run all that is left of the request.
    Forward,
    /// Compute the prompt and the first token of each choice.
    Prefill,
    /// Pull the prompt's pages from a prefill worker, and generate the rest.
    Decode(KvSource),
}

impl Dispatch {
    /// Calls the assigned worker, in a span of its own if the request is traced. The caller is told
    /// that `reported_worker` has the request, which during a prefill is the decode worker.
    pub(super) async fn call(
        &mut self,
        request: &mut ForwardedRequest,
        assignment: &mut Assignment,
        reported_worker: &str,
        purpose: CallPurpose,
    ) -> Result<CallOutcome> {
        let title = match purpose {
            CallPurpose::Forward => "forward",
            CallPurpose::Prefill => "prefill",
            CallPurpose::Decode(_) => "decode",
        };
        let mut span = self.trace.as_ref().and_then(|trace| trace.span(title, SpanKind::Client));
        let trace = span.as_ref().map(|span| Arc::clone(&span.trace)).or(self.trace.clone());
        let message = self.message(request, assignment, purpose, trace.as_deref());
        let outcome = self.exchange(message, request, assignment, reported_worker).await;
        drop(trace);
        if let Some(span) = &mut span {
            span.set_text("despina.worker", &assignment.peer.name);
            if let Err(error) | Ok(CallOutcome::Refused(error) | CallOutcome::Lost(error)) =
                &outcome
            {
                span.fail(error.message());
            }
        }
        outcome
    }

    fn message(
        &self,
        request: &ForwardedRequest,
        assignment: &Assignment,
        purpose: CallPurpose,
        trace: Option<&Trace>,
    ) -> tonic::Request<CallRequest> {
        let (stage, kv_source) = match purpose {
            CallPurpose::Forward => (Stage::Decode, None),
            CallPurpose::Prefill => (Stage::Prefill, None),
            CallPurpose::Decode(source) => (Stage::Decode, Some(source)),
        };
        let mut message = assignment.peer.link.request(CallRequest {
            key: Some(self.fleet.key.clone()),
            gateway: self.context.gateway.id,
            load: Some(assignment.load()),
            kv_source,
            tenant: self.tenant.to_bytes().into(),
            ..request.message(stage)
        });
        for (key, value) in trace.iter().flat_map(|trace| trace.headers()) {
            if let Ok(value) = value.parse() {
                message.metadata_mut().insert(key, value);
            }
        }
        message
    }

    /// Sends the message, and handles the worker's events. Returning drops the gRPC call, which is
    /// how the worker learns that it may stop.
    async fn exchange(
        &mut self,
        message: tonic::Request<CallRequest>,
        request: &mut ForwardedRequest,
        assignment: &mut Assignment,
        reported_worker: &str,
    ) -> Result<CallOutcome> {
        let peer = Arc::clone(&assignment.peer);
        let lost =
            |error: Error| CallOutcome::Lost(error.context(format_args!("worker '{}'", peer.name)));
        self.tried_workers.push(peer.id);
        let mut events = match self.unless_cancelled(peer.link.client().call(message)).await? {
            Ok(events) => events.into_inner(),
            Err(status) => return Ok(lost(root_cause(status))),
        };
        let mut is_accepted = false;
        loop {
            let event = match self.unless_cancelled(events.message()).await? {
                Ok(Some(event)) => event,
                broken => {
                    self.policy.note_broken_stream();
                    self.context.counters.migrations.fetch_add(1, Relaxed);
                    let error = broken.err().map_or(Error::unavailable("it hung up"), root_cause);
                    return Ok(lost(error));
                }
            };
            if event.is_held_up {
                if self.may_leave_queue_of(&peer.name) {
                    return Ok(CallOutcome::Refused(Error::unavailable("its worker has stalled")));
                }
                continue;
            }
            let is_end = event.is_end;
            let response = match wire::unpack_event(event) {
                Err(error) if error.kind() == ErrorKind::Unavailable && !is_accepted => {
                    return Ok(CallOutcome::Refused(error));
                }
                Err(error) if self.is_on_wrong_worker(request, &error) => {
                    return Ok(CallOutcome::SequenceNotFound(error));
                }
                response => response,
            };
            if !is_accepted && (response.is_ok() || !is_end) {
                self.note_accepted(reported_worker);
            }
            is_accepted = true;
            // An error from here on is the model's own, and the worker has ended the sequence if it
            // had to.
            let has_answered = is_end || !matches!(response, Ok(None));
            self.advance_step(peer.id, has_answered);
            let Some(response) = response? else {
                if is_end {
                    return Ok(request.outcome_at_end());
                }
                continue;
            };
            assignment.mark_prefill_complete();
            self.policy.note_response();
            let (response, is_complete) = request.advance(response, is_end)?;
            if is_complete {
                return Ok(CallOutcome::Finished(response));
            }
            if let Some(response) = response {
                self.reply.room().await;
                self.reply.send(response)?;
            }
            if is_end {
                // The worker has done its part, so a later attempt may use it again.
                self.tried_workers.pop();
                return Ok(request.outcome_at_end());
            }
        }
    }

    /// Returns whether the request may leave this worker's queue, and has a better worker to go to.
    fn may_leave_queue_of(&self, worker: &str) -> bool {
        self.step.is_none()
            && self.pinned_worker() != Some(worker)
            && self.fleet.has_responsive_worker(&self.tried_workers)
    }

    /// Returns whether the error means that another worker may have the request's sequence.
    fn is_on_wrong_worker(&self, request: &ForwardedRequest, error: &Error) -> bool {
        self.is_bound_step()
            && matches!(request, ForwardedRequest::Tensors { has_answered: false, .. })
            && error.code() == Some(ErrorCode::SequenceNotOpen)
    }

    /// Lets the sequence's next step go, once it is certain that this step will run on `worker`.
    fn advance_step(&mut self, worker: u64, has_answered: bool) {
        let Some(step) = &mut self.step else { return };
        step.has_answer |= has_answered;
        if step.has_passed_gate() {
            return;
        }
        let fleet = &self.fleet;
        // A sequence batcher accepts only its own sequences, while an ensemble finds out later.
        let is_batcher = config::sequence_batching(&fleet.interface.config).is_some();
        let had_sequence = step.location().is_some_and(|location| location.worker == worker);
        if has_answered || is_batcher || !step.is_bound() || had_sequence {
            step.abort_on_other_workers(fleet, worker);
            step.pass_gate(fleet, worker);
        }
    }

    fn note_accepted(&mut self, worker: &str) {
        if let Some(notice) = &mut self.notice {
            notice.accepted_by(worker);
        }
        self.policy.note_accepted();
        self.reply.start(*self.first_accepted.get_or_insert_with(Instant::now));
    }
}
