//! `ModelStreamInfer`: requests in and responses out, on one call.
//!
//! The stream reads, submits and answers independently, so a client that is not reading can still
//! write, and a request that has to wait holds up no other. One limit bounds all that it holds. At
//! that limit the client is slowed down, and where slowing it would never end, it is refused.

mod admission;
mod backlog;
mod call;
mod order;
mod sequences;
mod stalls;
mod writer;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_core::CallContext;
use despina_core::{Parameter, UnreadBytes};
use despina_tensor::Result;
use despina_web::{Charge, RequestBody};
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, MaybeDone, maybe_done},
    stream::{self, BoxStream, FuturesUnordered, SelectAll},
};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use tokio::task::coop;
use tonic::{Code, Status, body::Body};

pub use self::backlog::StreamBacklog;
use self::{
    admission::{Admission, Room, Route, Ticket},
    call::{Call, Open, Step},
    order::Order,
    sequences::Sequences,
    stalls::Stalls,
    writer::{Answer, Writer},
};
use super::{
    caller::{Arrival, Caller, Taken},
    decode::{self, Decoded},
    inbound::Inbound,
    infer, outbound, status,
};
use crate::{Principal, parameters::EMPTY_FINAL};

/// The most that a stream holds, in requests and answers together.
const MAX_HELD_BYTES: usize = 256 << 20;
/// Answers are planned to fit into less, since their sizes are only estimates.
const PLANNED_BYTES: usize = MAX_HELD_BYTES - MAX_HELD_BYTES / 32;
/// What the stream's own records of a request or an answer are taken to cost.
const BOOKKEEPING_BYTES: usize = 512;
/// Decoupled models' responses are taken in bursts of this size. The rest stay with their requests,
/// which is how those models learn that they should wait.
const BURST_BYTES: usize = 4 << 20;

/// A request that has waited for its model to load, or for its references.
type Prepared = (Ticket, Route, usize, Arrival, Result<Taken>);

struct InferStream {
    caller: Arc<Caller>,
    principal: Principal,
    context: CallContext,
    /// `None` once the client has finished sending.
    inbound: Option<BoxStream<'static, Result<Decoded, Status>>>,
    next_ticket: Ticket,
    /// Whether the client could tell its answers apart in any order.
    has_ids: bool,
    sequences: Sequences,
    admission: Admission<Arrival>,
    /// Counts the requests that wait in `admission`.
    charge: Charge,
    preparing: FuturesUnordered<BoxFuture<'static, Prepared>>,
    /// As in Triton, requests with one response are answered in the order in which they came.
    ordered: SelectAll<Call>,
    /// The answers that those requests have, and that the stream has not taken from them. They are
    /// counted only from the first time that it leaves any there.
    deferred_bytes: Option<UnreadBytes>,
    order: Order<Answer>,
    /// Requests to decoupled models are answered as their responses come.
    decoupled: SelectAll<Call>,
    decoupled_bytes: UnreadBytes,
    burst_bytes: usize,
    /// The next burst waits until the client has read this far.
    burst_resumes_at: usize,
    writer: Writer,
    stalls: Stalls,
    /// Finishes when the server has stopped taking requests.
    closed: MaybeDone<BoxFuture<'static, ()>>,
    /// Why the call will end, after the requests that came before have been answered.
    fault: Option<Status>,
    is_over: bool,
}

pub fn open(
    caller: Arc<Caller>,
    principal: Principal,
    context: CallContext,
    backlog: Option<Arc<StreamBacklog>>,
    request: Request<impl RequestBody + Send + 'static>,
) -> Result<Response<Body>, Status> {
    let (head, mut body) = request.into_parts();
    let charge = body.take_charge();
    let inbound = caller.inbound(&head.headers, body, Bytes::new())?;
    let writer = Writer::new(Arc::clone(&caller), &head.headers, backlog);
    let coding = writer.coding;
    let mut closed = caller.server.closed.subscribe();
    let stream = InferStream {
        caller,
        principal,
        context,
        inbound: Some(stream::try_unfold(Box::new(inbound), next_request).boxed()),
        next_ticket: 0,
        has_ids: true,
        sequences: Sequences::new(),
        admission: Admission::default(),
        charge,
        preparing: FuturesUnordered::new(),
        ordered: SelectAll::new(),
        deferred_bytes: None,
        order: Order::default(),
        decoupled: SelectAll::new(),
        decoupled_bytes: UnreadBytes::new(MAX_HELD_BYTES / 2),
        burst_bytes: 0,
        burst_resumes_at: 0,
        writer,
        stalls: Stalls::default(),
        closed: maybe_done(async move { _ = closed.wait_for(|closed| *closed).await }.boxed()),
        fault: None,
        is_over: false,
    };
    Ok(outbound::respond(head.headers, coding, Body::new(stream)))
}

