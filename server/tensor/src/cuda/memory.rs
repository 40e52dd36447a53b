//! A range of a GPU's memory. Every copy has finished by the time that its method returns.

use std::{ops::Range, ptr, sync::Arc};

use cudarc::driver::sys;

use super::driver::{Device, call};
use crate::{Error, Result};

pub const HANDLE_BYTES: usize = 64;
/// Smaller allocations share a block, all of which a handle would lay open.
const EXPORT_BYTES: usize = 2 << 20;

pub struct DeviceMemory {
    device: Device,
    address: u64,
    byte_size: usize,
    /// `None` if it is borrowed.
    owner: Option<Arc<Owner>>,
}

/// Frees or closes the memory once its last alias has gone.
struct Owner {
    device: Device,
    address: u64,
    origin: Origin,
}

enum Origin {
    Allocated,
    Imported,
}

impl DeviceMemory {
    /// What [`Self::allocate`] takes from the GPU.
    pub fn footprint(byte_size: usize) -> usize {
        byte_size.max(1).checked_next_multiple_of(EXPORT_BYTES).unwrap_or(usize::MAX)
    }

    /// Memory that can be exported.
    pub fn allocate(device: Device, byte_size: usize) -> Result<Self> {
        let (mut address, whole) = (0, Self::footprint(byte_size));
        // SAFETY: it only writes the address.
        let allocate = || unsafe { call!(cuMemAlloc_v2(&mut address, whole)) };
        device.enter(allocate)?;
        Ok(Self::owned(Owner { device, address, origin: Origin::Allocated }, byte_size))
    }

    /// Opens the first `byte_size` bytes of what another process exported.
    pub fn import(device: Device, handle: &[u8; HANDLE_BYTES], byte_size: u64) -> Result<Self> {
        let handle = sys::CUipcMemHandle { reserved: handle.map(|byte| byte as _) };
        let lazy_peer_access = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        let (mut address, mut base, mut whole) = (0, 0, 0);
        // SAFETY: the driver checks the handle, and only writes the address.
        let opened = device.enter(|| unsafe {
            call!(cuIpcOpenMemHandle_v2(&mut address, handle, lazy_peer_access))
        });
        opened.map_err(|error| match error.kind() {
            crate::ErrorKind::Internal => Error::invalid(format!(
                "{error}; the handle must come from cudaIpcGetMemHandle in another, running process \
                 on this machine, for that GPU, and containers need --pid=host"
            )),
            _ => error,
        })?;
        // From here on, dropping it closes the handle.
        let memory =
            Self::owned(Owner { device, address, origin: Origin::Imported }, byte_size as usize);
        // SAFETY: it only writes the base and the size.
        let measure = || unsafe { call!(cuMemGetAddressRange_v2(&mut base, &mut whole, address)) };
        device.enter(measure)?;
        match (base + whole as u64).saturating_sub(address) {
            held if held < byte_size => Err(Error::invalid(format!(
                "the allocation holds {held} bytes, too few for {byte_size}"
            ))),
            _ => Ok(memory),
        }
    }

    fn owned(owner: Owner, byte_size: usize) -> Self {
        let Owner { device, address, .. } = owner;
        Self { device, address, byte_size, owner: Some(Arc::new(owner)) }
    }

    /// Memory that something else owns.
    ///
    /// # Safety
    /// That many bytes at that address must be memory of this GPU, which may be read and written for
    /// as long as the result or an alias of it lives. With unified addressing, the driver would
    /// also copy to and from an address of the host.
    pub unsafe fn borrow(device: Device, address: u64, byte_size: usize) -> Self {
        Self { device, address, byte_size, owner: None }
    }

    /// The same memory, which then stays until both have gone.
    pub fn alias(&self) -> Self {
        Self { owner: self.owner.clone(), ..*self }
    }

    pub fn export(&self) -> Result<[u8; HANDLE_BYTES]> {
        let mut handle = sys::CUipcMemHandle { reserved: [0; HANDLE_BYTES] };
        // SAFETY: it only writes the handle.
        self.device.enter(|| unsafe { call!(cuIpcGetMemHandle(&mut handle, self.address)) })?;
        Ok(handle.reserved.map(|byte| byte.to_ne_bytes()[0]))
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn byte_size(&self) -> usize {
        self.byte_size
    }

    pub(crate) fn address_of(&self, range: &Range<usize>) -> u64 {
        assert!(range.start <= range.end && range.end <= self.byte_size);
        self.address + range.start as u64
    }

    /// Adds nothing if it fails.
    pub(crate) fn append_to(&self, range: &Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        let (source, count) = (self.address_of(range), range.len());
        bytes.reserve(count);
        // SAFETY: the room was just reserved, and a copy that succeeds initialises all of it.
        unsafe {
            let target = bytes.as_mut_ptr().add(bytes.len());
            self.copy(count, || call!(cuMemcpyDtoH_v2(target.cast(), source, count)))?;
            bytes.set_len(bytes.len() + count);
        }
        Ok(())
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let (target, count) = (self.address_of(&(offset..offset + bytes.len())), bytes.len());
        // SAFETY: both ranges have that size.
        self.copy(count, || unsafe { call!(cuMemcpyHtoD_v2(target, bytes.as_ptr().cast(), count)) })
    }

    /// The two must be on one GPU, and must not overlap.
    pub(crate) fn write_from(
        &self,
        offset: usize,
        source: &Self,
        range: &Range<usize>,
    ) -> Result<()> {
        let (target, count) = (self.address_of(&(offset..offset + range.len())), range.len());
        // SAFETY: both ranges have that size, and neither is in our address space.
        self.copy(count, || unsafe {
            call!(cuMemcpyDtoD_v2(target, source.address_of(range), count))
        })
    }

    /// A copy to the GPU may return while it is still under way.
    fn copy(&self, count: usize, copy: impl FnOnce() -> Result<()>) -> Result<()> {
        // SAFETY: null is the default stream, which the copies use.
        let wait = || unsafe { call!(cuStreamSynchronize(ptr::null_mut())) };
        if count == 0 { Ok(()) } else { self.device.enter(|| copy().and_then(|()| wait())) }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the address is the one that we were given, and no lease on it is left.
        let _ = self.device.enter(|| unsafe {
            match self.origin {
                Origin::Allocated => call!(cuMemFree_v2(self.address)),
                Origin::Imported => call!(cuIpcCloseMemHandle(self.address)),
            }
        });
    }
}
