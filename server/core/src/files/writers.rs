//! Tells a file that is still being written from one that is complete.

use std::{
    cell::LazyCell,
    collections::HashMap,
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use despina_tensor::{Error, Result};
use rustix::fs::{SeekFrom, seek};

use super::{extents, lease};

/// A sparse copy stores blocks of real zeros, such as a bias, as holes. Few of those are this long.
const LONG_HOLE_BYTES: u64 = 64 << 10;

/// The magic numbers of ZFS, SquashFS and EROFS, which make holes of zeros that were really written.
const ZERO_DROPPING_FILE_SYSTEMS: [u32; 3] = [0x2fc1_2fc1, 0x7371_7368, 0xe0f5_e1e2];

/// What is to be made of a file with parts that were never written.
#[derive(Clone, Copy, PartialEq)]
pub enum Gaps {
    Refuse,
    /// The model's own code may have made the file, as room to work in.
    Allow,
}

pub fn check_finished(files: impl Iterator<Item = PathBuf>, gaps: Gaps) -> Result<()> {
    let visible = LazyCell::new(visible_writers);
    for path in files {
        // Whoever needs a file that cannot be opened will say so.
        let Ok(file) = File::open(&path) else { continue };
        let writers = || path.canonicalize().ok().and_then(|path| visible.get(&path));
        let is_open = match lease::has_writer(&file) {
            Some(false) => false,
            lease => match writers() {
                // A Python model that is being replaced may keep a file of its own open.
                Some(writers) if writers.iter().copied().all(is_ours) => continue,
                Some(_) => true,
                // The writer may also have closed it just now.
                None => lease.is_some() && lease::has_writer(&file) == Some(true),
            },
        };
        if is_open {
            return Err(Error::unavailable(format!(
                "{} is still being written by another process; load the model once that has closed it",
                path.display()
            )));
        }
        if gaps == Gaps::Refuse && is_partly_written(&file) {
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

/// Zeros that were never written would pass for numbers in any format.
fn is_partly_written(file: &File) -> bool {
    let byte_size = file.metadata().map_or(0, |found| found.len());
    extents::has_unwritten(file, byte_size) || has_large_holes(file, byte_size)
}

/// Whether a hole ends the file or is long, or holes make up much of it.
fn has_large_holes(file: &File, byte_size: u64) -> bool {
    let drops_zeros = rustix::fs::fstatfs(file)
        .is_ok_and(|found| ZERO_DROPPING_FILE_SYSTEMS.contains(&(found.f_type as u32)));
    let (long_hole, share) = if drops_zeros { (u64::MAX, 16) } else { (LONG_HOLE_BYTES, 64) };
    let mut position = 0;
    let mut unwritten = 0;
    while let Ok(hole) = seek(file, SeekFrom::Hole(position))
        && hole < byte_size
    {
        match seek(file, SeekFrom::Data(hole)) {
            Ok(data) if data > hole => position = data,
            Err(rustix::io::Errno::NXIO) => return true,
            _ => break,
        }
        if position - hole >= long_hole {
            return true;
        }
        unwritten += position - hole;
    }
    unwritten > byte_size / share
}

/// Each file that is open for writing in a process that we may inspect, with those processes.
fn visible_writers() -> HashMap<PathBuf, Vec<u32>> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let mut writers = HashMap::<_, Vec<_>>::new();
    for process in entries(Path::new("/proc")) {
        let Ok(id) = process.file_name().to_string_lossy().parse::<u32>() else { continue };
        for descriptor in entries(&process.path().join("fd")) {
            // The link's own mode says how the file was opened.
            if descriptor.metadata().is_ok_and(|link| link.mode() & 0o200 != 0)
                && let Ok(path) = fs::read_link(descriptor.path())
            {
                writers.entry(path).or_default().push(id);
            }
        }
    }
    writers
}

/// Whether a process is this one, or descends from it.
fn is_ours(process: u32) -> bool {
    let parent = |process: &u32| {
        let status = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
        status.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
    };
    std::iter::successors(Some(process), parent).any(|ancestor| ancestor == std::process::id())
}
