//! `ModelStreamInfer`: requests in and responses out, on one call and one task.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use despina_core::{Event, Parameter, Response, Responses};
use despina_plane::STATUS_CODE;
use despina_proto::{ModelInferRequest, ModelStreamInferResponse};
use despina_tensor::{Error, Result};
use futures_util::{
    FutureExt, Stream, StreamExt,
    future::{BoxFuture, MaybeDone, maybe_done},
    stream::SelectAll,
};
use lru::LruCache;
use tokio::task::coop;
use tonic::{Code, Status};

use super::{
    caller::{Arrival, Caller, Taken},
    infer::{self, Head},
    status,
};
use crate::{Principal, parameters::EMPTY_FINAL, step::Address};

/// Beyond either of these the stream is not read, and flow control slows the client.
const MAX_OPEN_REQUESTS: usize = 1024;
const MAX_OPEN_BYTES: usize = 256 << 20;
const MAX_SEQUENCES: usize = 4096;

pub struct InferStream<I> {
    caller: Arc<Caller>,
    principal: Principal,
    /// A request that waits for its model or its references. The next waits for it, to keep their order.
    taking: Option<BoxFuture<'static, (Arrival, Result<Taken>)>>,
    /// `None` once the client has finished sending.
    inbound: Option<I>,
    /// As in Triton, requests with one response are answered in the order in which they came.
    ordered: VecDeque<Call>,
    /// Requests to decoupled models are answered as their responses come.
    unordered: SelectAll<Call>,
    /// The sequences that it has lately carried, and that have not ended.
    sequences: LruCache<Address, ()>,
    open_bytes: usize,
    /// The size of the last response. Each open request is taken to hold one like it.
    response_bytes: usize,
    /// Finishes when the server begins to stop.
    closed: MaybeDone<BoxFuture<'static, ()>>,
    on_error: OnError,
    /// Why the call will end, after the requests that came before have been answered.
    fault: Option<Status>,
}

/// What a failed request does to its stream.
#[derive(Clone, Copy, PartialEq)]
pub enum OnError {
    Message,
    /// The message has the error's status code as a parameter.
    MessageWithCode,
    /// The client asked for that with `triton_grpc_error`.
    End,
}

struct Call {
    head: Head,
    state: State,
    byte_size: usize,
    wants_empty_final: bool,
}

enum State {
    Refused(Error),
    Running(Responses),
    Ended,
}

struct Step {
    head: Head,
    /// `Ok(None)` is an end that the client is not told of.
    outcome: Result<Option<Response>>,
    /// The request's size, if this is its end.
    ended: Option<usize>,
}

impl<I> InferStream<I> {
    pub fn new(caller: Arc<Caller>, principal: Principal, inbound: I, on_error: OnError) -> Self {
        let (ordered, unordered) = Default::default();
        let mut closed = caller.server.closed.subscribe();
        let closed = maybe_done(async move { _ = closed.wait_for(|closed| *closed).await }.boxed());
        Self {
            closed,
            response_bytes: 0,
            caller,
            principal,
            taking: None,
            inbound: Some(inbound),
            ordered,
            unordered,
            sequences: LruCache::unbounded(),
            open_bytes: 0,
            on_error,
            fault: None,
        }
    }

    fn receive(&mut self, message: ModelInferRequest) {
        let arrival = self.caller.arrival(self.principal, message);
        self.note_sequence(&arrival);
        if !self.caller.must_wait(&arrival.message) {
            return self.start(arrival, Ok(Taken::default()));
        }
        let caller = Arc::clone(&self.caller);
        self.taking = Some(Box::pin(async move {
            let taken = caller.take(&arrival.message).await;
            (arrival, taken)
        }));
    }

    fn note_sequence(&mut self, Arrival { message, step, .. }: &Arrival) {
        let Some(address) = step.as_ref().and_then(|step| step.address()) else { return };
        match message.parameters.get("sequence_end")
            == Some(&infer::wire_parameter(Parameter::Bool(true)))
        {
            true => self.sequences.pop(&address),
            false => self.sequences.put(address, ()),
        };
        if self.sequences.len() > MAX_SEQUENCES {
            self.sequences.pop_lru();
        }
    }

    /// A message that was refused unread may have been a step of any of the stream's sequences.
    fn stop_reading(&mut self, fault: Option<Status>) {
        let has_gone = |status: &Status| matches!(status.code(), Code::Cancelled | Code::Unknown);
        if fault.as_ref().is_some_and(|status| !has_gone(status)) {
            for ((model, version, sequence), ()) in &self.sequences {
                self.caller.server.models.abort_sequence(model, *version, sequence);
            }
        }
        (self.inbound, self.fault) = (None, fault);
    }

