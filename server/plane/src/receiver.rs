//! Takes tensors that another process has offered. It keeps mappings and connections for the next.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use despina_proto::plane::{TensorId, data_plane_client::DataPlaneClient};
use despina_tensor::{
    Buffer, BufferMut, Device, DeviceMemory, Error, ErrorKind, Lease, Memory, Region, Result,
    Segment,
};
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tonic::{
    Code, Request, Status,
    transport::{Channel, Endpoint},
};

use crate::{
    Descriptor, Dialer, ID_HEADER,
    descriptor::Home,
    dialer, handover,
    owner::{IDLE_TIME, SWEEP_INTERVAL},
};

const MAX_MAPPINGS: usize = 256;
const MAX_CONNECTIONS: usize = 256;
/// The longest silence from an owner.
const PATIENCE: Duration = Duration::from_secs(30);
/// The unit of the budget.
const PAGE_BYTES: usize = 4096;

/// How a tensor came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route {
    /// The owner's own memory, mapped into this process.
    Mapping,
    /// The owner's own memory on a GPU.
    CudaIpc,
    /// A copy, over gRPC.
    Stream,
}

pub struct Receiver {
    /// By serial, with when each was last used.
    mappings: Mutex<HashMap<u128, (Arc<Segment>, Instant)>>,
    connections: Mutex<HashMap<String, Connection>>,
    budget: Arc<Semaphore>,
    max_bytes: usize,
    pub dialer: Dialer,
}

/// To one owner.
#[derive(Clone)]
pub struct Connection(pub Channel);

/// Tells the owner that its segment may be written again.
struct Claim(Arc<Segment>, u64);

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.release(self.1);
    }
}

impl Receiver {
    /// `max_bytes` bounds the copies that are alive at once.
    pub fn new(max_bytes: usize, dialer: Dialer) -> Arc<Self> {
        let budget =
            Arc::new(Semaphore::new(max_bytes.div_ceil(PAGE_BYTES).min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            mappings: Mutex::default(),
            connections: Mutex::default(),
            budget,
            max_bytes,
            dialer,
        })
    }

    /// A connection to a descriptor's address, which is made when it is first used and then kept.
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

    /// Dropping the buffer releases the tensor. With `may_share` off, it is always a copy.
    pub async fn take(
        self: &Arc<Self>,
        descriptor: &Descriptor,
        owner: &Connection,
        may_share: bool,
    ) -> Result<(Buffer, Route)> {
        let shared = match descriptor.home {
            Home::Segment { serial, turn } if may_share => {
                self.map(descriptor, serial, turn).await?.map(|lease| (lease, Route::Mapping))
            }
            Home::Device(uuid) if may_share => {
                import(descriptor, uuid, owner).await.map(|lease| (lease, Route::CudaIpc))
            }
            _ => None,
        };
        match shared {
            Some((lease, route)) => Ok((Buffer::Shared(lease), route)),
            None => Ok((self.fetch(descriptor, owner).await?.into(), Route::Stream)),
        }
    }

    /// Lets a tensor go without taking it.
    pub async fn release(&self, descriptor: &Descriptor, owner: &Connection) {
        // If the owner cannot be told, the tensor expires.
        let _ = owner.answer(descriptor, owner.client().release(call(descriptor))).await;
    }

    async fn map(
        self: &Arc<Self>,
        descriptor: &Descriptor,
        serial: u128,
        turn: u64,
    ) -> Result<Option<Lease>> {
        let known = self.mappings.lock().get_mut(&serial).map(|(segment, used)| {
            *used = Instant::now();
            Arc::clone(segment)
        });
        let segment = match known {
            Some(segment) => segment,
            None => match handover::ask(descriptor.owner, descriptor.id).await {
                Some(file) => self.remember(serial, Segment::adopt(file)?),
                None => return Ok(None),
            },
        };
        if descriptor.byte_size > segment.capacity() {
            return Err(wrong_size(descriptor, segment.capacity()));
        } else if !segment.claim(turn) {
            return Err(crate::gone());
        }
        let region = Region::new("reference", Memory::Segment(Arc::clone(&segment)));
        Ok(Some(region.kept_by(Claim(segment, turn)).slice(0..descriptor.byte_size)))
    }

    fn remember(self: &Arc<Self>, serial: u128, segment: Segment) -> Arc<Segment> {
        let (segment, mut mappings) = (Arc::new(segment), self.mappings.lock());
        if mappings.is_empty() {
            tokio::spawn(forget_idle(Arc::downgrade(self)));
        }
        if mappings.len() < MAX_MAPPINGS {
            mappings.insert(serial, (Arc::clone(&segment), Instant::now()));
        }
        segment
    }

