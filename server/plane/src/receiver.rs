//! Takes the tensors that other processes have offered, and keeps mappings and connections for the
//! next ones.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Instant,
};

use bytes::Bytes;
use despina_tensor::{
    Buffer, BufferMut, Device, DeviceMemory, Error, Lease, Memory, Region, Result, Segment,
};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
    time::sleep,
};

use crate::{
    Descriptor, Dialer,
    connection::{Connection, await_owner},
    descriptor::Location,
    dialer, handover,
    owner::{SEGMENT_IDLE_TIME, SWEEP_INTERVAL},
    staged::OpenBuffers,
    status::tensor_gone,
};

/// The number of mappings that are kept. A further segment is mapped for one tensor only.
const MAX_MAPPINGS: usize = 256;
/// The number of connections that are kept. When it is reached, the cache is emptied.
const MAX_CONNECTIONS: usize = 256;
/// The unit of the budget. It counts pages, since a semaphore's permits are taken as a `u32`.
const PAGE_BYTES: usize = 4096;

/// The way in which a tensor that was passed by reference reached this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// The owner's shared memory was mapped into this process, so nothing was copied.
    Mapping,
    /// The owner's GPU memory was opened through CUDA IPC, so nothing was copied.
    CudaIpc,
    /// The bytes were copied, which between processes happens over a gRPC stream.
    Stream,
}

/// The taking side of the data plane.
pub struct Receiver {
    /// The mapped segments by their serials, each with the time of its last use.
    mappings: Mutex<HashMap<u128, (Arc<Segment>, Instant)>>,
    staging_buffers: OpenBuffers,
    /// The connections to owners, by their addresses.
    connections: Mutex<HashMap<String, Connection>>,
    /// One permit for each page that fetched copies may occupy.
    budget: Arc<Semaphore>,
    max_bytes: usize,
    pub dialer: Dialer,
}

/// A claim on the tensor in a segment. Dropping it tells the owner that it may reuse the segment.
struct SegmentClaim {
    segment: Arc<Segment>,
    turn: u64,
}

impl Drop for SegmentClaim {
    fn drop(&mut self) {
        self.segment.release(self.turn);
    }
}

impl Receiver {
    /// Makes a receiver whose fetched copies may occupy at most `max_bytes` at once. Memory that is
    /// shared with an owner does not count.
    pub fn new(max_bytes: usize, dialer: Dialer) -> Arc<Self> {
        let budget =
            Arc::new(Semaphore::new(max_bytes.div_ceil(PAGE_BYTES).min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            mappings: Mutex::default(),
            staging_buffers: OpenBuffers::default(),
            connections: Mutex::default(),
            budget,
            max_bytes,
            dialer,
        })
    }

    /// Returns a connection to a descriptor's owner. It connects on first use, and is kept for
    /// later tensors.
    pub fn connect(&self, descriptor: &Descriptor) -> Result<Connection> {
        let address = dialer::join(descriptor.tls_name.as_deref(), &descriptor.address);
        let mut connections = self.connections.lock();
        if let Some(connection) = connections.get(&address) {
            return Ok(connection.clone());
        }
        let connection = Connection(self.dialer.dial(&address, Connection::tune)?);
        if connections.len() >= MAX_CONNECTIONS {
            connections.clear();
        }
        connections.insert(address, connection.clone());
        Ok(connection)
    }

    /// Takes a tensor by the cheapest route, or always as a copy if `may_share` is false. Dropping
    /// the buffer releases the tensor.
    pub async fn take(
        self: &Arc<Self>,
        descriptor: &Descriptor,
        owner: &Connection,
        may_share: bool,
    ) -> Result<(Buffer, Route)> {
        let shared = match descriptor.location {
            Location::Segment { serial, turn } if may_share => {
                self.map(descriptor, serial, turn).await?.map(|lease| (lease, Route::Mapping))
            }
            Location::Device(uuid) if may_share => {
                import_from_gpu(descriptor, uuid, owner).await.map(|lease| (lease, Route::CudaIpc))
            }
            _ => None,
        };
        match shared {
            Some((lease, route)) => Ok((Buffer::Shared(lease), route)),
            None => Ok((self.fetch(descriptor, owner).await?.into(), Route::Stream)),
        }
    }

    /// Opens a [staged](crate::ReferenceOwner::stage) tensor so that `gpu` can read it, or returns
    /// `None` if the tensor is not staged. After an error, [`Self::take`] can still fetch a copy.
    ///
    /// The owner must be on this host. It is not told when the buffer is dropped, and may reuse the
    /// memory, so what was read counts only if the buffer [verifies](Buffer::verify) afterwards.
    pub async fn open_staged(
        &self,
        descriptor: &Descriptor,
        owner: &Connection,
        gpu: Device,
    ) -> Result<Option<Buffer>> {
        let Location::Staged { serial, seal } = descriptor.location else { return Ok(None) };
        let lease = self.staging_buffers.lease(descriptor, [serial, seal], owner, gpu).await?;
        Ok(Some(Buffer::Shared(lease)))
    }

    /// Tells the owner that a tensor will not be taken.
    pub async fn release(&self, descriptor: &Descriptor, owner: &Connection) {
        // If the owner cannot be told, the tensor expires instead.
        let _ = owner.release(descriptor).await;
    }

