//! Holds the tensors that this process has offered by reference, within limits of bytes and time.
//!
//! A tensor goes through three steps. An [`OfferAllocator`] allocates its memory, [`ReferenceOwner::offer`]
//! publishes it once it is written, and the offer ends when a receiver releases the tensor or it
//! expires. Its segment then returns to a pool, so that the next tensor needs no new mapping on
//! either side.

mod allocator;
pub(crate) mod staging;

use std::{
    collections::HashMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use despina_tensor::{Device, Error, Lease, Memory, Region, Result, Segment};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::{JoinSet, spawn_blocking},
};

pub use self::allocator::OfferAllocator;
use self::staging::{HEADER_BYTES, StagingBuffer, StagingPool, StagingTurn};
use crate::{Descriptor, descriptor::Location, dialer, handover, random_id, status::tensor_gone};

/// The limit on allocations and idle segments, each of which may hold a file descriptor and a
/// mapping.
const MAX_TENSORS: usize = 4096;
/// How long the owner and the receiver each keep an unused segment for the next tensor.
pub(crate) const SEGMENT_IDLE_TIME: Duration = Duration::from_secs(3);
/// How often expired offers and idle segments are looked for, while there are any.
pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

/// The limits on what a [`ReferenceOwner`] holds.
#[derive(Clone, Copy)]
pub struct ReferenceLimits {
    /// The budget for all tensors together. When it is full, the oldest offers end early.
    pub bytes: usize,
    /// How long an offer lasts if nobody takes it.
    pub lifetime: Duration,
}

impl ReferenceLimits {
    pub const DEFAULT: Self = Self { bytes: 4 << 30, lifetime: Duration::from_secs(60) };
}

/// The offering side of the data plane, which keeps each tensor until a receiver is done with it.
pub struct ReferenceOwner {
    /// A random id, which names the handover socket and marks this owner's descriptors.
    id: u128,
    limits: ReferenceLimits,
    state: Mutex<OwnerState>,
    staging: StagingPool,
    /// Wakes the task that sweeps, which sleeps while the budget is empty.
    has_work: Arc<Notify>,
    closed: watch::Sender<bool>,
    /// The handover and sweeping tasks, which are aborted when the owner is dropped.
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct OwnerState {
    /// The offers, by their tensors' ids.
    offers: HashMap<u128, Offer>,
    /// The segments that await reuse, each with the time at which it became idle.
    idle: Vec<(Instant, PooledSegment)>,
    /// The capacity of all allocations and idle segments together.
    bytes: usize,
    /// The number of allocations and idle segments.
    count: usize,
}

/// A tensor whose descriptor has been handed out.
struct Offer {
    lease: Lease,
    /// When the offer was made, or when its stream last advanced. Its lifetime counts from here.
    renewed_at: Instant,
    /// Whether a receiver has begun to fetch the tensor as a stream.
    is_streaming: bool,
}

/// A shared-memory segment that holds one tensor after another.
struct PooledSegment {
    /// The allocator that created the segment, which is the only one that may reuse it.
    allocator_id: u128,
    /// A random id, under which a receiver keeps its mapping of the segment.
    serial: u128,
    /// The number of the tensor that the segment holds now.
    turn: u64,
    segment: Arc<Segment>,
}

/// One tensor's share of the budget. It is attached to the tensor's region, so it is dropped with
/// the last lease, which frees the share or returns the segment to the pool.
struct Allocation {
    owner: Weak<ReferenceOwner>,
    capacity: usize,
    /// The tensor's segment, or `None` if the tensor is on a GPU.
    pooled: Option<PooledSegment>,
    /// The tensor's staging buffer, if it is in one.
    staged: Option<StagingTurn>,
    /// Set once [`ReferenceOwner::take`] has taken the tensor back, after which it serves only as an input.
    is_taken_back: AtomicBool,
}

impl ReferenceOwner {
    /// Starts an owner, whose background tasks run on the current tokio runtime.
    pub fn start(limits: ReferenceLimits) -> Arc<Self> {
        Arc::new_cyclic(|owner: &Weak<Self>| {
            let id = random_id();
            let has_work = Arc::<Notify>::default();
            let mut tasks = JoinSet::new();
            // Without the socket, receivers on this host fetch tensors as streams, like any others.
            if let Ok(listener) = handover::listen(id) {
                let owner = owner.clone();
                let find_segment = move |tensor_id| owner.upgrade()?.segment_of(tensor_id);
                tasks.spawn(handover::serve(listener, find_segment));
            }
            let owner = owner.clone();
            let wake_up = Arc::clone(&has_work);
            tasks.spawn(async move {
                loop {
                    wake_up.notified().await;
                    while owner.upgrade().is_some_and(|owner| owner.sweep_all(Instant::now())) {
                        tokio::time::sleep(SWEEP_INTERVAL).await;
                    }
                }
            });
            Self {
                id,
                limits,
                state: Mutex::default(),
                staging: StagingPool::default(),
                has_work,
                closed: Default::default(),
                _tasks: tasks,
            }
        })
    }

