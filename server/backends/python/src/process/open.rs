//! The requests that a worker has been given and has not ended.

use std::{
    collections::{BTreeSet, HashMap},
    future::poll_fn,
    sync::Arc,
    task::{Poll, Waker, ready},
    time::Instant,
};

use despina_core::{
    Reply, Response,
    tasks::{Task, Tasks},
};
use despina_tensor::{Error, Result};
use parking_lot::{Mutex, MutexGuard};

use super::{
    Process,
    reading::Reading,
    unread::{self, Backlog, Tally},
};
use crate::wire::Parcel;

/// With more steps than this whose callers have gone, the oldest is ended.
const MAX_ABANDONED_STEPS: usize = 1024;

#[derive(Default)]
pub struct Open {
    table: Mutex<Table>,
    /// The scheduler reads this under its own lock, and so must not wait for the table, which is held
    /// while a response is copied.
    occupancy: Mutex<Occupancy>,
}

#[derive(Default)]
struct Table {
    entries: HashMap<u64, Entry>,
    /// The steps of sequences whose callers have gone. They take no room, but stay in `entries`, since
    /// a late response still lets a sequence go on.
    abandoned: BTreeSet<u64>,
    serial: u64,
    /// Why no more will be heard of any.
    end: Option<Error>,
}

#[derive(Default)]
struct Occupancy {
    count: usize,
    /// A scheduler that waits for the count to fall.
    waker: Option<Waker>,
}

struct Entry {
    reply: Reply,
    /// Its batch is being executed, so the instance's thread will see to it.
    is_in_batch: bool,
    /// It is a step of a sequence that this model has.
    is_step: bool,
    has_sent: bool,
    /// The worker is to be told if its caller goes.
    is_watched: bool,
    /// The calls that wait for room.
    waiting: Vec<u64>,
    /// The one task that waits for its caller to read or to go, and the way to wake that.
    follower: Option<Task<()>>,
    follower_waker: Option<Waker>,
    /// What it holds beyond its room, once it has held any.
    run_ahead: Option<Arc<Tally>>,
    /// Its sender has been told to ask before each response.
    knows_crowding: bool,
    reading: Reading,
}

impl Table {
    fn count(&self) -> usize {
        self.entries.len() - self.abandoned.len()
    }
}

impl Entry {
    /// What its whole stream has unread, and what it alone holds beyond its room.
    fn unread_bytes(&self) -> [usize; 2] {
        [self.reply.unread_bytes(), self.run_ahead.as_deref().map_or(0, Tally::bytes)]
    }

    fn is_full(&self, model: &Tally, byte_size: usize) -> bool {
        let [stream, own] = self.unread_bytes();
        !self.reply.has_room() && unread::is_full(stream.max(own), model, byte_size)
    }

    fn is_crowded(&self) -> bool {
        let [stream, own] = self.unread_bytes();
        stream.saturating_sub(own) >= unread::CROWDED_BYTES
    }

    /// Looks whether the caller has read since the last look. Gives whether there is room.
    fn look(&mut self) -> bool {
        let has_room = self.reply.has_room();
        match has_room {
            true => self.reading.note_room(),
            false => self.reading.note_backlog(self.unread_bytes(), Instant::now()),
        }
        has_room
    }
}

impl Open {
    /// Gives its key. The worker counts the requests that it is sent, and so has the same.
    pub fn insert(&self, reply: Reply, is_step: bool) -> u64 {
        let entry = Entry {
            reply,
            is_in_batch: true,
            is_step,
            has_sent: false,
            is_watched: false,
            waiting: Vec::new(),
            follower: None,
            follower_waker: None,
            run_ahead: None,
            knows_crowding: false,
            reading: Reading::default(),
        };
        let table = &mut *self.table.lock();
        table.serial += 1;
        table.entries.insert(table.serial, entry);
        self.occupancy.lock().count = table.count();
        table.serial
    }

