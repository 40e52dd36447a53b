//! GPU buffers that carry one tensor after another to receivers that trust each other.
//!
//! Allocating GPU memory and opening its IPC handle are slow, and freeing it waits for the whole
//! GPU. So the owner keeps a *staging buffer* for the next tensor, and a receiver keeps it open.
//!
//! The owner reuses a buffer as soon as its offer ends, which may be while a slow receiver still
//! reads it. A buffer therefore begins with a random *seal*, which changes before the bytes do. A
//! receiver that finds its tensor's seal after it has read the bytes knows that they were right.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use despina_tensor::{Device, DeviceMemory, Error, Result};
use parking_lot::Mutex;

use crate::random_id;

/// Where a tensor begins in its buffer. The seal comes before it.
pub(crate) const HEADER_BYTES: usize = 256;
/// How long the owner and the receiver each keep an unused buffer for the next tensor.
pub(crate) const STAGING_IDLE_TIME: Duration = Duration::from_secs(10);
/// The least that a buffer holds. Since most tensors fit, most buffers can carry any of them.
const MIN_CAPACITY: usize = 64 << 20;
const MAX_BUFFERS_PER_GPU: usize = 8;
/// No buffer is allocated that would leave less than this free. The driver itself allocates while a
/// model runs, and the model would fail where a tensor can go through host memory instead.
const SPARE_BYTES: usize = 256 << 20;

/// All of one owner's staging buffers.
#[derive(Default)]
pub(super) struct StagingPool {
    buffers: Mutex<Vec<Arc<StagingBuffer>>>,
    /// Held while a buffer is chosen or allocated, so that the limit on their number holds.
    choosing: Mutex<()>,
}

/// The memory stays for as long as the pool, a tensor or a receiver's `Hold` call has the buffer.
pub(crate) struct StagingBuffer {
    /// A random id, under which a receiver keeps the buffer open.
    pub(super) serial: u128,
    pub(super) memory: DeviceMemory,
    /// When its last tensor ended, or `None` while it carries one.
    idle_since: Mutex<Option<Instant>>,
}

/// One tensor's use of a buffer. Dropping it makes the buffer idle.
pub(super) struct StagingTurn {
    pub buffer: Arc<StagingBuffer>,
    pub seal: u128,
}

impl StagingPool {
    /// Takes an idle buffer for a tensor of `byte_size`, or else allocates one, and seals it anew.
    pub fn begin_turn(&self, byte_size: usize, device: Device) -> Result<StagingTurn> {
        let _choosing = self.choosing.lock();
        let buffer = match self.take_idle(byte_size, device) {
            Some(buffer) => buffer,
            None => self.allocate(byte_size, device)?,
        };
        let turn = StagingTurn { buffer, seal: random_id() };
        turn.buffer.memory.write(0, &turn.seal.to_le_bytes())?;
        Ok(turn)
    }

    /// Removes the buffers that have been idle for too long, and that no receiver has open.
    /// Dropping them blocks.
    pub fn remove_stale(&self, now: Instant) -> Vec<Arc<StagingBuffer>> {
        let is_stale = |buffer: &mut Arc<StagingBuffer>| {
            let idle_since = *buffer.idle_since.lock();
            Arc::strong_count(buffer) == 1
                && idle_since.is_some_and(|since| now - since > STAGING_IDLE_TIME)
        };
        self.buffers.lock().extract_if(.., is_stale).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.buffers.lock().is_empty()
    }

    /// Takes the first buffer that fits, so that the later ones go stale when traffic falls.
    fn take_idle(&self, byte_size: usize, device: Device) -> Option<Arc<StagingBuffer>> {
        let buffers = self.buffers.lock();
        let buffer = buffers.iter().find(|buffer| {
            buffer.memory.device() == device
                && buffer.memory.byte_size() - HEADER_BYTES >= byte_size
                && buffer.idle_since.lock().is_some()
        })?;
        *buffer.idle_since.lock() = None;
        Some(Arc::clone(buffer))
    }

    fn allocate(&self, byte_size: usize, device: Device) -> Result<Arc<StagingBuffer>> {
        let is_on_device = |buffer: &&Arc<StagingBuffer>| buffer.memory.device() == device;
        if self.buffers.lock().iter().filter(is_on_device).count() >= MAX_BUFFERS_PER_GPU {
            return Err(Error::unavailable(format!(
                "all {MAX_BUFFERS_PER_GPU} staging buffers on {device} are in use or too small"
            )));
        }
        let footprint = DeviceMemory::footprint(HEADER_BYTES + byte_size.max(MIN_CAPACITY));
        let free_bytes = device.free_bytes()?;
        if free_bytes < footprint.saturating_add(SPARE_BYTES) {
            return Err(Error::unavailable(format!(
                "{device} has {free_bytes} bytes free, too few to spare {footprint}"
            )));
        }
        let memory = DeviceMemory::allocate(device, footprint)?;
        // A handle exposes all of an allocation, which may still hold what this process has freed.
        memory.clear()?;
        let buffer =
            Arc::new(StagingBuffer { serial: random_id(), memory, idle_since: Mutex::new(None) });
        self.buffers.lock().push(Arc::clone(&buffer));
        Ok(buffer)
    }
}

impl Drop for StagingTurn {
    fn drop(&mut self) {
        *self.buffer.idle_since.lock() = Some(Instant::now());
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        // A receiver whose connection has broken may still have the memory open.
        let _ = self.memory.write(0, &0_u128.to_le_bytes());
    }
}
