//! Regions of memory that are not ours alone, and the leases that tensors hold on them.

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

/// The memory behind a [`Region`].
pub enum Memory {
    /// POSIX shared memory, which the process that made it can shrink.
    Object(Object),
    /// A sealed memfd, which cannot shrink.
    Segment(Arc<Segment>),
    /// A GPU's memory.
    Device(DeviceMemory),
}

/// A named block of shared or GPU memory. It is read and written only through a [`Lease`].
pub struct Region {
    name: String,
    memory: Memory,
    /// The first failure of a copy from the GPU. That copy yielded zeros, so from then on no lease
    /// verifies.
    failure: OnceLock<Error>,
    /// A further test that a lease must pass to verify.
    check: Option<Box<dyn Fn() -> Result<()> + Send + Sync>>,
    /// A value that lives as long as the region. It is declared after `memory`, so that it is
    /// dropped after it.
    attachment: Option<Box<dyn Any + Send + Sync>>,
}

/// A region's memory, reduced to the two cases that reading and writing tell apart.
enum MemoryView<'a> {
    /// A mapping, and the offset in it of the region's first byte.
    Host(&'a Mapping, usize),
    Device(&'a DeviceMemory),
}

impl Region {
    pub fn new(name: &str, memory: Memory) -> Self {
        Self {
            name: name.to_owned(),
            memory,
            failure: OnceLock::new(),
            check: None,
            attachment: None,
        }
    }

    /// Has each lease call `check` when it is verified. That is for memory whose owner may reuse it.
    pub fn with_check(self, check: impl Fn() -> Result<()> + Send + Sync + 'static) -> Self {
        Self { check: Some(Box::new(check)), ..self }
    }

    /// Returns a lease on the whole region, and attaches a value that is dropped when the last
    /// lease has ended. The value may own the memory, or tell its owner that it is free.
    pub fn into_lease(self, attachment: impl Any + Send + Sync) -> Lease {
        let region = Arc::new(Self { attachment: Some(Box::new(attachment)), ..self });
        Lease { range: 0..region.byte_size() as usize, region }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn memory(&self) -> &Memory {
        &self.memory
    }

    /// Returns the GPU that holds the memory, or `None` if it is host memory.
    pub fn device(&self) -> Option<Device> {
        if let Memory::Device(memory) = &self.memory { Some(memory.device()) } else { None }
    }

    pub fn byte_size(&self) -> u64 {
        match self.view() {
            MemoryView::Host(mapping, start) => (mapping.byte_size() - start) as u64,
            MemoryView::Device(memory) => memory.byte_size() as u64,
        }
    }

    /// Returns a lease on a range, after checking that the range is inside the region and that its
    /// memory is intact.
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

    /// Returns whether the two regions share any byte of memory.
    pub(super) fn overlaps(self: &Arc<Self>, other: &Arc<Self>) -> bool {
        let whole = |region: &Arc<Self>| Lease {
            region: Arc::clone(region),
            range: 0..region.byte_size() as usize,
        };
        whole(self).overlaps(&whole(other))
    }

    fn view(&self) -> MemoryView<'_> {
        match &self.memory {
            Memory::Object(object) => MemoryView::Host(&object.mapping, 0),
            Memory::Segment(segment) => MemoryView::Host(&segment.mapping, HEADER_BYTES),
            Memory::Device(memory) => MemoryView::Device(memory),
        }
    }

    fn add_context(&self, error: Error) -> Error {
        error.context(format_args!("region {}", Quoted(&self.name)))
    }
}

/// A range of a region. The region's memory stays mapped for as long as any lease on it lives.
#[derive(Clone)]
pub struct Lease {
    region: Arc<Region>,
    range: Range<usize>,
}

impl Lease {
    pub fn region(&self) -> &Arc<Region> {
        &self.region
    }

    /// Returns the value that [`Region::into_lease`] attached to the region, if it has the type `T`.
    pub fn attachment<T: Any>(&self) -> Option<&T> {
        self.region.attachment.as_ref()?.downcast_ref()
    }

    /// Returns the position of the range's first byte in the region.
    pub fn offset(&self) -> usize {
        self.range.start
    }

    pub fn byte_size(&self) -> usize {
        self.range.len()
    }

    pub fn device(&self) -> Option<Device> {
        self.region.device()
    }

    /// Returns the address of the range's first byte.
    ///
    /// If [`Self::device`] names a GPU, the address is on that GPU. Otherwise it is valid for reads
    /// and writes of `byte_size` bytes. What was read or written through it can be trusted only if
    /// [`Self::verify`] passes afterwards.
    pub fn address(&self) -> *mut u8 {
        match self.region.view() {
            MemoryView::Host(mapping, start) => mapping.pointer_to(&self.shifted(start)),
            MemoryView::Device(memory) => {
                std::ptr::without_provenance_mut(memory.address_of(&self.range) as usize)
            }
        }
    }

    /// Returns a lease on a part of this range. Panics if the part is out of bounds.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.byte_size());
        let start = self.range.start;
        Self { region: Arc::clone(&self.region), range: start + range.start..start + range.end }
    }

    /// Returns whether the two ranges share any byte of memory, even through different regions.
    pub fn overlaps(&self, other: &Self) -> bool {
        // A CUDA handle that is opened twice gives one address, so addresses can be compared. An
        // object that is mapped twice has two, so its identity and offsets are compared instead.
        let span = |lease: &Self| match &lease.region.memory {
            Memory::Object(object) => {
                (Some(object.identity), lease.shifted(object.offset as usize))
            }
            _ => (None, lease.address().addr()..lease.address().addr() + lease.byte_size()),
        };
        let (our_object, ours) = span(self);
        let (their_object, theirs) = span(other);
        our_object == their_object && ours.start < theirs.end && theirs.start < ours.end
    }

    /// Checks that the memory still backs the whole range, and that no copy from it has failed.
    pub fn verify(&self) -> Result<()> {
        let region = &self.region;
        if let Memory::Object(object) = &region.memory
            && let Some(problem) = object.find_damage(self.range.end)
        {
            return Err(Error::invalid(format!(
                "the object {} behind region {} {problem}; unregister the region and register it again",
                Quoted(&object.key),
                Quoted(&region.name),
            )));
        }
        if let Some(failure) = region.failure.get() {
            let message = format!("{failure}; unregister it and register it again");
            return Err(region.add_context(Error::new(failure.kind(), message)));
        }
        region.check.as_ref().map_or(Ok(()), |check| check())
    }

    /// Copies `buffer` to the start of the range, unless it is there already, and then verifies
    /// both.
    pub fn write(&self, buffer: &Buffer) -> Result<()> {
        if buffer.len() > self.byte_size() {
            return Err(Error::invalid(format!(
                "it takes {} bytes, but shared_memory_byte_size offers {} in region {}",
                buffer.len(),
                self.byte_size(),
                Quoted(&self.region.name),
            )));
        }
        if buffer.address() != self.address() {
            self.copy_from(buffer).map_err(|error| self.region.add_context(error))?;
        }
        buffer.verify()?;
        self.verify()
    }

    /// Copies directly between two mappings, or within one GPU, if the ranges do not overlap. Any
    /// other shared buffer goes through this process's own memory.
    fn copy_from(&self, buffer: &Buffer) -> Result<()> {
        let offset = self.range.start;
        let source = match buffer {
            Buffer::Shared(lease) => Some((lease, lease.region.view())),
            Buffer::Host(_) => None,
        };
        match (self.region.view(), source) {
            (
                MemoryView::Host(to, to_start),
                Some((source, MemoryView::Host(from, from_start))),
            ) if !source.overlaps(self) => {
                to.write_from(to_start + offset, from, &source.shifted(from_start));
                Ok(())
            }
            (MemoryView::Device(to), Some((source, MemoryView::Device(from))))
                if to.device() == from.device() && !source.overlaps(self) =>
            {
                to.write_from(offset, from, &source.range)
            }
            (MemoryView::Host(to, to_start), _) => {
                to.write(to_start + offset, &buffer.to_bytes());
                Ok(())
            }
            (MemoryView::Device(to), _) => to.write(offset, &buffer.to_bytes()),
        }
    }

    /// Copies the range to the end of `bytes`. If a copy from a GPU fails, zeros are appended
    /// instead, and [`Self::verify`] reports the failure.
    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) {
        match self.region.view() {
            MemoryView::Host(mapping, start) => mapping.append_to(&self.shifted(start), bytes),
            MemoryView::Device(memory) => {
                if let Err(error) = memory.append_to(&self.range, bytes) {
                    self.region.failure.get_or_init(|| error);
                    bytes.resize(bytes.len() + self.byte_size(), 0);
                }
            }
        }
    }

    /// Returns the range moved up by `by` bytes.
    fn shifted(&self, by: usize) -> Range<usize> {
        by + self.range.start..by + self.range.end
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{:?}]", self.region.name, self.range)
    }
}
