//! The queue's limits, for a scheduler that keeps its requests itself.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use despina_tensor::{Error, Result};

use super::QueueLimits;

pub struct Backlog {
    limits: QueueLimits,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    requests: AtomicUsize,
    bytes: AtomicUsize,
}

/// A request's part of the limits, until it is dropped.
pub struct Place {
    counts: Arc<Counts>,
    bytes: usize,
}

impl Backlog {
    pub fn new(limits: QueueLimits) -> Self {
        Self { limits, counts: Arc::default() }
    }

    pub fn requests(&self) -> usize {
        self.counts.requests.load(Relaxed)
    }

    /// An empty backlog takes a request of any size.
    pub fn enter(&self, byte_size: usize) -> Result<Place> {
        let place = Place { counts: Arc::clone(&self.counts), bytes: byte_size };
        let (requests, bytes) = (
            self.counts.requests.fetch_add(1, Relaxed),
            self.counts.bytes.fetch_add(byte_size, Relaxed),
        );
        let full = if requests >= self.limits.requests {
            format!("{requests} requests; try again later, or raise --max-queue-size")
        } else if requests > 0 && bytes + byte_size > self.limits.bytes {
            format!("{bytes} bytes; try again later, or raise --max-queue-bytes")
        } else {
            return Ok(place);
        };
        Err(Error::unavailable(format!("the queue is full, with {full}")))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.counts.requests.fetch_sub(1, Relaxed);
        self.counts.bytes.fetch_sub(self.bytes, Relaxed);
    }
}