    fn start(&mut self, arrival: Arrival, taken: Result<Taken>) {
        let wants_empty_final = arrival.message.parameters.get(EMPTY_FINAL)
            == Some(&infer::wire_parameter(Parameter::Bool(true)));
        let (head, submitted) = infer::submit(&self.caller, arrival, taken, true);
        let (state, byte_size, decoupled) = match submitted {
            Ok(submitted) => {
                (State::Running(submitted.responses), submitted.byte_size, submitted.decoupled)
            }
            Err(error) => (
                State::Refused(error),
                head.id.len() + head.model_name.len() + head.model_version.len(),
                false,
            ),
        };
        self.open_bytes += byte_size;
        // Only a decoupled model's end may pass in silence.
        let call =
            Call { head, state, byte_size, wants_empty_final: wants_empty_final || !decoupled };
        if decoupled { self.unordered.push(call) } else { self.ordered.push_back(call) }
    }

    fn poll_step(&mut self, context: &mut Context<'_>) -> Option<Step> {
        let step = match self.ordered.front_mut().map(|call| call.poll_next_unpin(context)) {
            Some(Poll::Ready(Some(step))) => {
                self.ordered.pop_front_if(|_| step.ended.is_some());
                step
            }
            _ if self.unordered.is_empty() => return None,
            _ => match self.unordered.poll_next_unpin(context) {
                Poll::Ready(Some(step)) => step,
                _ => return None,
            },
        };
        self.open_bytes -= step.ended.unwrap_or(0);
        if let Ok(Some(response)) = &step.outcome {
            self.response_bytes = response.byte_size();
        }
        Some(step)
    }

    fn message(
        &self,
        Step { head, outcome, ended }: Step,
    ) -> Option<Result<ModelStreamInferResponse, Status>> {
        let (infer_response, error_message) = match outcome
            .transpose()?
            .and_then(|response| infer::encode(&self.caller, head.clone(), response))
        {
            Ok(response) => (Ok(response), String::new()),
            Err(error) if self.on_error == OnError::End => return Some(Err(status(error))),
            Err(error) => {
                let mut response = Response::default();
                if self.on_error == OnError::MessageWithCode {
                    let code = i32::from(despina_plane::code_of(error.kind())).into();
                    response.parameters.push((STATUS_CODE.into(), Parameter::Int(code)));
                }
                (infer::encode(&self.caller, head, response), error.to_string())
            }
        };
        Some(infer_response.map_err(status).map(|mut response| {
            let is_final = infer::wire_parameter(Parameter::Bool(ended.is_some()));
            response.parameters.insert("triton_final_response".to_owned(), is_final);
            ModelStreamInferResponse { error_message, infer_response: Some(response) }
        }))
    }
}

impl<I: Stream<Item = Result<ModelInferRequest, Status>> + Unpin> Stream for InferStream<I> {
    type Item = Result<ModelStreamInferResponse, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = &mut *self;
        loop {
            // A busy stream must leave time for the thread's other connections.
            ready!(coop::poll_proceed(context)).made_progress();
            if let Some(step) = this.poll_step(context) {
                match this.message(step) {
                    Some(message) => return Poll::Ready(Some(message)),
                    None => continue,
                }
            }
            if let Some(taking) = &mut this.taking {
                let (arrival, taken) = ready!(taking.poll_unpin(context));
                this.taking = None;
                this.start(arrival, taken);
                continue;
            }
            let open = this.ordered.len() + this.unordered.len();
            let open_bytes = this.open_bytes + open * this.response_bytes;
            match &mut this.inbound {
                None if open == 0 => return Poll::Ready(this.fault.take().map(Err)),
                Some(inbound) if open < MAX_OPEN_REQUESTS && open_bytes < MAX_OPEN_BYTES => {
                    match inbound.poll_next_unpin(context) {
                        Poll::Ready(Some(Ok(message))) => this.receive(message),
                        Poll::Ready(end) => this.stop_reading(end.and_then(Result::err)),
                        // An open stream must not keep a server from stopping.
                        Poll::Pending
                            if open == 0 && this.closed.poll_unpin(context).is_ready() =>
                        {
                            (this.inbound, this.fault) =
                                (None, Some(Status::unavailable("the server is shutting down")));
                        }
                        Poll::Pending => return Poll::Pending,
                    }
                }
                _ => return Poll::Pending,
            }
        }
    }
}

impl Stream for Call {
    type Item = Step;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Step>> {
        let outcome = match &mut self.state {
            State::Ended => return Poll::Ready(None),
            State::Refused(error) => Err(error.clone()),
            State::Running(responses) => match ready!(responses.poll_event(context)) {
                Event::Response(response) => {
                    return Poll::Ready(Some(Step {
                        head: self.head.clone(),
                        outcome: Ok(Some(response)),
                        ended: None,
                    }));
                }
                Event::End(end) => {
                    end.map(|last| last.or_else(|| self.wants_empty_final.then(Response::default)))
                }
            },
        };
        self.state = State::Ended;
        Poll::Ready(Some(Step {
            head: std::mem::take(&mut self.head),
            outcome,
            ended: Some(self.byte_size),
        }))
    }
}