    /// Returns memory for a tensor in a staging buffer on `device`, or fails if the GPU has none to
    /// spare. It may block. A receiver of the tensor can read all others that are ever staged.
    pub fn stage(self: &Arc<Self>, byte_size: usize, device: Device) -> Result<Lease> {
        let mut allocation = self.reserve(byte_size)?;
        let turn = self.staging.begin_turn(byte_size, device)?;
        let region = Region::new("reference", Memory::Device(turn.buffer.memory.alias()));
        allocation.staged = Some(turn);
        Ok(region.into_lease(allocation).slice(HEADER_BYTES..HEADER_BYTES + byte_size))
    }

    /// Offers a tensor that [`Self::stage`] or an [`OfferAllocator`] of this owner allocated, once it
    /// has been written. `address` is where receivers reach the owner's gRPC service. Returns `None`
    /// for any other lease.
    pub fn offer(&self, lease: &Lease, address: &str) -> Option<Descriptor> {
        let location = match self.allocation_of(lease)? {
            Allocation { pooled: Some(PooledSegment { serial, turn, segment, .. }), .. } => {
                segment.offer(*turn);
                Location::Segment { serial: *serial, turn: *turn }
            }
            Allocation { staged: Some(StagingTurn { buffer, seal }), .. } => {
                Location::Staged { serial: buffer.serial, seal: *seal }
            }
            _ => lease
                .device()
                .and_then(|device| device.uuid().ok())
                .map_or(Location::Unknown, Location::Device),
        };
        let id = random_id();
        let offer = Offer { lease: lease.clone(), renewed_at: Instant::now(), is_streaming: false };
        self.state.lock().offers.insert(id, offer);
        let (tls_name, address) = dialer::split(address);
        Some(Descriptor {
            address: address.to_owned(),
            tls_name: tls_name.map(str::to_owned),
            byte_size: lease.byte_size(),
            owner: self.id,
            id,
            location,
        })
    }

    /// Returns whether this owner issued the descriptor.
    pub fn issued(&self, descriptor: &Descriptor) -> bool {
        descriptor.owner == self.id
    }

    /// Takes back one of this owner's own offers, as when an output returns as an input.
    pub fn take(&self, descriptor: &Descriptor) -> Result<Lease> {
        let lease = self.offered_lease(descriptor.id)?;
        if let Some(allocation) = self.allocation_of(&lease) {
            // The segment is claimed as a receiver would claim it, so that only one of us wins.
            let pooled = allocation.pooled.as_ref();
            let is_ours = pooled.is_none_or(|pooled| pooled.segment.claim(pooled.turn));
            if !is_ours || allocation.is_taken_back.swap(true, Relaxed) {
                return Err(tensor_gone());
            }
            if let Some(pooled) = pooled {
                pooled.segment.release(pooled.turn);
            }
        }
        self.withdraw(descriptor.id);
        Ok(lease)
    }

