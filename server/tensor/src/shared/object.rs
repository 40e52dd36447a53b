//! Opens and creates POSIX shared-memory objects, which back the protocol's system shared-memory
//! regions.

use std::{fs::File, os::unix::fs::MetadataExt};

use rustix::{fs::Mode, io::Errno, shm};

use super::{fault::SigbusGuard, mapping::Mapping};
use crate::{Error, Quoted, Result};

/// A mapped range of a POSIX shared-memory object. The process that made the object can shrink it
/// at any moment.
pub struct Object {
    /// The object's name, such as `/input`.
    pub key: String,
    /// The position in the object at which the range begins.
    pub offset: u64,
    /// The open object, which is kept so that its current size can be read.
    file: File,
    /// The object's device and inode. They tell when two keys or two regions mean the same object.
    pub(super) identity: (u64, u64),
    pub(super) mapping: Mapping,
}

impl Object {
    /// Maps a range of an object that a client has made.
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
        Self::map(key, file.into(), offset, byte_size, Some(SigbusGuard::claim()?))
    }

    /// Creates and maps an object of our own. Its pages are allocated at once, so touching them
    /// cannot fault.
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

    /// Removes an object's name. Any process that has the object open keeps it.
    pub fn unlink(key: &str) {
        let _ = shm::unlink(key);
    }

    fn map(
        key: &str,
        file: File,
        offset: u64,
        byte_size: u64,
        guard: Option<SigbusGuard>,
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

    /// Describes what is wrong with the mapping's first `end` bytes, or returns `None` if they are
    /// intact.
    pub(super) fn find_damage(&self, end: usize) -> Option<String> {
        // Truncation inside the last page raises no fault, so the size has to be checked as well.
        let size = rustix::fs::fstat(&self.file).map_or(0, |stat| stat.st_size as u64);
        if size < self.offset + end as u64 {
            Some(format!("has shrunk to {size} bytes"))
        } else if self.mapping.is_poisoned() {
            Some("shrank while in use, or its file system is full".to_owned())
        } else {
            None
        }
    }
}
