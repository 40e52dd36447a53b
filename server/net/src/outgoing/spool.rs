//! Keeps a gRPC stream running while its client is not reading.
//!
//! hyper polls a response's body only when the client has room. But a stream's body also reads the
//! requests, and a client that is writing those may not read until it has finished. So a task of
//! its own polls the body, and keeps the frames. The stream sees how many wait, and bounds them.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use despina_v2::StreamFlowState;
use hyper::body::{Body, Frame};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use super::budget::OutgoingCharge;

/// Larger frames are handed on in pieces, so that a slow reader's progress shows.
const PIECE_BYTES: usize = 256 << 10;
/// Small frames are joined up to this size, since each frame has a cost in HTTP/2.
const JOINED_BYTES: usize = 16 << 10;

/// The body that hyper polls in place of a stream's own. It returns the frames that wait in the queue.
pub struct SpooledBody {
    queue: Arc<Mutex<FrameQueue>>,
    flow_state: Arc<StreamFlowState>,
    /// hyper drops this body when the client disconnects. That ends the task, which cancels the
    /// stream's requests.
    _task: AbortOnDropHandle<()>,
}

/// The frames that the stream has made, and that hyper has not taken.
struct FrameQueue {
    frames: VecDeque<Result<Frame<Bytes>, Status>>,
    byte_size: usize,
    charge: OutgoingCharge,
    /// Whether the stream will add no more frames.
    is_finished: bool,
    /// This wakes hyper when a frame is added.
    reader_waker: Option<Waker>,
    /// This wakes the stream's task when the client has read, if the stream is waiting for that.
    writer_waker: Option<Waker>,
}

impl SpooledBody {
    /// Starts the task that polls `body`. `charge` is resized to count what the stream holds.
    pub fn new<B>(body: B, flow_state: Arc<StreamFlowState>, charge: OutgoingCharge) -> Self
    where
        B: Body<Data = Bytes, Error = Status> + Send + 'static,
    {
        let frames = VecDeque::new();
        let queue = FrameQueue {
            frames,
            byte_size: 0,
            charge,
            is_finished: false,
            reader_waker: None,
            writer_waker: None,
        };
        let queue = Arc::new(Mutex::new(queue));
        let task =
            tokio::spawn(fill(QueueWriter(Arc::clone(&queue)), Arc::clone(&flow_state), body));
        Self { queue, flow_state, _task: AbortOnDropHandle::new(task) }
    }
}

/// The task's end of the queue. Dropping it finishes the queue, so that even a panic in the stream
/// ends the call.
struct QueueWriter(Arc<Mutex<FrameQueue>>);

impl Drop for QueueWriter {
    fn drop(&mut self) {
        let mut queue = self.0.lock();
        queue.is_finished = true;
        wake(&mut queue.reader_waker);
    }
}

/// Polls the stream's body to its end, and queues each frame.
async fn fill(
    writer: QueueWriter,
    flow_state: Arc<StreamFlowState>,
    body: impl Body<Data = Bytes, Error = Status>,
) {
    let mut body = pin!(body);
    poll_fn(|context| {
        loop {
            let polled = body.as_mut().poll_frame(context);
            let queue = &mut *writer.0.lock();
            let data = match &polled {
                Poll::Ready(Some(Ok(frame))) => frame.data_ref(),
                _ => None,
            };
            queue.byte_size += data.map_or(0, Bytes::len);
            // The counts are shared between threads, so a run of frames changes them once, at its end.
            if data.is_none() {
                queue.charge.resize(queue.byte_size, flow_state.withheld_bytes());
            }
            if polled.is_pending() && flow_state.is_awaited() {
                queue.writer_waker = Some(context.waker().clone());
            }
            let Some(frame) = ready!(polled) else { return Poll::Ready(()) };
            let is_last = !frame.as_ref().is_ok_and(Frame::is_data);
            queue.frames.push_back(frame);
            wake(&mut queue.reader_waker);
            if is_last {
                return Poll::Ready(());
            }
        }
    })
    .await;
}

impl FrameQueue {
    /// Appends the queue's next frames to `first`, for as long as the whole fits in [`JOINED_BYTES`].
    fn join_small_frames(&mut self, first: Bytes) -> Bytes {
        let mut byte_size = first.len();
        let following = self.frames.iter().map_while(|frame| frame.as_ref().ok()?.data_ref());
        let fits = |data: &&Bytes| {
            byte_size += data.len();
            byte_size <= JOINED_BYTES
        };
        let count = following.take_while(fits).count();
        if count == 0 {
            return first;
        }
        let mut joined = Vec::with_capacity(byte_size.min(JOINED_BYTES));
        joined.extend_from_slice(&first);
        for data in self.frames.drain(..count).filter_map(|frame| frame.ok()?.into_data().ok()) {
            joined.extend_from_slice(&data);
        }
        joined.into()
    }
}

impl Body for SpooledBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let queue = &mut *self.queue.lock();
        let front = queue.frames.front_mut().and_then(|frame| frame.as_mut().ok()?.data_mut());
        let frame = match front {
            Some(data) if data.len() > PIECE_BYTES => Ok(Frame::data(data.split_to(PIECE_BYTES))),
            _ => match queue.frames.pop_front() {
                Some(frame) => frame,
                None if queue.is_finished => return Poll::Ready(None),
                None => {
                    queue.reader_waker = Some(context.waker().clone());
                    return Poll::Pending;
                }
            },
        };
        let frame = frame.map(|frame| frame.map_data(|first| queue.join_small_frames(first)));
        let byte_size = frame.as_ref().ok().and_then(Frame::data_ref).map_or(0, Bytes::len);
        wake(&mut queue.writer_waker);
        queue.byte_size -= byte_size;
        queue.charge.resize(queue.byte_size, self.flow_state.withheld_bytes());
        self.flow_state.note_read(byte_size);
        Poll::Ready(Some(frame))
    }
}

fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}