async fn next_request<B: RequestBody>(
    mut inbound: Box<Inbound<B>>,
) -> Result<Option<(Decoded, Box<Inbound<B>>)>, Status> {
    let Some(message) = inbound.next().await? else { return Ok(None) };
    let request = decode::inference(&inbound.offload, message).await.map_err(status)?;
    Ok(Some((request, inbound)))
}

fn is_set(arrival: &Arrival, key: &str) -> bool {
    arrival.message.parameters.get(key) == Some(&infer::wire_parameter(Parameter::Bool(true)))
}

impl InferStream {
    /// The size of the answers that are ready, wherever they wait.
    fn answer_bytes(&self) -> usize {
        self.taken_answer_bytes() + self.deferred_bytes()
    }

    fn deferred_bytes(&self) -> usize {
        self.deferred_bytes.as_ref().map_or(0, UnreadBytes::get)
    }

    fn taken_answer_bytes(&self) -> usize {
        self.writer.unread_bytes() + self.order.byte_size() + self.decoupled_bytes.get()
    }

    fn room_for_answers(&self) -> usize {
        PLANNED_BYTES.saturating_sub(self.answer_bytes() + self.admission.waiting_bytes())
    }

    fn is_idle(&self) -> bool {
        self.admission.running() == 0 && !self.admission.has_waiting() && self.order.is_empty()
    }

    /// Whether there is room for another request. Half of the limit is kept for answers.
    fn can_read(&self) -> bool {
        let waiting_bytes = self.admission.waiting_bytes();
        waiting_bytes < MAX_HELD_BYTES / 2
            && waiting_bytes + self.admission.running_bytes() + self.answer_bytes() < MAX_HELD_BYTES
            && !(waiting_bytes > 0 && self.charge.budget().is_half_full())
    }

    /// Whether anything on it waits for room, for its turn, or for the client to read.
    fn is_waiting(&self) -> bool {
        self.admission.has_waiting()
            || self.order.byte_size() > 0
            || self.fault.is_some()
            || !self.can_read()
            || self.defers_answers()
            || (self.is_burst_over() && !self.decoupled.is_empty())
    }

    fn is_burst_over(&self) -> bool {
        self.writer.read_bytes() < self.burst_resumes_at
    }

    fn receive(&mut self, request: Decoded) {
        let mut arrival = self.caller.arrival(self.principal, request);
        let ticket = self.next_ticket;
        self.next_ticket += 1;
        self.has_ids &= !arrival.message.id.is_empty();
        let mut route = Route {
            model: arrival.message.model_name.as_str().into(),
            sequence: None,
            starts: false,
        };
        if let Some(address) = arrival.step.as_ref().and_then(|step| step.address()) {
            route.sequence = Some(address.2.clone());
            route.starts = is_set(&arrival, "sequence_start");
            self.sequences.note_step(
                ticket,
                address,
                route.starts,
                is_set(&arrival, "sequence_end"),
            );
        }
        if !self.admission.is_decoupled(&route.model) {
            self.order.reserve(ticket, &route);
        }
        // From here on, the stream's own charge covers it.
        arrival.charge = None;
        let byte_size = BOOKKEEPING_BYTES + decode::held_bytes(&arrival.message);
        if route.sequence.is_none()
            && !self.caller.must_wait(&arrival.message)
            && self.admission.start_at_once(&route.model, byte_size, self.room_for_answers())
        {
            return self.submit((ticket, route, byte_size, arrival, Ok(Taken::default())));
        }
        self.admission.push(ticket, route, arrival, byte_size);
    }

