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

use crate::{Response, scheduler::Ticket};

/// A model waits, or turns to other requests, once this much of one stream is unread.
pub(crate) const MAX_UNREAD_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub enum Event {
    /// More may follow.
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

/// The size of the unread responses of several requests that have one reader.
#[derive(Clone)]
pub struct UnreadBytes {
    total: Arc<AtomicUsize>,
    limit: usize,
}

impl UnreadBytes {
    /// From `limit` on, each of the requests has room for only one unread response.
    pub fn new(limit: usize) -> Self {
        Self { total: Arc::default(), limit }
    }

    pub fn get(&self) -> usize {
        self.total.load(Relaxed)
    }
}

/// A queue that gives up a request's place when its caller leaves.
pub(crate) trait Withdraw: Send + Sync {
    fn withdraw(&self, ticket: Ticket);
}

#[derive(Default)]
pub(crate) struct Channel {
    state: Mutex<State>,
    room: Condvar,
    /// Written under the lock; read without it by models that poll.
    cancelled: AtomicBool,
}

#[derive(Default)]
struct State {
    unread: VecDeque<Response>,
    unread_bytes: usize,
    /// Where its unread responses count together with other requests', and how much they add there.
    shared: Option<(UnreadBytes, usize)>,
    end: Option<Result<Option<Response>>>,
    ended: bool,
    held: bool,
    reader: Option<Waker>,
    /// A model that waits without a thread, for room or for the caller to go.
    writer: Option<Waker>,
    place: Option<(Weak<dyn Withdraw>, Ticket)>,
}

impl State {
    fn has_room(&self) -> bool {
        let is_crowded =
            self.shared.as_ref().is_some_and(|(shared, _)| shared.get() >= shared.limit);
        self.unread_bytes < MAX_UNREAD_BYTES && (self.unread.is_empty() || !is_crowded)
    }

    /// Brings the shared count up to date.
    fn recount(&mut self) {
        let Some((shared, counted)) = &mut self.shared else { return };
        let last = self.end.iter().flatten().flatten().map(Response::byte_size);
        let byte_size = self.unread_bytes + last.sum::<usize>();
        // Wrapping makes this a subtraction where the size has fallen.
        shared.total.fetch_add(byte_size.wrapping_sub(*counted), Relaxed);
        *counted = byte_size;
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
        state.shared.as_ref().map_or(state.unread_bytes, |(shared, _)| shared.get())
    }

    /// Ready once the caller has gone, or with `or_room`, once there is room.
    pub fn poll_change(&self, context: &Context<'_>, or_room: bool) -> Poll<()> {
        let mut state = self.state.lock();
        if self.is_cancelled() || (or_room && (state.has_room() || state.held)) {
            return Poll::Ready(());
        }
        state.writer = Some(context.waker().clone());
        Poll::Pending
    }

    pub fn send(&self, response: Response, may_wait: bool) {
        let mut state = self.state.lock();
        // A held stream is not read, so waiting for room in it would never end.
        while may_wait && !state.has_room() && !state.held && !self.is_cancelled() {
            self.room.wait(&mut state);
        }
        if !self.is_cancelled() {
            state.unread_bytes += response.byte_size();
            state.unread.push_back(response);
            state.recount();
            wake(state);
        }
    }

    pub fn end(&self, end: Result<Option<Response>>) {
        let mut state = self.state.lock();
        state.end = Some(end);
        state.ended = true;
        state.recount();
        wake(state);
    }

    pub fn set_place(&self, queue: Weak<dyn Withdraw>, ticket: Ticket) {
        self.state.lock().place = Some((queue, ticket));
    }

    pub fn hold(self: &Arc<Self>) -> Hold {
        self.state.lock().held = true;
        Hold(Arc::clone(self))
    }
}

fn wake(mut state: MutexGuard<'_, State>) {
    let reader = state.reader.take();
    drop(state);
    if let Some(reader) = reader {
        reader.wake();
    }
}

/// Keeps a stream from its caller until dropped.
pub(crate) struct Hold(Arc<Channel>);

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.held = false;
        wake(state);
    }
}

/// The caller's side of a request. Dropping it cancels the work.
pub struct Responses(pub(crate) Arc<Channel>);

impl Responses {
    /// Makes its unread responses count together with those of the reader's other requests.
    pub fn count_in(&mut self, shared: &UnreadBytes) {
        let mut state = self.0.state.lock();
        state.shared = Some((shared.clone(), 0));
        state.recount();
    }

    /// After [`Event::End`], this stays pending.
    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        let mut state = self.0.state.lock();
        if !state.held {
            if let Some(response) = state.unread.pop_front() {
                let may_have_waited = state.unread_bytes >= MAX_UNREAD_BYTES
                    || (state.shared.is_some() && state.unread.is_empty());
                if may_have_waited {
                    self.0.room.notify_one();
                    state.writer.take().into_iter().for_each(Waker::wake);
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

    /// The one response of a model that is not decoupled.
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

    /// [`Self::next`], for a thread that may block.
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
        if let Some((shared, counted)) = state.shared.take() {
            shared.total.fetch_sub(counted, Relaxed);
        }
        // A model may keep its side for long, and that must not keep these.
        let _unread = std::mem::take(&mut state.unread);
        state.unread_bytes = 0;
        if state.ended {
            return drop(state);
        }
        self.0.cancelled.store(true, Relaxed);
        self.0.room.notify_one();
        state.writer.take().into_iter().for_each(Waker::wake);
        let place = state.place.take();
        // Withdrawing ends the request, which takes this lock again.
        drop(state);
        if let Some((queue, ticket)) = place
            && let Some(queue) = queue.upgrade()
        {
            queue.withdraw(ticket);
        }
    }
}