    /// Claims a tensor in its owner's segment. Returns `None` if the segment cannot be had, as when
    /// the owner is on another host.
    async fn map(
        self: &Arc<Self>,
        descriptor: &Descriptor,
        serial: u128,
        turn: u64,
    ) -> Result<Option<Lease>> {
        let known = self.mappings.lock().get_mut(&serial).map(|(segment, last_used)| {
            *last_used = Instant::now();
            Arc::clone(segment)
        });
        let segment = match known {
            Some(segment) => segment,
            None => match handover::request_segment(descriptor.owner, descriptor.id).await {
                Some(file) => self.cache_mapping(serial, Segment::adopt(file)?),
                None => return Ok(None),
            },
        };
        if descriptor.byte_size > segment.capacity() {
            return Err(descriptor.wrong_size(segment.capacity()));
        }
        if !segment.claim(turn) {
            return Err(tensor_gone());
        }
        let region = Region::new("reference", Memory::Segment(Arc::clone(&segment)));
        Ok(Some(region.into_lease(SegmentClaim { segment, turn }).slice(0..descriptor.byte_size)))
    }

    fn cache_mapping(self: &Arc<Self>, serial: u128, segment: Segment) -> Arc<Segment> {
        let segment = Arc::new(segment);
        let mut mappings = self.mappings.lock();
        // The evicting task ends whenever the cache is empty, so the first mapping starts it again.
        if mappings.is_empty() {
            tokio::spawn(evict_idle_mappings(Arc::downgrade(self)));
        }
        if mappings.len() < MAX_MAPPINGS {
            mappings.insert(serial, (Arc::clone(&segment), Instant::now()));
        }
        segment
    }

    /// Copies a tensor over a gRPC stream, into memory that counts against the budget.
    fn fetch<'a>(
        &'a self,
        descriptor: &'a Descriptor,
        owner: &'a Connection,
    ) -> BoxFuture<'a, Result<Bytes>> {
        Box::pin(async move {
            let byte_size = descriptor.byte_size;
            let limit = self.max_bytes;
            let pages =
                u32::try_from(byte_size.div_ceil(PAGE_BYTES)).ok().filter(|_| byte_size <= limit);
            let pages = pages.ok_or_else(|| {
            Error::invalid(format!("the tensor has {byte_size} bytes, over the limit of {limit}; raise --max-reference-bytes"))
        })?;
            let permit = Arc::clone(&self.budget).try_acquire_many_owned(pages).map_err(|_| {
            Error::unavailable(format!(
                "other tensors take up the limit of {limit} bytes for references; try again later, or raise --max-reference-bytes"
            ))
        })?;
            let mut chunks = owner.fetch(descriptor).await?;
            let mut copy = BufferMut::try_with_capacity(byte_size)?;
            let mut received = 0;
            while let Some(chunk) = await_owner(descriptor, chunks.message()).await? {
                received += chunk.data.len();
                // An owner that sends too much, or empty chunks without end, must not keep us here.
                if received > byte_size || chunk.data.is_empty() {
                    break;
                }
                copy.extend_from_slice(&chunk.data);
            }
            if received != byte_size {
                return Err(descriptor.wrong_size(received));
            }
            Ok(Bytes::from_owner(BudgetedBytes { bytes: copy.freeze(), _permit: permit }))
        })
    }
}

/// Opens a tensor on its owner's GPU through CUDA IPC. Returns `None` if this process cannot use
/// that GPU, or if any step fails, so that the caller falls back on a stream.
fn import_from_gpu<'a>(
    descriptor: &'a Descriptor,
    uuid: u128,
    owner: &'a Connection,
) -> BoxFuture<'a, Option<Lease>> {
    Box::pin(async move {
        let device = spawn_blocking(move || Device::find(uuid)).await.ok()?.ok()?;
        let mut hold = owner.hold(descriptor).await.ok()?;
        let message = await_owner(descriptor, hold.message()).await.ok()??;
        let handle = message.raw_handle[..].try_into().ok()?;
        let byte_size = descriptor.byte_size as u64;
        let import = move || DeviceMemory::import(device, &handle, byte_size);
        let memory = spawn_blocking(import).await.ok()?.ok()?;
        // From here on it is the open `Hold` call, and not the offer, that keeps the memory alive.
        owner.release(descriptor).await.ok()?;
        // The region closes the IPC handle first and then the call, upon which the owner frees the
        // memory. The mutex only makes the stream `Sync`.
        Some(Region::new("reference", Memory::Device(memory)).into_lease(Mutex::new(hold)))
    })
}

/// Unmaps segments that have not been used lately, until none is left or the receiver is dropped.
async fn evict_idle_mappings(receiver: Weak<Receiver>) {
    let evict_and_check_empty = || {
        let Some(receiver) = receiver.upgrade() else { return true };
        let mut mappings = receiver.mappings.lock();
        mappings.retain(|_, (_, last_used)| last_used.elapsed() < SEGMENT_IDLE_TIME);
        mappings.is_empty()
    };
    while !evict_and_check_empty() {
        sleep(SWEEP_INTERVAL).await;
    }
}

/// A fetched copy, which holds its share of the budget until it is dropped.
struct BudgetedBytes {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for BudgetedBytes {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
