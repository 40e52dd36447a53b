//! Enforces two limits on a request's body while it arrives: the memory that it may hold, and how
//! slowly it may come.

use std::{
    fmt::Display,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use despina_tensor::{Error, Result};
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

use crate::{
    RequestBody,
    budget::{Charge, SMALL_BYTES},
};

/// A body must grow by this much to have its timeout renewed.
const PROGRESS_BYTES: usize = 16 << 10;

/// A request's body that counts against the [`IncomingBudget`](crate::IncomingBudget), and fails if
/// it arrives too slowly. After an error for its size, the rest can still be read and discarded.
pub struct MeteredBody<B> {
    body: B,
    charge: Charge,
    received_bytes: usize,
    /// What a refused body goes on sending is discarded, and so is not counted.
    is_refused: bool,
    /// The timer is made only when the body first makes the server wait.
    timer: Option<ProgressTimer>,
    /// This is set for a gRPC stream, in which each message counts as a body of its own.
    framing: Option<Framing>,
}

/// Fires when a body has not grown by [`PROGRESS_BYTES`] within the client timeout.
struct ProgressTimer {
    sleep: Pin<Box<Sleep>>,
    /// The bytes that had been received when the timer was last set.
    received_bytes: usize,
}

/// A position within a gRPC stream. Each message has a prefix of five bytes, which are a flag for
/// compression and the message's length.
#[derive(Clone, Copy, Default, PartialEq)]
struct Framing {
    /// How many bytes of the current message's prefix have arrived.
    prefix_bytes: u8,
    /// How many bytes of the message are still to come. While the prefix arrives, its bytes are
    /// shifted in here, and the fifth shifts the flag out.
    remaining_bytes: u32,
}

impl Framing {
    /// Moves past `bytes`. If any message ends within them, returns how many follow the last end.
    fn advance(&mut self, mut bytes: &[u8]) -> Option<usize> {
        let mut after_end = None;
        while let Some((&first, rest)) = bytes.split_first() {
            if self.prefix_bytes < 5 {
                self.prefix_bytes += 1;
                self.remaining_bytes = self.remaining_bytes << 8 | u32::from(first);
                bytes = rest;
            } else {
                let count = bytes.len().min(self.remaining_bytes as usize);
                self.remaining_bytes -= count as u32;
                bytes = &bytes[count..];
            }
            if self.prefix_bytes == 5 && self.remaining_bytes == 0 {
                *self = Self::default();
                after_end = Some(bytes.len());
            }
        }
        after_end
    }
}

impl<B> MeteredBody<B> {
    pub(crate) fn new(body: B, charge: Charge) -> Self {
        Self { body, charge, received_bytes: 0, is_refused: false, timer: None, framing: None }
    }

    /// Applies the limits to each message of a gRPC stream. A stream may then be silent between
    /// messages for as long as it likes.
    pub fn with_grpc_framing(mut self) -> Self {
        self.framing = Some(Framing::default());
        self
    }

    fn count(&mut self, bytes: &[u8]) -> Result<()> {
        match self.framing.as_mut().and_then(|framing| framing.advance(bytes)) {
            Some(next_message_bytes) => {
                self.charge.release();
                self.received_bytes = next_message_bytes;
                self.timer = None;
            }
            None => self.received_bytes += bytes.len(),
        }
        // Most small bodies come whole, so a small body is charged only if it makes the server wait.
        if self.received_bytes > SMALL_BYTES { self.charge_received() } else { Ok(()) }
    }

    fn charge_received(&mut self) -> Result<()> {
        if self.is_refused {
            return Ok(());
        }
        self.charge.resize(self.received_bytes).inspect_err(|_| self.is_refused = true)
    }

    /// Returns an error once a body that has no bytes ready exceeds the budget or its timeout.
    fn poll_limits(&mut self, context: &mut Context<'_>) -> Poll<Error> {
        if let Err(error) = self.charge_received() {
            return Poll::Ready(error);
        }
        let timeout = self.charge.budget().client_timeout;
        let received_bytes = self.received_bytes;
        let timer = self.timer.get_or_insert_with(|| ProgressTimer {
            sleep: Box::pin(sleep(timeout)),
            received_bytes,
        });
        if received_bytes >= timer.received_bytes + PROGRESS_BYTES {
            timer.received_bytes = received_bytes;
            timer.sleep.as_mut().reset(Instant::now() + timeout);
        }
        ready!(timer.sleep.as_mut().poll(context));
        Poll::Ready(Error::invalid(format!(
            "the body grew by less than {PROGRESS_BYTES} bytes in {timeout:?}; send it faster, or raise --client-timeout-secs"
        )))
    }
}

impl<B: Body<Data = Bytes, Error: Display> + Unpin> Body for MeteredBody<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        Poll::Ready(match Pin::new(&mut self.body).poll_frame(context) {
            Poll::Ready(Some(Ok(frame))) => {
                let counted = self.count(frame.data_ref().map_or(&[], |bytes| bytes));
                Some(counted.map(|()| frame))
            }
            Poll::Ready(Some(Err(error))) => {
                Some(Err(Error::invalid(format!("the body did not arrive whole: {error}"))))
            }
            Poll::Ready(None) => None,
            // A gRPC stream has no timeout between its messages.
            Poll::Pending if self.framing == Some(Framing::default()) => return Poll::Pending,
            Poll::Pending => Some(Err(ready!(self.poll_limits(context)))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B: Body<Data = Bytes, Error: Display> + Unpin> RequestBody for MeteredBody<B> {
    fn take_charge(&mut self) -> Charge {
        self.charge.take()
    }

    fn stop_counting(&mut self) {
        self.charge.release();
        self.is_refused = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_of_messages_are_found_however_a_stream_is_cut() {
        let stream = b"\x01\0\0\0\x02ab\0\0\0\0\0\0\0\0\x01\0c";
        let mut framing = Framing::default();
        let ends = (1..=stream.len()).filter(|&at| framing.advance(&stream[at - 1..at]).is_some());
        assert_eq!(ends.collect::<Vec<_>>(), [7, 12]);
        assert_eq!(framing.remaining_bytes, 255);
        assert_eq!(Framing::default().advance(stream), Some(6));
    }
}