    async fn fetch(&self, descriptor: &Descriptor, owner: &Connection) -> Result<Bytes> {
        let (byte_size, limit) = (descriptor.byte_size, self.max_bytes);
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
        let mut chunks =
            owner.answer(descriptor, owner.client().fetch(call(descriptor))).await?.into_inner();
        let (mut whole, mut received) = (BufferMut::try_with_capacity(byte_size)?, 0);
        while let Some(chunk) = owner.answer(descriptor, chunks.message()).await? {
            received += chunk.data.len();
            if received > byte_size || chunk.data.is_empty() {
                break;
            }
            whole.extend_from_slice(&chunk.data);
        }
        if received != byte_size {
            return Err(wrong_size(descriptor, received));
        }
        Ok(Bytes::from_owner(Counted { bytes: whole.freeze(), _permit: permit }))
    }
}

/// `None` if we cannot use the owner's GPU.
async fn import(descriptor: &Descriptor, uuid: u128, owner: &Connection) -> Option<Lease> {
    let device = spawn_blocking(move || Device::find(uuid)).await.ok()?.ok()?;
    let mut hold =
        owner.answer(descriptor, owner.client().hold(call(descriptor))).await.ok()?.into_inner();
    let handle =
        owner.answer(descriptor, hold.message()).await.ok()??.raw_handle[..].try_into().ok()?;
    let byte_size = descriptor.byte_size as u64;
    let memory = spawn_blocking(move || DeviceMemory::import(device, &handle, byte_size))
        .await
        .ok()?
        .ok()?;
    owner.answer(descriptor, owner.client().release(call(descriptor))).await.ok()?;
    // The handle is closed first, and then the call, at which the owner frees the memory.
    Some(Region::new("reference", Memory::Device(memory)).kept_by(Mutex::new(hold)))
}

async fn forget_idle(receiver: Weak<Receiver>) {
    let is_done = || {
        let Some(receiver) = receiver.upgrade() else { return true };
        let mut mappings = receiver.mappings.lock();
        mappings.retain(|_, (_, used)| used.elapsed() < IDLE_TIME);
        mappings.is_empty()
    };
    while !is_done() {
        sleep(SWEEP_INTERVAL).await;
    }
}

impl Connection {
    /// With windows that keep a fast link full.
    pub fn tune(endpoint: Endpoint) -> Endpoint {
        endpoint
            .connect_timeout(Duration::from_secs(10))
            .tcp_keepalive(Some(Duration::from_secs(60)))
            // This ends the calls to a frozen server. gRPC's own hang up on pings under 5 minutes apart.
            .http2_keep_alive_interval(Duration::from_secs(310))
            .keep_alive_timeout(Duration::from_secs(50))
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(1 << 30)
            .max_frame_size(256 << 10)
    }

    /// With windows by which 8,000 streams that are not read leave room for the others.
    pub fn tune_for_slow_readers(endpoint: Endpoint) -> Endpoint {
        endpoint
            .initial_stream_window_size(256 << 10)
            .initial_connection_window_size(i32::MAX as u32)
    }

    fn client(&self) -> DataPlaneClient<Channel> {
        DataPlaneClient::new(self.0.clone())
    }

    async fn answer<T>(
        &self,
        descriptor: &Descriptor,
        call: impl Future<Output = Result<T, Status>>,
    ) -> Result<T> {
        let address = &descriptor.address;
        match timeout(PATIENCE, call).await {
            Ok(Ok(answer)) => Ok(answer),
            // An id that is on offer is its own key.
            Ok(Err(status)) if matches!(status.code(), Code::NotFound | Code::Unauthenticated) => {
                Err(crate::gone())
            }
            Ok(Err(status)) => {
                let kind = crate::kind_of(status.code()).unwrap_or(ErrorKind::Unavailable);
                Err(Error::new(
                    kind,
                    format!("cannot take the tensor from {address}: {}", status.message()),
                ))
            }
            Err(_) => Err(Error::unavailable(format!(
                "the tensor's owner at {address} was silent for {PATIENCE:?}"
            ))),
        }
    }
}

fn call(descriptor: &Descriptor) -> Request<TensorId> {
    let mut request = Request::new(TensorId { id: descriptor.id.to_be_bytes().to_vec().into() });
    let id = format!("{:x}", descriptor.id).parse().expect("hex digits are ASCII");
    request.metadata_mut().insert(ID_HEADER, id);
    request
}

fn wrong_size(descriptor: &Descriptor, found: usize) -> Error {
    Error::invalid(format!(
        "the reference claims {} bytes, but its owner has {found}",
        descriptor.byte_size
    ))
}

struct Counted {
    bytes: Bytes,
    _permit: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
