//! Pages of this process that hold a device's memory, or that reserve its addresses.

use std::{
    fs::File,
    os::{fd::AsRawFd, unix::fs::FileExt},
    ptr,
};

use crate::{driver::Result, status::Status};

pub struct Mapping {
    address: usize,
    byte_size: usize,
}

const READ_AND_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;
const ANONYMOUS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

impl Mapping {
    /// Maps zeros, which take no memory until they are written.
    pub fn zeros(byte_size: usize) -> Result<Self> {
        Self::new(byte_size, READ_AND_WRITE, ANONYMOUS, -1)
    }

    /// Maps pages that crash the process when it reads them, as a device's addresses would.
    pub fn unreadable(byte_size: usize) -> Result<Self> {
        Self::new(byte_size, libc::PROT_NONE, ANONYMOUS, -1)
    }

    pub fn of_file(file: &File, byte_size: usize) -> Result<Self> {
        Self::new(byte_size, READ_AND_WRITE, libc::MAP_SHARED, file.as_raw_fd())
    }

    fn new(byte_size: usize, protection: i32, flags: i32, descriptor: i32) -> Result<Self> {
        // SAFETY: the kernel chooses the address, so no other mapping is affected.
        let start =
            unsafe { libc::mmap(ptr::null_mut(), byte_size, protection, flags, descriptor, 0) };
        if start == libc::MAP_FAILED {
            return Err(Status::OutOfMemory);
        }
        Ok(Self { address: start.expose_provenance(), byte_size })
    }

    pub fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// Writes the bytes of a readable mapping to an empty file, with holes where they are zeros.
    pub fn save(&self, file: &File) -> std::io::Result<()> {
        static ZEROS: [u8; 1 << 16] = [0; 1 << 16];
        file.set_len(self.byte_size as u64)?;
        // SAFETY: the mapping has that size, and the driver's lock keeps writers away.
        let bytes = unsafe { std::slice::from_raw_parts(self.start(), self.byte_size) };
        for (index, chunk) in bytes.chunks(ZEROS.len()).enumerate() {
            if chunk != &ZEROS[..chunk.len()] {
                file.write_all_at(chunk, (index * ZEROS.len()) as u64)?;
            }
        }
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and work that is still queued looks its addresses up again.
        unsafe { libc::munmap(self.start().cast(), self.byte_size) };
    }
}
