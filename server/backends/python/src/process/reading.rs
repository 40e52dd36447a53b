//! Tells a caller that reads slowly from one that has stopped.
//!
//! The stream, the socket and the client's library all take responses in bursts of megabytes, so a
//! caller that reads steadily shows nothing for long in between. Its earlier pauses say for how long.

use std::time::{Duration, Instant};

const MIN_PATIENCE: Duration = Duration::from_secs(2);
/// Sound of 16 bits at 8 kHz takes a little less to play a burst of 4 MiB.
const MAX_PATIENCE: Duration = Duration::from_secs(300);
/// A pause may be this many times as long as the longest one before it.
const PAUSE_RATIO: u32 = 3;

#[derive(Default)]
pub struct Reading {
    /// While the request has no room, since when nothing has been read.
    paused_at: Option<Instant>,
    /// The counts of unread bytes at the last look.
    unread: [usize; 2],
    longest_pause: Duration,
}

impl Reading {
    pub fn note_room(&mut self) {
        if let Some(paused_at) = self.paused_at.take() {
            self.longest_pause = self.longest_pause.max(paused_at.elapsed());
        }
    }

    /// The caller has read if either count has fallen.
    pub fn note_backlog(&mut self, unread: [usize; 2], now: Instant) {
        let paused_at = self.paused_at.get_or_insert(now);
        if unread.iter().zip(&self.unread).any(|(new, old)| new < old) {
            self.longest_pause = self.longest_pause.max(now - *paused_at);
            *paused_at = now;
        }
        self.unread = unread;
    }

    pub fn has_stopped(&self, now: Instant) -> bool {
        let patience = (self.longest_pause * PAUSE_RATIO).clamp(MIN_PATIENCE, MAX_PATIENCE);
        self.paused_at.is_some_and(|paused_at| now - paused_at >= patience)
    }
}