    /// If there are `limit` already, has `waker` woken when one ends or its caller goes.
    pub fn has_room(&self, limit: usize, waker: &Waker) -> bool {
        let mut occupancy = self.occupancy.lock();
        occupancy.waker = (occupancy.count >= limit).then(|| waker.clone());
        occupancy.waker.is_none()
    }

    /// Whether some caller still waits.
    pub fn is_awaited(&self) -> bool {
        self.table.lock().entries.values().any(|entry| !entry.reply.is_cancelled())
    }

    pub(super) fn fail_all(&self, error: &Error) {
        let table = &mut *self.table.lock();
        table.end = Some(error.clone());
        table.abandoned.clear();
        for (_, entry) in table.entries.extract_if(|_, entry| !entry.is_in_batch) {
            entry.reply.finish(Err(error.clone()));
        }
    }

    /// Unlocks a table whose count has fallen, and tells the scheduler.
    fn announce_room(&self, table: MutexGuard<'_, Table>) {
        let mut occupancy = self.occupancy.lock();
        occupancy.count = table.count();
        let waker = occupancy.waker.take();
        drop((occupancy, table));
        waker.into_iter().for_each(Waker::wake);
    }
}

impl Process {
    /// Its batch is over, and the model will answer later.
    pub fn leave_open(self: &Arc<Self>, key: u64) {
        let mut table = self.open.table.lock();
        if let Some(error) = table.end.clone() {
            if let Some(entry) = table.entries.remove(&key) {
                entry.reply.finish(Err(error));
            }
            return;
        }
        let Some(entry) = table.entries.get_mut(&key) else { return };
        entry.is_in_batch = false;
        if entry.reply.is_cancelled() {
            drop(table);
            self.let_go(key);
        } else {
            self.rouse_follower(key, entry);
        }
    }

    /// Takes a request back, unless it has ended.
    pub fn close(&self, key: u64) -> Option<Reply> {
        let mut table = self.open.table.lock();
        let entry = table.entries.remove(&key)?;
        table.abandoned.remove(&key);
        self.open.announce_room(table);
        entry.waiting.into_iter().for_each(|number| self.answer(number, |_| Ok(())));
        Some(entry.reply)
    }

