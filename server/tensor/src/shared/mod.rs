//! System shared memory: ranges of POSIX objects that clients own and lend to us.

#[allow(unsafe_code)]
mod fault;
#[allow(unsafe_code)]
mod mapping;
mod region;

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Weak},
};

use parking_lot::RwLock;

pub use self::region::{Lease, Region};
use crate::{Error, ErrorKind, Quoted, Result};

const MAX_NAME_BYTES: usize = 1024;

/// The registered regions, by name.
#[derive(Default)]
pub struct Regions(RwLock<BTreeMap<String, Arc<Region>>>);

/// Regions that no new request can name.
pub struct Unregistered(Vec<Weak<Region>>);

impl Unregistered {
    /// Whether a request may yet read or write any of them.
    pub fn is_leased(&self) -> bool {
        self.0.iter().any(|region| region.strong_count() > 0)
    }
}

impl Regions {
    pub fn register(&self, name: &str, key: &str, offset: u64, byte_size: u64) -> Result<()> {
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(Error::invalid(format!(
                "a region's name must have 1 to {MAX_NAME_BYTES} bytes, not {}",
                name.len()
            )));
        }
        let region = Region::open(name, key, offset, byte_size).map_err(|error| {
            error.context(format_args!("cannot register region {}", Quoted(name)))
        })?;
        match self.0.write().entry(name.to_owned()) {
            Entry::Vacant(place) => {
                place.insert(Arc::new(region));
                Ok(())
            }
            Entry::Occupied(_) => Err(Error::new(
                ErrorKind::AlreadyExists,
                format!("region {} is already registered; unregister it first", Quoted(name)),
            )),
        }
    }

    /// Frees the name at once. The memory stays mapped until the last lease on it ends.
    pub fn unregister(&self, name: &str) -> Unregistered {
        let region = self.0.write().remove(name);
        Unregistered(region.iter().map(Arc::downgrade).collect())
    }

    pub fn unregister_all(&self) -> Unregistered {
        let regions = std::mem::take(&mut *self.0.write());
        Unregistered(regions.values().map(Arc::downgrade).collect())
    }

    pub fn get(&self, name: &str) -> Result<Arc<Region>> {
        self.0.read().get(name).cloned().ok_or_else(|| {
            Error::not_found(format!("shared-memory region {} is not registered", Quoted(name)))
        })
    }

    pub fn all(&self) -> Vec<Arc<Region>> {
        self.0.read().values().cloned().collect()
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
            Arc::new(Region::open("r", &self.key, offset, byte_size).unwrap())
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
    fn overlap_is_seen_across_regions_of_one_object() {
        let object = Object::new("overlap", 256);
        let low = object.region(0, 128).lease(0, 100).unwrap();
        let high = object.region(64, 128);
        assert!(low.overlaps(&high.lease(35, 8).unwrap()));
        assert!(!low.overlaps(&high.lease(36, 8).unwrap()));
    }
}
