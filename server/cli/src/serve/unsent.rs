//! Tracks the gRPC answers that a connection has not yet written to its socket.
//!
//! A stopping server sends GOAWAY only after those. A client may begin a call just as it hears
//! GOAWAY, and `h2` takes that call's WINDOW_UPDATE for a protocol error. It then closes the
//! connection, and drops the answers that still wait for room in the client's window.

use std::io::IoSlice;

use bytes::Buf;
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio_util::task::{TaskTracker, task_tracker::TaskTrackerToken};

#[derive(Default)]
pub struct UnsentAnswers(TaskTracker);

/// One call's answer, which counts as unsent until this and all its clones are dropped.
#[derive(Clone)]
pub struct Unsent {
    _token: Option<TaskTrackerToken>,
}

/// A part of an answer. `h2` drops it once it has been written.
pub struct Chunk<D> {
    data: D,
    _answer: Unsent,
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
    pub fn track<B: Body>(
        self,
        body: B,
    ) -> impl Body<Data = Chunk<B::Data>, Error = B::Error> + use<B> {
        body.map_frame(move |frame| frame.map_data(|data| Chunk { data, _answer: self.clone() }))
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