    /// Returns whether any tensor still waits for its receiver, or is being streamed to it.
    pub fn has_untaken(&self) -> bool {
        self.state.lock().offers.values().any(|offer| offer.is_offered() || offer.is_streaming)
    }

    /// Returns whether there is an offer with this tensor id.
    pub fn knows(&self, id: u128) -> bool {
        self.state.lock().offers.contains_key(&id)
    }

    /// Returns the number of offers that have not been released, and the bytes of the budget that
    /// are in use.
    pub fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        let outstanding = state.offers.values().filter(|offer| offer.is_outstanding()).count();
        (outstanding, state.bytes)
    }

    /// Ends the `Hold` calls, which would otherwise keep their connections open during a shutdown.
    pub fn close(&self) {
        self.closed.send_replace(true);
    }

    /// Returns a future that finishes once the owner is closed or dropped.
    pub(crate) fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut closed = self.closed.subscribe();
        async move { _ = closed.wait_for(|closed| *closed).await }
    }

    /// Returns the memory of a tensor that can still be taken. The offer itself stays as it is.
    pub(crate) fn offered_lease(&self, id: u128) -> Result<Lease> {
        let state = self.state.lock();
        let offer = state.offers.get(&id).filter(|offer| offer.is_offered());
        offer.map(|offer| offer.lease.clone()).ok_or_else(tensor_gone)
    }

    /// Reserves an offer for one stream, so that nobody else can take it, and returns the tensor's
    /// size in bytes.
    pub(crate) fn begin_stream(&self, id: u128) -> Result<usize> {
        let mut state = self.state.lock();
        let offer = state.offers.get_mut(&id).filter(|offer| offer.is_offered());
        let offer = offer.ok_or_else(tensor_gone)?;
        if let Some(pooled) = offer.pooled() {
            // Claiming and releasing the segment keeps a receiver from taking it by mapping too.
            if !pooled.segment.claim(pooled.turn) {
                return Err(tensor_gone());
            }
            pooled.segment.release(pooled.turn);
        }
        offer.is_streaming = true;
        Ok(offer.lease.byte_size())
    }

    /// Returns a streamed tensor's memory for its next chunk, and renews the offer, so that a
    /// stream that advances does not expire.
    pub(crate) fn continue_stream(&self, id: u128) -> Result<Lease> {
        let mut state = self.state.lock();
        let offer = state.offers.get_mut(&id).ok_or_else(tensor_gone)?;
        offer.renewed_at = Instant::now();
        Ok(offer.lease.clone())
    }

    /// Ends an offer, if it has not ended yet.
    pub(crate) fn withdraw(&self, id: u128) {
        // Every offer must be dropped after the lock is released, since dropping its allocation
        // takes the lock.
        let offer = self.state.lock().offers.remove(&id);
        drop(offer);
    }

    pub(crate) fn segment_of(&self, id: u128) -> Option<Arc<Segment>> {
        let state = self.state.lock();
        let pooled = state.offers.get(&id)?.pooled()?;
        Some(Arc::clone(&pooled.segment))
    }

    pub(crate) fn staging_buffer_of(&self, lease: &Lease) -> Option<Arc<StagingBuffer>> {
        let turn = self.allocation_of(lease)?.staged.as_ref()?;
        Some(Arc::clone(&turn.buffer))
    }

    /// Returns the allocation behind a lease, if one of this owner's allocators made it.
    fn allocation_of<'a>(&self, lease: &'a Lease) -> Option<&'a Allocation> {
        lease
            .attachment::<Allocation>()
            .filter(|allocation| std::ptr::eq(allocation.owner.as_ptr(), self))
    }

    /// Sweeps, and frees the stale staging buffers too. Returns whether anything is still held.
    fn sweep_all(&self, now: Instant) -> bool {
        let is_busy = self.sweep(now);
        let stale = self.staging.remove_stale(now);
        if !stale.is_empty() {
            spawn_blocking(move || drop(stale));
        }
        is_busy || !self.staging.is_empty()
    }

    /// Ends the offers that were released or have expired, and frees the segments that have been
    /// idle for too long. Returns whether the budget still holds anything.
    fn sweep(&self, now: Instant) -> bool {
        let mut state = self.state.lock();
        let has_ended = |offer: &Offer| {
            !offer.is_outstanding() || now - offer.renewed_at > self.limits.lifetime
        };
        let ended: Vec<_> = state.offers.extract_if(|_, offer| has_ended(offer)).collect();
        let stale: Vec<_> =
            state.idle.extract_if(.., |(since, _)| now - *since > SEGMENT_IDLE_TIME).collect();
        for (_, pooled) in &stale {
            state.release_budget(pooled.segment.capacity());
        }
        let is_busy = state.count > 0;
        // As in `withdraw`, the offers are dropped only after the lock is released.
        drop(state);
        drop(ended);
        is_busy
    }

    /// Takes `capacity` bytes from the budget. To make room, this first frees idle segments, and
    /// then ends the oldest offers, but only if ending all of them would make enough.
    fn reserve(self: &Arc<Self>, capacity: usize) -> Result<Allocation> {
        let budget = self.limits.bytes;
        loop {
            let mut state = self.state.lock();
            if state.bytes + capacity <= budget && state.count < MAX_TENSORS {
                state.bytes += capacity;
                state.count += 1;
                self.has_work.notify_one();
                return Ok(Allocation {
                    owner: Arc::downgrade(self),
                    capacity,
                    pooled: None,
                    staged: None,
                    is_taken_back: false.into(),
                });
            } else if let Some((_, pooled)) = state.idle.pop() {
                state.release_budget(pooled.segment.capacity());
                drop(state);
            } else if let Some((&oldest, _)) =
                state.offers.iter().min_by_key(|(_, offer)| offer.renewed_at)
                && state.bytes + capacity
                    <= budget + state.offers.values().map(Offer::capacity).sum::<usize>()
            {
                drop(state);
                self.withdraw(oldest);
            } else {
                return Err(Error::unavailable(format!(
                    "tensors that are in use take up the limit for references, of {budget} bytes or {MAX_TENSORS} tensors; try again later, or raise --max-reference-bytes"
                )));
            }
        }
    }
}

