//! Allocates, shares and copies a GPU's memory. Every copy has finished by the time that its method
//! returns.

use std::{ops::Range, ptr, sync::Arc};

use cudarc::driver::sys;

use super::driver::Device;
use crate::{Error, Result, cuda_call};

/// The size of a CUDA IPC handle.
pub const HANDLE_BYTES: usize = 64;
/// Allocations are rounded up to a multiple of this. The driver packs smaller ones into one block,
/// and an IPC handle would expose all of that block to the process that opens it.
const EXPORT_GRANULARITY_BYTES: usize = 2 << 20;

/// A range of one GPU's memory, which this process has allocated, imported or borrowed.
pub struct DeviceMemory {
    device: Device,
    address: u64,
    byte_size: usize,
    /// Keeps the memory alive. It is `None` if the memory is borrowed.
    allocation: Option<Arc<DeviceAllocation>>,
}

/// Frees allocated memory, or closes an imported handle, once the last alias has been dropped.
struct DeviceAllocation {
    device: Device,
    address: u64,
    origin: Origin,
}

enum Origin {
    Allocated,
    Imported,
}

impl DeviceMemory {
    /// Returns how many bytes [`Self::allocate`] takes from the GPU for a request of `byte_size`.
    pub fn footprint(byte_size: usize) -> usize {
        byte_size.max(1).checked_next_multiple_of(EXPORT_GRANULARITY_BYTES).unwrap_or(usize::MAX)
    }

    /// Allocates memory that can be [exported](Self::export).
    pub fn allocate(device: Device, byte_size: usize) -> Result<Self> {
        let mut address = 0;
        let allocated_bytes = Self::footprint(byte_size);
        // SAFETY: the driver only writes `address`.
        let allocate = || unsafe { cuda_call!(cuMemAlloc_v2(&mut address, allocated_bytes)) };
        device.enter(allocate)?;
        Ok(Self::owned(DeviceAllocation { device, address, origin: Origin::Allocated }, byte_size))
    }

    /// Opens the first `byte_size` bytes of memory that another process has exported.
    pub fn import(device: Device, handle: &[u8; HANDLE_BYTES], byte_size: u64) -> Result<Self> {
        let whole = Self::import_whole(device, handle)?;
        let held = whole.byte_size;
        if (held as u64) < byte_size {
            return Err(Error::invalid(format!(
                "the allocation holds {held} bytes, too few for {byte_size}"
            )));
        }
        Ok(Self { byte_size: byte_size as usize, ..whole })
    }

