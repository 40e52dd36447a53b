//! Shared memory that one process lends to another, for one tensor at a time.
//!
//! A segment is a memfd. It has no name, so it cannot outlive its users, and it is sealed, so it
//! cannot shrink. Each tensor that it holds has a number, called its turn. An atomic word in the
//! segment's header holds the current turn and its state, so that taking and releasing a tensor
//! need no message.

use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::{AcqRel, Acquire, Release},
};

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::mapping::Mapping;
use crate::{Error, Result};

/// The size of the header. It is a whole page, so that the data is aligned for any element.
pub(super) const HEADER_BYTES: usize = 4096;

/// The state of a tensor that can be taken.
const OFFERED: u64 = 1;
/// The state of a tensor that a receiver has taken and not yet released.
const CLAIMED: u64 = 2;

/// Returns the header's word for a turn in a state. The word is 0 while no tensor is outstanding.
fn state_word(turn: u64, state: u64) -> u64 {
    turn << 2 | state
}

/// A mapped, sealed memfd, as either its owner or a receiver holds it.
pub struct Segment {
    file: File,
    pub(super) mapping: Mapping,
}

impl Segment {
    /// The position in the segment's file at which the data begins.
    pub const DATA_OFFSET: usize = HEADER_BYTES;

    /// Creates and maps a segment with room for `capacity` bytes of data.
    pub fn create(capacity: usize) -> Result<Self> {
        let create = || {
            let file = fs::memfd_create(
                "despina-tensor",
                MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
            )?;
            fs::ftruncate(&file, capacity.saturating_add(HEADER_BYTES) as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
                .map(|()| file)
        };
        let file = create().map_err(|errno| {
            Error::unavailable(format!("cannot make {capacity} bytes of shared memory: {errno}"))
        });
        Self::adopt(file?)
    }

    /// Maps a segment that another process has sent. It must be a sealed file in ordinary memory,
    /// so that touching it can never fault.
    pub fn adopt(file: OwnedFd) -> Result<Self> {
        let is_sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let is_tmpfs = fs::fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC);
        let byte_size = fs::fstat(&file).map_or(0, |stat| stat.st_size as usize);
        let file = File::from(file);
        if !is_sealed || !is_tmpfs || byte_size < HEADER_BYTES {
            return Err(Error::invalid("the tensor's memory is not a sealed memfd"));
        }
        Ok(Self { mapping: Mapping::new(&file, 0, byte_size, None)?, file })
    }

    /// Returns how many bytes of data the segment holds.
    pub fn capacity(&self) -> usize {
        self.mapping.byte_size() - HEADER_BYTES
    }

    /// Marks the tensor that the owner has written as ready to be taken.
    pub fn offer(&self, turn: u64) {
        self.mapping.first_word().store(state_word(turn, OFFERED), Release);
    }

    /// Returns whether this turn's tensor has been neither released nor withdrawn.
    pub fn is_outstanding(&self, turn: u64) -> bool {
        self.mapping.first_word().load(Acquire) >> 2 == turn
    }

    /// Returns whether this turn's tensor can still be taken.
    pub fn is_offered(&self, turn: u64) -> bool {
        self.mapping.first_word().load(Acquire) == state_word(turn, OFFERED)
    }

    /// Ends the owner's offer, and returns whether the segment can be reused. It cannot if a
    /// receiver still reads the memory, which must then never be written again.
    pub fn withdraw(&self) -> bool {
        self.mapping.first_word().swap(0, AcqRel) & CLAIMED == 0
    }

    /// Takes this turn's tensor for a receiver. Returns false if another receiver has taken it, or
    /// if it has been withdrawn.
    pub fn claim(&self, turn: u64) -> bool {
        self.mapping
            .first_word()
            .compare_exchange(state_word(turn, OFFERED), state_word(turn, CLAIMED), AcqRel, Acquire)
            .is_ok()
    }

    /// Tells the owner that the receiver has finished with this turn's tensor.
    pub fn release(&self, turn: u64) {
        let _ = self.mapping.first_word().compare_exchange(
            state_word(turn, CLAIMED),
            0,
            AcqRel,
            Acquire,
        );
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
