//! Unpacks the archives that `EXECUTION_ENV_PATH` names. Models that name the same archive share
//! one unpacked copy.

use std::{
    error::Error as _,
    fs::File,
    io::{self, BufRead, BufReader, Read},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use despina_core::{backend::Cancellation, files::FileStamp, scratch::Scratch};
use flate2::bufread::MultiGzDecoder;
use parking_lot::Mutex;

/// How often a load checks for its own cancellation while it waits for another load's unpacking.
const CANCELLATION_INTERVAL: Duration = Duration::from_millis(100);

/// The archives that some model uses. An archive that has changed on disk counts as another
/// archive.
#[derive(Default)]
pub struct ArchiveCache(Mutex<Vec<Arc<CachedArchive>>>);

struct CachedArchive {
    path: PathBuf,
    stamp: FileStamp,
    /// The unpacked folder, while a model holds it. This lock is held during the unpacking, which
    /// therefore holds up only the models that need this archive.
    unpacked: Mutex<Weak<Scratch>>,
}

impl ArchiveCache {
    /// Returns the folder with the archive's contents, and unpacks the archive if no model holds
    /// that folder. An error's text names the cause, and the fix where one is known.
    pub fn unpack(&self, path: &Path, cancellation: &Cancellation) -> io::Result<Arc<Scratch>> {
        let path = path.canonicalize()?;
        // Opening a named pipe would wait for its writer.
        if !path.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        let file = File::open(&path)?;
        let archive = self.entry_for(path, FileStamp::from(&file.metadata()?));
        let mut unpacked = loop {
            cancellation.check().map_err(io::Error::other)?;
            if let Some(unpacked) = archive.unpacked.try_lock_for(CANCELLATION_INTERVAL) {
                break unpacked;
            }
        };
        if let Some(folder) = unpacked.upgrade() {
            return Ok(folder);
        }
        let folder = Arc::new(Scratch::new().map_err(|error| unwritable(&error))?);
        write_programs(|| extract(file, folder.path(), cancellation))?;
        *unpacked = Arc::downgrade(&folder);
        Ok(folder)
    }

    /// Returns the entry for an archive, which is created if it is new. Unused entries are removed.
    fn entry_for(&self, path: PathBuf, stamp: FileStamp) -> Arc<CachedArchive> {
        let mut entries = self.0.lock();
        // Only a load that holds an archive's `Arc` locks it, so the lock below is taken only when
        // it is free.
        entries.retain(|archive| {
            Arc::strong_count(archive) > 1 || archive.unpacked.lock().strong_count() > 0
        });
        if let Some(known) = entries.iter().find(|known| known.path == path && known.stamp == stamp)
        {
            return Arc::clone(known);
        }
        let archive = Arc::new(CachedArchive { path, stamp, unpacked: Mutex::default() });
        entries.push(Arc::clone(&archive));
        archive
    }
}

/// Unpacks a tar file, which may be gzipped, into `folder`.
fn extract(file: File, folder: &Path, cancellation: &Cancellation) -> io::Result<()> {
    let mut file = BufReader::new(file);
    let other_format = |name| {
        Err(io::Error::other(format!("it is a {name} file; pack the environment as a .tar.gz")))
    };
    let bytes: Box<dyn Read> = match file.fill_buf()? {
        [0x1f, 0x8b, ..] => Box::new(MultiGzDecoder::new(file)),
        [b'P', b'K', 3, 4, ..] => return other_format("zip"),
        [b'B', b'Z', b'h', _, b'1', b'A', ..] => return other_format("bzip2"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => return other_format("xz"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => return other_format("zstd"),
        _ => Box::new(file),
    };
    let mut source = ArchiveReader { bytes, cancellation, has_ended: false, read_error: None };
    let outcome = tar::Archive::new(&mut source).unpack(folder);
    outcome.map_err(|error| explain_failure(&error, source))
}

/// Returns an error that says whether the archive, its disk or the temporary folder is at fault.
fn explain_failure(error: &io::Error, source: ArchiveReader<'_>) -> io::Error {
    // The text of `tar`'s error only names the entry. The reason is at the end of its chain of causes.
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    let reason = causes.filter_map(|cause| cause.downcast_ref::<io::Error>()).last();
    let reason = reason.unwrap_or(error);
    match source.read_error {
        _ if source.has_ended => io::Error::other("it ends too early; copy it again"),
        Some(read_error) => {
            io::Error::other(format!("it cannot be read ({read_error}); copy it again"))
        }
        None if reason.raw_os_error().is_some() => unwritable(reason),
        None => io::Error::other(format!(
            "it is damaged or is no .tar.gz ({}); make it with conda-pack or tar",
            reason.to_string().escape_debug()
        )),
    }
}

fn unwritable(reason: &io::Error) -> io::Error {
    let advice = "free some room there, or set TMPDIR to another folder";
    io::Error::other(format!("its files cannot be written into TMPDIR: {reason}; {advice}"))
}

/// Reads an archive's bytes, and fails once the load is cancelled. It remembers how reading went
/// wrong, which tells a faulty archive from a faulty disk.
struct ArchiveReader<'a> {
    bytes: Box<dyn Read>,
    cancellation: &'a Cancellation,
    has_ended: bool,
    read_error: Option<String>,
}

impl Read for ArchiveReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let outcome = match self.cancellation.check() {
            Ok(()) => self.bytes.read(buffer),
            Err(cancelled) => Err(io::Error::other(cancelled)),
        };
        match &outcome {
            Ok(count) => self.has_ended |= *count == 0 && !buffer.is_empty(),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => self.has_ended = true,
            Err(error) => self.read_error = Some(error.to_string()),
        }
        outcome
    }
}

