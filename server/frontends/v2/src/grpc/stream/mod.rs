//! `ModelStreamInfer`: one gRPC call that carries any number of inference requests and their
//! answers. An *answer* is what the client is sent for a request: a response, or an error.
//!
//! # The problem
//!
//! - **One stream carries many requests**, to any models and sequences. A request that has to wait
//!   (for a busy model, a load, or a sequence slot) must not hold up the requests behind it. So the
//!   stream reads ahead of its models, and keeps a queue for each.
//! - **Answers have an order.** As in Triton, requests with one response are answered in the order
//!   in which they came, whichever finishes first. A decoupled model's responses are sent as they
//!   come.
//! - **Memory needs back-pressure.** Waiting requests, running requests and unread answers share
//!   one limit, [`MAX_HELD_BYTES`]. A request is submitted only when its answer is expected to fit,
//!   and a full stream stops reading, so that HTTP/2's flow control slows the client down.
//! - **Some clients do not read** until they have written everything. So the stream reads, submits
//!   and answers independently. If it fills up all the same, each side would wait for the other
//!   forever. The stream detects that with a timer, and fails requests instead of hanging.
//!
//! # The files
//!
//! This file has [`InferStream`], the response's body. Polling the body drives all of the work, in
//! the loop of [`InferStream::poll_data`]. A request passes through these files in turn:
//!
//! - [`target`] has the number and the target by which the other files know a request.
//! - [`admission`] queues the request, and decides when it goes to its model.
//! - [`running`] polls the model for the request's responses.
//! - [`order`] holds each answer until the earlier answers have gone.
//! - [`writer`] encodes the answers as frames of the body.
//!
//! Three more files watch over the stream as a whole:
//!
//! - [`flow_state`] is how the connection tells the stream how far the client has read.
//! - [`sequences`] tracks the stream's sequences, so that a sequence that loses a step is aborted.
//! - [`stalls`] detects and breaks the deadlocks.

mod admission;
mod flow_state;
mod order;
mod running;
mod sequences;
mod stalls;
mod target;
mod writer;

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_core::{CallContext, Parameter, UnreadBytes};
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

pub use self::flow_state::StreamFlowState;
use self::{
    admission::{Admission, AdmittedRequest, FreeMemory},
    order::AnswerOrder,
    running::{RequestEvent, RequestInfo, RunningRequest},
    sequences::SequenceTracker,
    stalls::StreamStallDetector,
    target::{RequestNumber, RequestTarget},
    writer::{AnswerWriter, StreamAnswer},
};
use super::{
    connection::GrpcConnection,
    decode::{self, DecodedRequest},
    inbound::MessageReader,
    infer::{self, InferMethod},
    outbound,
    prefetch::{self, Prefetched},
    received::ReceivedRequest,
    to_status, wire_parameter,
};
use crate::{Principal, parameters::EMPTY_FINAL};

/// The most memory that a stream holds, in requests and answers together.
const MAX_HELD_BYTES: usize = 256 << 20;
/// The memory that admission plans with. It leaves a margin, since the size of an answer that has
/// not come yet is only an estimate.
const PLANNED_BYTES: usize = MAX_HELD_BYTES - MAX_HELD_BYTES / 32;
/// The assumed cost of the stream's own records of one request or one answer.
const BOOKKEEPING_BYTES: usize = 512;
/// Decoupled models' responses are taken in bursts of this size. The rest stay with their requests,
/// which is how those models feel back-pressure.
const BURST_BYTES: usize = 4 << 20;

/// An admitted request that has waited for its model to load, or for its inputs by reference.
struct PrefetchedRequest {
    admitted: AdmittedRequest<ReceivedRequest>,
    prefetched: Result<Prefetched>,
}

/// The state of one `ModelStreamInfer` call, which is also the body of its response.
struct InferStream {
    connection: Arc<GrpcConnection>,
    principal: Principal,
    context: CallContext,
    /// The client's requests, or `None` once the stream has stopped reading them.
    inbound: Option<BoxStream<'static, Result<DecodedRequest, Status>>>,
    next_number: RequestNumber,
    /// Whether every request so far had an id, so that the client could match up answers that came
    /// out of order.
    has_ids: bool,
    sequences: SequenceTracker,
    admission: Admission<ReceivedRequest>,
    /// Counts the requests that wait in `admission` against the server's budget for incoming bytes.
    charge: Charge,
    /// The admitted requests that wait for a model to load, or for their inputs by reference.
    prefetching: FuturesUnordered<BoxFuture<'static, PrefetchedRequest>>,
    /// The running requests that have one response each. Their answers wait in `order`.
    ordered: SelectAll<RunningRequest>,
    /// The size of the responses that are ready in `ordered`, and that the stream has not taken.
    /// Counting has a cost, so this is `None` until the stream first defers a response.
    deferred_bytes: Option<UnreadBytes>,
    order: AnswerOrder<StreamAnswer>,
    /// The running requests to decoupled models, which are answered as their responses come.
    decoupled: SelectAll<RunningRequest>,
    /// The size of the responses that are ready in `decoupled`, and that the stream has not taken.
    decoupled_bytes: UnreadBytes,
    /// The size of the responses taken from `decoupled` in the current burst.
    burst_bytes: usize,
    /// The next burst waits until the client has read this many bytes of the body.
    burst_resumes_at: usize,
    writer: AnswerWriter,
    stalls: StreamStallDetector,
    /// Finishes when the server has stopped taking requests, and no sequence is open.
    closed: MaybeDone<BoxFuture<'static, ()>>,
    /// The error with which the call will end, once the requests before it have been answered.
    final_error: Option<Status>,
    /// Whether the trailers have been sent.
    is_over: bool,
}

