//! Tells a caller that reads slowly from a caller that has stopped reading.
//!
//! The stream, the socket and the client's library all take responses in bursts of megabytes. So a
//! caller that reads steadily can show no progress for a long time between bursts. The caller's
//! earlier pauses say how long a pause may be.

use std::time::{Duration, Instant};

const MIN_STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// This allows for the slowest reader that we expect. One that plays sound at 16 kB/s takes 262 s
/// to read the 4 MiB that a stream may hold.
const MAX_STALL_TIMEOUT: Duration = Duration::from_secs(300);
/// A pause may be this many times as long as the longest pause before it.
const PAUSE_RATIO: u32 = 3;

/// Follows the progress of one request's caller.
#[derive(Default)]
pub struct StallDetector {
    /// The start of the current pause, when the caller was last seen to read. It is
    /// `None` while the stream has room.
    paused_at: Option<Instant>,
    last_unread: UnreadCounts,
    longest_pause: Duration,
}

/// How much a request's caller has left unread.
#[derive(Clone, Copy, Default)]
pub struct UnreadCounts {
    /// The unread bytes of all requests on the same stream.
    pub stream_bytes: usize,
    /// The unread bytes that this request has sent while the stream had no room.
    pub excess_bytes: usize,
}

impl StallDetector {
    /// Records that the stream has room, which ends a pause.
    pub fn observe_room(&mut self) {
        if let Some(paused_at) = self.paused_at.take() {
            self.longest_pause = self.longest_pause.max(paused_at.elapsed());
        }
    }

    /// Records that the stream has no room. The caller has read if either count has fallen.
    pub fn observe_backlog(&mut self, unread: UnreadCounts, now: Instant) {
        let paused_at = self.paused_at.get_or_insert(now);
        let has_read = unread.stream_bytes < self.last_unread.stream_bytes
            || unread.excess_bytes < self.last_unread.excess_bytes;
        if has_read {
            self.longest_pause = self.longest_pause.max(now - *paused_at);
            *paused_at = now;
        }
        self.last_unread = unread;
    }

    pub fn has_stalled(&self, now: Instant) -> bool {
        let timeout =
            (self.longest_pause * PAUSE_RATIO).clamp(MIN_STALL_TIMEOUT, MAX_STALL_TIMEOUT);
        self.paused_at.is_some_and(|paused_at| now - paused_at >= timeout)
    }
}
