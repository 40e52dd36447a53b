//! One request of a stream, from the moment that its model has it.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use despina_core::{Event, Model, Response, Responses};
use despina_tensor::Result;
use futures_util::Stream;

use super::admission::{Route, Ticket, Traits};
use crate::grpc::infer::Head;

pub struct Call {
    pub open: Option<Open>,
    pub responses: Responses,
    /// Only a decoupled model's end may pass in silence, and only if the client has not asked for it.
    pub wants_empty_final: bool,
}

/// What the stream keeps of a request until its end.
#[derive(Clone)]
pub struct Open {
    pub ticket: Ticket,
    pub route: Route,
    pub head: Head,
    pub byte_size: usize,
}

/// A response, or a request's end.
pub struct Step {
    pub open: Open,
    /// `Ok(None)` is an end that the client is not told of.
    pub outcome: Result<Option<Response>>,
    pub is_last: bool,
}

impl Stream for Call {
    type Item = Step;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Step>> {
        if self.open.is_none() {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(self.responses.poll_event(context)) {
            Event::Response(response) => {
                let outcome = Ok(Some(response));
                self.open.clone().map(|open| Step { open, outcome, is_last: false })
            }
            Event::End(end) => {
                let empty = || self.wants_empty_final.then(Response::default);
                let outcome = end.map(|last| last.or_else(empty));
                self.open.take().map(|open| Step { open, outcome, is_last: true })
            }
        })
    }
}

pub fn traits(model: &Model) -> Traits {
    let max_batch_size = model.config().max_batch_size.max(0) as usize;
    let batch_dimensions = usize::from(max_batch_size > 0);
    let answer_bytes = model.signature().outputs().iter().try_fold(0, |total: usize, output| {
        let element_bytes = output.data_type.byte_size()? * max_batch_size.max(1);
        let mut dims = output.dims[batch_dimensions..].iter();
        let bytes =
            dims.try_fold(element_bytes, |bytes, &dim| bytes.checked_mul(dim.try_into().ok()?));
        total.checked_add(bytes?).filter(|&total| total <= super::MAX_HELD_BYTES)
    });
    Traits { max_batch_size, answer_bytes }
}
