//! How much memory the process may have, and whether a model's weights still fit in it.
//!
//! The kernel kills a process that goes over its cgroup's limit, with every model in it. So weights
//! are counted before they are read.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use despina_tensor::{Error, Result};

/// For a system that does not say.
const USUAL_MACHINE_BYTES: usize = 8 << 30;

static RESERVED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The room that one model's weights take, from before they are read until this is dropped.
pub struct Reservation {
    byte_size: usize,
}

impl Reservation {
    pub fn new(byte_size: usize) -> Result<Self> {
        let limit = machine_bytes();
        check_within(byte_size, 0, limit)?;
        let reserved = RESERVED_BYTES.fetch_add(byte_size, Relaxed);
        let reservation = Self { byte_size };
        // Weights that are still loading are reserved, but not yet resident.
        let resident = kibibytes(&read("/proc/self/status"), "RssAnon:").unwrap_or(0);
        check_within(byte_size, reserved.max(resident), limit).map(|()| reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        RESERVED_BYTES.fetch_sub(self.byte_size, Relaxed);
    }
}

/// Refuses weights that would not fit even if nothing else were loaded.
pub fn check_weights_fit(byte_size: usize) -> Result<()> {
    check_within(byte_size, 0, machine_bytes())
}

fn check_within(byte_size: usize, used: usize, limit: usize) -> Result<()> {
    if used.saturating_add(byte_size) <= limit {
        return Ok(());
    }
    let finding = format!(
        "the model needs {} MiB of memory, and the limit of the machine or the cgroup is {} MiB",
        byte_size.div_ceil(1 << 20),
        limit >> 20
    );
    Err(match used {
        0 => Error::invalid(format!("{finding}; raise it, or use smaller or quantised weights")),
        _ => Error::unavailable(format!(
            "{finding}, of which {} are in use; raise it, or first unload a model",
            used >> 20
        )),
    })
}

/// The machine's memory, within the limits of the process's cgroup and of those above it.
pub fn machine_bytes() -> usize {
    let total = kibibytes(&read("/proc/meminfo"), "MemTotal:").unwrap_or(USUAL_MACHINE_BYTES);
    let files = limit_files(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"));
    files.iter().filter_map(|file| read(file).trim().parse().ok()).fold(total, usize::min)
}

/// The files that may hold a limit, from the contents of /proc/self/cgroup and /proc/self/mountinfo.
fn limit_files(groups: &str, mounts: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for line in groups.lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        // Above `memory.high` a process is not killed, but it is slowed until it is of no use.
        let (kind, usual_mount, names): (_, _, &[&str]) = match controllers {
            "" => ("cgroup2", "/sys/fs/cgroup", &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|controller| controller == "memory") => {
                ("cgroup", "/sys/fs/cgroup/memory", &["memory.limit_in_bytes"])
            }
            _ => continue,
        };
        // A container's mount may show only the part of the tree below its own group.
        for (root, mount) in mounts_of(kind, mounts).chain([("/", usual_mount)]) {
            let Ok(below) = Path::new(group).strip_prefix(root) else { continue };
            let folders = below.ancestors().map(|folder| Path::new(mount).join(folder));
            files
                .extend(folders.flat_map(|folder| names.iter().map(move |name| folder.join(name))));
        }
    }
    files
}

/// The root and the mount point of each mount of a kind of file system.
fn mounts_of<'a>(kind: &'a str, mounts: &'a str) -> impl Iterator<Item = (&'a str, &'a str)> {
    mounts.lines().filter_map(move |line| {
        let (place, source) = line.split_once(" - ")?;
        let mut paths = place.split(' ').skip(3);
        paths.next().zip(paths.next()).filter(|_| source.split(' ').next() == Some(kind))
    })
}

/// In bytes, what a line such as `MemTotal: 12 kB` says.
fn kibibytes(text: &str, label: &str) -> Option<usize> {
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next()?.parse::<usize>().ok()?.checked_mul(1024)
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(groups: &str, mounts: &str, expected: &[&str]) {
        let files = limit_files(groups, mounts);
        for file in expected {
            assert!(files.contains(&Path::new("/sys/fs/cgroup").join(file)), "{file}: {files:?}");
        }
    }

    #[test]
    fn limits_are_looked_for_in_each_group_above_the_process() {
        check("0::/a/b", "", &["a/b/memory.high", "a/memory.high", "a/memory.max", "memory.high"]);
        check(
            "5:cpu:/c\n4:blkio,memory:/a/b",
            "",
            &["memory/a/b/memory.limit_in_bytes", "memory/a/memory.limit_in_bytes"],
        );
        check(
            "4:memory:/docker/1/inner",
            "9 8 0:3 /docker/1 /sys/fs/cgroup/memory ro master:2 - cgroup cgroup rw,memory",
            &["memory/inner/memory.limit_in_bytes", "memory/memory.limit_in_bytes"],
        );
    }
}