/// Starts a stream, and returns the response whose body runs it.
pub fn start(
    connection: Arc<GrpcConnection>,
    principal: Principal,
    context: CallContext,
    flow_state: Option<Arc<StreamFlowState>>,
    request: Request<impl RequestBody + Send + 'static>,
) -> Result<Response<Body>, Status> {
    let (parts, mut body) = request.into_parts();
    let charge = body.take_charge();
    let inbound = connection.inbound(&parts.headers, body, Bytes::new())?;
    let writer = AnswerWriter::new(Arc::clone(&connection), &parts.headers, flow_state);
    let coding = writer.coding;
    let mut closed = connection.server.closed.subscribe();
    let stream = InferStream {
        connection,
        principal,
        context,
        inbound: Some(stream::try_unfold(Box::new(inbound), next_request).boxed()),
        next_number: 0,
        has_ids: true,
        sequences: SequenceTracker::new(),
        admission: Admission::default(),
        charge,
        prefetching: FuturesUnordered::new(),
        ordered: SelectAll::new(),
        deferred_bytes: None,
        order: AnswerOrder::default(),
        decoupled: SelectAll::new(),
        decoupled_bytes: UnreadBytes::new(MAX_HELD_BYTES / 2),
        burst_bytes: 0,
        burst_resumes_at: 0,
        writer,
        stalls: StreamStallDetector::default(),
        closed: maybe_done(async move { _ = closed.wait_for(|closed| *closed).await }.boxed()),
        final_error: None,
        is_over: false,
    };
    Ok(outbound::respond(parts.headers, coding, Body::new(stream)))
}

/// Reads and decodes the next request. The reader is passed along, as `try_unfold` requires.
async fn next_request<B: RequestBody>(
    mut inbound: Box<MessageReader<B>>,
) -> Result<Option<(DecodedRequest, Box<MessageReader<B>>)>, Status> {
    let Some(message) = inbound.next().await? else { return Ok(None) };
    let request = decode::inference(&inbound.offload, message).await.map_err(to_status)?;
    Ok(Some((request, inbound)))
}

/// Returns whether the request has the parameter `key`, with the value true.
fn is_set(received: &ReceivedRequest, key: &str) -> bool {
    received.message.parameters.get(key) == Some(&wire_parameter::encode(Parameter::Bool(true)))
}

impl InferStream {
    /// Returns the size of all answers that are ready and unread, wherever they wait.
    fn answer_bytes(&self) -> usize {
        self.taken_answer_bytes() + self.deferred_bytes()
    }

    fn deferred_bytes(&self) -> usize {
        self.deferred_bytes.as_ref().map_or(0, UnreadBytes::get)
    }

    /// Returns the size of the unread answers, other than the deferred ones.
    fn taken_answer_bytes(&self) -> usize {
        self.writer.unread_bytes() + self.order.byte_size() + self.decoupled_bytes.get()
    }

    /// Returns the memory that admission may set aside for the answers of running requests.
    fn free_for_answers(&self) -> usize {
        PLANNED_BYTES.saturating_sub(self.answer_bytes() + self.admission.waiting_bytes())
    }

    /// Returns whether every request that has been read has also been answered.
    fn is_idle(&self) -> bool {
        self.admission.running() == 0 && !self.admission.has_waiting() && self.order.is_empty()
    }

    /// Returns whether there is room for another request. Half of the limit is kept for answers.
    fn can_read(&self) -> bool {
        let waiting_bytes = self.admission.waiting_bytes();
        waiting_bytes < MAX_HELD_BYTES / 2
            && waiting_bytes + self.admission.running_bytes() + self.answer_bytes() < MAX_HELD_BYTES
            && !(waiting_bytes > 0 && self.charge.budget().is_half_full())
    }

