//! Limits on the bodies that are still arriving: on how slowly, and on how much they hold together.

use std::{
    fmt::Display,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use despina_tensor::{Error, Result};
use http_body::{Body, Frame, SizeHint};
use tokio::time::{Instant, Sleep, sleep};

/// A body's first bytes do not count, so that large ones cannot keep small ones out.
const FREE_BYTES: usize = 64 << 10;
/// To have its time limit renewed, a body must grow by this much.
const PROGRESS_BYTES: usize = 16 << 10;

pub struct Intake {
    pub patience: Duration,
    max_bytes: usize,
    bytes: AtomicUsize,
}

/// A body under the limits. After an error for its size, the rest can still be read and discarded.
pub struct Metered<B> {
    body: B,
    intake: Arc<Intake>,
    received: usize,
    /// `None` once it has been refused.
    counted: Option<usize>,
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

impl Intake {
    pub fn new(max_bytes: usize, patience: Duration) -> Arc<Self> {
        Arc::new(Self { patience, max_bytes, bytes: AtomicUsize::new(0) })
    }

    pub fn meter<B>(self: &Arc<Self>, body: B) -> Metered<B> {
        Metered {
            body,
            intake: Arc::clone(self),
            received: 0,
            counted: Some(0),
            timer: None,
            framing: None,
        }
    }
}

impl<B> Metered<B> {
    pub fn of_messages(mut self) -> Self {
        self.framing = Some(Framing::default());
        self
    }

    fn count(&mut self, bytes: &[u8]) -> Result<()> {
        let mut byte_size = bytes.len();
        if let Some(rest) = self.framing.as_mut().and_then(|framing| framing.advance(bytes)) {
            self.release();
            (self.received, self.counted, self.timer, byte_size) = (0, Some(0), None, rest);
        }
        self.received += byte_size;
        let Some(counted) = self.counted.as_mut().filter(|_| self.received > FREE_BYTES) else {
            return Ok(());
        };
        let (before, limit) =
            (self.intake.bytes.fetch_add(byte_size, Relaxed), self.intake.max_bytes);
        let is_alone = before == *counted;
        *counted += byte_size;
        if is_alone || before + byte_size <= limit {
            return Ok(());
        }
        self.release();
        Err(Error::unavailable(format!(
            "other requests that are still arriving hold {limit} bytes; try again later, or raise --max-incoming-bytes"
        )))
    }

    fn release(&mut self) {
        if let Some(counted @ 1..) = self.counted.take() {
            self.intake.bytes.fetch_sub(counted, Relaxed);
        }
    }

    fn poll_patience(&mut self, context: &mut Context<'_>) -> Poll<Error> {
        let (patience, received) = (self.intake.patience, self.received);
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

impl<B> Drop for Metered<B> {
    fn drop(&mut self) {
        self.release();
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
