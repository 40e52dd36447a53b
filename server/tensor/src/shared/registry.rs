//! The shared-memory and CUDA regions that clients have registered, by tenant and name.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};

use super::{Memory, Object, Region};
use crate::{Device, DeviceMemory, Error, ErrorKind, Quoted, Result};

const MAX_NAME_BYTES: usize = 1024;
const MAX_REGIONS: usize = 4096;

/// Identifies the API key of the caller that registered a region. Each tenant sees only its own
/// regions.
type TenantId = [u8; 16];

/// The regions of all tenants.
#[derive(Default)]
pub struct RegionRegistry {
    registered: RwLock<BTreeMap<TenantId, BTreeMap<String, Arc<Region>>>>,
    /// The regions that have been unregistered, but that requests may still be using.
    draining: Mutex<Vec<(TenantId, Weak<Region>)>>,
}

/// One tenant's part of the [`RegionRegistry`]. As in Triton, system and CUDA regions share one set of
/// names.
#[derive(Clone, Copy)]
pub struct Regions<'a> {
    registry: &'a RegionRegistry,
    tenant: TenantId,
}

/// Regions that have been unregistered, so that no new request can name them. The caller keeps this
/// until no request uses them any more.
pub struct Unregistered {
    /// The regions that this call unregistered.
    own: Vec<Arc<Region>>,
    /// The regions that an earlier call unregistered without waiting to the end. A call that is
    /// repeated must wait for these too.
    earlier: Vec<Weak<Region>>,
}

impl Unregistered {
    /// Returns whether a request may still read or write any of the regions. If none may, dropping
    /// this value closes them.
    pub fn is_leased(&self) -> bool {
        self.own.iter().any(|region| Arc::strong_count(region) > 1)
            || self.earlier.iter().any(|region| region.strong_count() > 0)
    }
}

impl RegionRegistry {
    /// Returns one tenant's regions.
    pub fn of(&self, tenant: TenantId) -> Regions<'_> {
        Regions { registry: self, tenant }
    }

    /// Unregisters the regions that `is_chosen` selects. Their names are free at once, but their
    /// memory stays mapped until the last lease on it ends.
    pub fn unregister(
        &self,
        mut is_chosen: impl FnMut(&TenantId, &Arc<Region>) -> bool,
    ) -> Unregistered {
        let mut draining = self.draining.lock();
        draining.retain(|(_, region)| region.strong_count() > 0);
        let mut earlier = Vec::new();
        for (tenant, weak) in draining.iter() {
            if weak.upgrade().is_some_and(|region| is_chosen(tenant, &region)) {
                earlier.push(Weak::clone(weak));
            }
        }
        let mut own = Vec::new();
        self.registered.write().retain(|tenant, regions| {
            for (_, region) in regions.extract_if(.., |_, region| is_chosen(tenant, region)) {
                draining.push((*tenant, Arc::downgrade(&region)));
                own.push(region);
            }
            !regions.is_empty()
        });
        Unregistered { own, earlier }
    }
}

impl Regions<'_> {
    /// Registers a range of the POSIX shared-memory object `key` under `name`.
    pub fn register(&self, name: &str, key: &str, offset: u64, byte_size: u64) -> Result<()> {
        self.insert(name, || Object::open(key, offset, byte_size).map(Memory::Object)).map(drop)
    }

    /// Registers the memory behind a CUDA IPC handle under `name`. The first region on a GPU may
    /// block for a second.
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

    /// Checks the name, opens the memory outside the lock, and adds the region.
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
        // The region is declared before the lock is taken, so that a refused region is closed only
        // after the lock is released.
        let region = Arc::new(Region::new(name, memory));
        let mut registered = self.registry.registered.write();
        let others = registered.iter().filter(|(tenant, _)| **tenant != self.tenant);
        let quoted = Quoted(name);
        if registered.get(&self.tenant).is_some_and(|own| own.contains_key(name)) {
            let problem = format!("region {quoted} is already registered; unregister it first");
            return Err(Error::new(ErrorKind::AlreadyExists, problem));
        }
        if others.flat_map(|(_, regions)| regions.values()).any(|other| other.overlaps(&region)) {
            return Err(Error::invalid(format!(
                "cannot register region {quoted}: its memory is registered under another API key; use memory of your own"
            )));
        }
        if registered.values().map(BTreeMap::len).sum::<usize>() >= MAX_REGIONS {
            return Err(Error::unavailable(format!(
                "cannot register region {quoted}: there are {MAX_REGIONS} already; unregister some"
            )));
        }
        registered.entry(self.tenant).or_default().insert(name.to_owned(), Arc::clone(&region));
        Ok(Arc::downgrade(&region))
    }

    /// Works like [`RegionRegistry::unregister`], but chooses only among this tenant's regions.
    pub fn unregister(&self, mut is_chosen: impl FnMut(&Arc<Region>) -> bool) -> Unregistered {
        self.registry.unregister(|tenant, region| *tenant == self.tenant && is_chosen(region))
    }

    pub fn get(&self, name: &str) -> Result<Arc<Region>> {
        let registered = self.registry.registered.read();
        registered.get(&self.tenant).and_then(|own| own.get(name)).cloned().ok_or_else(|| {
            Error::not_found(format!("shared-memory region {} is not registered", Quoted(name)))
        })
    }

    /// Returns this tenant's regions, in the order of their names.
    pub fn all(&self) -> Vec<Arc<Region>> {
        let registered = self.registry.registered.read();
        registered.get(&self.tenant).into_iter().flat_map(BTreeMap::values).cloned().collect()
    }
}
