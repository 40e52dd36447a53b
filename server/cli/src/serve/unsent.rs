//! Tracks the answers that a connection has not yet written to its socket.
//!
//! They count against the limit on [outgoing](super::outgoing) bytes until then.
//!
//! A stopping server also sends GOAWAY only after those. A client may begin a call just as it hears
//! GOAWAY, and `h2` takes that call's WINDOW_UPDATE for a protocol error. It then closes the
//! connection, and drops the answers that still wait for room in the client's window.

use std::{
    io::IoSlice,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Buf;
use hyper::body::{Body, Frame, SizeHint};
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

use super::outgoing::{Reader, Unread};

/// Smaller answers are not counted. A connection's limit on calls bounds them.
const MIN_COUNTED_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct UnsentAnswers(TaskTracker);

/// One call's answer, which counts as unsent until this and all its clones are dropped.
#[derive(Clone, Default)]
pub struct Unsent {
    _token: Option<TaskTrackerToken>,
}

/// A part of an answer. `h2` drops it once it has been written.
pub struct Chunk<D> {
    data: D,
    _answer: Unsent,
    _unread: Option<Arc<Unread>>,
}

pub struct Tracked<B> {
    body: B,
    answer: Unsent,
    size: Size,
}

enum Size {
    Small,
    /// The whole body is in memory, for as long as any part of it is.
    Known(Arc<Unread>),
    /// It is made as it is sent, so each part is counted as it comes.
    Unknown(Arc<Reader>),
}

impl UnsentAnswers {
    /// Calls that begin during [`Self::sent`] do not count, so a busy client cannot prolong it.
    pub fn begin(&self) -> Unsent {
        Unsent { _token: (!self.0.is_closed()).then(|| self.0.token()) }
    }

    /// Waits until the calls that have begun so far are answered, or given up.
    pub async fn sent(&self) {
        self.0.close();
        self.0.wait().await;
    }
}

impl Unsent {
    pub fn track<B: Body>(self, body: B, reader: &Arc<Reader>) -> Tracked<B> {
        let size = match body.size_hint().lower() as usize {
            0 => Size::Unknown(Arc::clone(reader)),
            1..MIN_COUNTED_BYTES => Size::Small,
            byte_size => Size::Known(reader.unread(byte_size).into()),
        };
        Tracked { body, answer: self, size }
    }
}

impl<B: Body + Unpin> Body for Tracked<B> {
    type Data = Chunk<B::Data>;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Self::Data>, B::Error>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        let chunk = |data: B::Data| {
            let unread = match &self.size {
                Size::Known(unread) => Some(Arc::clone(unread)),
                Size::Unknown(reader) if data.remaining() >= MIN_COUNTED_BYTES => {
                    Some(reader.unread(data.remaining()).into())
                }
                _ => None,
            };
            Chunk { data, _answer: self.answer.clone(), _unread: unread }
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

impl<D: Buf> Buf for Chunk<D> {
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
