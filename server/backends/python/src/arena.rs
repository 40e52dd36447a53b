//! The shared memory through which large tensors pass between the server and one worker process.
//!
//! The server allocates in the first half and the worker in the second. Each side tells the other,
//! in its next frame, which of the other's blocks it has released. The memory is a memfd with no
//! name, so it cannot outlive the two processes, and only the pages in use take room.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use despina_tensor::{Buffer, Error, Lease, Memory, Region, Result, Segment};
use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags};

use crate::free_list::FreeList;

/// The size of each side's half.
const HALF_BYTES: usize = 8 << 30;
pub const CAPACITY: usize = 2 * HALF_BYTES;
/// This many bytes at the start of each half keep their pages between tensors. Pages beyond them
/// go back to the system when their block is freed.
const RESIDENT_BYTES: usize = 128 << 20;
const PAGE_BYTES: usize = 4096;

/// The server's side of the shared memory.
pub struct Arena {
    pool: Arc<ArenaPool>,
    /// The server's blocks that the worker still uses, by their offsets.
    lent: Mutex<BTreeMap<usize, Lease>>,
}

/// The part of an arena that its blocks refer to, since a tensor may outlive its worker.
struct ArenaPool {
    segment: Arc<Segment>,
    /// The free ranges in the server's half.
    free_list: Mutex<FreeList>,
    /// The worker's blocks that the server has released, until the worker has been told.
    released: Mutex<Vec<usize>>,
}

/// Frees a block in either half, once no tensor refers to the block.
struct ArenaBlock {
    pool: Arc<ArenaPool>,
    offset: usize,
    byte_size: usize,
}

impl Arena {
    pub fn new() -> Result<Self> {
        let pool = ArenaPool {
            segment: Arc::new(Segment::create(CAPACITY)?),
            free_list: Mutex::new(FreeList::new(HALF_BYTES)),
            released: Mutex::default(),
        };
        Ok(Self { pool: Arc::new(pool), lent: Mutex::default() })
    }

    /// Copies a buffer into a new block, and returns the block's offset. The worker may use the
    /// block until [`Self::reclaim`].
    pub fn lend(&self, buffer: &Buffer) -> Result<usize> {
        let offset = self.pool.free_list.lock().allocate(buffer.len().next_multiple_of(PAGE_BYTES));
        let offset = offset.ok_or_else(|| {
            Error::unavailable(format!(
                "a tensor of {} bytes does not fit in the {HALF_BYTES} that an instance may hold; have the model keep copies, not inputs",
                buffer.len()
            ))
        })?;
        let lease = self.lease_block(offset, buffer.len());
        lease.write(buffer)?;
        self.lent.lock().insert(offset, lease);
        Ok(offset)
    }

    /// Takes back blocks that the worker has released. Each is freed once no output lies in it.
    pub fn reclaim(&self, offsets: &[usize]) {
        for offset in offsets {
            // The lease is dropped after the lock has been released.
            let _lease = self.lent.lock().remove(offset);
        }
    }

    /// Returns a lease on a tensor from the worker. That is either a block of the worker's own, or
    /// a part of a block that it was lent. Returns `None` for any other range.
    pub fn receive(&self, offset: usize, byte_size: usize) -> Option<Lease> {
        let end = offset.checked_add(byte_size).filter(|&end| end <= CAPACITY)?;
        if offset >= HALF_BYTES {
            return Some(self.lease_block(offset, byte_size));
        }
        let lent = self.lent.lock();
        let (start, lease) = lent.range(..=offset).next_back()?;
        (end - start <= lease.byte_size()).then(|| lease.slice(offset - start..end - start))
    }

    /// Returns the worker's blocks that have been released since the last call, for the next frame.
    pub fn take_released(&self) -> Vec<usize> {
        std::mem::take(&mut self.pool.released.lock())
    }

    fn lease_block(&self, offset: usize, byte_size: usize) -> Lease {
        let region = Region::new("python", Memory::Segment(Arc::clone(&self.pool.segment)));
        let block = ArenaBlock { pool: Arc::clone(&self.pool), offset, byte_size };
        region.into_lease(block).slice(offset..offset + byte_size)
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pool.segment.as_fd()
    }
}

impl Drop for ArenaBlock {
    fn drop(&mut self) {
        let block_bytes = self.byte_size.next_multiple_of(PAGE_BYTES);
        let end = self.offset + block_bytes;
        let half_start = self.offset / HALF_BYTES * HALF_BYTES;
        let hole_start = self.offset.max(half_start + RESIDENT_BYTES);
        if end > hole_start {
            let _ = fs::fallocate(
                &*self.pool.segment,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                (Segment::DATA_OFFSET + hole_start) as u64,
                (end - hole_start) as u64,
            );
        }
        if self.offset < HALF_BYTES {
            self.pool.free_list.lock().free(self.offset, block_bytes);
        } else {
            self.pool.released.lock().push(self.offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    // Exceeds the limit "An instance's tensors in each direction".
    #[test]
    fn an_input_that_does_not_fit_is_refused_until_another_is_reclaimed() {
        let arena = Arena::new().unwrap();
        arena.pool.free_list.lock().allocate(HALF_BYTES - PAGE_BYTES).unwrap();
        let input = Buffer::from(Bytes::from_static(b"input"));
        let offset = arena.lend(&input).unwrap();
        assert!(arena.lend(&input).unwrap_err().message().contains("does not fit"));
        arena.reclaim(&[offset]);
        assert_eq!(arena.lend(&input).unwrap(), offset);
    }
}
