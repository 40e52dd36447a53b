//! Memory that other processes lend to us or we to them, on the host or on a GPU.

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
    registry::{Regions, Registry, Unregistered},
    segment::Segment,
};
use crate::{Device, Result};

/// Gives room to the outputs that a caller takes by reference.
pub trait Outbox: Send + Sync + std::fmt::Debug {
    /// `None` if a tensor of that size is to be sent as usual.
    fn allocate(&self, byte_size: usize, device: Option<Device>) -> Result<Option<Lease>>;

    /// Whether [`Self::allocate`] gave this.
    fn holds(&self, lease: &Lease) -> bool;
}

#[cfg(test)]
mod tests {
    use std::{fs::File, os::unix::fs::FileExt, sync::Arc};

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
