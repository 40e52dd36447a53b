//! Counts the responses that a model has sent ahead of their readers.
//!
//! A thread that has other requests to serve cannot wait for one slow reader, so its stream may hold
//! more than the usual room. Such a response counts until it is freed, even once its request has ended.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use despina_core::Response;
use despina_tensor::{Error, Result, Tensor};
use serde::Serialize;

const MAX_STREAM_BYTES: usize = 256 << 20;
/// Once the other requests of its stream hold this much, a sender asks before each response. Hundreds
/// that each asked only now and then would pass the stream's limit together.
pub const CROWDED_BYTES: usize = MAX_STREAM_BYTES / 4;
const MAX_MODEL_BYTES: usize = 1 << 30;
/// What the allocations behind a small response and each of its tensors take, beyond their contents.
const OVERHEAD_BYTES: usize = 256;

/// What a sender needs to know to decide whether it waits.
#[derive(Default, Serialize)]
pub struct Backlog {
    pub has_room: bool,
    pub is_crowded: bool,
    /// The request may not run any further ahead.
    pub is_full: bool,
    /// Another request is open in the worker, or is queued for the model.
    pub others_wait: bool,
    /// The caller is taken to have stopped reading.
    pub has_stopped: bool,
}

#[derive(Default)]
pub struct Tally(AtomicUsize);

impl Tally {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// Whether a stream that holds `unread_bytes` must wait before it sends `byte_size` more.
pub fn is_full(unread_bytes: usize, model: &Tally, byte_size: usize) -> bool {
    // Those bytes are in the arena too, beside the pages that the response before them had there.
    unread_bytes.saturating_add(byte_size.saturating_mul(3)) > MAX_STREAM_BYTES
        || model.bytes().saturating_add(byte_size) > MAX_MODEL_BYTES
}

pub fn overflow() -> Error {
    Error::unavailable(format!(
        "the caller stopped reading, and held up other requests; read faster (a stream may leave {} MiB unread, and a model's streams {} MiB in all)",
        MAX_STREAM_BYTES >> 20,
        MAX_MODEL_BYTES >> 20
    ))
}

/// Counts the response in each tally for as long as its first output lives.
pub fn count(response: &mut Response, tallies: [Arc<Tally>; 2]) -> Result<()> {
    response.outputs.iter_mut().for_each(|output| output.tensor.make_private());
    response.outputs.shrink_to_fit();
    let byte_size = response.byte_size() + OVERHEAD_BYTES * (1 + response.outputs.len());
    let Some(first) = response.outputs.first_mut() else { return Ok(()) };
    for tally in &tallies {
        tally.0.fetch_add(byte_size, Relaxed);
    }
    let counted = Counted { bytes: first.tensor.buffer().to_bytes(), byte_size, tallies };
    let shape = first.tensor.shape().clone();
    first.tensor = Tensor::new(first.tensor.data_type(), shape, Bytes::from_owner(counted))?;
    Ok(())
}

struct Counted {
    bytes: Bytes,
    byte_size: usize,
    tallies: [Arc<Tally>; 2],
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        for tally in &self.tallies {
            tally.0.fetch_sub(self.byte_size, Relaxed);
        }
    }
}