    /// Submits one request that has its turn, if there is one.
    fn admit(&mut self) -> bool {
        if !self.admission.has_waiting() {
            return false;
        }
        let answer_bytes = self.answer_bytes();
        let is_read = self.writer.unread_bytes() == 0;
        let is_empty = answer_bytes == 0 && self.admission.running() == 0;
        let room = Room {
            for_answers: self.room_for_answers(),
            for_decoupled_answers: (MAX_HELD_BYTES / 2).saturating_sub(answer_bytes),
            is_read,
            is_urgent: &|ticket| is_read && (is_empty || self.order.is_next(ticket)),
        };
        let Some((ticket, route, arrival, byte_size)) = self.admission.next(&room) else {
            return false;
        };
        if !self.caller.must_wait(&arrival.message) {
            self.submit((ticket, route, byte_size, arrival, Ok(Taken::default())));
            return true;
        }
        self.admission.hold(&route.model, true);
        let context = self.context.clone();
        let caller = Arc::clone(&self.caller);
        self.preparing.push(Box::pin(async move {
            let taken = caller.take(&arrival.message, &context).await;
            (ticket, route, byte_size, arrival, taken)
        }));
        true
    }

    fn submit(&mut self, (ticket, route, byte_size, arrival, taken): Prepared) {
        let wants_empty_final = is_set(&arrival, EMPTY_FINAL);
        let (head, submitted) = infer::submit(&self.caller, &self.context, arrival, taken, true);
        let open = Open { ticket, route, head, byte_size };
        let infer::Submitted { mut responses, model } = match submitted {
            Ok(submitted) => submitted,
            Err(error) => return self.settle(Step { open, outcome: Err(error), is_last: true }),
        };
        self.admission.learn(&open.route.model, model.is_decoupled(), || call::traits(&model));
        if model.is_decoupled() {
            self.order.cancel(ticket);
            responses.count_in(&self.decoupled_bytes);
            self.decoupled.push(Call { open: Some(open), responses, wants_empty_final });
        } else {
            // It has no place yet if the model was decoupled before a reload.
            self.order.reserve(ticket, &open.route);
            let mut call = Call { open: Some(open), responses, wants_empty_final: true };
            // A quick request has been answered already, and then needs no place among the calls.
            if let Some(Some(step)) = call.next().now_or_never() {
                self.settle(step);
            }
            if call.open.is_some() {
                self.deferred_bytes.iter().for_each(|total| call.responses.count_in(total));
                self.ordered.push(call);
            }
        }
    }

    fn settle(&mut self, Step { open, outcome, is_last }: Step) {
        let Open { ticket, route, head, byte_size } = open;
        self.sequences.note_response(ticket, &route, outcome.is_err());
        if let Ok(Some(response)) = &outcome {
            self.admission.note_answer(&route.model, response.byte_size());
        }
        if is_last {
            self.admission.end(&route, byte_size);
        }
        if let Some(outcome) = outcome.transpose() {
            let answer = Answer { head, outcome, is_last };
            let byte_size = answer.byte_size();
            self.order.answer(ticket, answer, byte_size);
        }
    }

    /// Takes one event from the models, if they have one.
    fn poll_models(&mut self, context: &mut Context<'_>) -> bool {
        let defers_answers = self.defers_answers();
        if defers_answers && self.deferred_bytes.is_none() {
            let total = self.deferred_bytes.insert(UnreadBytes::new(usize::MAX));
            self.ordered.iter_mut().for_each(|call| call.responses.count_in(total));
        }
        if !defers_answers && let Some(mut step) = poll_calls(&mut self.ordered, context) {
            self.shed_if_unread(&mut step);
            self.settle(step);
        } else if !self.is_burst_over()
            && let Some(step) = poll_calls(&mut self.decoupled, context)
        {
            let before = self.order.byte_size();
            self.settle(step);
            self.burst_bytes += self.order.byte_size() - before;
            if self.burst_bytes >= BURST_BYTES {
                self.burst_bytes = 0;
                self.burst_resumes_at = self.writer.written_bytes().saturating_sub(BURST_BYTES / 2);
            }
        } else if !self.preparing.is_empty()
            && let Poll::Ready(Some(prepared)) = self.preparing.poll_next_unpin(context)
        {
            self.admission.hold(&prepared.1.model, false);
            self.submit(prepared);
        } else {
            return false;
        }
        true
    }

