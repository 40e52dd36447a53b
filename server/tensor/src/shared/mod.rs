//! Memory that other processes lend to us, or that we lend to them, on the host or on a GPU.
//!
//! A [`Region`] is a named block of such memory, and a [`Lease`] is a tensor's range of one. The
//! memory is a client's POSIX shared-memory [`Object`], a sealed [`Segment`], or a GPU's. The
//! [`RegionRegistry`] holds the regions that clients have registered.

#[allow(unsafe_code)]
mod fault;
#[allow(unsafe_code)]
mod mapping;
mod object;
mod region;
mod registry;
mod segment;

pub use self::{
    object::Object,
    region::{Lease, Memory, Region},
    registry::{RegionRegistry, Regions, Unregistered},
    segment::Segment,
};
use crate::{Device, Result};

/// Allocates the memory of the outputs that a caller takes by reference.
pub trait OutputAllocator: Send + Sync + std::fmt::Debug {
    /// Returns memory for an output, on `device` if that is set. Returns `None` if an output of
    /// this size is to be sent in the response as usual.
    fn allocate(&self, byte_size: usize, device: Option<Device>) -> Result<Option<Lease>>;

    /// Returns whether this lease is output memory from [`Self::allocate`].
    fn holds(&self, lease: &Lease) -> bool;
}

#[cfg(test)]
mod tests {
    use std::{
        fs::File,
        os::{fd::AsFd, unix::fs::FileExt},
        sync::Arc,
    };

    use rustix::{fs::Mode, shm};

    use super::*;
    use crate::Buffer;

    /// A shared-memory object as a client holds it, which the test can write and shrink.
    struct ClientObject {
        key: String,
        file: File,
    }

    impl ClientObject {
        fn new(test: &str, byte_size: u64) -> Self {
            let key = format!("/despina-{}-{test}", std::process::id());
            let flags = shm::OFlags::CREATE | shm::OFlags::RDWR;
            let file = File::from(shm::open(&key, flags, Mode::RUSR | Mode::WUSR).unwrap());
            file.set_len(byte_size).unwrap();
            Self { key, file }
        }

        fn region(&self, offset: u64, byte_size: u64) -> Arc<Region> {
            let object = Object::open(&self.key, offset, byte_size).unwrap();
            Arc::new(Region::new("r", Memory::Object(object)))
        }
    }

    impl Drop for ClientObject {
        fn drop(&mut self) {
            shm::unlink(&self.key).unwrap();
        }
    }

    #[test]
    fn each_offset_applies_once_even_off_a_page_boundary() {
        let object = ClientObject::new("offsets", 8192);
        object.file.write_all_at(b"here", 4100 + 64).unwrap();
        let lease = object.region(4100, 128).lease(64, 4).unwrap();
        assert_eq!(Buffer::Shared(lease).to_bytes(), &b"here"[..]);
    }

    #[test]
    fn a_lease_stays_inside_its_region() {
        let object = ClientObject::new("bounds", 4096);
        let region = object.region(0, 64);
        assert!(region.lease(0, 64).is_ok());
        for (offset, byte_size) in [(1, 64), (65, 0), (u64::MAX, 2)] {
            assert!(region.lease(offset, byte_size).is_err());
        }
    }

    #[test]
    fn touching_memory_that_has_gone_fails_the_lease_and_not_the_process() {
        let object = ClientObject::new("shrunk", 1 << 16);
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
        let object = ClientObject::new("tail", 64);
        let lease = object.region(0, 64).lease(0, 64).unwrap();
        object.file.set_len(16).unwrap();
        assert!(lease.verify().is_err());
    }

    #[test]
    fn a_segment_goes_to_one_receiver_and_is_reused_only_once_that_is_done() {
        let owner = Segment::create(10).unwrap();
        let receiver = Segment::adopt(owner.as_fd().try_clone_to_owned().unwrap()).unwrap();

        owner.offer(1);
        assert!(!receiver.claim(2), "another turn's tensor was claimed");
        assert!(receiver.claim(1));
        assert!(!receiver.claim(1), "one tensor was claimed twice");
        assert!(owner.is_outstanding(1));
        receiver.release(1);
        assert!(!owner.is_outstanding(1));
        assert!(owner.withdraw());

        owner.offer(2);
        assert!(owner.withdraw());
        assert!(!receiver.claim(2), "a withdrawn tensor was claimed");

        owner.offer(3);
        assert!(receiver.claim(3));
        assert!(!owner.withdraw(), "a segment that is still read was called reusable");

        let unsealed = ClientObject::new("unsealed", 8192);
        assert!(Segment::adopt(unsealed.file.try_clone().unwrap().into()).is_err());
    }

    #[test]
    fn overlap_is_seen_across_regions_of_one_object() {
        let object = ClientObject::new("overlap", 256);
        let low = object.region(0, 128).lease(0, 100).unwrap();
        let high = object.region(64, 128);
        assert!(low.overlaps(&high.lease(35, 8).unwrap()));
        assert!(!low.overlaps(&high.lease(36, 8).unwrap()));
    }
}
