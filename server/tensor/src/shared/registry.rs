//! The regions that clients have registered, by owner and name.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};

use super::{Memory, Object, Region};
use crate::{Device, DeviceMemory, Error, ErrorKind, Quoted, Result};

const MAX_NAME_BYTES: usize = 1024;
const MAX_REGIONS: usize = 4096;

/// Stands for a caller's key.
type Owner = [u8; 16];

/// Every owner's regions.
#[derive(Default)]
pub struct Registry {
    named: RwLock<BTreeMap<Owner, BTreeMap<String, Arc<Region>>>>,
    /// Unregistered, and perhaps still in use.
    draining: Mutex<Vec<(Owner, Weak<Region>)>>,
}

/// One owner's regions. As in Triton, system and CUDA regions share one set of names.
#[derive(Clone, Copy)]
pub struct Regions<'a> {
    registry: &'a Registry,
    owner: Owner,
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

impl Registry {
    pub fn of(&self, owner: Owner) -> Regions<'_> {
        Regions { registry: self, owner }
    }

    /// Frees the names at once. The memory stays mapped until the last lease on it ends.
    pub fn unregister(
        &self,
        mut is_chosen: impl FnMut(&Owner, &Arc<Region>) -> bool,
    ) -> Unregistered {
        let mut draining = self.draining.lock();
        draining.retain(|(_, region)| region.strong_count() > 0);
        let earlier = draining
            .iter()
            .filter(|(owner, region)| region.upgrade().is_some_and(|it| is_chosen(owner, &it)));
        let earlier = Vec::from_iter(earlier.map(|(_, region)| region.clone()));
        let mut own = Vec::new();
        self.named.write().retain(|owner, regions| {
            for (_, region) in regions.extract_if(.., |_, region| is_chosen(owner, region)) {
                draining.push((*owner, Arc::downgrade(&region)));
                own.push(region);
            }
            !regions.is_empty()
        });
        Unregistered { own, earlier }
    }
}

impl Regions<'_> {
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
        // Declared before the lock is taken, so that a refused region is closed after it is released.
        let region = Arc::new(Region::new(name, memory));
        let mut named = self.registry.named.write();
        let others = named.iter().filter(|(owner, _)| **owner != self.owner);
        let quoted = Quoted(name);
        if named.get(&self.owner).is_some_and(|own| own.contains_key(name)) {
            let problem = format!("region {quoted} is already registered; unregister it first");
            return Err(Error::new(ErrorKind::AlreadyExists, problem));
        } else if others.flat_map(|(_, all)| all.values()).any(|other| other.overlaps(&region)) {
            return Err(Error::invalid(format!(
                "cannot register region {quoted}: its memory is registered under another API key; use memory of your own"
            )));
        } else if named.values().map(BTreeMap::len).sum::<usize>() >= MAX_REGIONS {
            return Err(Error::unavailable(format!(
                "cannot register region {quoted}: there are {MAX_REGIONS} already; unregister some"
            )));
        }
        named.entry(self.owner).or_default().insert(name.to_owned(), Arc::clone(&region));
        Ok(Arc::downgrade(&region))
    }

    /// [`Registry::unregister`], among this owner's regions.
    pub fn unregister(&self, mut is_chosen: impl FnMut(&Arc<Region>) -> bool) -> Unregistered {
        self.registry.unregister(|owner, region| *owner == self.owner && is_chosen(region))
    }

    pub fn get(&self, name: &str) -> Result<Arc<Region>> {
        let named = self.registry.named.read();
        named.get(&self.owner).and_then(|own| own.get(name)).cloned().ok_or_else(|| {
            Error::not_found(format!("shared-memory region {} is not registered", Quoted(name)))
        })
    }

    pub fn all(&self) -> Vec<Arc<Region>> {
        let named = self.registry.named.read();
        named.get(&self.owner).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }
}
