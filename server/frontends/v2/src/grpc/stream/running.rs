//! One request of a stream, from its submission to a model until its end.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use despina_core::{Event, Model, Response, Responses};
use despina_tensor::Result;
use futures_util::Stream;

use super::{
    admission::ModelLimits,
    target::{RequestNumber, RequestTarget},
};
use crate::grpc::infer::RequestIdentity;

/// A request that a model has. As a `Stream`, it yields an event for each response and for its end.
pub struct RunningRequest {
    /// This is `None` once the request has ended.
    pub info: Option<RequestInfo>,
    pub responses: Responses,
    /// Whether an end that has no response is sent as an empty response. It always is, except that
    /// a decoupled model's client must ask for that.
    pub wants_empty_final: bool,
}

/// What the stream keeps of a request until its end.
#[derive(Clone)]
pub struct RequestInfo {
    pub number: RequestNumber,
    pub target: RequestTarget,
    pub identity: RequestIdentity,
    /// The size with which admission counts the request.
    pub byte_size: usize,
}

/// A response to a request, or the request's end.
pub struct RequestEvent {
    pub info: RequestInfo,
    /// `Ok(None)` is an end for which the client gets no message.
    pub outcome: Result<Option<Response>>,
    pub is_last: bool,
}

impl Stream for RunningRequest {
    type Item = RequestEvent;

    fn poll_next(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<RequestEvent>> {
        if self.info.is_none() {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(self.responses.poll_event(context)) {
            Event::Response(response) => {
                let outcome = Ok(Some(response));
                self.info.clone().map(|info| RequestEvent { info, outcome, is_last: false })
            }
            Event::End(end) => {
                let empty = || self.wants_empty_final.then(Response::default);
                let outcome = end.map(|last| last.or_else(empty));
                self.info.take().map(|info| RequestEvent { info, outcome, is_last: true })
            }
        })
    }
}

/// Returns what a model's config says about its batches and the size of its answers.
pub fn model_limits(model: &Model) -> ModelLimits {
    let max_batch_size = model.config().max_batch_size.max(0) as usize;
    ModelLimits { max_batch_size, answer_bytes: max_answer_bytes(model, max_batch_size) }
}

/// Returns the size of all outputs for a full batch. Returns `None` if an output's size is not
/// fixed, or if the total is more than a stream holds.
fn max_answer_bytes(model: &Model, max_batch_size: usize) -> Option<usize> {
    let batch_dimensions = usize::from(max_batch_size > 0);
    let mut total: usize = 0;
    for output in model.signature().outputs() {
        let mut output_bytes = output.data_type.byte_size()? * max_batch_size.max(1);
        for &dim in &output.dims[batch_dimensions..] {
            output_bytes = output_bytes.checked_mul(dim.try_into().ok()?)?;
        }
        total = total.checked_add(output_bytes)?;
    }
    (total <= super::MAX_HELD_BYTES).then_some(total)
}
