//! The lock that keeps two processes from downloading one blob. `huggingface_hub` takes the same.

use std::{
    fs::{self, File, TryLockError},
    io::{Error, ErrorKind, Result},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
    time::{Duration, Instant, SystemTime},
};

use crate::interrupt::Interrupt;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Waits for as long as the holder's download of `blob` moves, and for `max_stall` once it does not.
/// Gives `None` on a file system that has no locks.
pub fn acquire(
    path: &Path,
    blob: &Path,
    max_stall: Duration,
    interrupt: &Interrupt,
) -> Result<Option<File>> {
    let mut last_write = None;
    let mut last_progress = None;
    loop {
        // Another user's lock file may be closed to our writes, and can be locked all the same.
        let created = File::options().append(true).create(true).mode(0o664).open(path);
        let file = created.or_else(|error| File::open(path).map_err(|_| error))?;
        match file.try_lock() {
            // A holder may delete the file as it lets go, and a lock on that keeps nobody out.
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
        interrupt
            .sleep(POLL_INTERVAL)
            .map_err(|it| Error::new(ErrorKind::Interrupted, it.message))?;
    }
}

/// When a partial copy of the blob was last written to. The name of each begins with the blob's.
fn latest_write(blob: &Path) -> Option<SystemTime> {
    let name = blob.file_name()?.as_encoded_bytes();
    let entries = fs::read_dir(blob.parent()?).ok()?.flatten();
    let partial = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(name));
    partial.filter_map(|entry| entry.metadata().ok()?.modified().ok()).max()
}
