//! Allocations on a device, and pinned ones on the host.

mod ipc;
mod mapping;
mod usage;

use std::collections::BTreeMap;

use self::{ipc::IpcHandle, mapping::Mapping};
use super::{Out, Result, give, with_context};
use crate::{
    ptx::{POISON, Region},
    status::Status,
};

/// Follows each allocation's addresses, so that an overrun does not land in the next one.
const GAP_BYTES: usize = 2 << 20;

#[derive(Default)]
pub struct Memory {
    /// By the address that the caller sees.
    allocations: BTreeMap<u64, Allocation>,
}

struct Allocation {
    device: usize,
    byte_size: usize,
    /// For device memory this holds the complement of each byte, so that fresh pages read as poison.
    storage: Mapping,
    /// The addresses that the caller sees, unless they are those of `storage`.
    addresses: Option<Mapping>,
    origin: Origin,
}

#[derive(PartialEq)]
enum Origin {
    Allocated,
    Exported(IpcHandle),
    Imported { handle: IpcHandle, holders: usize },
    PinnedHost,
}

impl Allocation {
    fn on_device(
        device: usize,
        byte_size: usize,
        storage: Mapping,
        origin: Origin,
    ) -> Result<Self> {
        let addresses = Some(Mapping::unreadable(byte_size + GAP_BYTES)?);
        Ok(Self { device, byte_size, storage, addresses, origin })
    }
}

impl Memory {
    fn insert(&mut self, allocation: Allocation) -> u64 {
        let address =
            allocation.addresses.as_ref().unwrap_or(&allocation.storage).start().addr() as u64;
        self.allocations.insert(address, allocation);
        address
    }

    fn starting_at(&mut self, address: u64, device: usize) -> Result<&mut Allocation> {
        let allocation = self.allocations.get_mut(&address);
        allocation.filter(|allocation| allocation.device == device).ok_or(Status::InvalidValue)
    }

    /// Returns the allocation that holds a whole range, and the range's offset in it.
    fn holding(&self, address: u64, byte_size: usize) -> Option<(&Allocation, usize)> {
        let (start, allocation) = self.allocations.range(..=address).next_back()?;
        let offset = (address - start) as usize;
        (offset < allocation.byte_size && byte_size <= allocation.byte_size - offset)
            .then_some((allocation, offset))
    }

    /// Returns where the inverted bytes of a range of a device's memory are.
    pub fn storage(&self, device: usize, address: u64, byte_size: usize) -> Result<*mut u8> {
        match self.holding(address, byte_size) {
            Some((allocation, offset))
                if allocation.device == device && allocation.origin != Origin::PinnedHost =>
            {
                Ok(allocation.storage.start().wrapping_add(offset))
            }
            _ => {
                let cause = format!(
                    "no allocation of device {device} has {byte_size} bytes at {address:#x}"
                );
                Err(Status::IllegalAddress.because(cause))
            }
        }
    }

    /// Returns whether a range of the host is pinned. It fails if only the start of the range is.
    pub fn is_pinned(&self, address: usize, byte_size: usize) -> Result<bool> {
        match self.holding(address as u64, 1) {
            None => Ok(false),
            Some((allocation, offset))
                if allocation.origin == Origin::PinnedHost
                    && byte_size <= allocation.byte_size - offset =>
            {
                Ok(true)
            }
            Some(_) => Err(Status::InvalidValue
                .because(format!("the host has no {byte_size} bytes at {address:#x}"))),
        }
    }

    /// Returns what a device's kernels may use, which includes all pinned memory.
    pub fn regions(&self, device: usize) -> impl Iterator<Item = Region> {
        self.allocations.iter().filter_map(move |(&address, allocation)| {
            let is_on_device = allocation.origin != Origin::PinnedHost;
            // SAFETY: a kernel runs under the driver's lock, so no allocation is freed meanwhile.
            let region = unsafe {
                Region::new(address, allocation.storage.start(), allocation.byte_size, is_on_device)
            };
            (allocation.device == device || !is_on_device).then_some(region)
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> u32 {
    with_context(|driver, device| {
        give(free, driver.free_bytes(device))?;
        give(total, driver.settings.devices[device].memory_bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, byte_size: usize) -> u32 {
    with_context(|driver, device| {
        if byte_size == 0 {
            return Err(Status::InvalidValue);
        }
        if usage::footprint(byte_size) > driver.free_bytes(device)
            || driver.settings.switch("fail-allocations").is_some()
        {
            return Err(Status::OutOfMemory);
        }
        let allocation = Allocation::on_device(
            device,
            byte_size,
            Mapping::zeros(byte_size)?,
            Origin::Allocated,
        )?;
        give(address, driver.memory.insert(allocation))?;
        driver.publish_usage(device);
        driver.settings.count("allocate", byte_size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> u32 {
    with_context(|driver, device| {
        driver.finish_all_work(device)?;
        let allocation = driver.memory.starting_at(address, device)?;
        match allocation.origin {
            Origin::Allocated => {}
            Origin::Exported(handle) => drop(std::fs::remove_file(handle.path(&driver.settings))),
            _ => return Err(Status::InvalidValue),
        }
        driver.settings.count("free", allocation.byte_size);
        driver.memory.allocations.remove(&address);
        driver.publish_usage(device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange_v2(start: Out<u64>, byte_size: Out<usize>, address: u64) -> u32 {
    with_context(|driver, device| {
        let found =
            driver.memory.holding(address, 0).filter(|(allocation, _)| allocation.device == device);
        let (allocation, offset) = found.ok_or(Status::InvalidValue)?;
        // Either result may be left out.
        let _ = give(start, address - offset as u64);
        let _ = give(byte_size, allocation.byte_size);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<u64>, byte_size: usize) -> u32 {
    allocate_pinned(address, byte_size)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, byte_size: usize, _flags: u32) -> u32 {
    allocate_pinned(address, byte_size)
}

fn allocate_pinned(address: Out<u64>, byte_size: usize) -> u32 {
    with_context(|driver, device| {
        if byte_size == 0 {
            return Err(Status::InvalidValue);
        }
        let storage = Mapping::zeros(byte_size)?;
        // SAFETY: the mapping is new, and has that size.
        unsafe { storage.start().write_bytes(POISON, byte_size) };
        let allocation =
            Allocation { device, byte_size, storage, addresses: None, origin: Origin::PinnedHost };
        give(address, driver.memory.insert(allocation))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> u32 {
    with_context(|driver, device| {
        driver.finish_all_work(device)?;
        if driver.memory.starting_at(address, device)?.origin != Origin::PinnedHost {
            return Err(Status::InvalidValue);
        }
        driver.memory.allocations.remove(&address);
        Ok(())
    })
}
