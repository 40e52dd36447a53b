//! What a stream and its connection tell each other about answers that the client has not read.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

/// The counters that a stream shares with its connection.
///
/// hyper polls a body only while the client reads. A connection that passes this value with a
/// stream's call promises more: it polls the body whether or not the client reads, and polls again
/// when the client reads while that [is awaited](Self::is_awaited). The stream itself then decides
/// how much may pile up.
#[derive(Default)]
pub struct StreamFlowState {
    read_bytes: AtomicUsize,
    withheld_bytes: AtomicUsize,
    is_awaited: AtomicBool,
}

impl StreamFlowState {
    /// Records that `byte_size` more bytes of the body have gone to the client.
    pub fn note_read(&self, byte_size: usize) {
        self.read_bytes.fetch_add(byte_size, Relaxed);
    }

    /// Returns the size of the answers that the stream holds, and has not put into the body yet.
    pub fn withheld_bytes(&self) -> usize {
        self.withheld_bytes.load(Relaxed)
    }

    /// Returns whether the stream may be waiting for the client to read.
    pub fn is_awaited(&self) -> bool {
        self.is_awaited.load(Relaxed)
    }

    pub(super) fn read_bytes(&self) -> usize {
        self.read_bytes.load(Relaxed)
    }

    pub(super) fn report(&self, withheld_bytes: usize, is_awaited: bool) {
        self.withheld_bytes.store(withheld_bytes, Relaxed);
        self.is_awaited.store(is_awaited, Relaxed);
    }
}
