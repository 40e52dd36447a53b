//! A mapped range of a POSIX shared-memory object, which its owner can shrink.

use std::{fs::File, os::unix::fs::MetadataExt};

use rustix::{fs::Mode, io::Errno, shm};

use super::{fault::Guard, mapping::Mapping};
use crate::{Error, Quoted, Result};

pub struct Object {
    pub key: String,
    pub offset: u64,
    /// Kept open to ask for its size.
    file: File,
    /// Device and inode: two keys or two regions can mean one object.
    pub(super) identity: (u64, u64),
    pub(super) mapping: Mapping,
}

impl Object {
    /// One that a client made.
    pub fn open(key: &str, offset: u64, byte_size: u64) -> Result<Self> {
        let file = shm::open(key, shm::OFlags::RDWR, Mode::empty()).map_err(|errno| {
            let advice = match errno {
                Errno::NOENT => {
                    "; create it first, and share /dev/shm between containers (docker --ipc=host)"
                }
                Errno::ACCESS => "; the server's user needs to read and write it",
                Errno::INVAL => "; a key is a slash and then a name with no slash, such as /input",
                _ => "",
            };
            Error::invalid(format!(
                "cannot open shared-memory key {}: {errno}{advice}",
                Quoted(key)
            ))
        })?;
        Self::map(key, file.into(), offset, byte_size, Some(Guard::claim()?))
    }

    /// A new one of our own. Its pages are set aside at once, so touching them cannot fault.
    pub fn create(key: &str, byte_size: u64) -> Result<Self> {
        let failed = |errno| {
            Error::unavailable(format!(
                "cannot make {byte_size} bytes of shared memory: {errno}; check the room in /dev/shm"
            ))
        };
        let flags = shm::OFlags::CREATE | shm::OFlags::EXCL | shm::OFlags::RDWR;
        let file = File::from(shm::open(key, flags, Mode::RUSR | Mode::WUSR).map_err(failed)?);
        let sized =
            rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, byte_size.max(1));
        let object = sized.map_err(failed).and_then(|()| Self::map(key, file, 0, byte_size, None));
        object.inspect_err(|_| Self::unlink(key))
    }

    /// Frees the name. Whoever has the object open keeps it.
    pub fn unlink(key: &str) {
        let _ = shm::unlink(key);
    }

    fn map(
        key: &str,
        file: File,
        offset: u64,
        byte_size: u64,
        guard: Option<Guard>,
    ) -> Result<Self> {
        let metadata = file.metadata().map_err(|error| Error::internal(error.to_string()))?;
        if byte_size == 0 {
            return Err(Error::invalid("byte_size must be at least 1"));
        }
        if offset.checked_add(byte_size).is_none_or(|end| end > metadata.len()) {
            return Err(Error::invalid(format!(
                "key {} holds {} bytes, too few for {byte_size} at offset {offset}",
                Quoted(key),
                metadata.len(),
            )));
        }
        let mapping = Mapping::new(&file, offset, byte_size as usize, guard)?;
        Ok(Self {
            key: key.to_owned(),
            offset,
            identity: (metadata.dev(), metadata.ino()),
            mapping,
            file,
        })
    }

    /// What is wrong with the mapping up to `end`, if anything.
    pub(super) fn damage(&self, end: usize) -> Option<String> {
        // A cut inside the last page raises no fault, so the size has to be asked for as well.
        let size = rustix::fs::fstat(&self.file).map_or(0, |stat| stat.st_size as u64);
        if size < self.offset + end as u64 {
            Some(format!("has shrunk to {size} bytes"))
        } else {
            self.mapping
                .is_poisoned()
                .then(|| "shrank while in use, or its file system is full".to_owned())
        }
    }
}