    /// Returns whether anything on the stream waits for memory, for its turn, or for the client to
    /// read.
    fn is_waiting(&self) -> bool {
        self.admission.has_waiting()
            || self.order.byte_size() > 0
            || self.final_error.is_some()
            || !self.can_read()
            || self.defers_answers()
            || (self.is_burst_over() && !self.decoupled.is_empty())
    }

    /// Returns whether decoupled responses are paused until the client has read more.
    fn is_burst_over(&self) -> bool {
        self.writer.read_bytes() < self.burst_resumes_at
    }

    /// Numbers a request from the client, and submits or queues it.
    fn receive(&mut self, request: DecodedRequest) {
        let mut received = ReceivedRequest::new(&self.connection.server, self.principal, request);
        let number = self.next_number;
        self.next_number += 1;
        self.has_ids &= !received.message.id.is_empty();
        let mut target = RequestTarget {
            model: received.message.model_name.as_str().into(),
            sequence: None,
            starts_sequence: false,
        };
        if let Some(address) = received.step.as_ref().and_then(|step| step.address()) {
            target.sequence = Some(address.key.clone());
            target.starts_sequence = is_set(&received, "sequence_start");
            let ends_sequence = is_set(&received, "sequence_end");
            self.sequences.note_step(number, address, target.starts_sequence, ends_sequence);
        }
        if !self.admission.is_decoupled(&target.model) {
            self.order.reserve(number, &target);
        }
        // From here on, the stream's own charge covers the request.
        received.charge = None;
        let byte_size = BOOKKEEPING_BYTES + decode::held_bytes(&received.message);
        if target.sequence.is_none()
            && !prefetch::is_needed(&self.connection, &received.message)
            && self.admission.start_at_once(&target.model, byte_size, self.free_for_answers())
        {
            let admitted = AdmittedRequest { number, target, request: received, byte_size };
            self.submit(admitted, Ok(Prefetched::default()));
        } else {
            self.admission.push(number, target, received, byte_size);
        }
    }

    /// Starts one waiting request that may run now. Returns whether there was such a request.
    fn admit(&mut self) -> bool {
        if !self.admission.has_waiting() {
            return false;
        }
        let answer_bytes = self.answer_bytes();
        let is_read = self.writer.unread_bytes() == 0;
        let is_empty = answer_bytes == 0 && self.admission.running() == 0;
        let free = FreeMemory {
            for_answers: self.free_for_answers(),
            for_decoupled_answers: (MAX_HELD_BYTES / 2).saturating_sub(answer_bytes),
            is_read,
            is_urgent: &|number| is_read && (is_empty || self.order.is_next(number)),
        };
        let Some(admitted) = self.admission.next(&free) else { return false };
        if !prefetch::is_needed(&self.connection, &admitted.request.message) {
            self.submit(admitted, Ok(Prefetched::default()));
            return true;
        }
        self.admission.pause(&admitted.target.model);
        let context = self.context.clone();
        let connection = Arc::clone(&self.connection);
        self.prefetching.push(Box::pin(async move {
            let prefetched = prefetch::run(&connection, &admitted.request.message, &context).await;
            PrefetchedRequest { admitted, prefetched }
        }));
        true
    }

    /// Submits an admitted request to its model, or answers it with the error that prevents that.
    fn submit(
        &mut self,
        admitted: AdmittedRequest<ReceivedRequest>,
        prefetched: Result<Prefetched>,
    ) {
        let AdmittedRequest { number, target, request, byte_size } = admitted;
        let wants_empty_final = is_set(&request, EMPTY_FINAL);
        let (identity, submitted) = infer::submit(
            &self.connection,
            &self.context,
            request,
            prefetched,
            InferMethod::Stream,
        );
        let info = RequestInfo { number, target, identity, byte_size };
        let infer::SubmittedRequest { mut responses, model } = match submitted {
            Ok(submitted) => submitted,
            Err(error) => {
                return self.handle_event(RequestEvent {
                    info,
                    outcome: Err(error),
                    is_last: true,
                });
            }
        };
        self.admission
            .note_model(&info.target.model, model.is_decoupled(), || running::model_limits(&model));
        if model.is_decoupled() {
            self.order.cancel(number);
            responses.count_in(&self.decoupled_bytes);
            self.decoupled.push(RunningRequest { info: Some(info), responses, wants_empty_final });
        } else {
            // The request is not in the order yet if its model was decoupled before a reload.
            self.order.reserve(number, &info.target);
            let mut running =
                RunningRequest { info: Some(info), responses, wants_empty_final: true };
            // A quick request has been answered already, and then need not join `ordered`.
            if let Some(Some(event)) = running.next().now_or_never() {
                self.handle_event(event);
            }
            if running.info.is_some() {
                if let Some(total) = &self.deferred_bytes {
                    running.responses.count_in(total);
                }
                self.ordered.push(running);
            }
        }
    }

