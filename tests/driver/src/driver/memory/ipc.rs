//! Sharing allocations between processes. An allocation moves into a file when it is first exported.

use std::{fs::File, path::PathBuf, process};

use super::{Allocation, Origin, mapping::Mapping};
use crate::{
    driver::{Out, give, settings::Settings, with_context},
    status::Status,
};

/// The 64 bytes of a `CUipcMemHandle`.
#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C, packed)]
pub struct IpcHandle {
    process: u64,
    serial: u64,
    device: u64,
    byte_size: u64,
    unused: [u8; 32],
}

impl IpcHandle {
    pub fn path(self, settings: &Settings) -> PathBuf {
        let Self { process, serial, .. } = self;
        settings.folder.join(format!("memory-{process}-{serial}"))
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) -> u32 {
    with_context(|driver, device| {
        let serial = driver.new_handle() as u64;
        let allocation = driver.memory.starting_at(address, device)?;
        if allocation.origin == Origin::Allocated {
            let exported = IpcHandle {
                process: process::id().into(),
                serial,
                device: device as u64,
                byte_size: allocation.byte_size as u64,
                ..IpcHandle::default()
            };
            let path = exported.path(&driver.settings);
            let file =
                File::options().read(true).write(true).create(true).truncate(true).open(path);
            let file = file.and_then(|file| allocation.storage.save(&file).map(|()| file));
            let file = file.map_err(|error| Status::OutOfMemory.because(error))?;
            allocation.storage = Mapping::of_file(&file, allocation.byte_size)?;
            allocation.origin = Origin::Exported(exported);
        }
        match allocation.origin {
            Origin::Exported(exported) => give(handle, exported),
            _ => Err(Status::InvalidValue),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(address: Out<u64>, handle: IpcHandle, flags: u32) -> u32 {
    const LAZY_ENABLE_PEER_ACCESS: u32 = 1;
    with_context(|driver, device| {
        if handle.process == u64::from(process::id()) {
            return Err(Status::InvalidContext);
        }
        if flags != LAZY_ENABLE_PEER_ACCESS {
            return Err(Status::InvalidValue);
        }
        if handle.device != device as u64 && !driver.settings.has_peer_access {
            return Err(Status::PeerAccessUnsupported);
        }
        for (&start, allocation) in &mut driver.memory.allocations {
            if let Origin::Imported { handle: opened, holders } = &mut allocation.origin
                && *opened == handle
                && allocation.device == device
            {
                *holders += 1;
                return give(address, start);
            }
        }
        driver.settings.leave_mark("opener");
        let byte_size = handle.byte_size as usize;
        let file = File::options().read(true).write(true).open(handle.path(&driver.settings));
        let file = file
            .ok()
            .filter(|file| file.metadata().is_ok_and(|about| about.len() == byte_size as u64));
        let storage = Mapping::of_file(&file.ok_or(Status::InvalidHandle)?, byte_size)?;
        let origin = Origin::Imported { handle, holders: 1 };
        driver.settings.count("import", byte_size);
        give(
            address,
            driver.memory.insert(Allocation::on_device(device, byte_size, storage, origin)?),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(address: u64) -> u32 {
    with_context(|driver, device| {
        driver.finish_all_work(device)?;
        match &mut driver.memory.starting_at(address, device)?.origin {
            Origin::Imported { holders: 1, .. } => drop(driver.memory.allocations.remove(&address)),
            Origin::Imported { holders, .. } => *holders -= 1,
            _ => return Err(Status::InvalidValue),
        }
        Ok(())
    })
}