    pub(super) fn respond(&self, key: u64, response: Option<Result<Response>>, is_final: bool) {
        let end = match response.transpose() {
            Ok(Some(response)) if !is_final => match self.push(key, response) {
                Ok(()) => return,
                Err(error) => Err(error),
            },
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

    fn push(&self, key: u64, mut response: Response) -> Result<()> {
        let mut table = self.open.table.lock();
        let Some(entry) = table.entries.get_mut(&key) else { return Ok(()) };
        entry.has_sent = true;
        // This refuses nothing, since it is for the sender to wait, or to say that it cannot.
        if entry.look() {
            entry.reply.push(response)?;
        } else {
            let tallies = [&*entry.run_ahead.get_or_insert_default(), &self.services.run_ahead];
            unread::count(&mut response, tallies.map(Arc::clone))?;
            entry.reply.push(response)?;
            entry.look();
        }
        if !entry.knows_crowding && entry.is_crowded() {
            entry.knows_crowding = true;
            drop(table);
            self.side.send(Parcel::new(&self.arena).frame("crowded", &key));
        }
        Ok(())
    }

    /// The model has let go of a request without the final flag.
    pub(super) fn forsake(&self, key: u64) {
        let has_sent = self.open.table.lock().entries.get(&key).is_some_and(|entry| entry.has_sent);
        let unanswered =
            Error::internal("the model dropped the request without a response or the final flag");
        self.respond(key, (!has_sent).then_some(Err(unanswered)), true);
    }

    pub(super) fn overflow(&self, key: u64) {
        self.respond(key, Some(Err(unread::overflow())), false);
    }

    /// Ends a request whose sender cannot wait, if `byte_size` more would be too much for it to hold.
    pub(super) fn overflow_if_full(&self, key: u64, byte_size: usize) {
        let is_full = |entry: &Entry| entry.is_full(&self.services.run_ahead, byte_size);
        if self.open.table.lock().entries.get(&key).is_some_and(is_full) {
            self.overflow(key);
        }
    }

    /// For a request that is to send `byte_size` more. One that is over has room.
    pub(super) fn backlog(&self, key: u64, byte_size: usize) -> Backlog {
        let mut table = self.open.table.lock();
        let has_others = table.count() > 1;
        let Some(entry) = table.entries.get_mut(&key) else {
            return Backlog { has_room: true, ..Backlog::default() };
        };
        entry.knows_crowding = entry.is_crowded();
        Backlog {
            has_room: entry.look(),
            is_crowded: entry.knows_crowding,
            is_full: entry.is_full(&self.services.run_ahead, byte_size),
            others_wait: has_others || entry.reply.statistics().pending() > 0,
            has_stopped: entry.reading.has_stopped(Instant::now()),
        }
    }

    /// Answers a call once the request has room, or is over.
    pub(super) fn await_room(self: &Arc<Self>, number: u64, key: u64) {
        let mut table = self.open.table.lock();
        if let Some(entry) = table.entries.get_mut(&key)
            && !entry.reply.is_cancelled()
            && !entry.reply.has_room()
            && self.rouse_follower(key, entry)
        {
            return entry.waiting.push(number);
        }
        drop(table);
        self.answer(number, |_| Ok(()));
    }

    /// Gives whether the request is over. If not, the worker is told when its caller goes.
    pub(super) fn watch(self: &Arc<Self>, key: u64) -> bool {
        let mut table = self.open.table.lock();
        let entry = table.entries.get_mut(&key).filter(|entry| !entry.reply.is_cancelled());
        let Some(entry) = entry else { return true };
        entry.is_watched = true;
        self.rouse_follower(key, entry);
        false
    }

    /// Has the request's follower look at it once the table is unlocked. Gives whether it has one.
    fn rouse_follower(self: &Arc<Self>, key: u64, entry: &mut Entry) -> bool {
        if entry.follower.is_none() {
            let start = |tasks: &Tasks| tasks.run_later(Arc::clone(self).follow(key));
            entry.follower = self.tasks().ok().map(start);
        }
        entry.follower_waker.take().into_iter().for_each(Waker::wake);
        entry.follower.is_some()
    }

    async fn follow(self: Arc<Self>, key: u64) {
        let caller_has_gone = poll_fn(|context| {
            loop {
                let mut table = self.open.table.lock();
                let Some(entry) = table.entries.get_mut(&key) else { return Poll::Ready(()) };
                entry.follower_waker = Some(context.waker().clone());
                ready!(entry.reply.poll_change(context, !entry.waiting.is_empty()));
                if entry.reply.is_cancelled() {
                    return Poll::Ready(());
                }
                let waiting = std::mem::take(&mut entry.waiting);
                drop(table);
                waiting.into_iter().for_each(|number| self.answer(number, |_| Ok(())));
            }
        });
        caller_has_gone.await;
        self.let_go(key);
    }

    /// Frees the place of a request whose caller has gone, since the model may keep its sender for ever.
    fn let_go(&self, key: u64) {
        let mut table = self.open.table.lock();
        let Some(entry) = table.entries.get_mut(&key) else { return };
        let is_watched = std::mem::take(&mut entry.is_watched);
        let waiting = std::mem::take(&mut entry.waiting);
        let ended = if entry.is_in_batch {
            None
        } else if entry.is_step {
            table.abandoned.insert(key);
            table.abandoned.first().copied().filter(|_| table.abandoned.len() > MAX_ABANDONED_STEPS)
        } else {
            Some(key)
        };
        self.open.announce_room(table);
        if is_watched {
            self.tell_cancelled(key);
        }
        waiting.into_iter().for_each(|number| self.answer(number, |_| Ok(())));
        if let Some(reply) = ended.and_then(|key| self.close(key)) {
            reply.abandon();
        }
    }

    fn tell_cancelled(&self, key: u64) {
        self.side.send(Parcel::new(&self.arena).frame("cancelled", &key));
    }
}
