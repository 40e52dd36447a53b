//! Maps memory that another process can change or take away.
//!
//! No Rust reference to the data is ever made, since that would promise that it does not change.
//! Bytes go in and out through raw copies.

use std::{fs::File, ops::Range, ptr, sync::atomic::AtomicU64};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::fault::SigbusGuard;
use crate::{Error, Result};

/// A shared, writable mapping of a range of a file, which is unmapped when it is dropped.
pub struct Mapping {
    pages: *mut u8,
    /// The distance from the start of the first page to the first byte that was asked for.
    page_offset: usize,
    byte_size: usize,
    /// The protection against SIGBUS, for a file that can shrink.
    guard: Option<SigbusGuard>,
}

// SAFETY: the mapping belongs to no thread, and is reached only through raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: the mapping is reached only through raw pointers. Racing copies can garble the client's
// bytes, but we never trust those.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `byte_size` bytes of a file from `offset` on, which need not be a multiple of the page
    /// size.
    pub fn new(
        object: &File,
        offset: u64,
        byte_size: usize,
        guard: Option<SigbusGuard>,
    ) -> Result<Self> {
        let page_offset = (offset % rustix::param::page_size() as u64) as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = offset - page_offset as u64;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let pages = unsafe {
            mm::mmap(
                ptr::null_mut(),
                page_offset + byte_size,
                access,
                MapFlags::SHARED,
                object,
                start,
            )
        }
        .map_err(|errno| Error::invalid(format!("cannot map {byte_size} bytes: {errno}")))?;
        // The memory is left out of core dumps, since it is not ours alone and a dump would
        // allocate a page for each of its holes.
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes no byte.
        let _ = unsafe { mm::madvise(pages, page_offset + byte_size, mm::Advice::LinuxDontDump) };
        if let Some(guard) = &guard {
            // SAFETY: we have just mapped these pages, and `drop` uncovers them before it unmaps
            // them.
            unsafe { guard.cover(pages.expose_provenance(), page_offset + byte_size) };
        }
        Ok(Self { pages: pages.cast(), page_offset, byte_size, guard })
    }

    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// Returns whether a fault has replaced the pages with zeros.
    pub fn is_poisoned(&self) -> bool {
        self.guard.as_ref().is_some_and(SigbusGuard::is_poisoned)
    }

    /// Returns the address of a range's first byte. Panics if the range is out of bounds.
    pub fn pointer_to(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.byte_size);
        self.pages.wrapping_add(self.page_offset + range.start)
    }

    /// Copies a range to the end of `bytes`.
    pub fn append_to(&self, range: &Range<usize>, bytes: &mut Vec<u8>) {
        let source = self.pointer_to(range);
        bytes.reserve(range.len());
        // SAFETY: `pointer_to` checked the source, and the guard keeps it readable. The room was
        // just reserved, and the copy initialises all of it.
        unsafe {
            ptr::copy_nonoverlapping(source, bytes.as_mut_ptr().add(bytes.len()), range.len());
            bytes.set_len(bytes.len() + range.len());
        }
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.pointer_to(&(offset..offset + bytes.len()));
        // SAFETY: `pointer_to` checked the target, and the guard keeps it writable. No slice
        // points into a mapping that we write, so the two cannot overlap.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) }
    }

    /// Copies a range of another mapping to `offset`.
    pub fn write_from(&self, offset: usize, source: &Self, range: &Range<usize>) {
        let target = self.pointer_to(&(offset..offset + range.len()));
        // SAFETY: `pointer_to` checks both ranges, and `ptr::copy` allows them to overlap.
        unsafe { ptr::copy(source.pointer_to(range), target, range.len()) }
    }

    /// Returns the first eight bytes as an atomic, which other processes share.
    pub fn first_word(&self) -> &AtomicU64 {
        let word = self.pointer_to(&(0..8)).cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: the word is inside the mapping and aligned, and an atomic may change at any
        // moment.
        unsafe { AtomicU64::from_ptr(word) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // The guard goes first. Otherwise a fault in whatever is mapped here next would be taken
        // for ours.
        self.guard = None;
        // SAFETY: these are the pages that `new` mapped, and every pointer into them came with a
        // lease that kept `self` alive.
        let _ = unsafe { mm::munmap(self.pages.cast(), self.page_offset + self.byte_size) };
    }
}