    /// Takes one message from the client, or the end of its messages, if there is room for it.
    fn poll_client(&mut self, context: &mut Context<'_>) -> bool {
        let can_read = self.can_read() && self.fault.is_none();
        // A client that writes and does not read is stuck for as long as we do not read either.
        let must_discard = !can_read && (self.fault.is_some() || self.stalls.is_deadlocked());
        let is_idle = self.is_idle();
        let Some(inbound) = self.inbound.as_mut().filter(|_| can_read || must_discard) else {
            return false;
        };
        match inbound.poll_next_unpin(context) {
            Poll::Ready(Some(Ok(request))) if can_read => self.receive(request),
            Poll::Ready(Some(Ok(request))) => self.discard(request),
            Poll::Ready(end) => self.stop_reading(end.and_then(Result::err)),
            // An open stream must not keep a server from stopping.
            Poll::Pending if is_idle && self.closed.poll_unpin(context).is_ready() => {
                self.inbound = None;
                self.fault
                    .get_or_insert_with(|| Status::unavailable("the server is shutting down"));
            }
            Poll::Pending => return false,
        }
        true
    }

    fn stop_reading(&mut self, fault: Option<Status>) {
        if fault.as_ref().is_some_and(|status| status.code() != Code::Cancelled) {
            self.sequences.lose_a_step();
        }
        self.inbound = None;
        self.fault = self.fault.take().or(fault);
    }

    /// The next frame of answers, or once they have all been read, the status.
    fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, Status>> {
        loop {
            if let Some(frame) = ready!(self.writer.poll_frame(context))? {
                return Poll::Ready(Ok(frame));
            }
            if let Some(answer) = self.order.pop() {
                self.writer.write(answer)?;
                continue;
            }
            // A busy stream must leave time for the thread's other connections.
            ready!(coop::poll_proceed(context)).made_progress();
            if self.poll_models(context) || self.admit() || self.poll_client(context) {
                self.stalls.note_activity();
                continue;
            }
            if !self.admission.has_waiting() && self.preparing.is_empty() {
                self.sequences.abort_broken(&self.caller.server.models);
            }
            let has_all_requests =
                self.inbound.is_none() || (self.fault.is_some() && self.writer.unread_bytes() == 0);
            if has_all_requests && self.is_idle() {
                return Poll::Ready(Err(self.fault.take().unwrap_or_else(|| Status::ok(""))));
            }
            ready!(self.poll_stalls(context));
        }
    }
}

fn poll_calls(calls: &mut SelectAll<Call>, context: &mut Context<'_>) -> Option<Step> {
    match (!calls.is_empty()).then(|| calls.poll_next_unpin(context)) {
        Some(Poll::Ready(step)) => step,
        _ => None,
    }
}

impl http_body::Body for InferStream {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.is_over {
            return Poll::Ready(None);
        }
        let answer_bytes = self.answer_bytes();
        let Self { stalls, writer, .. } = &mut *self;
        stalls.note_reading(writer.read_bytes(), writer.unread_bytes(), answer_bytes);
        let data = self.poll_data(context);
        let waiting_bytes = self.admission.waiting_bytes();
        self.charge.force(waiting_bytes);
        let withheld_bytes =
            self.order.byte_size() + self.decoupled_bytes.get() + self.deferred_bytes();
        self.writer.report(withheld_bytes, self.is_waiting());
        Poll::Ready(Some(ready!(data).map(Frame::data).or_else(|status| {
            self.is_over = true;
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        })))
    }

    fn is_end_stream(&self) -> bool {
        self.is_over
    }
}

impl Drop for InferStream {
    fn drop(&mut self) {
        self.sequences.abort_broken(&self.caller.server.models);
    }
}
