//! Finds the connections whose clients have gone idle, or send or read too slowly.
//!
//! A request only updates counters, and reads no clock. One slow timer for each connection reads
//! the counters.

use std::{
    os::fd::RawFd,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep};

use crate::send_queue;

/// A client must read this much to count as making progress. Answers to pings come to less.
pub const PROGRESS_BYTES: usize = 16 << 10;

/// How long a connection may wait for its client.
#[derive(Clone, Copy)]
pub struct ConnectionTimeouts {
    /// The time for a handshake, for a request's headers, and for reading each further 16 KiB.
    pub client: Duration,
    /// The time between calls, or `None` if an idle connection is kept for ever.
    pub idle: Option<Duration>,
}

/// The timeout that a connection has exceeded.
#[derive(Debug, PartialEq)]
pub enum ClientTimeout {
    /// The client is told to disconnect, and any call that it has begun meanwhile is still served.
    Idle,
    UnfinishedHeaders,
    NotReading,
}

/// The counters of one connection.
#[derive(Default)]
pub struct ConnectionActivity {
    /// The connection's socket, which stays open for as long as the connection is watched.
    socket: RawFd,
    total_calls: AtomicUsize,
    open_calls: AtomicUsize,
    written_bytes: AtomicUsize,
    /// Whether the last write found no room in the socket.
    is_write_blocked: AtomicBool,
    /// Whether bytes have arrived that do not make a whole request's headers yet.
    has_partial_headers: AtomicBool,
}

/// Counts a call as open until this is dropped, which is when the connection has its response.
pub struct OpenCall(Arc<ConnectionActivity>);

impl ConnectionActivity {
    pub fn new(socket: RawFd) -> Arc<Self> {
        Arc::new(Self { socket, ..Self::default() })
    }

    pub fn begin_call(self: &Arc<Self>) -> OpenCall {
        self.total_calls.fetch_add(1, Relaxed);
        self.open_calls.fetch_add(1, Relaxed);
        self.has_partial_headers.store(false, Relaxed);
        OpenCall(Arc::clone(self))
    }

    pub fn has_had_calls(&self) -> bool {
        self.total_calls.load(Relaxed) > 0
    }

    pub fn note_read(&self) {
        self.has_partial_headers.store(self.open_calls.load(Relaxed) == 0, Relaxed);
    }

    /// Notes the result of a write. `byte_size` is `None` if the socket had no room.
    pub fn note_write(&self, byte_size: Option<usize>) {
        self.is_write_blocked.store(byte_size.is_none(), Relaxed);
        self.written_bytes.fetch_add(byte_size.unwrap_or(0), Relaxed);
    }

    /// Returns how many bytes have reached the client.
    ///
    /// The bytes written would not show a slow reader's progress, since the kernel takes more only
    /// once megabytes of its buffer have drained.
    pub fn delivered_bytes(&self) -> usize {
        self.written_bytes.load(Relaxed).saturating_sub(send_queue::unsent_bytes(self.socket))
    }

    /// Waits until the connection has exceeded a timeout, and returns which.
    ///
    /// Unfinished headers are detected only if `is_http1`, since HTTP/2 sends frames of its own
    /// between calls.
    pub async fn timed_out(&self, timeouts: ConnectionTimeouts, is_http1: bool) -> ClientTimeout {
        let interval = timeouts.idle.map_or(timeouts.client, |idle| idle.min(timeouts.client)) / 4;
        let mut blocked = StallTimer::default();
        let mut partial_headers = StallTimer::default();
        let mut idle = StallTimer::default();
        loop {
            sleep(interval).await;
            let calls = self.total_calls.load(Relaxed);
            let read_progress = self.delivered_bytes() / PROGRESS_BYTES;
            let is_idle = self.open_calls.load(Relaxed) == 0;
            let has_partial_headers = is_http1 && self.has_partial_headers.load(Relaxed);
            let is_blocked = self.is_write_blocked.load(Relaxed);
            let idle_timeout = if calls == 0 { Some(timeouts.client) } else { timeouts.idle };
            if blocked.update(is_blocked, read_progress) >= timeouts.client {
                return ClientTimeout::NotReading;
            }
            if partial_headers.update(has_partial_headers, calls) >= timeouts.client {
                return ClientTimeout::UnfinishedHeaders;
            }
            if idle.update(is_idle, calls + read_progress) >= idle_timeout.unwrap_or(Duration::MAX)
            {
                return ClientTimeout::Idle;
            }
        }
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.0.open_calls.fetch_sub(1, Relaxed);
    }
}

/// Measures how long a condition has held while a counter of progress has not moved.
#[derive(Default)]
struct StallTimer {
    since: Option<Instant>,
    progress: usize,
}

impl StallTimer {
    /// Takes the condition and the counter as they are now, and returns how long the stall has lasted.
    fn update(&mut self, condition: bool, progress: usize) -> Duration {
        if !condition || progress != self.progress {
            self.since = None;
        }
        self.progress = progress;
        if condition {
            self.since.get_or_insert_with(Instant::now).elapsed()
        } else {
            Duration::ZERO
        }
    }
}
