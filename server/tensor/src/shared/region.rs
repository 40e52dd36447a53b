//! Memory that is not ours alone, and the leases that tensors hold on it.

use std::{
    any::Any,
    fmt,
    ops::Range,
    sync::{Arc, OnceLock},
};

use super::{
    mapping::Mapping,
    object::Object,
    segment::{HEADER_BYTES, Segment},
};
use crate::{Buffer, Device, DeviceMemory, Error, Quoted, Result};

pub enum Memory {
    Object(Object),
    Segment(Arc<Segment>),
    Device(DeviceMemory),
}

pub struct Region {
    name: String,
    memory: Memory,
    /// Why a copy from the GPU failed. Its bytes were zeros, so no lease verifies after that.
    failure: OnceLock<Error>,
    /// After `memory`, so that it is dropped after it.
    keeper: Option<Box<dyn Any + Send + Sync>>,
}

enum Place<'a> {
    /// With the offset of the region's first byte.
    Host(&'a Mapping, usize),
    Device(&'a DeviceMemory),
}

impl Region {
    pub fn new(name: &str, memory: Memory) -> Self {
        Self { name: name.to_owned(), memory, failure: OnceLock::new(), keeper: None }
    }

    /// A lease on all of it. `keeper` is dropped when the last lease has ended.
    pub fn kept_by(self, keeper: impl Any + Send + Sync) -> Lease {
        let region = Arc::new(Self { keeper: Some(Box::new(keeper)), ..self });
        Lease { range: 0..region.byte_size() as usize, region }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    pub fn device(&self) -> Option<Device> {
        if let Memory::Device(memory) = &self.memory { Some(memory.device()) } else { None }
    }

    pub fn byte_size(&self) -> u64 {
        match self.place() {
            Place::Host(mapping, start) => (mapping.byte_size() - start) as u64,
            Place::Device(memory) => memory.byte_size() as u64,
        }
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

    pub(super) fn overlaps(self: &Arc<Self>, other: &Arc<Self>) -> bool {
        let whole =
            |it: &Arc<Self>| Lease { region: Arc::clone(it), range: 0..it.byte_size() as usize };
        whole(self).overlaps(&whole(other))
    }

    fn place(&self) -> Place<'_> {
        match &self.memory {
            Memory::Object(object) => Place::Host(&object.mapping, 0),
            Memory::Segment(segment) => Place::Host(&segment.mapping, HEADER_BYTES),
            Memory::Device(memory) => Place::Device(memory),
        }
    }

    fn about(&self, error: Error) -> Error {
        error.context(format_args!("region {}", Quoted(&self.name)))
    }
}

/// A range of a region, which stays mapped while the lease lives.
#[derive(Clone)]
pub struct Lease {
    region: Arc<Region>,
    range: Range<usize>,
}

impl Lease {
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    pub fn keeper<T: Any>(&self) -> Option<&T> {
        self.region.keeper.as_ref()?.downcast_ref()
    }

    pub fn offset(&self) -> usize {
        self.range.start
    }

    pub fn byte_size(&self) -> usize {
        self.range.len()
    }

    pub fn device(&self) -> Option<Device> {
        self.region.device()
    }

    /// On [`Self::device`], if there is one, and else valid for reads and writes of `byte_size`
    /// bytes. What was read or written through it counts only if [`Self::verify`] passes afterwards.
    pub fn address(&self) -> *mut u8 {
        match self.region.place() {
            Place::Host(mapping, start) => mapping.pointer_to(&self.shifted(start)),
            Place::Device(memory) => {
                std::ptr::without_provenance_mut(memory.address_of(&self.range) as usize)
            }
        }
    }

    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.byte_size());
        let start = self.range.start;
        Self { region: Arc::clone(&self.region), range: start + range.start..start + range.end }
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        // A handle that is opened twice gives one address, and an object that is mapped twice two.
        let span = |lease: &Self| match &lease.region.memory {
            Memory::Object(object) => {
                (Some(object.identity), lease.shifted(object.offset as usize))
            }
            _ => (None, lease.address().addr()..lease.address().addr() + lease.byte_size()),
        };
        let ((our_object, ours), (their_object, theirs)) = (span(self), span(other));
        our_object == their_object && ours.start < theirs.end && theirs.start < ours.end
    }

    /// Checks that the memory still stands behind the whole range.
    pub fn verify(&self) -> Result<()> {
        let region = &self.region;
        if let Memory::Object(object) = &region.memory
            && let Some(problem) = object.damage(self.range.end)
        {
            return Err(Error::invalid(format!(
                "the object {} behind region {} {problem}; unregister the region and register it again",
                Quoted(&object.key),
                Quoted(&region.name),
            )));
        }
        region.failure.get().map_or(Ok(()), |failure| {
            Err(region.about(Error::new(
                failure.kind(),
                format!("{failure}; unregister it and register it again"),
            )))
        })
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
        let at = self.range.start;
        let source = if let Buffer::Shared(source) = buffer { Some(source) } else { None };
        let written =
            match (self.region.place(), source.map(|source| (source, source.region.place()))) {
                _ if buffer.address() == self.address() => Ok(()),
                (Place::Host(to, start), Some((source, Place::Host(from, lead))))
                    if !source.overlaps(self) =>
                {
                    to.write_from(start + at, from, &source.shifted(lead));
                    Ok(())
                }
                (Place::Device(to), Some((source, Place::Device(from))))
                    if to.device() == from.device() && !source.overlaps(self) =>
                {
                    to.write_from(at, from, &source.range)
                }
                (Place::Host(to, start), _) => {
                    to.write(start + at, &buffer.to_bytes());
                    Ok(())
                }
                (Place::Device(to), _) => to.write(at, &buffer.to_bytes()),
            };
        written.map_err(|error| self.region.about(error))?;
        buffer.verify().and_then(|()| self.verify())
    }

    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        match self.region.place() {
            Place::Host(mapping, start) => mapping.append_to(&self.shifted(start), bytes),
            Place::Device(memory) => {
                if let Err(error) = memory.append_to(&self.range, bytes) {
                    self.region.failure.get_or_init(|| error);
                    bytes.resize(bytes.len() + self.byte_size(), 0);
                }
            }
        }
    }

    fn shifted(&self, by: usize) -> Range<usize> {
        by + self.range.start..by + self.range.end
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{:?}]", self.region.name, self.range)
    }
}
