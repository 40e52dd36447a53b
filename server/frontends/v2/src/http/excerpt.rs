//! Keeps the two ends of a body as it is read. If the body is refused, they show which sequence has
//! lost a step.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_tensor::{Error, Result};
use despina_web::{Charge, RequestBody};
use http_body::{Body, Frame, SizeHint};

/// How much is kept of each end. Clients write a request's parameters before or after its tensors.
const END_BYTES: usize = 4096;

/// A request's body that remembers its first and last bytes.
pub struct ExcerptedBody<B> {
    body: B,
    /// This is false for a small body that declares its size, of which nothing need be kept.
    may_be_refused: bool,
    head: Vec<u8>,
    tail: Vec<u8>,
}

impl<B: RequestBody> ExcerptedBody<B> {
    pub fn new(body: B, limit: usize) -> Self {
        let is_small = |size: u64| size <= END_BYTES.min(limit) as u64;
        let may_be_refused = !body.size_hint().exact().is_some_and(is_small);
        Self { body, may_be_refused, head: Vec::new(), tail: Vec::new() }
    }

    /// Returns the two ends, joined.
    pub fn into_bytes(self) -> Bytes {
        [self.head, self.tail].concat().into()
    }

    /// Fills the head from the next `part` of the body, and lets the rest move through the tail.
    fn keep(&mut self, part: &[u8]) {
        let (first, rest) = part.split_at(part.len().min(END_BYTES - self.head.len()));
        self.head.extend_from_slice(first);
        self.tail.extend_from_slice(&rest[rest.len().saturating_sub(END_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(END_BYTES));
    }
}

impl<B: RequestBody> RequestBody for ExcerptedBody<B> {
    fn take_charge(&mut self) -> Charge {
        self.body.take_charge()
    }

    fn stop_counting(&mut self) {
        self.body.stop_counting();
    }
}

impl<B: RequestBody> Body for ExcerptedBody<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if self.may_be_refused
            && let Some(part) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref())
        {
            self.keep(part);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