    /// Records a response or the end of a request, and passes its answer to `order`.
    fn handle_event(&mut self, RequestEvent { info, outcome, is_last }: RequestEvent) {
        let RequestInfo { number, target, identity, byte_size } = info;
        self.sequences.note_response(number, &target, outcome.is_err());
        if let Ok(Some(response)) = &outcome {
            self.admission.note_answer(&target.model, response.byte_size());
        }
        if is_last {
            self.admission.end(&target, byte_size);
        }
        if let Some(outcome) = outcome.transpose() {
            let answer = StreamAnswer { identity, outcome, is_last };
            let byte_size = answer.byte_size();
            self.order.answer(number, answer, byte_size);
        }
    }

    /// Handles one response, end of a request, or finished prefetch. Returns whether any was ready.
    fn poll_models(&mut self, context: &mut Context<'_>) -> bool {
        let defers_answers = self.defers_answers();
        if defers_answers && self.deferred_bytes.is_none() {
            let total = self.deferred_bytes.insert(UnreadBytes::new(usize::MAX));
            for running in &mut self.ordered {
                running.responses.count_in(total);
            }
        }
        if !defers_answers && let Some(mut event) = poll_running(&mut self.ordered, context) {
            self.shed_if_unread(&mut event);
            self.handle_event(event);
        } else if !self.is_burst_over()
            && let Some(event) = poll_running(&mut self.decoupled, context)
        {
            let before = self.order.byte_size();
            self.handle_event(event);
            self.burst_bytes += self.order.byte_size() - before;
            if self.burst_bytes >= BURST_BYTES {
                self.burst_bytes = 0;
                self.burst_resumes_at = self.writer.written_bytes().saturating_sub(BURST_BYTES / 2);
            }
        } else if !self.prefetching.is_empty()
            && let Poll::Ready(Some(request)) = self.prefetching.poll_next_unpin(context)
        {
            let PrefetchedRequest { admitted, prefetched } = request;
            self.admission.resume(&admitted.target.model);
            self.submit(admitted, prefetched);
        } else {
            return false;
        }
        true
    }

    /// Handles one message from the client, or the end of its messages, if there is room for that.
    /// Returns whether anything happened.
    fn poll_client(&mut self, context: &mut Context<'_>) -> bool {
        let can_read = self.can_read() && self.final_error.is_none();
        // A client that writes and does not read is stuck for as long as the stream does not read
        // either. Discarding its requests lets it get as far as reading the error.
        let must_discard = !can_read && (self.final_error.is_some() || self.stalls.is_deadlocked());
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
                self.final_error
                    .get_or_insert_with(|| Status::unavailable("the server is shutting down"));
            }
            Poll::Pending => return false,
        }
        true
    }

    /// Stops reading requests, because the client has finished or, with `error`, a read has failed.
    fn stop_reading(&mut self, error: Option<Status>) {
        if error.as_ref().is_some_and(|status| status.code() != Code::Cancelled) {
            self.sequences.mark_all_broken();
        }
        self.inbound = None;
        self.final_error = self.final_error.take().or(error);
    }

    /// Runs the stream until it has a frame to send. Once there will be no more frames, returns the
    /// call's final status as `Err`, even if that status is OK.
    fn poll_data(&mut self, context: &mut Context<'_>) -> Poll<Result<Bytes, Status>> {
        loop {
            // Sending comes first, since it frees memory. Reading comes last, since it takes
            // memory.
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
            if !self.admission.has_waiting() && self.prefetching.is_empty() {
                self.sequences.abort_broken(&self.connection.server.models);
            }
            let has_all_requests = self.inbound.is_none()
                || (self.final_error.is_some() && self.writer.unread_bytes() == 0);
            if has_all_requests && self.is_idle() {
                return Poll::Ready(Err(self.final_error.take().unwrap_or_else(|| Status::ok(""))));
            }
            ready!(self.poll_stalls(context));
        }
    }
}

/// Returns the next event of any of these requests, if an event is ready.
fn poll_running(
    requests: &mut SelectAll<RunningRequest>,
    context: &mut Context<'_>,
) -> Option<RequestEvent> {
    if requests.is_empty() {
        return None;
    }
    match requests.poll_next_unpin(context) {
        Poll::Ready(event) => event,
        Poll::Pending => None,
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
        let frame = match ready!(data) {
            Ok(data) => Ok(Frame::data(data)),
            Err(status) => {
                self.is_over = true;
                let mut trailers = HeaderMap::new();
                status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
            }
        };
        Poll::Ready(Some(frame))
    }

    fn is_end_stream(&self) -> bool {
        self.is_over
    }
}

impl Drop for InferStream {
    fn drop(&mut self) {
        self.sequences.abort_broken(&self.connection.server.models);
    }
}
