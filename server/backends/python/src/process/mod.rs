//! One Python process, from its start until it has been reaped.
//!
//! An instance's thread asks on one socket, one thing at a time, and reads the answer from another. All
//! else, from any thread of the worker's, comes over the side socket. Each answer says how many side
//! messages came before it, which puts the two in one order.

mod callers;
mod calls;
#[doc(hidden)]
pub mod fuzzing;
mod metrics;
mod open;
mod output;
mod readiness;
mod reading;
mod services;
mod side;
mod spawn;
mod unread;

use std::{
    io::{self, BufReader, Write},
    net::Shutdown,
    ops::Deref,
    os::unix::net::UnixStream,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use despina_core::{backend::OnCancel, scratch::Scratch, tasks::Tasks};
use despina_tensor::{Error, Result};
use parking_lot::{Condvar, Mutex};
use rustix::process::{Pid, Signal, kill_process_group};
use serde::{Serialize, de::DeserializeOwned};

pub use self::{callers::Callers, services::Services, spawn::spawn};
use self::{calls::Calls, open::Open, output::Relay, readiness::Readiness, side::SideSocket};
use crate::{
    arena::Arena,
    wire::{Failure, Frame, Parcel},
};

pub struct Process {
    pub arena: Arena,
    pub open: Open,
    /// It has seen a batch through.
    pub has_served: AtomicBool,
    pub services: Arc<Services>,
    calls: Calls,
    pid: Pid,
    /// Apart, because a thread that waits on a socket is also woken when what it wrote there is read.
    questions: UnixStream,
    answers: UnixStream,
    /// With the time limit that the socket has.
    asking: Mutex<(BufReader<UnixStream>, Option<Duration>)>,
    side: Arc<SideSocket>,
    /// Most workers never need it.
    tasks: OnceLock<Result<Tasks>>,
    life: Mutex<Life>,
    changed: Condvar,
}

#[derive(Default)]
struct Life {
    /// The side messages that have been acted on, and whether that is all.
    heard: u64,
    is_deaf: bool,
    /// Why we killed it.
    sentence: Option<String>,
    /// How it ended. From then on its id may be another's.
    end: Option<String>,
    readiness: Readiness,
}

/// Dropping it kills the process, and waits until that is over.
pub struct Child {
    process: Arc<Process>,
    relays: Vec<Relay>,
    /// A folder of its own, which is deleted once it has ended.
    pub scratch: Option<Scratch>,
    _kill_on_cancel: OnCancel,
}

/// The process ended before it had answered.
pub struct Lost {
    pub error: Error,
    /// Whether it may have seen the question.
    pub was_asked: bool,
}

impl Process {
    pub fn ask<T: DeserializeOwned>(
        &self,
        question: &[u8],
        limit: Option<Duration>,
    ) -> Result<(Result<T>, Frame<'_>), Lost> {
        let (reader, current) = &mut *self.asking.lock();
        if std::mem::replace(current, limit) != limit {
            let _ =
                self.answers.set_read_timeout(limit).and(self.questions.set_write_timeout(limit));
        }
        let answer =
            (&self.questions).write_all(question).and_then(|()| Frame::read(reader, &self.arena));
        let ((heard, failure, value), frame): ((u64, Option<Failure>, Option<T>), _) = answer
            .map_err(|error| {
                use io::ErrorKind::*;
                match (error.kind(), limit) {
                    (WouldBlock | TimedOut, Some(limit)) => {
                        self.kill(Some(format!("took longer than its limit of {limit:?}")))
                    }
                    (InvalidData, _) => {
                        self.kill(Some(format!("sent what we cannot read ({error})")))
                    }
                    _ => self.kill(None),
                }
                let end = self.wait();
                // A socket that is closed with bytes unread resets its peer.
                let was_reset = self.questions.take_error().is_ok_and(|it| it.is_some());
                Lost {
                    error: end,
                    was_asked: !was_reset && !matches!(error.kind(), BrokenPipe | ConnectionReset),
                }
            })?;
        self.changed.wait_while(&mut self.life.lock(), |life| life.heard < heard && !life.is_deaf);
        let nothing =
            || serde_json::from_value(().into()).map_err(|it| Error::internal(it.to_string()));
        Ok((
            failure.map_or_else(|| value.map_or_else(nothing, Ok), |failure| Err(failure.into())),
            frame,
        ))
    }

    /// [`Self::ask`], with no tensors.
    pub fn call<T: DeserializeOwned>(
        &self,
        operation: &str,
        arguments: impl Serialize,
        limit: Option<Duration>,
    ) -> Result<T> {
        self.ask(&Parcel::new(&self.arena).frame(operation, &arguments), limit)
            .map_err(|lost| lost.error)?
            .0
    }

    /// Kills all that it has started too.
    pub fn kill(&self, why: Option<String>) {
        let mut life = self.life.lock();
        if life.end.is_none() {
            life.sentence = life.sentence.take().or(why);
            let _ = kill_process_group(self.pid, Signal::KILL);
        }
    }

    /// Waits until it has ended and all that it said has been heard. Gives the error for what it held.
    pub fn wait(&self) -> Error {
        let mut life = self.life.lock();
        self.changed.wait_while(&mut life, |life| life.end.is_none() || !life.is_deaf);
        Error::internal(format!("its Python process {}", life.end.as_deref().unwrap_or_default()))
    }

    pub fn wait_for(&self, limit: Duration) {
        self.changed.wait_while_for(&mut self.life.lock(), |life| life.end.is_none(), limit);
    }

    /// Its memory that no file stands behind.
    pub fn private_bytes(&self) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid.as_raw_pid()));
        let kibibytes = |status: String| {
            status.split_once("RssAnon:")?.1.split_whitespace().next()?.parse::<usize>().ok()
        };
        status.ok().and_then(kibibytes).unwrap_or(0) << 10
    }

    pub fn is_alive(&self) -> bool {
        self.life.lock().end.is_none()
    }

    /// Why it is not ready.
    pub fn problem(&self) -> Option<String> {
        let life = self.life.lock();
        match &life.end {
            Some(end) => Some(format!("its Python process {end}")),
            None => life.readiness.problem(Instant::now()),
        }
    }

    /// Gives a quick `is_ready` the time to answer, so that its model is ready once it is loaded.
    pub fn await_readiness(&self) {
        let is_awaited =
            |life: &mut Life| life.end.is_none() && matches!(life.readiness, Readiness::Awaited);
        self.changed.wait_while_for(&mut self.life.lock(), is_awaited, readiness::FIRST_WAIT);
    }

    /// Answers a side message that had a number.
    fn answer<T: Serialize>(&self, number: u64, make: impl FnOnce(&mut Parcel<'_>) -> Result<T>) {
        let mut parcel = Parcel::new(&self.arena);
        let answer = match make(&mut parcel) {
            Ok(value) => (number, None, Some(value)),
            Err(error) => (number, Some(Failure::from(error)), None),
        };
        self.side.send(parcel.frame("answer", &answer));
    }

    fn tasks(&self) -> Result<&Tasks> {
        self.tasks.get_or_init(|| Tasks::start("python-calls")).as_ref().map_err(Error::clone)
    }

    fn listen(self: &Arc<Self>) {
        let mut reader = BufReader::with_capacity(16 << 10, self.side.socket());
        let error = loop {
            match Frame::read(&mut reader, &self.arena) {
                Ok(((number, message), frame)) => self.act(number, message, &frame),
                Err(error) => break error,
            }
            self.life.lock().heard += 1;
            self.changed.notify_all();
            self.side.wait_for_room();
        };
        self.kill(
            (error.kind() == io::ErrorKind::InvalidData)
                .then(|| format!("sent what we cannot read ({error})")),
        );
        self.life.lock().is_deaf = true;
        self.changed.notify_all();
        self.calls.clear();
        self.open.fail_all(&self.wait());
    }

    /// What a process that it forked still holds open must not keep us waiting.
    fn hang_up(&self) {
        for socket in [&self.questions, &self.answers, self.side.socket()] {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub fn mark_served(&self) {
        self.has_served.store(true, Relaxed);
    }
}

impl Deref for Child {
    type Target = Arc<Process>;

    fn deref(&self) -> &Self::Target {
        &self.process
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill(None);
        self.wait();
        self.relays.iter().for_each(Relay::flush);
    }
}
