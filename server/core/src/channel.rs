//! The path from a model back to its caller: zero or more responses, then exactly one end.

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Response, scheduler::QueueTicket};

/// A model waits, or turns to other requests, once this much of one request's responses is unread.
pub(crate) const MAX_UNREAD_BYTES: usize = 4 << 20;

/// The next thing that a caller hears of its request.
#[derive(Debug)]
pub enum Event {
    /// A response, after which more may follow.
    Response(Response),
    /// The request is over, with its last response if that came together with the end.
    End(Result<Option<Response>>),
}

impl Event {
    pub fn byte_size(&self) -> usize {
        match self {
            Self::Response(response) | Self::End(Ok(Some(response))) => response.byte_size(),
            Self::End(_) => 0,
        }
    }
}

/// The total size of the unread responses of several requests that have one reader, such as those
/// of a gRPC stream.
#[derive(Clone)]
pub struct UnreadBytes {
    bytes: Arc<AtomicUsize>,
    limit: usize,
}

impl UnreadBytes {
    /// Once the total reaches `limit`, each of the requests has room for only one unread response.
    pub fn new(limit: usize) -> Self {
        Self { bytes: Arc::default(), limit }
    }

    pub fn get(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

/// A queue from which a request can be taken out when its caller leaves.
pub(crate) trait Withdraw: Send + Sync {
    fn withdraw(&self, ticket: QueueTicket);
}

/// What a [`Reply`](crate::Reply) and its [`Responses`] share.
#[derive(Default)]
pub(crate) struct Channel {
    state: Mutex<ChannelState>,
    /// Wakes a model's thread that waits in [`Self::send`].
    room: Condvar,
    /// This is written under the lock, and read without it by models that poll.
    cancelled: AtomicBool,
}

#[derive(Default)]
struct ChannelState {
    unread: VecDeque<Response>,
    unread_bytes: usize,
    shared: Option<SharedCount>,
    /// The request's end, from when the model sends it until the caller reads it.
    end: Option<Result<Option<Response>>>,
    has_ended: bool,
    /// Whether a [`Hold`] keeps the caller from reading.
    is_held: bool,
    reader: Option<Waker>,
    /// Wakes a model that waits without a thread, for room or for the caller to go.
    writer: Option<Waker>,
    /// The queue that the request was put in, and its ticket there.
    queue: Option<(Weak<dyn Withdraw>, QueueTicket)>,
}

/// This request's part in a total that it shares with other requests.
struct SharedCount {
    total: UnreadBytes,
    own_bytes: usize,
}

impl ChannelState {
    fn has_room(&self) -> bool {
        let is_total_full =
            self.shared.as_ref().is_some_and(|shared| shared.total.get() >= shared.total.limit);
        self.unread_bytes < MAX_UNREAD_BYTES && (self.unread.is_empty() || !is_total_full)
    }

    /// Brings the shared count up to date.
    fn recount(&mut self) {
        let Some(shared) = &mut self.shared else { return };
        let last_bytes = match &self.end {
            Some(Ok(Some(last))) => last.byte_size(),
            _ => 0,
        };
        let byte_size = self.unread_bytes + last_bytes;
        // Wrapping makes this a subtraction where the size has fallen.
        shared.total.bytes.fetch_add(byte_size.wrapping_sub(shared.own_bytes), Relaxed);
        shared.own_bytes = byte_size;
    }

    fn wake_writer(&mut self) {
        if let Some(writer) = self.writer.take() {
            writer.wake();
        }
    }
}

impl Channel {
    pub fn is_cancelled(&self) -> bool {
        self.cancelled.load(Relaxed)
    }

    pub fn has_room(&self) -> bool {
        self.state.lock().has_room()
    }

    pub fn unread_bytes(&self) -> usize {
        let state = self.state.lock();
        state.shared.as_ref().map_or(state.unread_bytes, |shared| shared.total.get())
    }

    /// Is ready once the caller has gone. With `or_room`, it is also ready once there is room.
    pub fn poll_change(&self, context: &Context<'_>, or_room: bool) -> Poll<()> {
        let mut state = self.state.lock();
        if self.is_cancelled() || (or_room && (state.has_room() || state.is_held)) {
            return Poll::Ready(());
        }
        state.writer = Some(context.waker().clone());
        Poll::Pending
    }

    /// Adds a response, after waiting until there is room for it.
    pub fn send(&self, response: Response) {
        let mut state = self.state.lock();
        // A held stream is not read, so waiting for room in it would never end.
        while !state.has_room() && !state.is_held && !self.is_cancelled() {
            self.room.wait(&mut state);
        }
        self.add(state, response);
    }

    /// Adds a response, whether or not there is room for it.
    pub fn push(&self, response: Response) {
        self.add(self.state.lock(), response);
    }

    fn add(&self, mut state: MutexGuard<'_, ChannelState>, response: Response) {
        if !self.is_cancelled() {
            state.unread_bytes += response.byte_size();
            state.unread.push_back(response);
            state.recount();
            wake_reader(state);
        }
    }

    pub fn end(&self, end: Result<Option<Response>>) {
        let mut state = self.state.lock();
        state.end = Some(end);
        state.has_ended = true;
        state.recount();
        wake_reader(state);
    }

    pub fn set_queue(&self, queue: Weak<dyn Withdraw>, ticket: QueueTicket) {
        self.state.lock().queue = Some((queue, ticket));
    }

    pub fn hold(self: &Arc<Self>) -> Hold {
        self.state.lock().is_held = true;
        Hold(Arc::clone(self))
    }
}

/// Releases the lock first, since the reader takes it as soon as it runs.
fn wake_reader(mut state: MutexGuard<'_, ChannelState>) {
    let reader = state.reader.take();
    drop(state);
    if let Some(reader) = reader {
        reader.wake();
    }
}

/// Keeps a request's responses from its caller until this is dropped.
pub(crate) struct Hold(Arc<Channel>);

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.is_held = false;
        wake_reader(state);
    }
}

