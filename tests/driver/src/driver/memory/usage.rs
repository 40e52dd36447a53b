//! Counts how much of each device's memory is in use, by all processes that share the folder.

use std::{fs, os::unix::fs::FileExt, process};

use super::Origin;
use crate::driver::Driver;

/// Returns what an allocation takes from the device, which has pages of 2 MiB for large ones.
pub fn footprint(byte_size: usize) -> usize {
    let granularity = if byte_size > 1 << 20 { 2 << 20 } else { 512 };
    byte_size.checked_next_multiple_of(granularity).unwrap_or(usize::MAX)
}

impl Driver {
    pub fn free_bytes(&self, device: usize) -> usize {
        let prefix = format!("usage-{device}-");
        let files = fs::read_dir(&self.settings.folder).into_iter().flatten().flatten();
        let usages = files.filter_map(|file| {
            let process: u32 = file.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok()?;
            is_alive(process).then_some(())?;
            Some(usize::from_ne_bytes(fs::read(file.path()).ok()?.try_into().ok()?))
        });
        self.settings.devices[device].memory_bytes.saturating_sub(usages.sum())
    }

    /// Writes this process's share to its file.
    pub fn publish_usage(&self, device: usize) {
        let allocations = self.memory.allocations.values().filter(|allocation| {
            allocation.device == device
                && matches!(allocation.origin, Origin::Allocated | Origin::Exported(_))
        });
        let used: usize = allocations.map(|allocation| footprint(allocation.byte_size)).sum();
        let path = self.settings.folder.join(format!("usage-{device}-{}", process::id()));
        // The file is not emptied first, since another process may be reading it.
        let file = fs::File::options().write(true).create(true).truncate(false).open(path);
        file.and_then(|file| file.write_all_at(&used.to_ne_bytes(), 0))
            .expect("STAND_IN_CUDA names a folder");
    }
}

/// A process that has died but has not been waited for has no executable any more.
fn is_alive(process: u32) -> bool {
    fs::read_link(format!("/proc/{process}/exe")).is_ok()
}
