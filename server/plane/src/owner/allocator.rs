//! Allocates the memory of tensors that are to be offered to one receiver.

use std::{
    fmt,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use despina_tensor::{
    Device, DeviceMemory, Error, Lease, Memory, OutputAllocator, Region, Result, Segment,
};

use super::{Allocation, PooledSegment, ReferenceOwner};
use crate::random_id;

/// Allocates tensors from a [`ReferenceOwner`]'s budget for one receiver, such as one gRPC connection.
///
/// A receiver that has mapped a segment can read whatever the segment holds later. A segment is
/// therefore reused only by allocators with the id of the one that created it.
#[derive(Clone)]
pub struct OfferAllocator {
    pub owner: Arc<ReferenceOwner>,
    /// Identifies the receiver. It comes from [`random_id`].
    pub id: u128,
    /// The size in bytes from which a tensor goes by reference. Smaller ones go in the message.
    pub threshold: usize,
}

impl OfferAllocator {
    /// Takes an idle segment of this allocator that holds `byte_size` bytes and at most twice that.
    /// The most recently used one is preferred, since it is the likeliest to be in a CPU cache.
    fn reuse_segment(&self, byte_size: usize) -> Option<Allocation> {
        let fits = |pooled: &PooledSegment| {
            pooled.allocator_id == self.id
                && (byte_size..=2 * byte_size).contains(&pooled.segment.capacity())
        };
        let mut state = self.owner.state.lock();
        let index = state.idle.iter().rposition(|(_, pooled)| fits(pooled))?;
        let (_, pooled) = state.idle.remove(index);
        Some(Allocation {
            owner: Arc::downgrade(&self.owner),
            capacity: pooled.segment.capacity(),
            pooled: Some(PooledSegment { turn: random_turn(), ..pooled }),
            staged: None,
            is_taken_back: false.into(),
        })
    }
}

impl OutputAllocator for OfferAllocator {
    fn allocate(&self, byte_size: usize, device: Option<Device>) -> Result<Option<Lease>> {
        if byte_size < self.threshold.max(1) {
            return Ok(None);
        }
        let budget = self.owner.limits.bytes;
        let capacity =
            if device.is_some() { DeviceMemory::footprint(byte_size) } else { byte_size };
        if capacity > budget {
            return Err(Error::invalid(format!(
                "it takes {capacity} bytes, over the limit of {budget} for references; raise --max-reference-bytes"
            )));
        }
        // A sweep first returns the segments that receivers have released to the pool.
        self.owner.sweep(Instant::now());
        let reused = if device.is_none() { self.reuse_segment(byte_size) } else { None };
        let mut allocation = match reused {
            Some(allocation) => allocation,
            None => self.owner.reserve(capacity)?,
        };
        let memory = match (device, &allocation.pooled) {
            (Some(device), _) => Memory::Device(DeviceMemory::allocate(device, byte_size)?),
            (None, Some(pooled)) => Memory::Segment(Arc::clone(&pooled.segment)),
            (None, None) => {
                let segment = Arc::new(Segment::create(byte_size)?);
                allocation.pooled = Some(PooledSegment {
                    allocator_id: self.id,
                    serial: random_id(),
                    turn: random_turn(),
                    segment: Arc::clone(&segment),
                });
                Memory::Segment(segment)
            }
        };
        Ok(Some(Region::new("reference", memory).into_lease(allocation).slice(0..byte_size)))
    }

    fn holds(&self, lease: &Lease) -> bool {
        let allocation = self.owner.allocation_of(lease);
        allocation.is_some_and(|allocation| !allocation.is_taken_back.load(Relaxed))
    }
}

/// Returns a nonzero number of 62 bits for a segment's next tensor. It is random, because a
/// receiver that has the segment mapped needs nothing but this number to take the tensor.
fn random_turn() -> u64 {
    (random_id() as u64 >> 2).max(1)
}

impl fmt::Debug for OfferAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Outlet from {} bytes", self.threshold)
    }
}
