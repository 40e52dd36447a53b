//! Counts and limits the responses that a decoupled model has sent ahead of their readers.
//!
//! Other backends wait when a stream has no room. A Python thread that serves several requests
//! cannot wait for one slow caller, so it may go on sending. What it sends then is *excess*, which
//! counts until it is freed, even after its request has ended. `despina_worker/backpressure.py`
//! decides when a response sender waits.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Bytes;
use despina_core::Response;
use despina_tensor::{Error, Result, Tensor};
use serde::Serialize;

/// The most that one stream may leave unread.
const MAX_STREAM_BYTES: usize = 256 << 20;
/// The most excess that all streams of one model may hold together.
const MAX_MODEL_BYTES: usize = 1 << 30;
/// A stream is congested once its other requests hold this much, and a response sender then asks
/// before each response. Hundreds of senders that asked only now and then would together pass the
/// stream's limit.
pub const CONGESTED_BYTES: usize = MAX_STREAM_BYTES / 4;
/// What the allocations of a small response, and of each of its tensors, take beyond their contents.
const OVERHEAD_BYTES: usize = 256;

/// What a response sender needs to know in order to decide whether it waits.
#[derive(Default, Serialize)]
pub struct BacklogReport {
    pub has_room: bool,
    /// Whether the stream's other requests hold [`CONGESTED_BYTES`] or more.
    pub congested: bool,
    /// Whether the request may send no further excess.
    pub at_limit: bool,
    /// Whether another request is open in the worker, or is queued for the model.
    pub others_wait: bool,
    /// Whether the caller is taken to have stopped reading.
    pub has_stalled: bool,
}

/// A count of the excess that one request, or one model, holds now.
#[derive(Default)]
pub struct ExcessBytes(AtomicUsize);

impl ExcessBytes {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// Returns whether a stream that holds `unread_bytes` must wait before it sends `byte_size` more.
pub fn is_at_limit(unread_bytes: usize, model_excess: &ExcessBytes, byte_size: usize) -> bool {
    // A response counts three times: as the stream's copy, as its block in the arena, and as the
    // pages that the response before it had in the arena.
    unread_bytes.saturating_add(byte_size.saturating_mul(3)) > MAX_STREAM_BYTES
        || model_excess.get().saturating_add(byte_size) > MAX_MODEL_BYTES
}

pub fn overflow_error() -> Error {
    Error::unavailable(format!(
        "the caller stopped reading, and held up other requests; read faster (a stream may leave {} MiB unread, and a model's streams {} MiB in all)",
        MAX_STREAM_BYTES >> 20,
        MAX_MODEL_BYTES >> 20
    ))
}

/// Copies a response out of the arena, and adds its size to the request's and the model's counters
/// for as long as its first output lives.
pub fn count_as_excess(response: &mut Response, counters: [Arc<ExcessBytes>; 2]) -> Result<()> {
    for output in &mut response.outputs {
        output.tensor.make_private();
    }
    response.outputs.shrink_to_fit();
    let byte_size = response.byte_size() + OVERHEAD_BYTES * (1 + response.outputs.len());
    let Some(first) = response.outputs.first_mut() else { return Ok(()) };
    for counter in &counters {
        counter.0.fetch_add(byte_size, Relaxed);
    }
    let counted = ExcessBuffer { bytes: first.tensor.buffer().to_bytes(), byte_size, counters };
    let shape = first.tensor.shape().clone();
    first.tensor = Tensor::new(first.tensor.data_type(), shape, Bytes::from_owner(counted))?;
    Ok(())
}

/// The bytes of a response's first output. Dropping them takes the response off its counters.
struct ExcessBuffer {
    bytes: Bytes,
    /// The size of the whole response.
    byte_size: usize,
    counters: [Arc<ExcessBytes>; 2],
}

impl AsRef<[u8]> for ExcessBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for ExcessBuffer {
    fn drop(&mut self) {
        for counter in &self.counters {
            counter.0.fetch_sub(self.byte_size, Relaxed);
        }
    }
}
