//! Tells a file that is still being written from one that is complete.

use std::{
    cell::LazyCell,
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use despina_tensor::{Error, Result};
use procfs_core::{FromRead, process::Stat};
use rustix::fs::{SeekFrom, seek};

use super::{extents, lease};

/// A sparse copy stores blocks of real zeros, such as a bias, as holes. Few of those are this long.
const LONG_HOLE_BYTES: u64 = 64 << 10;

/// The magic numbers of ZFS, SquashFS and EROFS, which make holes of zeros that were really written.
const ZERO_DROPPING_FILE_SYSTEMS: [u32; 3] = [0x2fc1_2fc1, 0x7371_7368, 0xe0f5_e1e2];

/// What to make of a file with parts that were never written, as a download in progress has.
#[derive(Clone, Copy, PartialEq)]
pub enum UnwrittenParts {
    Refuse,
    /// The model's own code may have made the file, as space to work in.
    Allow,
}

/// For each file that is open for writing, the ids of the processes that have it so.
type WritersByPath = HashMap<PathBuf, Vec<i32>>;

/// Fails if one of the files is still being written.
pub fn check_finished(
    files: impl Iterator<Item = PathBuf>,
    unwritten_parts: UnwrittenParts,
) -> Result<()> {
    // Walking /proc is slow, so it is done at most once, and only if a lease does not settle the matter.
    let visible = LazyCell::new(visible_writers);
    for path in files {
        // Whoever needs a file that cannot be opened will say so.
        let Ok(file) = File::open(&path) else { continue };
        let lease_answer = lease::has_writer(&file);
        if lease_answer != Some(false) {
            let writers = path.canonicalize().ok().and_then(|path| visible.get(&path));
            let has_other_writer = match writers {
                // The worker process of a model that is being replaced may keep a file of its own open.
                Some(writers) if writers.iter().copied().all(is_our_process) => continue,
                Some(_) => true,
                // The writer may be hidden from us, or may have closed the file just now.
                None => lease_answer.is_some() && lease::has_writer(&file) == Some(true),
            };
            if has_other_writer {
                return Err(Error::unavailable(format!(
                    "{} is still being written by another process; load the model once that has closed it",
                    path.display()
                )));
            }
        }
        if unwritten_parts == UnwrittenParts::Refuse && is_partly_written(&file) {
            return Err(Error::unavailable(format!(
                "{} is still being written, or was left unfinished: parts of it hold no data; if it is \
                 complete, replace it with a copy from cp --sparse=never --reflink=never (on ZFS, \
                 with compression off)",
                path.display()
            )));
        }
    }
    Ok(())
}

/// Returns whether parts of a file hold no data. They read as zeros, which would pass for numbers in any
/// format.
fn is_partly_written(file: &File) -> bool {
    let byte_size = file.metadata().map_or(0, |metadata| metadata.len());
    extents::has_unwritten(file, byte_size) || has_large_holes(file, byte_size)
}

/// Returns whether a hole ends the file or is long, or holes make up much of the file.
fn has_large_holes(file: &File, byte_size: u64) -> bool {
    let drops_zeros = rustix::fs::fstatfs(file)
        .is_ok_and(|info| ZERO_DROPPING_FILE_SYSTEMS.contains(&(info.f_type as u32)));
    let long_hole_bytes = if drops_zeros { u64::MAX } else { LONG_HOLE_BYTES };
    let max_total_bytes = if drops_zeros { byte_size / 16 } else { byte_size / 64 };
    let mut position = 0;
    let mut total_bytes = 0;
    while let Ok(hole_start) = seek(file, SeekFrom::Hole(position))
        && hole_start < byte_size
    {
        match seek(file, SeekFrom::Data(hole_start)) {
            Ok(data_start) if data_start > hole_start => position = data_start,
            // No data follows the hole.
            Err(rustix::io::Errno::NXIO) => return true,
            _ => break,
        }
        let hole_bytes = position - hole_start;
        if hole_bytes >= long_hole_bytes {
            return true;
        }
        total_bytes += hole_bytes;
    }
    total_bytes > max_total_bytes
}

/// Finds the files that are open for writing in the processes that we may inspect.
fn visible_writers() -> WritersByPath {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut writers = WritersByPath::new();
    for process in entries(Path::new("/proc")) {
        let Ok(pid) = process.file_name().to_string_lossy().parse::<i32>() else { continue };
        for descriptor in entries(&process.path().join("fd")) {
            // The link's own mode says how the file was opened.
            if descriptor.metadata().is_ok_and(|link| link.mode() & libc::S_IWUSR != 0)
                && let Ok(path) = fs::read_link(descriptor.path())
            {
                writers.entry(path).or_default().push(pid);
            }
        }
    }
    writers
}

/// Returns whether a process is this one, or descends from it.
fn is_our_process(pid: i32) -> bool {
    let own_pid = std::process::id().cast_signed();
    let parent_of = |pid: &i32| Some(Stat::from_file(format!("/proc/{pid}/stat")).ok()?.ppid);
    std::iter::successors(Some(pid), parent_of).any(|ancestor| ancestor == own_pid)
}
