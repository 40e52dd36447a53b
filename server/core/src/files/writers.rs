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

use super::lease;

/// Files of plain weights, in which zeros that were never written would pass for numbers.
const WEIGHT_ENDINGS: [&str; 4] = [".safetensors", ".gguf", ".onnx_data", ".onnx.data"];

pub fn check_finished(files: impl Iterator<Item = PathBuf>) -> Result<()> {
    let visible = LazyCell::new(visible_writers);
    for path in files {
        // Whoever needs a file that cannot be opened will say so.
        let Ok(file) = File::open(&path) else { continue };
        let is_open = match lease::has_writer(&file) {
            Some(false) => false,
            lease => match path.canonicalize().ok().and_then(|path| visible.get(&path)) {
                // A Python model that is being replaced may keep a file of its own open.
                Some(writers) => !writers.iter().copied().all(is_ours),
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
        let name = path.to_string_lossy();
        if WEIGHT_ENDINGS.iter().any(|ending| name.ends_with(ending)) && is_partly_written(&file) {
            return Err(Error::unavailable(format!(
                "{name} is still being written, or was left unfinished: parts of it are allocated and \
                 hold no data; if it is complete, rewrite it with cp --sparse=never"
            )));
        }
    }
    Ok(())
}

/// Whether holes, which is what allocated and unwritten parts are, end the file or make up a sixteenth
/// of it. A file system may also store a few blocks of real zeros as holes.
fn is_partly_written(file: &File) -> bool {
    let byte_size = file.metadata().map_or(0, |found| found.len());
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
        unwritten += position - hole;
    }
    unwritten > byte_size / 16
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
