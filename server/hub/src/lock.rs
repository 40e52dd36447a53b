//! The file lock that keeps two processes from downloading the same blob. `huggingface_hub` takes
//! the same lock.

use std::{
    fs::{self, File, TryLockError},
    io::{Error, ErrorKind, Result},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use crate::cancellation::CancellationCheck;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Takes the lock at `path`, which is held until the returned file is dropped. Returns `None` on a
/// file system that has no locks.
///
/// This waits for as long as the holder's download of `blob` makes progress, and fails once that
/// has stalled for `max_stall`.
pub fn acquire(
    path: &Path,
    blob: &Path,
    max_stall: Duration,
    cancellation: &CancellationCheck,
) -> Result<Option<File>> {
    let mut last_write = None;
    let mut last_progress = None;
    loop {
        // We may lack the right to write to another user's lock file, but can still lock it.
        let created = File::options().append(true).create(true).mode(0o664).open(path);
        let file = created.or_else(|error| File::open(path).map_err(|_| error))?;
        match file.try_lock() {
            // A holder may delete the file as it unlocks, and a lock on a deleted file keeps nobody
            // out.
            Ok(()) if file.metadata()?.nlink() > 0 => return Ok(Some(file)),
            Ok(()) | Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => {
                return Ok(None);
            }
            Err(TryLockError::Error(error)) => return Err(error),
        }
        let since = *last_progress.get_or_insert_with(|| {
            tracing::info!("waiting for another download, which holds {}", path.display());
            Instant::now()
        });
        let write = latest_write(blob);
        if write != last_write {
            last_write = write;
            last_progress = Some(Instant::now());
        } else if since.elapsed() > max_stall {
            let problem = format!(
                "another process holds {} and has downloaded nothing for {max_stall:?}; end it",
                path.display()
            );
            return Err(Error::new(ErrorKind::TimedOut, problem));
        }
        cancellation
            .sleep(POLL_INTERVAL)
            .map_err(|error| Error::new(ErrorKind::Interrupted, error.message))?;
    }
}

/// Returns when a partial copy of the blob was last written to. The name of each partial copy
/// begins with the blob's name.
fn latest_write(blob: &Path) -> Option<SystemTime> {
    let name = blob.file_name()?.as_encoded_bytes();
    let entries = fs::read_dir(blob.parent()?).ok()?.flatten();
    let partial = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(name));
    partial.filter_map(|entry| entry.metadata().ok()?.modified().ok()).max()
}
