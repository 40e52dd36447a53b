//! The memory that one worker shares with us. We write in the first half, and it in the second.
//!
//! It has no name, so it cannot outlive the two processes, and only pages in use take room.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use despina_tensor::{Buffer, Error, Lease, Memory, Region, Result, Segment};
use parking_lot::Mutex;
use rustix::fs::{self, FallocateFlags};

use crate::gaps::Gaps;

const HALF: usize = 8 << 30;
pub const CAPACITY: usize = 2 * HALF;
/// The start of each half keeps its pages between tensors. The rest go back to the system.
const KEPT_BYTES: usize = 128 << 20;
const PAGE: usize = 4096;

pub struct Arena {
    pool: Arc<Pool>,
    /// Our blocks that the worker still uses.
    lent: Mutex<BTreeMap<usize, Lease>>,
}

struct Pool {
    segment: Arc<Segment>,
    /// What is free in our half.
    gaps: Mutex<Gaps>,
    /// The worker's blocks that we are done with, until it has been told.
    returned: Mutex<Vec<usize>>,
}

/// Frees a block once no tensor is in it.
struct Block {
    pool: Arc<Pool>,
    offset: usize,
    byte_size: usize,
}

impl Arena {
    pub fn new() -> Result<Self> {
        let pool = Pool {
            segment: Arc::new(Segment::create(CAPACITY)?),
            gaps: Mutex::new(Gaps::new(HALF)),
            returned: Mutex::default(),
        };
        Ok(Self { pool: Arc::new(pool), lent: Mutex::default() })
    }

    /// Copies a buffer into a block, which is the worker's until [`Self::take_back`].
    pub fn lend(&self, buffer: &Buffer) -> Result<usize> {
        let offset = self.pool.gaps.lock().take(buffer.len().next_multiple_of(PAGE));
        let offset = offset.ok_or_else(|| {
            Error::unavailable(format!(
                "a tensor of {} bytes does not fit in the {HALF} that an instance may hold; have the model keep copies, not inputs",
                buffer.len()
            ))
        })?;
        let lease = self.block(offset, buffer.len());
        lease.write(buffer)?;
        self.lent.lock().insert(offset, lease);
        Ok(offset)
    }

    pub fn take_back(&self, offsets: &[usize]) {
        for offset in offsets {
            let _lease = self.lent.lock().remove(offset);
        }
    }

    /// A block of the worker's, or a part of one that we lent it.
    pub fn receive(&self, offset: usize, byte_size: usize) -> Option<Lease> {
        let end = offset.checked_add(byte_size).filter(|&end| end <= CAPACITY)?;
        if offset >= HALF {
            return Some(self.block(offset, byte_size));
        }
        let lent = self.lent.lock();
        let (start, lease) = lent.range(..=offset).next_back()?;
        (end - start <= lease.byte_size()).then(|| lease.slice(offset - start..end - start))
    }

    pub fn take_returned(&self) -> Vec<usize> {
        std::mem::take(&mut self.pool.returned.lock())
    }

    fn block(&self, offset: usize, byte_size: usize) -> Lease {
        let region = Region::new("python", Memory::Segment(Arc::clone(&self.pool.segment)));
        let block = Block { pool: Arc::clone(&self.pool), offset, byte_size };
        region.kept_by(block).slice(offset..offset + byte_size)
    }
}

impl AsFd for Arena {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pool.segment.as_fd()
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Self { pool, offset, byte_size } = self;
        let start = (*offset).max(*offset / HALF * HALF + KEPT_BYTES);
        if let Some(beyond @ 1..) = (*offset + byte_size.next_multiple_of(PAGE)).checked_sub(start)
        {
            let (punch, at) = (
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                Segment::DATA_OFFSET + start,
            );
            let _ = fs::fallocate(&*pool.segment, punch, at as u64, beyond as u64);
        }
        if *offset < HALF {
            pool.gaps.lock().give_back(*offset, byte_size.next_multiple_of(PAGE));
        } else {
            pool.returned.lock().push(*offset);
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::Bytes;

    use super::*;

    // Exceeds the limit "An instance's tensors in each direction".
    #[test]
    fn an_input_that_does_not_fit_is_refused_until_another_is_taken_back() {
        let arena = Arena::new().unwrap();
        arena.pool.gaps.lock().take(HALF - PAGE).unwrap();
        let input = Buffer::from(Bytes::from_static(b"input"));
        let offset = arena.lend(&input).unwrap();
        assert!(arena.lend(&input).unwrap_err().message().contains("does not fit"));
        arena.take_back(&[offset]);
        assert_eq!(arena.lend(&input).unwrap(), offset);
    }
}
