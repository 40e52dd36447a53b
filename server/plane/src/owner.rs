//! The tensors that this process has offered, under a budget of bytes and of time.

use std::{
    collections::HashMap,
    fmt,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use despina_tensor::{Device, DeviceMemory, Error, Lease, Memory, Outbox, Region, Result, Segment};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
};

use crate::{Descriptor, descriptor::Home, handover, random_id};

/// Each may hold a descriptor and a mapping.
const MAX_TENSORS: usize = 4096;
/// How long an unused segment is kept, on either side, for the next tensor.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(3);
pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct Limits {
    /// Of all tensors together. Beyond it, the oldest offers end early.
    pub bytes: usize,
    pub lifetime: Duration,
}

impl Limits {
    pub const DEFAULT: Self = Self { bytes: 4 << 30, lifetime: Duration::from_secs(60) };
}

pub struct Owner {
    pub(crate) name: u128,
    limits: Limits,
    state: Mutex<State>,
    has_work: Arc<Notify>,
    closed: watch::Sender<bool>,
    /// Ended when the owner goes.
    _tasks: JoinSet<()>,
}

#[derive(Default)]
struct State {
    offers: HashMap<u128, Offer>,
    idle: Vec<(Instant, Pooled)>,
    /// Of every slot and idle segment.
    bytes: usize,
    count: usize,
}

struct Offer {
    lease: Lease,
    /// Or when its stream last moved.
    made: Instant,
    is_streaming: bool,
}

/// Whoever has mapped a segment can read whatever it holds later. So it serves one outlet alone.
struct Pooled {
    outlet: u128,
    serial: u128,
    turn: u64,
    segment: Arc<Segment>,
}

/// Keeps a tensor's memory in the budget, and gives a segment back to the pool.
struct Slot {
    owner: Weak<Owner>,
    capacity: usize,
    pooled: Option<Pooled>,
    /// Set when it has come back to us, after which it is only an input.
    is_taken: AtomicBool,
}

/// One receiver's way to be offered tensors.
#[derive(Clone)]
pub struct Outlet {
    pub owner: Arc<Owner>,
    /// From [`random_id`].
    pub id: u128,
    /// Smaller tensors are sent as usual.
    pub threshold: usize,
}

impl Owner {
    /// Needs a tokio runtime, which it goes on using.
    pub fn start(limits: Limits) -> Arc<Self> {
        Arc::new_cyclic(|owner: &Weak<Self>| {
            let (name, has_work, mut tasks) =
                (random_id(), Arc::<Notify>::default(), JoinSet::new());
            // Without it, receivers on this host fetch as any other would.
            if let Ok(listener) = handover::listen(name) {
                tasks.spawn(handover::serve(listener, owner.clone()));
            }
            let (owner, woken) = (owner.clone(), Arc::clone(&has_work));
            tasks.spawn(async move {
                loop {
                    woken.notified().await;
                    while owner.upgrade().is_some_and(|owner| owner.sweep(Instant::now())) {
                        tokio::time::sleep(SWEEP_INTERVAL).await;
                    }
                }
            });
            Self {
                name,
                limits,
                state: Mutex::default(),
                has_work,
                closed: Default::default(),
                _tasks: tasks,
            }
        })
    }

    /// Offers what an [`Outlet`] allocated, once it has been written. `None` for any other lease.
    pub fn offer(&self, lease: &Lease, address: &str) -> Option<Descriptor> {
        let home = match &self.slot(lease)?.pooled {
            Some(Pooled { serial, turn, segment, .. }) => {
                segment.offer(*turn);
                Home::Segment { serial: *serial, turn: *turn }
            }
            None => lease
                .device()
                .and_then(|device| device.uuid().ok())
                .map_or(Home::Unknown, Home::Device),
        };
        let id = random_id();
        self.state
            .lock()
            .offers
            .insert(id, Offer { lease: lease.clone(), made: Instant::now(), is_streaming: false });
        let (tls_name, address) = crate::dialer::split(address);
        Some(Descriptor {
            address: address.to_owned(),
            tls_name: tls_name.map(str::to_owned),
            byte_size: lease.byte_size(),
            owner: self.name,
            id,
            home,
        })
    }

    pub fn made(&self, descriptor: &Descriptor) -> bool {
        descriptor.owner == self.name
    }

