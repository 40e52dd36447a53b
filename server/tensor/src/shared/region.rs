//! A registered range of a shared-memory object, and the leases that requests hold on it.

use std::{fmt, fs::File, ops::Range, os::unix::fs::MetadataExt, sync::Arc};

use rustix::{fs::Mode, io::Errno, shm};

use super::mapping::Mapping;
use crate::{Buffer, Error, Quoted, Result};

pub struct Region {
    name: String,
    key: String,
    offset: u64,
    /// Kept open to ask for the object's size, which its owner can change.
    object: File,
    /// Device and inode: two keys or two regions can mean one object.
    identity: (u64, u64),
    mapping: Mapping,
}

impl Region {
    pub(super) fn open(name: &str, key: &str, offset: u64, byte_size: u64) -> Result<Self> {
        let object = shm::open(key, shm::OFlags::RDWR, Mode::empty()).map(File::from).map_err(|errno| {
            let advice = match errno {
                Errno::NOENT => "; create it first, and share /dev/shm between containers (docker --ipc=host)",
                Errno::ACCESS => "; the server's user needs to read and write it",
                Errno::INVAL => "; a key is a slash and then a name with no slash, such as /input",
                _ => "",
            };
            Error::invalid(format!("cannot open shared-memory key {}: {errno}{advice}", Quoted(key)))
        })?;
        let metadata = object.metadata().map_err(|error| Error::internal(error.to_string()))?;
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
        Ok(Self {
            name: name.to_owned(),
            key: key.to_owned(),
            offset,
            identity: (metadata.dev(), metadata.ino()),
            mapping: Mapping::new(&object, offset, byte_size as usize)?,
            object,
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn key(&self) -> &str {
        &self.key
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    pub fn byte_size(&self) -> u64 {
        self.mapping.byte_size() as u64
    }

    pub fn lease(self: &Arc<Self>, offset: u64, byte_size: u64) -> Result<Lease> {
        match offset.checked_add(byte_size) {
            Some(end) if end <= self.byte_size() => {
                let lease =
                    Lease { region: Arc::clone(self), range: offset as usize..end as usize };
                lease.verify()?;
                Ok(lease)
            }
            _ => Err(Error::invalid(format!(
                "region {} holds {} bytes, too few for {byte_size} at offset {offset}",
                Quoted(&self.name),
                self.byte_size(),
            ))),
        }
    }
}

/// A range of a region, which stays mapped while the lease lives.
#[derive(Clone)]
pub struct Lease {
    region: Arc<Region>,
    range: Range<usize>,
}

impl Lease {
    pub fn byte_size(&self) -> usize {
        self.range.len()
    }

    /// Valid for reads and writes of `byte_size` bytes. Whatever was read or written through it
    /// counts only if [`Self::verify`] passes afterwards.
    pub fn as_ptr(&self) -> *mut u8 {
        self.region.mapping.pointer_to(&self.range)
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.byte_size());
        let start = self.range.start;
        Self { region: Arc::clone(&self.region), range: start + range.start..start + range.end }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.range_in_object(), other.range_in_object());
        self.region.identity == other.region.identity
            && ours.start < theirs.end
            && theirs.start < ours.end
    }

    /// Checks that the client's object still stands behind the whole range.
    pub fn verify(&self) -> Result<()> {
        let region = &self.region;
        // A cut inside the last page raises no fault, so the size has to be asked for as well.
        let size = rustix::fs::fstat(&region.object).map_or(0, |stat| stat.st_size as u64);
        let problem = if size < self.range_in_object().end {
            format!("has shrunk to {size} bytes")
        } else if region.mapping.is_poisoned() {
            "shrank while in use, or its file system is full".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::invalid(format!(
            "the object {} behind region {} {problem}; unregister the region and register it again",
            Quoted(&region.key),
            Quoted(&region.name),
        )))
    }

    /// Puts `buffer` at the start of the range, unless it is there already.
    pub fn write(&self, buffer: &Buffer) -> Result<()> {
        if buffer.len() > self.byte_size() {
            return Err(Error::invalid(format!(
                "it takes {} bytes, but shared_memory_byte_size offers {} in region {}",
                buffer.len(),
                self.byte_size(),
                Quoted(&self.region.name),
            )));
        }
        if buffer.as_ptr() != self.as_ptr() {
            self.region.mapping.write(self.range.start, &buffer.to_bytes());
        }
        self.verify()
    }

    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        self.region.mapping.append_to(&self.range, bytes);
    }

    fn range_in_object(&self) -> Range<u64> {
        self.region.offset + self.range.start as u64..self.region.offset + self.range.end as u64
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{:?}]", self.region.name, self.range)
    }
}