    /// Opens all of an allocation that another process has exported. It may lie on another GPU, even
    /// on one that this process does not see, if `device` has peer access to that.
    pub fn import_whole(device: Device, handle: &[u8; HANDLE_BYTES]) -> Result<Self> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let lazy_peer_access = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let mut address = 0;
        // SAFETY: the driver checks the handle, and only writes `address`.
        let opened = device.enter(|| unsafe {
            cuda_call!(cuIpcOpenMemHandle_v2(&mut address, handle, lazy_peer_access))
        });
        opened.map_err(|error| match error.kind() {
            crate::ErrorKind::Internal => Error::invalid(format!(
                "{error}; the handle must come from cudaIpcGetMemHandle in another, running process \
                 on this machine, for that GPU, and containers need --pid=host"
            )),
            _ => error,
        })?;
        // From here on, an early return drops `memory`, which closes the handle.
        let memory = Self::owned(DeviceAllocation { device, address, origin: Origin::Imported }, 0);
        let mut base = 0;
        let mut allocated_bytes = 0;
        // SAFETY: the driver only writes `base` and `allocated_bytes`.
        let measure = || unsafe {
            cuda_call!(cuMemGetAddressRange_v2(&mut base, &mut allocated_bytes, address))
        };
        device.enter(measure)?;
        let byte_size = (base + allocated_bytes as u64).saturating_sub(address) as usize;
        Ok(Self { byte_size, ..memory })
    }

    fn owned(allocation: DeviceAllocation, byte_size: usize) -> Self {
        let DeviceAllocation { device, address, .. } = allocation;
        Self { device, address, byte_size, allocation: Some(Arc::new(allocation)) }
    }

    /// Wraps memory that something else owns, and never frees it.
    ///
    /// # Safety
    /// The `byte_size` bytes at `address` must be memory of this GPU that may be read and written
    /// for as long as the result or an alias of it lives. The driver does not check this: with
    /// unified addressing, it would also copy to and from an address of the host.
    pub unsafe fn borrow(device: Device, address: u64, byte_size: usize) -> Self {
        Self { device, address, byte_size, allocation: None }
    }

    /// Returns another handle to the same memory, which stays until both have been dropped.
    pub fn alias(&self) -> Self {
        Self { allocation: self.allocation.clone(), ..*self }
    }

    /// Returns a CUDA IPC handle, with which another process can [import](Self::import) the memory.
    pub fn export(&self) -> Result<[u8; HANDLE_BYTES]> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; HANDLE_BYTES] };
        // SAFETY: the driver only writes `handle`.
        let export = || unsafe { cuda_call!(cuIpcGetMemHandle(&mut handle, self.address)) };
        self.device.enter(export)?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    /// Returns the device address of a range's first byte. Panics if the range is out of bounds.
    pub fn address_of(&self, range: &Range<usize>) -> u64 {
        assert!(range.start <= range.end && range.end <= self.byte_size);
        self.address + range.start as u64
    }

    /// Copies a range to the end of `bytes`. If the copy fails, nothing is appended.
    pub fn append_to(&self, range: &Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        let source = self.address_of(range);
        let count = range.len();
        bytes.reserve(count);
        // SAFETY: the room was just reserved, and a copy that succeeds initialises all of it.
        unsafe {
            let target = bytes.as_mut_ptr().add(bytes.len());
            self.copy(count, || cuda_call!(cuMemcpyDtoH_v2(target.cast(), source, count)))?;
            bytes.set_len(bytes.len() + count);
        }
        Ok(())
    }

    /// Copies bytes from the host to `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let count = bytes.len();
        let target = self.address_of(&(offset..offset + count));
        // SAFETY: `address_of` checked the target's range, and the source slice has `count` bytes.
        self.copy(count, || unsafe {
            cuda_call!(cuMemcpyHtoD_v2(target, bytes.as_ptr().cast(), count))
        })
    }

    /// Sets every byte to zero.
    pub fn clear(&self) -> Result<()> {
        let count = self.byte_size;
        // SAFETY: the range is all of this memory.
        self.copy(count, || unsafe { cuda_call!(cuMemsetD8_v2(self.address, 0, count)) })
    }

    /// Copies a range of `source` to `offset`. The two must be on the same GPU, and must not
    /// overlap.
    pub(crate) fn write_from(
        &self,
        offset: usize,
        source: &Self,
        range: &Range<usize>,
    ) -> Result<()> {
        let count = range.len();
        let target = self.address_of(&(offset..offset + count));
        // SAFETY: `address_of` checks both ranges, and neither is in our address space.
        self.copy(count, || unsafe {
            cuda_call!(cuMemcpyDtoD_v2(target, source.address_of(range), count))
        })
    }

    /// Runs a copy of `count` bytes and waits for it, since the driver may return from a copy to
    /// the GPU while that is still under way.
    fn copy(&self, count: usize, copy: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: null is the default stream, which the copies use.
        let wait = || unsafe { cuda_call!(cuStreamSynchronize(ptr::null_mut())) };
        if count == 0 {
            return Ok(());
        }
        self.device.enter(|| {
            copy()?;
            wait()
        })
    }
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        // SAFETY: the driver gave us this address, and no lease on the memory is left.
        let _ = self.device.enter(|| unsafe {
            match self.origin {
                Origin::Allocated => cuda_call!(cuMemFree_v2(self.address)),
                Origin::Imported => cuda_call!(cuIpcCloseMemHandle(self.address)),
            }
        });
    }
}
