//! A mapping of memory that another process can change or take away.
//!
//! No reference into it is ever made: bytes go in and out through raw copies.

use std::{fs::File, ops::Range, ptr, sync::atomic::AtomicU64};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::fault::Guard;
use crate::{Error, Result};

pub struct Mapping {
    pages: *mut u8,
    /// From the start of the first page to the first byte that was asked for.
    lead: usize,
    byte_size: usize,
    /// For memory that can shrink.
    guard: Option<Guard>,
}

// SAFETY: the mapping belongs to no thread, and is reached only through raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above; racing copies can garble the client's bytes, which we never trust.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(object: &File, offset: u64, byte_size: usize, guard: Option<Guard>) -> Result<Self> {
        let lead = (offset % rustix::param::page_size() as u64) as usize;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let start = offset - lead as u64;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let pages = unsafe {
            mm::mmap(ptr::null_mut(), lead + byte_size, access, MapFlags::SHARED, object, start)
        }
        .map_err(|errno| Error::invalid(format!("cannot map {byte_size} bytes: {errno}")))?;
        // It is not ours alone, and a core dump would give each of its holes a page.
        #[cfg(target_os = "linux")]
        // SAFETY: this advice changes no byte.
        let _ = unsafe { mm::madvise(pages, lead + byte_size, mm::Advice::LinuxDontDump) };
        if let Some(guard) = &guard {
            // SAFETY: we have just mapped these pages, and `drop` uncovers them before it unmaps them.
            unsafe { guard.cover(pages.expose_provenance(), lead + byte_size) };
        }
        Ok(Self { pages: pages.cast(), lead, byte_size, guard })
    }

    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    pub fn is_poisoned(&self) -> bool {
        self.guard.as_ref().is_some_and(Guard::is_poisoned)
    }

    pub fn pointer_to(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.byte_size);
        self.pages.wrapping_add(self.lead + range.start)
    }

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

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        let target = self.pointer_to(&(offset..offset + bytes.len()));
        // SAFETY: `pointer_to` checked the target, and the guard keeps it writable. No slice
        // points into a mapping that we write, so the two cannot overlap.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target, bytes.len()) }
    }

    pub fn write_from(&self, offset: usize, source: &Self, range: &Range<usize>) {
        let target = self.pointer_to(&(offset..offset + range.len()));
        // SAFETY: `pointer_to` checked both, and this copy allows them to overlap.
        unsafe { ptr::copy(source.pointer_to(range), target, range.len()) }
    }

    pub fn first_word(&self) -> &AtomicU64 {
        let word = self.pointer_to(&(0..8)).cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: it is inside the mapping and aligned, and an atomic may change at any moment.
        unsafe { AtomicU64::from_ptr(word) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // First, or a fault in whatever is mapped here next would be taken for ours.
        self.guard = None;
        // SAFETY: these are the pages that `new` mapped, and every pointer into them came with a
        // lease that kept `self` alive.
        let _ = unsafe { mm::munmap(self.pages.cast(), self.lead + self.byte_size) };
    }
}
