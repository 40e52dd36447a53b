//! Copies and fills. Each takes effect as late as CUDA allows, which is when its stream is waited for.

use std::{ptr, slice, sync::Arc, time::Duration};

use super::{
    Driver, Handle, Result,
    streams::{NULL_STREAM, Work},
    with_context,
};
use crate::status::Status;

#[derive(Clone)]
pub struct Transfer {
    target: Place,
    source: Source,
    byte_size: usize,
}

#[derive(Clone, Copy)]
enum Place {
    Device(u64),
    Pinned(usize),
    Pageable(usize),
}

#[derive(Clone)]
enum Source {
    Memory(Place),
    /// Bytes from pageable memory, which the caller may reuse as soon as the call returns.
    Staged(Arc<[u8]>),
    Fill(u8),
}

impl Driver {
    pub fn run_transfer(&self, device: usize, transfer: &Transfer) -> Result {
        let byte_size = transfer.byte_size;
        let target = self.storage(device, transfer.target, byte_size)?;
        // SAFETY: `storage` checks all but pageable memory, which the caller must keep until it has
        // waited for the stream. A source never overlaps its target.
        let target = unsafe { slice::from_raw_parts_mut(target, byte_size) };
        let source = match &transfer.source {
            Source::Fill(value) => {
                target.fill(!value);
                return Ok(());
            }
            Source::Staged(bytes) => bytes,
            // SAFETY: as for the target.
            &Source::Memory(place) => unsafe {
                slice::from_raw_parts(self.storage(device, place, byte_size)?, byte_size)
            },
        };
        let (counter, inversion) = match (&transfer.source, transfer.target) {
            (Source::Memory(Place::Device(_)), Place::Device(_)) => ("on_device", 0),
            (_, Place::Device(_)) => ("to_device", 0xFF),
            _ => ("to_host", 0xFF),
        };
        target.iter_mut().zip(source).for_each(|(target, source)| *target = source ^ inversion);
        self.settings.count(counter, byte_size);
        Ok(())
    }

    fn storage(&self, device: usize, place: Place, byte_size: usize) -> Result<*mut u8> {
        match place {
            Place::Device(address) => self.memory.storage(device, address, byte_size),
            Place::Pinned(address) if !self.memory.is_pinned(address, byte_size)? => {
                Err(Status::IllegalAddress.because("a copy uses pinned memory that has been freed"))
            }
            Place::Pinned(address) | Place::Pageable(address) => {
                Ok(ptr::with_exposed_provenance_mut(address))
            }
        }
    }

    fn host_place(&self, pointer: *const u8, byte_size: usize) -> Result<Place> {
        let address = pointer.expose_provenance();
        match self.memory.is_pinned(address, byte_size)? {
            true => Ok(Place::Pinned(address)),
            false if address == 0 && byte_size > 0 => Err(Status::InvalidValue),
            false => Ok(Place::Pageable(address)),
        }
    }
}

/// A synchronous function has no stream. It waits only where CUDA promises that it does, which is
/// when it writes to the host or reads pinned memory.
fn start(
    stream: Option<Handle>,
    byte_size: usize,
    ends: impl FnOnce(&Driver) -> Result<(Place, Source)>,
) -> u32 {
    with_context(|driver, device| {
        if driver.settings.switch("broken-0-0").is_some() {
            return Err(Status::IllegalAddress);
        }
        if byte_size == 0 {
            return Ok(());
        }
        let (target, source) = ends(driver)?;
        driver.storage(device, target, byte_size)?;
        if let Source::Memory(place) = source {
            driver.storage(device, place, byte_size)?;
        }
        let is_host_involved = !matches!(target, Place::Device(_))
            || matches!(source, Source::Memory(Place::Pinned(_)));
        let work = Work::Transfer(Transfer { target, source, byte_size });
        driver.contexts[device].enqueue(stream.unwrap_or(NULL_STREAM), work)?;
        if stream.is_none() && is_host_involved {
            driver.finish_stream(device, NULL_STREAM)
        } else {
            Ok(())
        }
    })
}

/// # Safety
/// `source` must be valid for `byte_size` bytes.
unsafe fn to_device(
    target: u64,
    source: *const u8,
    byte_size: usize,
    stream: Option<Handle>,
) -> u32 {
    start(stream, byte_size, |driver| {
        let source = match driver.host_place(source, byte_size)? {
            Place::Pageable(_) => {
                // SAFETY: the caller vouches for the range.
                Source::Staged(unsafe { slice::from_raw_parts(source, byte_size) }.into())
            }
            pinned => Source::Memory(pinned),
        };
        Ok((Place::Device(target), source))
    })
}

fn to_host(target: *mut u8, source: u64, byte_size: usize, stream: Option<Handle>) -> u32 {
    start(stream, byte_size, |driver| {
        Ok((driver.host_place(target, byte_size)?, Source::Memory(Place::Device(source))))
    })
}

fn on_device(target: u64, source: u64, byte_size: usize, stream: Option<Handle>) -> u32 {
    wait_while_copies_are_held();
    start(stream, byte_size, |driver| {
        if driver.settings.switch("fail-device-copies").is_some() {
            return Err(Status::InvalidValue);
        }
        if target.abs_diff(source) < byte_size as u64 {
            return Err(Status::InvalidValue.because("a copy's source and target overlap"));
        }
        Ok((Place::Device(target), Source::Memory(Place::Device(source))))
    })
}

/// Waits without the driver's lock, so that other threads go on.
fn wait_while_copies_are_held() {
    loop {
        let mut is_held = false;
        with_context(|driver, _| {
            is_held = driver.settings.switch("hold-device-copies").is_some();
            if is_held {
                driver.settings.leave_mark("held");
            }
            Ok(())
        });
        if !is_held {
            return;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn fill(target: u64, value: u8, byte_size: usize, stream: Option<Handle>) -> u32 {
    start(stream, byte_size, |_| Ok((Place::Device(target), Source::Fill(value))))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(target: u64, source: *const u8, byte_size: usize) -> u32 {
    // SAFETY: CUDA asks the same of the caller.
    unsafe { to_device(target, source, byte_size, None) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    target: u64,
    source: *const u8,
    byte_size: usize,
    stream: Handle,
) -> u32 {
    // SAFETY: CUDA asks the same of the caller.
    unsafe { to_device(target, source, byte_size, Some(stream)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(target: *mut u8, source: u64, byte_size: usize) -> u32 {
    to_host(target, source, byte_size, None)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    target: *mut u8,
    source: u64,
    byte_size: usize,
    stream: Handle,
) -> u32 {
    to_host(target, source, byte_size, Some(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(target: u64, source: u64, byte_size: usize) -> u32 {
    on_device(target, source, byte_size, None)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(
    target: u64,
    source: u64,
    byte_size: usize,
    stream: Handle,
) -> u32 {
    on_device(target, source, byte_size, Some(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(target: u64, value: u8, byte_size: usize) -> u32 {
    fill(target, value, byte_size, None)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(target: u64, value: u8, byte_size: usize, stream: Handle) -> u32 {
    fill(target, value, byte_size, Some(stream))
}
