//! How much memory this process may use, and how much it is using.

use std::{
    fs,
    path::{Path, PathBuf},
};

use procfs_core::{
    FromRead, ProcessCGroup, ProcessCGroups, VmStat,
    process::{MountInfo, MountInfos, StatM},
};

/// A system that has no `/proc` is taken to have the memory of a small laptop.
const ASSUMED_MACHINE_BYTES: usize = 8 << 30;

/// Returns the machine's memory, within the limits of this process's cgroup and of those above it.
pub fn machine_bytes() -> usize {
    let groups = ProcessCGroups::from_file("/proc/self/cgroup").map(|groups| groups.0);
    let mounts = MountInfos::from_file("/proc/self/mountinfo").map(|mounts| mounts.0);
    let physical = meminfo_bytes("MemTotal").map_or(ASSUMED_MACHINE_BYTES, |bytes| bytes as usize);
    limit_files(&groups.unwrap_or_default(), &mounts.unwrap_or_default())
        .iter()
        .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok())
        .fold(physical, usize::min)
}

/// Returns this process's resident memory without mapped files, which the kernel can take back.
/// Returns 0 on a system that has no `/proc`.
pub fn resident_bytes() -> usize {
    let Ok(pages) = StatM::from_file("/proc/self/statm") else { return 0 };
    pages.resident.saturating_sub(pages.shared) as usize * rustix::param::page_size()
}

/// Returns the figure with this name from `/proc/meminfo`, such as `MemTotal`, in bytes.
pub fn meminfo_bytes(name: &str) -> Option<u64> {
    // `VmStat` takes any lines of a name and a number. `Meminfo` would fail in a sandbox such as
    // gVisor, which lacks fields that it needs.
    bytes_in(&VmStat::from_file("/proc/meminfo").ok()?, name)
}

fn bytes_in(VmStat(kibibytes): &VmStat, name: &str) -> Option<u64> {
    u64::try_from(*kibibytes.get(&format!("{name}:"))?).ok()?.checked_mul(1024)
}

/// Where one version of cgroups keeps a group's memory limits.
struct CgroupVersion {
    file_system: &'static str,
    usual_mount_point: &'static str,
    limit_files: &'static [&'static str],
}

const CGROUP_V1: CgroupVersion = CgroupVersion {
    file_system: "cgroup",
    usual_mount_point: "/sys/fs/cgroup/memory",
    limit_files: &["memory.limit_in_bytes"],
};

const CGROUP_V2: CgroupVersion = CgroupVersion {
    file_system: "cgroup2",
    usual_mount_point: "/sys/fs/cgroup",
    // Above `memory.high` a process is not killed, but it is slowed until it is of no use.
    limit_files: &["memory.max", "memory.high"],
};

/// Lists the files that may hold a memory limit for a process in these groups.
fn limit_files(groups: &[ProcessCGroup], mounts: &[MountInfo]) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for group in groups {
        let version = if group.controllers.is_empty() {
            CGROUP_V2
        } else if group.controllers.iter().any(|controller| controller == "memory") {
            CGROUP_V1
        } else {
            continue;
        };
        // A container's mount may show only the part of the tree below the container's own group.
        let trees = mounts
            .iter()
            .filter(|mount| mount.fs_type == version.file_system)
            .map(|mount| (mount.root.as_str(), mount.mount_point.as_path()))
            .chain([("/", Path::new(version.usual_mount_point))]);
        for (root, mount_point) in trees {
            let Ok(own_group) = Path::new(&group.pathname).strip_prefix(root) else { continue };
            for ancestor in own_group.ancestors() {
                let folder = mount_point.join(ancestor);
                files.extend(version.limit_files.iter().map(|name| folder.join(name)));
            }
        }
    }
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(groups: &str, mounts: &str, expected: &[&str]) {
        let groups = ProcessCGroups::from_read(groups.as_bytes()).unwrap();
        let mounts = MountInfos::from_read(mounts.as_bytes()).unwrap();
        let files = limit_files(&groups.0, &mounts.0);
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

    #[test]
    fn a_meminfo_with_few_fields_is_read() {
        let meminfo =
            VmStat::from_read(&b"MemTotal:       8 kB\nMemAvailable:   3 kB\n"[..]).unwrap();
        assert_eq!(bytes_in(&meminfo, "MemTotal"), Some(8 << 10));
        assert_eq!(bytes_in(&meminfo, "MemAvailable"), Some(3 << 10));
        assert_eq!(bytes_in(&meminfo, "Slab"), None);
    }

    #[test]
    #[cfg(target_os = "linux")]
    fn memory_that_has_been_written_is_resident() {
        let written = std::hint::black_box(vec![1_u8; 32 << 20]);
        assert!((written.len()..machine_bytes()).contains(&resident_bytes()));
    }
}
