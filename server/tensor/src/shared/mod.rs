//! Memory that other processes lend to us or we to them, on the host or on a GPU.

#[allow(unsafe_code)]
mod fault;
#[allow(unsafe_code)]
mod mapping;
mod object;
mod region;
mod segment;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};

pub use self::{
    object::Object,
    region::{Lease, Memory, Region},
    segment::Segment,
};
use crate::{Device, DeviceMemory, Error, ErrorKind, Quoted, Result};

const MAX_NAME_BYTES: usize = 1024;
const MAX_REGIONS: usize = 4096;

/// Gives room to the outputs that a caller takes by reference.
pub trait Outbox: Send + Sync + std::fmt::Debug {
    /// `None` if a tensor of that size is to be sent as usual.
    fn allocate(&self, byte_size: usize, device: Option<Device>) -> Result<Option<Lease>>;

    /// Whether [`Self::allocate`] gave this.
    fn holds(&self, lease: &Lease) -> bool;
}

/// The registered regions. As in Triton, system and CUDA regions share one set of names.
#[derive(Default)]
pub struct Regions {
    named: RwLock<BTreeMap<String, Arc<Region>>>,
    /// Unregistered, and perhaps still in use.
    draining: Mutex<Vec<Weak<Region>>>,
}

/// Regions that no new request can name.
pub struct Unregistered {
    own: Vec<Arc<Region>>,
    /// From a call that did not wait to the end, and is now repeated.
    earlier: Vec<Weak<Region>>,
}

impl Unregistered {
    /// Whether a request may yet read or write any of them. If not, dropping this closes them.
    pub fn is_leased(&self) -> bool {
        self.own.iter().any(|region| Arc::strong_count(region) > 1)
            || self.earlier.iter().any(|region| region.strong_count() > 0)
    }
}

impl Regions {
    pub fn register(&self, name: &str, key: &str, offset: u64, byte_size: u64) -> Result<()> {
        self.insert(name, || Object::open(key, offset, byte_size).map(Memory::Object)).map(drop)
    }

    /// May take a second, for the first region on a GPU.
    pub fn register_cuda(
        &self,
        name: &str,
        handle: &[u8],
        device_id: i64,
        byte_size: u64,
    ) -> Result<Weak<Region>> {
        let open = || {
            let handle = handle.try_into().map_err(|_| {
                Error::invalid(format!(
                    "raw_handle must have {} bytes, not {}",
                    crate::HANDLE_BYTES,
                    handle.len()
                ))
            })?;
            if byte_size == 0 {
                return Err(Error::invalid("byte_size must be at least 1"));
            }
            DeviceMemory::import(Device::open(device_id)?, handle, byte_size).map(Memory::Device)
        };
        self.insert(name, || {
            open().map_err(|error| error.context(format_args!("CUDA device {device_id}")))
        })
    }

