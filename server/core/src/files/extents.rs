//! Asks the file system which parts of a file are allocated and have never been written.
//!
//! `SEEK_HOLE` reports such parts too, but only until somebody reads them into the page cache.

#![allow(unsafe_code)]

use std::fs::File;

use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

// The names and layouts are those of `linux/fiemap.h`, which the `libc` crate lacks.
const FS_IOC_FIEMAP: Opcode = opcode::read_write::<FiemapHeader>(b'f', 11);
const FIEMAP_FLAG_SYNC: u32 = 0x1;
const FIEMAP_EXTENT_UNWRITTEN: u32 = 0x800;
const EXTENTS_PER_CALL: usize = 32;

/// The kernel's `struct fiemap`, without the extents that follow it.
#[derive(Default)]
#[repr(C)]
struct FiemapHeader {
    start: u64,
    length: u64,
    flags: u32,
    mapped_extents: u32,
    extent_count: u32,
    _reserved: u32,
}

/// The kernel's `struct fiemap_extent`.
#[derive(Default)]
#[repr(C)]
struct FiemapExtent {
    logical: u64,
    _physical: u64,
    length: u64,
    _reserved64: [u64; 2],
    flags: u32,
    _reserved: [u32; 3],
}

/// The argument of one call: a header, and room for the extents that the kernel returns.
#[derive(Default)]
#[repr(C)]
struct Fiemap {
    header: FiemapHeader,
    extents: [FiemapExtent; EXTENTS_PER_CALL],
}

/// Returns whether any of a file's first `byte_size` bytes are allocated and have never been written. The
/// result is false where the file system does not tell, as on tmpfs or NFS.
pub fn has_unwritten(file: &File, byte_size: u64) -> bool {
    // An extent counts as unwritten until its data has reached the disk. Flushing is slow, so it is
    // done only to confirm a positive result.
    finds_unwritten(file, byte_size, 0) && finds_unwritten(file, byte_size, FIEMAP_FLAG_SYNC)
}

fn finds_unwritten(file: &File, byte_size: u64, flags: u32) -> bool {
    let mut start = 0;
    while start < byte_size {
        let header = FiemapHeader {
            start,
            length: byte_size - start,
            flags,
            extent_count: EXTENTS_PER_CALL as u32,
            ..FiemapHeader::default()
        };
        let mut map = Fiemap { header, ..Fiemap::default() };
        // SAFETY: the opcode takes a header that is followed by room for `extent_count` extents, as
        // `Fiemap` is. The kernel writes only integers there.
        if unsafe { ioctl(file, Updater::<FS_IOC_FIEMAP, Fiemap>::new(&mut map)) }.is_err() {
            return false;
        }
        let call_start = start;
        for extent in map.extents.iter().take(map.header.mapped_extents as usize) {
            if extent.flags & FIEMAP_EXTENT_UNWRITTEN != 0 && extent.logical < byte_size {
                return true;
            }
            start = start.max(extent.logical.saturating_add(extent.length));
        }
        // The call returned no further extent.
        if start == call_start {
            break;
        }
    }
    false
}
