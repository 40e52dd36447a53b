//! The open requests, and the loop that delivers their chunks to the caller's callback.
//!
//! A last chunk is delivered only as its request leaves the table, so each request gets exactly one.
//! No lock is held during the callback, so the callback may call any function of the engine.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
    task::{Context, Wake, Waker},
};

use despina_openai::ChatChunks;
use despina_tensor::{Error, ErrorKind, Quoted, Result};
use parking_lot::{Condvar, Mutex};

/// The most open requests. A refused request counts too, until its last chunk has been delivered.
const MAX_REQUESTS: usize = 16_384;
const MAX_ID_BYTES: usize = 1024;

/// The requests whose last chunk has not been delivered.
#[derive(Default)]
pub struct OpenRequests {
    table: Mutex<RequestTable>,
    wakeup: Arc<DeliveryWakeup>,
}

#[derive(Default)]
struct RequestTable {
    by_id: BTreeMap<String, RequestState>,
    /// Whether the engine is being freed, and takes no more requests.
    is_closed: bool,
}

enum RequestState {
    /// The caller's thread is still reading and preparing the request.
    Starting {
        is_ended: bool,
    },
    Running(Box<ChatChunks>),
    /// The request has ended, and these chunks are still to be delivered.
    Ending(Vec<String>),
}

/// Wakes the delivery thread when any request has something new.
#[derive(Default)]
struct DeliveryWakeup {
    is_pending: Mutex<bool>,
    changed: Condvar,
}

impl Wake for DeliveryWakeup {
    fn wake(self: Arc<Self>) {
        self.notify();
    }
}

impl DeliveryWakeup {
    fn notify(&self) {
        *self.is_pending.lock() = true;
        self.changed.notify_one();
    }

    /// Waits until [`Self::notify`] has been called since the last wait.
    fn wait(&self) {
        let mut is_pending = self.is_pending.lock();
        self.changed.wait_while(&mut is_pending, |is_pending| !*is_pending);
        *is_pending = false;
    }
}

/// A request id that has been entered in the table. However this is dropped, even by a panic, the
/// request gets its last chunk.
pub struct IdReservation<'a> {
    requests: &'a OpenRequests,
    id: &'a str,
    /// The state that the request enters when this is dropped.
    state: Option<RequestState>,
}

impl OpenRequests {
    /// Fails if the engine is being freed.
    pub fn check_open(&self) -> Result<()> {
        self.table.lock().check_open()
    }

    pub fn reserve<'a>(&'a self, id: &'a str) -> Result<IdReservation<'a>> {
        let mut table = self.table.lock();
        table.check_open()?;
        if id.len() > MAX_ID_BYTES {
            let size = id.len();
            return Err(Error::invalid(format!(
                "request_id has {size} bytes, over the limit of {MAX_ID_BYTES}"
            )));
        }
        if table.by_id.len() >= MAX_REQUESTS {
            let error = Error::unavailable(format!("{MAX_REQUESTS} requests are open"));
            return Err(error.with_advice("wait for some to end"));
        }
        let Entry::Vacant(entry) = table.by_id.entry(id.to_owned()) else {
            let error = Error::invalid(format!("request_id {} is in use", Quoted(id)));
            return Err(error.with_advice("wait for its last chunk, or take another"));
        };
        entry.insert(RequestState::Starting { is_ended: false });
        Ok(IdReservation { requests: self, id, state: None })
    }

    /// Ends a request, if it is open.
    pub fn end(&self, id: &str) {
        if let Some(state) = self.table.lock().by_id.get_mut(id) {
            state.end();
        }
        self.wakeup.notify();
    }

    /// Returns whether a request has been ended while its caller's thread is still preparing it.
    pub fn was_ended_while_starting(&self, id: &str) -> bool {
        self.table.lock().was_ended_while_starting(id)
    }

    pub fn end_all(&self) {
        for state in self.table.lock().by_id.values_mut() {
            state.end();
        }
        self.wakeup.notify();
    }

    /// Ends every request and refuses new ones, so that [`Self::deliver`] returns.
    pub fn close(&self) {
        self.table.lock().is_closed = true;
        self.end_all();
    }

    /// Passes chunks to `callback` as they become available, until the table is closed and empty.
    pub fn deliver(&self, callback: impl Fn(String)) {
        let waker = Waker::from(Arc::clone(&self.wakeup));
        loop {
            self.wakeup.wait();
            let mut table = self.table.lock();
            let chunks = table.take_chunks(&mut Context::from_waker(&waker));
            let is_finished = table.is_closed && table.by_id.is_empty();
            drop(table);
            if !chunks.is_empty() {
                callback(format!("[{}]", chunks.join(",")));
            }
            if is_finished {
                return;
            }
        }
    }
}

impl RequestTable {
    fn check_open(&self) -> Result<()> {
        if self.is_closed { Err(Error::unavailable("the engine is being freed")) } else { Ok(()) }
    }

    fn was_ended_while_starting(&self, id: &str) -> bool {
        matches!(self.by_id.get(id), Some(RequestState::Starting { is_ended: true }))
    }

    /// Returns the chunks that are available, and removes each request whose last chunk is among them.
    fn take_chunks(&mut self, context: &mut Context<'_>) -> Vec<String> {
        let mut chunks = Vec::new();
        self.by_id.retain(|_, state| {
            if let RequestState::Running(chat) = state
                && chat.poll(context, &mut chunks).is_ready()
            {
                state.end();
            }
            let RequestState::Ending(last_chunks) = state else { return true };
            chunks.append(last_chunks);
            false
        });
        chunks
    }
}

impl RequestState {
    /// Ends the request. Dropping its [`ChatChunks`] is what stops the model's work on it.
    fn end(&mut self) {
        *self = match std::mem::replace(self, Self::Starting { is_ended: true }) {
            Self::Starting { .. } => return,
            Self::Running(chat) => Self::Ending(vec![chat.into_last_chunk()]),
            ending @ Self::Ending(_) => ending,
        };
    }

    fn refused(id: &str, model: &str, error: &Error) -> Self {
        let error_chunk = ChatChunks::error_chunk(id, model, error);
        Self::Ending(vec![error_chunk, ChatChunks::empty_last_chunk(id, model)])
    }
}

impl IdReservation<'_> {
    /// Hands the started request to the delivery thread, or else its refusal, which is returned too.
    pub fn fill(mut self, model: &str, outcome: Result<ChatChunks>) -> Result<()> {
        match outcome {
            Ok(chat) => self.state = Some(RequestState::Running(Box::new(chat))),
            // An abort is no failure, however early it comes.
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                let last_chunk = ChatChunks::empty_last_chunk(self.id, model);
                self.state = Some(RequestState::Ending(vec![last_chunk]));
            }
            Err(error) => {
                self.state = Some(RequestState::refused(self.id, model, &error));
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Drop for IdReservation<'_> {
    fn drop(&mut self) {
        let panicked =
            || RequestState::refused(self.id, "", &Error::internal("the engine panicked"));
        let mut state = self.state.take().unwrap_or_else(panicked);
        let mut table = self.requests.table.lock();
        if table.was_ended_while_starting(self.id) {
            state.end();
        }
        table.by_id.insert(self.id.to_owned(), state);
        drop(table);
        self.requests.wakeup.notify();
    }
}
