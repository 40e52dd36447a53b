//! Finds the connections whose clients have gone idle, or send or read too slowly.
//!
//! A request only moves counters. One slow timer for each connection reads them.

use std::{
    os::fd::RawFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep};

/// Less than this, such as the answers to pings, is no sign of life.
pub const PROGRESS_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct Activity {
    /// It is open for as long as the connection is watched.
    socket: RawFd,
    calls: AtomicUsize,
    open: AtomicUsize,
    written: AtomicUsize,
    is_blocked: AtomicBool,
    /// Bytes have come that are not yet a call.
    is_begun: AtomicBool,
}

#[derive(Clone, Copy)]
pub struct TimeLimits {
    pub slow: Duration,
    pub idle: Option<Duration>,
}

#[derive(Debug, PartialEq)]
pub enum Neglect {
    /// It is told to go, and what it has begun meanwhile is served.
    Idle,
    UnfinishedHeaders,
    NotReading,
}

/// A call, until its response has been handed to the connection.
pub struct Open(Arc<Activity>);

/// Since when a condition has held, with no change in a counter.
#[derive(Default)]
struct Spell(Option<(Instant, usize)>);

impl Activity {
    pub fn new(socket: RawFd) -> Arc<Self> {
        Arc::new(Self { socket, ..Self::default() })
    }

    pub fn begin_call(self: &Arc<Self>) -> Open {
        self.calls.fetch_add(1, Relaxed);
        self.open.fetch_add(1, Relaxed);
        self.is_begun.store(false, Relaxed);
        Open(Arc::clone(self))
    }

    pub fn is_used(&self) -> bool {
        self.calls.load(Relaxed) > 0
    }

    pub fn note_read(&self) {
        self.is_begun.store(self.open.load(Relaxed) == 0, Relaxed);
    }

    /// `None` if the client has no room.
    pub fn note_write(&self, byte_size: Option<usize>) {
        self.is_blocked.store(byte_size.is_none(), Relaxed);
        self.written.fetch_add(byte_size.unwrap_or(0), Relaxed);
    }

    /// How much has reached the client. The kernel takes more from us only once megabytes have gone,
    /// but a slow reader is a reader.
    pub fn taken_bytes(&self) -> usize {
        self.written.load(Relaxed).saturating_sub(crate::process::unsent_bytes(self.socket))
    }

    /// HTTP/2 has frames of its own between calls, so there `is_http1` is off.
    pub async fn neglect(&self, limits: TimeLimits, is_http1: bool) -> Neglect {
        let interval = limits.idle.map_or(limits.slow, |idle| idle.min(limits.slow)) / 4;
        let [mut blocked, mut begun, mut quiet] = Default::default();
        loop {
            sleep(interval).await;
            let calls = self.calls.load(Relaxed);
            let written = self.taken_bytes() / PROGRESS_BYTES;
            let is_quiet = self.open.load(Relaxed) == 0;
            let is_begun = is_http1 && self.is_begun.load(Relaxed);
            let idle = if calls == 0 { Some(limits.slow) } else { limits.idle };
            if Spell::length(&mut blocked, self.is_blocked.load(Relaxed), written) >= limits.slow {
                return Neglect::NotReading;
            } else if Spell::length(&mut begun, is_begun, calls) >= limits.slow {
                return Neglect::UnfinishedHeaders;
            } else if Spell::length(&mut quiet, is_quiet, calls + written)
                >= idle.unwrap_or(Duration::MAX)
            {
                return Neglect::Idle;
            }
        }
    }
}

impl Spell {
    fn length(&mut self, holds: bool, counter: usize) -> Duration {
        let going_on = self.0.filter(|spell| spell.1 == counter);
        self.0 = holds.then(|| going_on.unwrap_or((Instant::now(), counter)));
        self.0.map_or(Duration::ZERO, |spell| spell.0.elapsed())
    }
}

impl Drop for Open {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}