/// Runs `write`, and then waits until the files that it wrote can be executed.
///
/// A file cannot be executed while it is open for writing (`ETXTBSY`). A child that another thread
/// forks meanwhile inherits all our descriptors, and keeps them until its `exec`. Such a child
/// inherits `inherited_end` too, so the other end reaches its end of file only once no child is left.
fn write_programs(write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let (inherited_end, mut watching_end) = UnixStream::pair()?;
    write()?;
    drop(inherited_end);
    // A program that embeds the C API may have forked a child that never calls `exec`.
    watching_end.set_read_timeout(Some(Duration::from_secs(10)))?;
    let _ = watching_end.read_to_end(&mut Vec::new());
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{
        fs,
        os::unix::{fs::PermissionsExt, process::CommandExt},
        process::Command,
        thread,
    };

    use despina_tensor::Error;

    use super::*;

    #[test]
    #[allow(unsafe_code)]
    fn a_program_can_run_though_a_process_was_started_while_it_was_written() {
        let folder = tempfile::tempdir().unwrap();
        let program = folder.path().join("program");
        let mut slow = Command::new("true");
        let (mut forked, signal) = UnixStream::pair().unwrap();
        let delay_exec = move || {
            io::Write::write_all(&mut &signal, b"!")?;
            thread::sleep(Duration::from_millis(300));
            Ok(())
        };
        // SAFETY: between the fork and the exec, the closure makes only two system calls.
        unsafe { slow.pre_exec(delay_exec) };
        thread::scope(|scope| {
            let write = || {
                fs::write(&program, "#!/bin/sh")?;
                let file = File::options().append(true).open(&program)?;
                file.set_permissions(fs::Permissions::from_mode(0o755))?;
                scope.spawn(move || slow.status().unwrap());
                forked.read_exact(&mut [0])
            };
            write_programs(write).unwrap();
            assert!(Command::new(&program).status().unwrap().success());
        });
    }

    fn write_archive(path: &Path) {
        let mut builder = tar::Builder::new(File::create(path).unwrap());
        let mut header = tar::Header::new_gnu();
        header.set_size(1);
        builder.append_data(&mut header, "file", &b"!"[..]).unwrap();
        builder.finish().unwrap();
    }

    #[test]
    fn an_unpacking_holds_up_no_other_archive_and_no_cancelled_load() {
        let folder = tempfile::tempdir().unwrap();
        let [slow, quick] = ["slow", "quick"].map(|name| folder.path().join(name));
        write_archive(&slow);
        write_archive(&quick);
        let archives = ArchiveCache::default();
        let under_way =
            archives.entry_for(slow.canonicalize().unwrap(), FileStamp::of(&slow).unwrap());
        let _unpacking = under_way.unpacked.lock();
        let cancellation = Cancellation::default();
        thread::scope(|scope| {
            let waiting = scope.spawn(|| archives.unpack(&slow, &cancellation).err());
            let unpacked = archives.unpack(&quick, &Cancellation::default()).unwrap();
            assert_eq!(fs::read(unpacked.path().join("file")).unwrap(), b"!");
            cancellation.cancel(Error::unavailable("unloaded"));
            assert_eq!(waiting.join().unwrap().unwrap().to_string(), "unloaded");
        });
        assert!(extract(File::open(&quick).unwrap(), folder.path(), &cancellation).is_err());
        assert!(!folder.path().join("file").exists());
    }
}
