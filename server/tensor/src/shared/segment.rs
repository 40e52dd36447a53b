//! Memory that one process lends to another, a tensor at a time.
//!
//! It has no name, so it cannot outlive its users, and it is sealed, so it cannot shrink. A word
//! before the data says whose turn it is, so that taking and releasing a tensor needs no message.

use std::{
    fs::File,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::Ordering::{AcqRel, Acquire, Release},
};

use rustix::fs::{self, MemfdFlags, SealFlags};

use super::mapping::Mapping;
use crate::{Error, Result};

/// A page, so that the data is aligned for anything.
pub(super) const HEADER_BYTES: usize = 4096;

/// The word is 0, or a turn's number and one of these.
const OFFERED: u64 = 1;
const CLAIMED: u64 = 2;

fn word(turn: u64, state: u64) -> u64 {
    turn << 2 | state
}

pub struct Segment {
    file: File,
    pub(super) mapping: Mapping,
}

impl Segment {
    /// Where in its file the data begins.
    pub const DATA_OFFSET: usize = HEADER_BYTES;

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

    /// Maps one that another process sent, if touching it can never fault.
    pub fn adopt(file: OwnedFd) -> Result<Self> {
        let is_sealed =
            fs::fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let is_plain = fs::fstatfs(&file).is_ok_and(|system| system.f_type == libc::TMPFS_MAGIC);
        let (byte_size, file) =
            (fs::fstat(&file).map_or(0, |stat| stat.st_size as usize), File::from(file));
        if !is_sealed || !is_plain || byte_size < HEADER_BYTES {
            return Err(Error::invalid("the tensor's memory is not a sealed memfd"));
        }
        Ok(Self { mapping: Mapping::new(&file, 0, byte_size, None)?, file })
    }

    pub fn capacity(&self) -> usize {
        self.mapping.byte_size() - HEADER_BYTES
    }

    /// The owner has written a tensor.
    pub fn offer(&self, turn: u64) {
        self.mapping.first_word().store(word(turn, OFFERED), Release);
    }

    /// Whether that turn's tensor has been neither released nor withdrawn.
    pub fn is_out(&self, turn: u64) -> bool {
        self.mapping.first_word().load(Acquire) >> 2 == turn
    }

    /// Whether that turn's tensor can still be taken.
    pub fn is_offered(&self, turn: u64) -> bool {
        self.mapping.first_word().load(Acquire) == word(turn, OFFERED)
    }

    /// The owner ends the offer. Gives false if a receiver still reads the memory, which may then
    /// never be written again.
    pub fn withdraw(&self) -> bool {
        self.mapping.first_word().swap(0, AcqRel) & CLAIMED == 0
    }

    /// A receiver takes the tensor, unless another has or it has been withdrawn.
    pub fn claim(&self, turn: u64) -> bool {
        self.mapping
            .first_word()
            .compare_exchange(word(turn, OFFERED), word(turn, CLAIMED), AcqRel, Acquire)
            .is_ok()
    }

    pub fn release(&self, turn: u64) {
        let _ = self.mapping.first_word().compare_exchange(word(turn, CLAIMED), 0, AcqRel, Acquire);
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