impl OwnerState {
    /// Removes one allocation or idle segment of this capacity from the totals.
    fn release_budget(&mut self, capacity: usize) {
        self.bytes -= capacity;
        self.count -= 1;
    }
}

impl Offer {
    fn pooled(&self) -> Option<&PooledSegment> {
        self.lease.attachment::<Allocation>()?.pooled.as_ref()
    }

    /// Returns whether the tensor can still be taken.
    fn is_offered(&self) -> bool {
        !self.is_streaming
            && self.pooled().is_none_or(|pooled| pooled.segment.is_offered(pooled.turn))
    }

    /// Returns whether the tensor is on offer or in use, as opposed to released by its receiver.
    fn is_outstanding(&self) -> bool {
        self.is_streaming
            || self.pooled().is_none_or(|pooled| pooled.segment.is_outstanding(pooled.turn))
    }

    fn capacity(&self) -> usize {
        self.lease.attachment::<Allocation>().map_or(0, |allocation| allocation.capacity)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A segment that a receiver still reads must never be written again. It leaves the pool,
        // and lives on only through the receiver's mapping.
        let reusable = self.pooled.take().filter(|pooled| pooled.segment.withdraw());
        let Some(owner) = self.owner.upgrade() else { return };
        let mut state = owner.state.lock();
        match reusable {
            Some(pooled) => state.idle.push((Instant::now(), pooled)),
            None => state.release_budget(self.capacity),
        }
    }
}