    fn insert(&self, name: &str, open: impl FnOnce() -> Result<Memory>) -> Result<Weak<Region>> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "a region's name must have 1 to {MAX_NAME_BYTES} bytes, not {}",
                name.len()
            )));
        }
        let memory = open().map_err(|error| {
            error.context(format_args!("cannot register region {}", Quoted(name)))
        })?;
        let (region, mut regions) = (Arc::new(Region::new(name, memory)), self.named.write());
        let is_full = regions.len() >= MAX_REGIONS;
        let outcome = match regions.entry(name.to_owned()) {
            Entry::Occupied(_) => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("region {} is already registered; unregister it first", Quoted(name)),
            )),
            Entry::Vacant(_) if is_full => Err(Error::unavailable(format!(
                "cannot register region {}: there are {MAX_REGIONS} already; unregister some",
                Quoted(name)
            ))),
            Entry::Vacant(place) => Ok(Arc::downgrade(place.insert(Arc::clone(&region)))),
        };
        drop(regions);
        outcome
    }

    /// Frees the names at once. The memory stays mapped until the last lease on it ends.
    pub fn unregister(&self, mut is_chosen: impl FnMut(&Arc<Region>) -> bool) -> Unregistered {
        let mut draining = self.draining.lock();
        draining.retain(|region| region.strong_count() > 0);
        let mut earlier = draining.clone();
        earlier.retain(|region| region.upgrade().is_some_and(|region| is_chosen(&region)));
        let mut named = self.named.write();
        let own = Vec::from_iter(named.extract_if(.., |_, it| is_chosen(it)).map(|(_, it)| it));
        draining.extend(own.iter().map(Arc::downgrade));
        Unregistered { own, earlier }
    }

    pub fn get(&self, name: &str) -> Result<Arc<Region>> {
        self.named.read().get(name).cloned().ok_or_else(|| {
            Error::not_found(format!("shared-memory region {} is not registered", Quoted(name)))
        })
    }

    pub fn all(&self) -> Vec<Arc<Region>> {
        self.named.read().values().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::fs::FileExt};

    use rustix::{fs::Mode, shm};

    use super::*;
    use crate::Buffer;

    struct Object {
        key: String,
        file: File,
    }

    impl Object {
        fn new(test: &str, byte_size: u64) -> Self {
            let key = format!("/despina-{}-{test}", std::process::id());
            let flags = shm::OFlags::CREATE | shm::OFlags::RDWR;
            let file = File::from(shm::open(&key, flags, Mode::RUSR | Mode::WUSR).unwrap());
            file.set_len(byte_size).unwrap();
            Self { key, file }
        }

        fn region(&self, offset: u64, byte_size: u64) -> Arc<Region> {
            let object = super::Object::open(&self.key, offset, byte_size).unwrap();
            Arc::new(Region::new("r", Memory::Object(object)))
        }
    }

    impl Drop for Object {
        fn drop(&mut self) {
            shm::unlink(&self.key).unwrap();
        }
    }

    #[test]
    fn each_offset_applies_once_even_off_a_page_boundary() {
        let object = Object::new("offsets", 8192);
        object.file.write_all_at(b"here", 4100 + 64).unwrap();
        let lease = object.region(4100, 128).lease(64, 4).unwrap();
        assert_eq!(Buffer::Shared(lease).to_bytes(), &b"here"[..]);
    }

    #[test]
    fn a_lease_stays_inside_its_region() {
        let object = Object::new("bounds", 4096);
        let region = object.region(0, 64);
        assert!(region.lease(0, 64).is_ok());
        for (offset, byte_size) in [(1, 64), (65, 0), (u64::MAX, 2)] {
            assert!(region.lease(offset, byte_size).is_err());
        }
    }

    #[test]
    fn touching_memory_that_has_gone_fails_the_lease_and_not_the_process() {
        let object = Object::new("shrunk", 1 << 16);
        let region = object.region(0, 1 << 16);
        let lease = region.lease(0, 1 << 16).unwrap();
        object.file.set_len(0).unwrap();
        assert!(lease.write(&vec![1; 1 << 16].into()).is_err());

        // We now map private memory, so a regrown object must be registered again.
        object.file.set_len(1 << 16).unwrap();
        assert!(region.lease(0, 1).is_err());
        assert!(object.region(0, 1 << 16).lease(0, 1).is_ok());
    }

    #[test]
    fn shrinking_within_a_page_is_noticed_though_nothing_faults() {
        let object = Object::new("tail", 64);
        let lease = object.region(0, 64).lease(0, 64).unwrap();
        object.file.set_len(16).unwrap();
        assert!(lease.verify().is_err());
    }

    #[test]
    fn a_segment_goes_to_one_receiver_and_is_reused_only_once_that_is_done() {
        let owner = Segment::create(10).unwrap();
        let receiver =
            Segment::adopt(std::os::fd::AsFd::as_fd(&owner).try_clone_to_owned().unwrap()).unwrap();
        owner.offer(1);
        assert!(!receiver.claim(2) && receiver.claim(1) && !receiver.claim(1) && owner.is_out(1));
        receiver.release(1);
        assert!(!owner.is_out(1) && owner.withdraw());
        owner.offer(2);
        assert!(owner.withdraw() && !receiver.claim(2));
        owner.offer(3);
        assert!(receiver.claim(3) && !owner.withdraw());
        assert!(
            Segment::adopt(Object::new("unsealed", 8192).file.try_clone().unwrap().into()).is_err()
        );
    }

    #[test]
    fn overlap_is_seen_across_regions_of_one_object() {
        let object = Object::new("overlap", 256);
        let low = object.region(0, 128).lease(0, 100).unwrap();
        let high = object.region(64, 128);
        assert!(low.overlaps(&high.lease(35, 8).unwrap()));
        assert!(!low.overlaps(&high.lease(36, 8).unwrap()));
    }
}
