//! Starting the driver, and its devices and their contexts.

use std::ffi::c_char;

use super::{
    CURRENT, DRIVER, Driver, Out, Result, code, give, kernels,
    settings::{Settings, driver_version},
    with_driver,
};
use crate::status::Status;

impl Driver {
    /// Returns a device's number before `CUDA_VISIBLE_DEVICES`.
    fn device(&self, ordinal: i32) -> Result<usize> {
        let visible =
            usize::try_from(ordinal).ok().and_then(|index| self.settings.visible.get(index));
        visible.copied().ok_or(Status::InvalidDevice)
    }
}

/// The handle of device 0's primary context. Those of the other devices follow it.
const FIRST_CONTEXT: usize = 0x100;

#[unsafe(no_mangle)]
extern "C" fn cuInit(flags: u32) -> u32 {
    let mut driver = DRIVER.lock().expect("a panic in a driver function aborts the process");
    code(match *driver {
        _ if flags != 0 => Err(Status::InvalidValue),
        Some(_) => Ok(()),
        None => Settings::from_environment().map(|settings| *driver = Some(Driver::new(settings))),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<u32>) -> u32 {
    code(driver_version().and_then(|supported| give(version, supported)))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(error: u32, name: Out<*const c_char>) -> u32 {
    let known = Status::name_of(error);
    let given = give(name, known.map_or(std::ptr::null(), |name| name.as_ptr()));
    code(known.map_or(Err(Status::InvalidValue), |_| given))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<i32>) -> u32 {
    with_driver(|driver| give(count, driver.settings.visible.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<i32>, ordinal: i32) -> u32 {
    with_driver(|driver| driver.device(ordinal).and_then(|_| give(device, ordinal)))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<[u8; 16]>, ordinal: i32) -> u32 {
    with_driver(|driver| give(uuid, [b'a' + driver.device(ordinal)? as u8; 16]))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, ordinal: i32) -> u32 {
    with_driver(|driver| {
        driver.device(ordinal)?;
        if name.is_null() || capacity < 1 {
            return Err(Status::InvalidValue);
        }
        let mut text = b"Stand-in GPU".to_vec();
        text.truncate(capacity as usize - 1);
        text.push(0);
        // SAFETY: the caller's buffer holds `capacity` bytes.
        unsafe { name.copy_from(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<u32>, attribute: u32, ordinal: i32) -> u32 {
    const MAX_THREADS_PER_BLOCK: u32 = 1;
    const MAX_SHARED_MEMORY_PER_BLOCK: u32 = 8;
    const WARP_SIZE: u32 = 10;
    const MULTIPROCESSOR_COUNT: u32 = 16;
    const INTEGRATED: u32 = 18;
    const COMPUTE_CAPABILITY_MAJOR: u32 = 75;
    const COMPUTE_CAPABILITY_MINOR: u32 = 76;
    const MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: u32 = 81;
    const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: u32 = 97;
    with_driver(|driver| {
        let device = &driver.settings.devices[driver.device(ordinal)?];
        let answer = match attribute {
            MAX_THREADS_PER_BLOCK => kernels::MAX_THREADS,
            MAX_SHARED_MEMORY_PER_BLOCK => kernels::DEFAULT_SHARED_BYTES as u32,
            WARP_SIZE => 32,
            MULTIPROCESSOR_COUNT => device.multiprocessors,
            INTEGRATED => 0,
            COMPUTE_CAPABILITY_MAJOR => device.capability / 10,
            COMPUTE_CAPABILITY_MINOR => device.capability % 10,
            MAX_SHARED_MEMORY_PER_MULTIPROCESSOR => device.shared_bytes as u32 + 1024,
            MAX_SHARED_MEMORY_PER_BLOCK_OPTIN => device.shared_bytes as u32,
            _ => {
                return Err(Status::NotSupported
                    .because(format!("it lacks the device attribute {attribute}")));
            }
        };
        give(value, answer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(byte_size: Out<usize>, ordinal: i32) -> u32 {
    with_driver(|driver| {
        give(byte_size, driver.settings.devices[driver.device(ordinal)?].memory_bytes)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<usize>, ordinal: i32) -> u32 {
    with_driver(|driver| give(context, FIRST_CONTEXT + driver.device(ordinal)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<usize>) -> u32 {
    with_driver(|_| give(context, CURRENT.get().map_or(0, |device| FIRST_CONTEXT + device)))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: usize) -> u32 {
    with_driver(|driver| {
        let device = context
            .checked_sub(FIRST_CONTEXT)
            .filter(|device| driver.settings.visible.contains(device));
        if context != 0 && device.is_none() {
            return Err(Status::InvalidContext);
        }
        CURRENT.set(device);
        Ok(())
    })
}
