//! The open requests, and the thread that delivers their chunks.
//!
//! A last chunk is made only where a request leaves the table, so each request gets exactly one. No
//! lock is held during the callback, so that may call anything.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
    task::{Context, Wake, Waker},
};

use despina_openai::Chat;
use despina_tensor::{Error, ErrorKind, Quoted, Result};
use parking_lot::{Condvar, Mutex};

/// Refused ones count too, until their last chunks have been delivered.
const MAX_REQUESTS: usize = 16_384;
const MAX_ID_BYTES: usize = 1024;

#[derive(Default)]
pub struct Requests {
    table: Mutex<Table>,
    bell: Arc<Bell>,
}

#[derive(Default)]
struct Table {
    open: BTreeMap<String, State>,
    is_closed: bool,
}

enum State {
    /// Its caller is still reading it.
    Starting {
        is_ended: bool,
    },
    Running(Box<Chat>),
    /// With all the chunks that are left.
    Ending(Vec<String>),
}

#[derive(Default)]
struct Bell {
    has_rung: Mutex<bool>,
    rung: Condvar,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }
}

impl Bell {
    fn ring(&self) {
        *self.has_rung.lock() = true;
        self.rung.notify_one();
    }

    fn wait(&self) {
        let mut has_rung = self.has_rung.lock();
        self.rung.wait_while(&mut has_rung, |has_rung| !*has_rung);
        *has_rung = false;
    }
}

/// An id that has been taken. However it is dropped, its request gets an end.
pub struct Place<'a> {
    requests: &'a Requests,
    id: &'a str,
    state: Option<State>,
}

impl Requests {
    pub fn check_open(&self) -> Result<()> {
        self.table.lock().check_open()
    }

    pub fn reserve<'a>(&'a self, id: &'a str) -> Result<Place<'a>> {
        let mut table = self.table.lock();
        table.check_open()?;
        if id.len() > MAX_ID_BYTES {
            return Err(Error::invalid(format!(
                "request_id has {} bytes, over the limit of {MAX_ID_BYTES}",
                id.len()
            )));
        } else if table.open.len() >= MAX_REQUESTS {
            return Err(Error::unavailable(format!(
                "{MAX_REQUESTS} requests are open; wait for some to end"
            )));
        }
        let Entry::Vacant(entry) = table.open.entry(id.to_owned()) else {
            return Err(Error::invalid(format!(
                "request_id {} is in use; wait for its last chunk, or take another",
                Quoted(id)
            )));
        };
        entry.insert(State::Starting { is_ended: false });
        Ok(Place { requests: self, id, state: None })
    }

    pub fn end(&self, id: &str) {
        self.table.lock().open.get_mut(id).into_iter().for_each(State::end);
        self.bell.ring();
    }

    /// Whether a request was ended while its caller is still reading it.
    pub fn is_ended(&self, id: &str) -> bool {
        matches!(self.table.lock().open.get(id), Some(State::Starting { is_ended: true }))
    }

    pub fn end_all(&self) {
        self.table.lock().open.values_mut().for_each(State::end);
        self.bell.ring();
    }

    /// Takes no more, and lets [`Self::deliver`] return once the open ones have ended.
    pub fn close(&self) {
        self.table.lock().is_closed = true;
        self.end_all();
    }

    pub fn deliver(&self, callback: impl Fn(String)) {
        let waker = Waker::from(Arc::clone(&self.bell));
        loop {
            self.bell.wait();
            let (mut chunks, mut table) = (Vec::new(), self.table.lock());
            table.open.retain(|_, state| {
                if let State::Running(chat) = state
                    && chat.poll(&mut Context::from_waker(&waker), &mut chunks).is_ready()
                {
                    state.end();
                }
                let State::Ending(last) = state else { return true };
                chunks.append(last);
                false
            });
            let is_over = table.is_closed && table.open.is_empty();
            drop(table);
            if !chunks.is_empty() {
                callback(format!("[{}]", chunks.join(",")));
            }
            if is_over {
                return;
            }
        }
    }
}

impl Table {
    fn check_open(&self) -> Result<()> {
        if self.is_closed { Err(Error::unavailable("the engine is being freed")) } else { Ok(()) }
    }
}

impl State {
    /// Dropping the chat is what stops the model's work on it.
    fn end(&mut self) {
        *self = match std::mem::replace(self, Self::Starting { is_ended: true }) {
            Self::Starting { .. } => return,
            Self::Running(chat) => Self::Ending(vec![chat.end()]),
            ending @ Self::Ending(_) => ending,
        };
    }

    fn refused(id: &str, model: &str, error: &Error) -> Self {
        Self::Ending(vec![Chat::failure(id, model, error), Chat::empty_end(id, model)])
    }
}

impl Place<'_> {
    pub fn fill(mut self, model: &str, outcome: Result<Chat>) -> Result<()> {
        let (state, outcome) = match outcome {
            Ok(chat) => (State::Running(Box::new(chat)), Ok(())),
            // An abort is no failure, however early it comes.
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                (State::Ending(vec![Chat::empty_end(self.id, model)]), Ok(()))
            }
            Err(error) => (State::refused(self.id, model, &error), Err(error)),
        };
        self.state = Some(state);
        outcome
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let panicked = || State::refused(self.id, "", &Error::internal("the engine panicked"));
        let mut state = self.state.take().unwrap_or_else(panicked);
        let mut table = self.requests.table.lock();
        if matches!(table.open.get(self.id), Some(State::Starting { is_ended: true })) {
            state.end();
        }
        table.open.insert(self.id.to_owned(), state);
        drop(table);
        self.requests.bell.ring();
    }
}
