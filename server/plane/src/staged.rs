//! A receiver's side of an owner's [staging buffers](crate::owner::staging), which it keeps open for
//! their next tensors.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Instant,
};

use despina_proto::plane::DeviceHandle;
use despina_tensor::{Device, DeviceMemory, Error, Lease, Memory, Region, Result};
use parking_lot::Mutex;
use tokio::{task::spawn_blocking, time::timeout};
use tonic::Streaming;

use crate::{
    Connection, Descriptor,
    connection::await_owner,
    owner::{
        SWEEP_INTERVAL,
        staging::{HEADER_BYTES, STAGING_IDLE_TIME},
    },
    status::tensor_gone,
};

const MAX_OPEN_BUFFERS: usize = 256;

/// The open buffers, by their serial and the number of the GPU from which they are read. A task
/// owns each of them.
#[derive(Default)]
pub(crate) struct OpenBuffers(Mutex<HashMap<(u128, u32), Weak<OpenBuffer>>>);

struct OpenBuffer {
    /// The whole allocation, from its seal on.
    memory: DeviceMemory,
    last_used: Mutex<Instant>,
}

impl OpenBuffers {
    /// Returns a lease on a staged tensor, which verifies only while the buffer has its `seal`.
    pub async fn lease(
        &self,
        descriptor: &Descriptor,
        [serial, seal]: [u128; 2],
        owner: &Connection,
        gpu: Device,
    ) -> Result<Lease> {
        let key = (serial, gpu.ordinal());
        let known = self.0.lock().get(&key).and_then(Weak::upgrade);
        let buffer = match known {
            Some(buffer) => buffer,
            None => self.open(key, descriptor, owner, gpu).await?,
        };
        *buffer.last_used.lock() = Instant::now();
        let capacity = buffer.memory.byte_size() - HEADER_BYTES;
        if descriptor.byte_size > capacity {
            return Err(descriptor.wrong_size(capacity));
        }
        let memory = buffer.memory.alias();
        let region = Region::new("reference", Memory::Device(memory.alias()))
            .with_check(move || check_seal(&memory, seal));
        Ok(region.into_lease(buffer).slice(HEADER_BYTES..HEADER_BYTES + descriptor.byte_size))
    }

    async fn open(
        &self,
        key: (u128, u32),
        descriptor: &Descriptor,
        owner: &Connection,
        gpu: Device,
    ) -> Result<Arc<OpenBuffer>> {
        if self.count() >= MAX_OPEN_BUFFERS {
            let message = format!("{MAX_OPEN_BUFFERS} staging buffers are open already");
            return Err(Error::unavailable(message));
        }
        let mut hold = owner.hold(descriptor).await?;
        let message = await_owner(descriptor, hold.message()).await?.ok_or_else(tensor_gone)?;
        let handle = message.raw_handle[..].try_into();
        let handle = handle.map_err(|_| Error::invalid("the owner sent no CUDA IPC handle"))?;
        let import = spawn_blocking(move || DeviceMemory::import_whole(gpu, &handle)).await;
        let memory = import.map_err(|error| Error::internal(error.to_string()))??;
        if memory.byte_size() < HEADER_BYTES {
            return Err(descriptor.wrong_size(0));
        }
        let buffer = Arc::new(OpenBuffer { memory, last_used: Mutex::new(Instant::now()) });
        self.0.lock().insert(key, Arc::downgrade(&buffer));
        tokio::spawn(keep_open(Arc::clone(&buffer), hold));
        Ok(buffer)
    }

    /// Forgets the buffers that have been closed, and counts the others.
    fn count(&self) -> usize {
        let mut buffers = self.0.lock();
        buffers.retain(|_, buffer| buffer.strong_count() > 0);
        buffers.len()
    }
}

/// Keeps a buffer open until it has been idle for too long, or its owner has gone. The owner does
/// not free the memory while the `hold` call lasts.
async fn keep_open(buffer: Arc<OpenBuffer>, mut hold: Streaming<DeviceHandle>) {
    let is_needed =
        || Arc::strong_count(&buffer) > 1 || buffer.last_used.lock().elapsed() < STAGING_IDLE_TIME;
    // The call has no second message, so it yields only when it ends.
    while is_needed() && timeout(SWEEP_INTERVAL, hold.message()).await.is_err() {}
    let _ = spawn_blocking(move || drop(buffer)).await;
}

fn check_seal(memory: &DeviceMemory, seal: u128) -> Result<()> {
    let mut found = Vec::new();
    memory.append_to(&(0..size_of::<u128>()), &mut found)?;
    if found == seal.to_le_bytes() {
        Ok(())
    } else {
        Err(Error::unavailable("the owner reused its memory while it was being read"))
    }
}