    /// Takes back one of our own offers, as when an output returns as an input.
    pub fn take(&self, descriptor: &Descriptor) -> Result<Lease> {
        let lease = self.claim(descriptor.id)?;
        if let Some(slot) = self.slot(&lease) {
            // As a receiver that maps it would, so that only one of us gets it.
            let is_ours = slot.pooled.as_ref().is_none_or(|it| it.segment.claim(it.turn));
            if !is_ours || slot.is_taken.swap(true, Relaxed) {
                return Err(crate::gone());
            }
            slot.pooled.iter().for_each(|it| it.segment.release(it.turn));
        }
        self.withdraw(descriptor.id);
        Ok(lease)
    }

    /// Whether a receiver has yet to take a tensor.
    pub fn has_untaken(&self) -> bool {
        self.state.lock().offers.values().any(|offer| offer.is_offered() || offer.is_streaming)
    }

    /// Whether the id is that of an offer.
    pub fn knows(&self, id: u128) -> bool {
        self.state.lock().offers.contains_key(&id)
    }

    /// The offers that have not been released, and the bytes of all memory in the budget.
    pub fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.offers.values().filter(|offer| offer.is_out()).count(), state.bytes)
    }

    /// Ends the calls that hold tensors, which would otherwise keep their connections open.
    pub fn close(&self) {
        self.closed.send_replace(true);
    }

    pub(crate) fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut closed = self.closed.subscribe();
        async move { _ = closed.wait_for(|closed| *closed).await }
    }

    /// An offer's memory, for a route other than mapping it.
    pub(crate) fn claim(&self, id: u128) -> Result<Lease> {
        let state = self.state.lock();
        let offer = state.offers.get(&id).filter(|offer| offer.is_offered());
        offer.map(|offer| offer.lease.clone()).ok_or_else(crate::gone)
    }

    /// Gives an offer to one stream, and to nobody else. Gives its size.
    pub(crate) fn begin_stream(&self, id: u128) -> Result<usize> {
        let mut state = self.state.lock();
        let offer = state.offers.get_mut(&id).filter(|offer| offer.is_offered());
        let offer = offer.filter(|it| it.pooled().is_none_or(|it| it.segment.claim(it.turn)));
        let offer = offer.ok_or_else(crate::gone)?;
        offer.pooled().iter().for_each(|it| it.segment.release(it.turn));
        offer.is_streaming = true;
        Ok(offer.lease.byte_size())
    }

    /// A stream that moves does not expire.
    pub(crate) fn continue_stream(&self, id: u128) -> Result<Lease> {
        let mut state = self.state.lock();
        let offer = state.offers.get_mut(&id).ok_or_else(crate::gone)?;
        offer.made = Instant::now();
        Ok(offer.lease.clone())
    }

    pub(crate) fn withdraw(&self, id: u128) {
        // Dropped after the lock, as is every offer, because its slot takes the lock.
        let offer = self.state.lock().offers.remove(&id);
        drop(offer);
    }

    pub(crate) fn segment_of(&self, id: u128) -> Option<Arc<Segment>> {
        Some(Arc::clone(&self.state.lock().offers.get(&id)?.pooled()?.segment))
    }

    fn slot<'a>(&self, lease: &'a Lease) -> Option<&'a Slot> {
        lease.keeper::<Slot>().filter(|slot| std::ptr::eq(slot.owner.as_ptr(), self))
    }

    /// Ends what has been released or has expired. Gives whether anything is left.
    fn sweep(&self, now: Instant) -> bool {
        let mut state = self.state.lock();
        let has_ended = |offer: &Offer| !offer.is_out() || now - offer.made > self.limits.lifetime;
        let ended: Vec<_> = state.offers.extract_if(|_, offer| has_ended(offer)).collect();
        let stale: Vec<_> =
            state.idle.extract_if(.., |(since, _)| now - *since > IDLE_TIME).collect();
        stale.iter().for_each(|(_, pooled)| state.forget(pooled.segment.capacity()));
        let is_busy = state.count > 0;
        drop(state);
        drop(ended);
        is_busy
    }

    /// Counts `capacity` into the budget, at the cost of idle segments and then, if that makes
    /// enough room, of the oldest offers.
    fn reserve(self: &Arc<Self>, capacity: usize) -> Result<Slot> {
        let Limits { bytes: budget, .. } = self.limits;
        loop {
            let mut state = self.state.lock();
            if state.bytes + capacity <= budget && state.count < MAX_TENSORS {
                (state.bytes, state.count) = (state.bytes + capacity, state.count + 1);
                self.has_work.notify_one();
                return Ok(Slot {
                    owner: Arc::downgrade(self),
                    capacity,
                    pooled: None,
                    is_taken: false.into(),
                });
            } else if let Some((_, pooled)) = state.idle.pop() {
                state.forget(pooled.segment.capacity());
                drop(state);
            } else if let Some((&oldest, _)) =
                state.offers.iter().min_by_key(|(_, offer)| offer.made)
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

impl State {
    fn forget(&mut self, capacity: usize) {
        (self.bytes, self.count) = (self.bytes - capacity, self.count - 1);
    }
}

impl Offer {
    fn pooled(&self) -> Option<&Pooled> {
        self.lease.keeper::<Slot>()?.pooled.as_ref()
    }

    fn is_offered(&self) -> bool {
        !self.is_streaming
            && self.pooled().is_none_or(|pooled| pooled.segment.is_offered(pooled.turn))
    }

    fn is_out(&self) -> bool {
        self.is_streaming || self.pooled().is_none_or(|pooled| pooled.segment.is_out(pooled.turn))
    }

    fn capacity(&self) -> usize {
        self.lease.keeper::<Slot>().map_or(0, |slot| slot.capacity)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // A segment that a receiver still reads becomes the receiver's own.
        let reusable = self.pooled.take().filter(|pooled| pooled.segment.withdraw());
        let Some(owner) = self.owner.upgrade() else { return };
        let mut state = owner.state.lock();
        match reusable {
            Some(pooled) => state.idle.push((Instant::now(), pooled)),
            None => state.forget(self.capacity),
        }
    }
}

impl Outlet {
    /// The latest that fits, since that is the likeliest to be in a cache.
    fn recycle(&self, byte_size: usize) -> Option<Slot> {
        let fits = |pooled: &Pooled| {
            pooled.outlet == self.id
                && (byte_size..=2 * byte_size).contains(&pooled.segment.capacity())
        };
        let mut state = self.owner.state.lock();
        let at = state.idle.iter().rposition(|(_, pooled)| fits(pooled))?;
        let pooled = state.idle.remove(at).1;
        let (owner, capacity) = (Arc::downgrade(&self.owner), pooled.segment.capacity());
        Some(Slot {
            owner,
            capacity,
            pooled: Some(Pooled { turn: random_turn(), ..pooled }),
            is_taken: false.into(),
        })
    }
}

impl Outbox for Outlet {
    fn allocate(&self, byte_size: usize, device: Option<Device>) -> Result<Option<Lease>> {
        let budget = self.owner.limits.bytes;
        let capacity =
            if device.is_some() { DeviceMemory::footprint(byte_size) } else { byte_size };
        if byte_size < self.threshold.max(1) {
            return Ok(None);
        } else if capacity > budget {
            return Err(Error::invalid(format!(
                "it takes {capacity} bytes, over the limit of {budget} for references; raise --max-reference-bytes"
            )));
        }
        self.owner.sweep(Instant::now());
        let recycled = if device.is_none() { self.recycle(byte_size) } else { None };
        let mut slot = recycled.map_or_else(|| self.owner.reserve(capacity), Ok)?;
        let memory = match (device, &slot.pooled) {
            (Some(device), _) => Memory::Device(DeviceMemory::allocate(device, byte_size)?),
            (None, Some(pooled)) => Memory::Segment(Arc::clone(&pooled.segment)),
            (None, None) => {
                let segment = Arc::new(Segment::create(byte_size)?);
                slot.pooled = Some(Pooled {
                    outlet: self.id,
                    serial: random_id(),
                    turn: random_turn(),
                    segment: Arc::clone(&segment),
                });
                Memory::Segment(segment)
            }
        };
        Ok(Some(Region::new("reference", memory).kept_by(slot).slice(0..byte_size)))
    }

    fn holds(&self, lease: &Lease) -> bool {
        self.owner.slot(lease).is_some_and(|slot| !slot.is_taken.load(Relaxed))
    }
}

/// A receiver that has the segment mapped needs nothing else to take a tensor.
fn random_turn() -> u64 {
    (random_id() as u64 >> 2).max(1)
}

impl fmt::Debug for Outlet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outlet from {} bytes", self.threshold)
    }
}