/// The caller's side of a request. Dropping it cancels the work.
pub struct Responses(pub(crate) Arc<Channel>);

impl Responses {
    /// Makes this request's unread responses count together with those of the reader's other requests.
    pub fn count_in(&mut self, shared: &UnreadBytes) {
        let mut state = self.0.state.lock();
        state.shared = Some(SharedCount { total: shared.clone(), own_bytes: 0 });
        state.recount();
    }

    /// Polls for the next event. After [`Event::End`], this stays pending.
    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let mut state = self.0.state.lock();
        if !state.is_held {
            if let Some(response) = state.unread.pop_front() {
                let model_may_be_waiting = state.unread_bytes >= MAX_UNREAD_BYTES
                    || (state.shared.is_some() && state.unread.is_empty());
                if model_may_be_waiting {
                    self.0.room.notify_one();
                    state.wake_writer();
                }
                state.unread_bytes -= response.byte_size();
                state.recount();
                return Poll::Ready(Event::Response(response));
            }
            if let Some(end) = state.end.take() {
                state.recount();
                return Poll::Ready(Event::End(end));
            }
        }
        state.reader = Some(context.waker().clone());
        Poll::Pending
    }

    pub async fn next(&mut self) -> Event {
        poll_fn(|context| self.poll_event(context)).await
    }

    /// Waits for the one response of a model that is not decoupled.
    pub async fn single(mut self) -> Result<Response> {
        match self.next().await {
            Event::End(Ok(Some(response))) => Ok(response),
            Event::End(Err(error)) => Err(error),
            Event::End(Ok(None)) => Err(Error::internal("the model gave no response")),
            Event::Response(response) => match self.next().await {
                Event::End(Ok(None)) => Ok(response),
                Event::End(Err(error)) => Err(error),
                _ => Err(Error::internal("the model gave more than one response")),
            },
        }
    }

    /// Is [`Self::next`] for a thread that may block.
    pub fn wait(&mut self) -> Event {
        struct Unpark(std::thread::Thread);
        impl std::task::Wake for Unpark {
            fn wake(self: Arc<Self>) {
                self.0.unpark();
            }
        }
        let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
        loop {
            match self.poll_event(&mut Context::from_waker(&waker)) {
                Poll::Ready(event) => return event,
                Poll::Pending => std::thread::park(),
            }
        }
    }
}

impl Drop for Responses {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if let Some(shared) = state.shared.take() {
            shared.total.bytes.fetch_sub(shared.own_bytes, Relaxed);
        }
        // A model may keep its side of the channel for long, which must not keep these in memory.
        let _unread = std::mem::take(&mut state.unread);
        state.unread_bytes = 0;
        if state.has_ended {
            // The responses are freed after the lock is released.
            drop(state);
            return;
        }
        self.0.cancelled.store(true, Relaxed);
        self.0.room.notify_one();
        state.wake_writer();
        let queue = state.queue.take();
        // Withdrawing ends the request, which takes this lock again.
        drop(state);
        if let Some((queue, ticket)) = queue
            && let Some(queue) = queue.upgrade()
        {
            queue.withdraw(ticket);
        }
    }
}
