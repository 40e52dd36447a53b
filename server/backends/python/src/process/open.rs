//! The requests that a worker has been given and has not ended.

use std::{
    collections::HashMap,
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker},
};

use despina_core::{Reply, Response, tasks::Task};
use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::Process;
use crate::wire::Parcel;

/// For a thread or an event loop that has other requests, and so cannot be made to wait.
const MAX_UNREAD_BYTES: usize = 256 << 20;

#[derive(Default)]
pub struct Open(Mutex<Table>);

#[derive(Default)]
struct Table {
    entries: HashMap<u64, Entry>,
    serial: u64,
    /// Why no more will be heard of any.
    end: Option<Error>,
    /// A scheduler that waits for one to end.
    waker: Option<Waker>,
}

struct Entry {
    reply: Reply,
    /// Its batch is being executed, so the instance's thread will see to it.
    is_in_batch: bool,
    has_sent: bool,
    /// The worker is to be told if its caller goes.
    is_watched: bool,
    /// The calls that wait for room.
    waiting: Vec<u64>,
    watcher: Option<Task<()>>,
}

impl Open {
    /// Gives its key. The worker counts the requests that it is sent, and so has the same.
    pub fn insert(&self, reply: Reply) -> u64 {
        let (table, waiting) = (&mut *self.0.lock(), Vec::new());
        table.serial += 1;
        let entry = Entry {
            reply,
            is_in_batch: true,
            has_sent: false,
            is_watched: false,
            waiting,
            watcher: None,
        };
        table.entries.insert(table.serial, entry);
        table.serial
    }

    /// If there are `limit` already, has `waker` woken when one ends.
    pub fn has_room(&self, limit: usize, waker: &Waker) -> bool {
        let mut table = self.0.lock();
        table.waker = (table.entries.len() >= limit).then(|| waker.clone());
        table.waker.is_none()
    }

    /// Whether some caller still waits.
    pub fn is_awaited(&self) -> bool {
        self.0.lock().entries.values().any(|entry| !entry.reply.is_cancelled())
    }

    /// Its batch is over, and the model will answer later.
    pub fn leave_open(&self, key: u64) {
        let table = &mut *self.0.lock();
        match &table.end {
            None => table.entries.get_mut(&key).into_iter().for_each(|it| it.is_in_batch = false),
            Some(error) => table
                .entries
                .remove(&key)
                .into_iter()
                .for_each(|it| it.reply.finish(Err(error.clone()))),
        }
    }

    pub(super) fn fail_all(&self, error: &Error) {
        let table = &mut *self.0.lock();
        table.end = Some(error.clone());
        for (_, entry) in table.entries.extract_if(|_, entry| !entry.is_in_batch) {
            entry.reply.finish(Err(error.clone()));
        }
    }
}

impl Process {
    /// Takes a request back, unless it has ended.
    pub fn close(&self, key: u64) -> Option<Reply> {
        let mut table = self.open.0.lock();
        let (entry, waker) = (table.entries.remove(&key)?, table.waker.take());
        drop(table);
        waker.into_iter().for_each(Waker::wake);
        entry.waiting.into_iter().for_each(|number| self.answer(number, |_| Ok(())));
        Some(entry.reply)
    }

    pub(super) fn respond(&self, key: u64, response: Option<Result<Response>>, is_final: bool) {
        let end = match response.transpose() {
            Ok(Some(response)) if !is_final => {
                let mut table = self.open.0.lock();
                let Some(Entry { reply, has_sent, .. }) = table.entries.get_mut(&key) else {
                    return;
                };
                *has_sent = true;
                let pushed = match reply.unread_bytes() {
                    ..MAX_UNREAD_BYTES => reply.push(response),
                    _ => Err(Error::unavailable(format!(
                        "the caller left over {MAX_UNREAD_BYTES} bytes unread; read faster"
                    ))),
                };
                let Err(error) = pushed else { return };
                Err(error)
            }
            end => end,
        };
        // A model that goes on after an error is told that nothing listens.
        let is_early = end.is_err() && !is_final;
        match (self.close(key), end) {
            (Some(reply), Err(error)) => reply.decline(error),
            (Some(reply), end) => reply.finish(end),
            (None, _) => {}
        }
        if is_early {
            self.tell_cancelled(key);
        }
    }

    /// The model has let go of a request without the final flag.
    pub(super) fn forsake(&self, key: u64) {
        let has_sent = self.open.0.lock().entries.get(&key).is_some_and(|entry| entry.has_sent);
        let unanswered =
            Error::internal("the model dropped the request without a response or the final flag");
        self.respond(key, (!has_sent).then_some(Err(unanswered)), true);
    }

    /// Answers a call once the request has room, or without `for_room`, at once with whether it is over.
    pub(super) fn watch(self: &Arc<Self>, number: u64, key: u64, for_room: bool) {
        let mut table = self.open.0.lock();
        let entry = table.entries.get_mut(&key).filter(|entry| !entry.reply.is_cancelled());
        let is_over = entry.is_none();
        if let Some((entry, tasks)) =
            entry.filter(|it| !for_room || !it.reply.has_room()).zip(self.tasks().ok())
        {
            entry.is_watched |= !for_room;
            entry.waiting.extend(for_room.then_some(number));
            entry.watcher = Some(tasks.run_later(Arc::clone(self).follow(key)));
            if for_room {
                return;
            }
        }
        drop(table);
        self.answer(number, |_| Ok(is_over));
    }

    async fn follow(self: Arc<Self>, key: u64) {
        poll_fn(|context| {
            loop {
                let mut table = self.open.0.lock();
                let Some(entry) = table.entries.get_mut(&key) else { return Poll::Ready(()) };
                std::task::ready!(entry.reply.poll_change(context, !entry.waiting.is_empty()));
                let (waiting, is_cancelled) =
                    (std::mem::take(&mut entry.waiting), entry.reply.is_cancelled());
                let is_watched = entry.is_watched;
                drop(table);
                if is_cancelled && is_watched {
                    self.tell_cancelled(key);
                }
                waiting.into_iter().for_each(|number| self.answer(number, |_| Ok(())));
                if is_cancelled || !is_watched {
                    return Poll::Ready(());
                }
            }
        })
        .await
    }

    fn tell_cancelled(&self, key: u64) {
        self.tell(&Parcel::new(&self.arena).frame("cancelled", &key));
    }
}
