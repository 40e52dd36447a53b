//! Keeps the two ends of a body as it passes, so that a refused one can still name its sequence.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_tensor::{Error, Result};
use despina_web::{Charge, RequestBody};
use http_body::{Body, Frame, SizeHint};

/// Clients write a request's parameters before or after its tensors.
const END_BYTES: usize = 4096;

pub struct Excerpt<B> {
    body: B,
    /// A small body that declares its size is never refused for it.
    may_be_refused: bool,
    head: Vec<u8>,
    tail: Vec<u8>,
}

impl<B: RequestBody> Excerpt<B> {
    pub fn new(body: B, limit: usize) -> Self {
        let is_small = |size: u64| size <= END_BYTES.min(limit) as u64;
        let may_be_refused = !body.size_hint().exact().is_some_and(is_small);
        Self { body, may_be_refused, head: Vec::new(), tail: Vec::new() }
    }

    pub fn into_bytes(self) -> Bytes {
        [self.head, self.tail].concat().into()
    }

    fn keep(&mut self, part: &[u8]) {
        let (first, rest) = part.split_at(part.len().min(END_BYTES - self.head.len()));
        self.head.extend_from_slice(first);
        self.tail.extend_from_slice(&rest[rest.len().saturating_sub(END_BYTES)..]);
        self.tail.drain(..self.tail.len().saturating_sub(END_BYTES));
    }
}

impl<B: RequestBody> RequestBody for Excerpt<B> {
    fn take_charge(&mut self) -> Charge {
        self.body.take_charge()
    }

    fn stop_counting(&mut self) {
        self.body.stop_counting();
    }
}

impl<B: RequestBody> Body for Excerpt<B> {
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
