//! Tracks the answers that a connection has not yet written to its socket.
//!
//! Until then they count against the [`OutgoingBudget`](super::OutgoingBudget).
//!
//! A stopping server also sends GOAWAY only once they are written. A client may begin a call just as
//! it hears GOAWAY, and `h2` takes that call's WINDOW_UPDATE for a protocol error. It then closes
//! the connection, and drops the answers that still wait for room in the client's window.

use std::{
    io::IoSlice,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Buf;
use hyper::body::{Body, Frame, SizeHint};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::budget::{OutgoingAccount, OutgoingCharge};

/// Smaller answers are not counted. A connection's limit on calls bounds them.
const MIN_COUNTED_BYTES: usize = 4 << 10;

/// The answers that one gRPC connection still has to write.
#[derive(Default)]
pub struct UnsentAnswers(TaskTracker);

/// One call's answer, which counts as unsent until this and all its clones are dropped. A stopping
/// server does not wait for the default value, which is for HTTP/1.1.
#[derive(Clone, Default)]
pub struct UnsentAnswer {
    _token: Option<TaskTrackerToken>,
}

/// A part of an answer. hyper drops it once it has been written to the socket.
pub struct TrackedChunk<D> {
    data: D,
    _answer: UnsentAnswer,
    _charge: Option<Arc<OutgoingCharge>>,
}

/// A response's body, whose chunks count as unsent until they are written.
pub struct TrackedBody<B> {
    body: B,
    answer: UnsentAnswer,
    charge: BodyCharge,
}

/// How a body counts against the budget.
enum BodyCharge {
    /// The body is too small to be counted.
    Small,
    /// The whole body is in memory, for as long as any part of it is.
    Known(Arc<OutgoingCharge>),
    /// The body is made as it is sent, so each part is counted as it comes.
    Unknown(Arc<OutgoingAccount>),
}

impl UnsentAnswers {
    /// Begins to track a call's answer. A call that begins during [`Self::all_sent`] is not waited
    /// for, so that a busy client cannot keep the server from stopping.
    pub fn begin(&self) -> UnsentAnswer {
        UnsentAnswer { _token: (!self.0.is_closed()).then(|| self.0.token()) }
    }

    /// Waits until the calls that have begun so far have been answered or cancelled.
    pub async fn all_sent(&self) {
        self.0.close();
        self.0.wait().await;
    }
}

impl UnsentAnswer {
    /// Wraps the body of this answer, so that it counts against the connection's account.
    pub fn track<B: Body>(self, body: B, account: &Arc<OutgoingAccount>) -> TrackedBody<B> {
        let charge = match body.size_hint().lower() as usize {
            0 => BodyCharge::Unknown(Arc::clone(account)),
            1..MIN_COUNTED_BYTES => BodyCharge::Small,
            byte_size => BodyCharge::Known(account.charge(byte_size).into()),
        };
        TrackedBody { body, answer: self, charge }
    }
}

impl<B: Body + Unpin> Body for TrackedBody<B> {
    type Data = TrackedChunk<B::Data>;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, B::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        let chunk = |data: B::Data| {
            let charge = match &self.charge {
                BodyCharge::Known(charge) => Some(Arc::clone(charge)),
                BodyCharge::Unknown(account) if data.remaining() >= MIN_COUNTED_BYTES => {
                    Some(account.charge(data.remaining()).into())
                }
                _ => None,
            };
            TrackedChunk { data, _answer: self.answer.clone(), _charge: charge }
        };
        polled.map_ok(|frame| frame.map_data(chunk))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl<D: Buf> Buf for TrackedChunk<D> {
    fn remaining(&self) -> usize {
        self.data.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.data.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.data.chunks_vectored(slices)
    }

    fn advance(&mut self, count: usize) {
        self.data.advance(count);
    }
}
