//! A body that is still arriving, under the limits on how slowly it may come and on what it may hold.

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
    Incoming,
    intake::{Charge, SMALL_BYTES},
};

/// To have its time limit renewed, a body must grow by this much.
const PROGRESS_BYTES: usize = 16 << 10;

/// A body under the limits. After an error for its size, the rest can still be read and discarded.
pub struct Metered<B> {
    body: B,
    charge: Charge,
    received: usize,
    /// What a refused body goes on sending is discarded, and so is not counted.
    is_refused: bool,
    /// From its first wait on, with what had been received when it was set.
    timer: Option<(Pin<Box<Sleep>>, usize)>,
    /// For a gRPC stream, in which each message counts as a body.
    framing: Option<Framing>,
}

/// A message is a flag, a length in four bytes, and that many more.
#[derive(Clone, Copy, Default, PartialEq)]
struct Framing {
    prefix_bytes: u8,
    /// Until the prefix is whole, the bytes of it so far.
    left: u32,
}

impl Framing {
    /// Gives how many of these bytes follow the last message that they end, if they end any.
    fn advance(&mut self, mut bytes: &[u8]) -> Option<usize> {
        let mut after_end = None;
        while let Some((&first, rest)) = bytes.split_first() {
            if self.prefix_bytes < 5 {
                (self.prefix_bytes, self.left, bytes) =
                    (self.prefix_bytes + 1, self.left << 8 | u32::from(first), rest);
            } else {
                let count = bytes.len().min(self.left as usize);
                (self.left, bytes) = (self.left - count as u32, &bytes[count..]);
            }
            if (self.prefix_bytes, self.left) == (5, 0) {
                (*self, after_end) = (Self::default(), Some(bytes.len()));
            }
        }
        after_end
    }
}

impl<B> Metered<B> {
    pub(crate) fn new(body: B, charge: Charge) -> Self {
        Self { body, charge, received: 0, is_refused: false, timer: None, framing: None }
    }

    pub fn of_messages(mut self) -> Self {
        self.framing = Some(Framing::default());
        self
    }

    fn count(&mut self, bytes: &[u8]) -> Result<()> {
        match self.framing.as_mut().and_then(|framing| framing.advance(bytes)) {
            Some(next_message_bytes) => {
                self.charge.release();
                self.received = next_message_bytes;
                self.timer = None;
            }
            None => self.received += bytes.len(),
        }
        // Most small bodies come whole, so one is charged only if it makes us wait.
        if self.received > SMALL_BYTES { self.charge_received() } else { Ok(()) }
    }

    fn charge_received(&mut self) -> Result<()> {
        if self.is_refused {
            return Ok(());
        }
        self.charge.resize(self.received).inspect_err(|_| self.is_refused = true)
    }

    fn poll_patience(&mut self, context: &mut Context<'_>) -> Poll<Error> {
        if let Err(error) = self.charge_received() {
            return Poll::Ready(error);
        }
        let patience = self.charge.intake().patience;
        let received = self.received;
        let (timer, then) = self.timer.get_or_insert_with(|| (Box::pin(sleep(patience)), received));
        if received >= *then + PROGRESS_BYTES {
            *then = received;
            timer.as_mut().reset(Instant::now() + patience);
        }
        ready!(timer.as_mut().poll(context));
        Poll::Ready(Error::invalid(format!(
            "the body grew by less than {PROGRESS_BYTES} bytes in {patience:?}; send it faster, or raise --client-timeout-secs"
        )))
    }
}

impl<B: Body<Data = Bytes, Error: Display> + Unpin> Body for Metered<B> {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>>>> {
        Poll::Ready(match Pin::new(&mut self.body).poll_frame(context) {
            Poll::Ready(Some(Ok(frame))) => {
                Some(self.count(frame.data_ref().map_or(&[], |bytes| bytes)).map(|()| frame))
            }
            Poll::Ready(Some(Err(error))) => {
                Some(Err(Error::invalid(format!("the body did not arrive whole: {error}"))))
            }
            Poll::Ready(None) => None,
            Poll::Pending if self.framing == Some(Framing::default()) => return Poll::Pending,
            Poll::Pending => Some(Err(ready!(self.poll_patience(context)))),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<B: Body<Data = Bytes, Error: Display> + Unpin> Incoming for Metered<B> {
    fn take_charge(&mut self) -> Charge {
        self.charge.take()
    }

    fn give_up(&mut self) {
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
        assert_eq!(Vec::from_iter(ends), [7, 12]);
        assert_eq!((Framing::default().advance(stream), framing.left), (Some(6), 255));
    }
}
