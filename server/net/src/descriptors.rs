//! Shares the process's file descriptors among its ports, so that a flood of connections to one
//! port cannot keep the others from accepting.

use std::{fs, sync::Arc};

use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most connections to one port that are open only to be told why they are refused.
const MAX_REFUSALS: usize = 256;

/// The descriptors that are free as the ports open.
///
/// Half of them go to the connections of any port. Each of up to four ports has a 32nd more for its
/// own connections, and a 32nd for refusals. That leaves a quarter for models, files and shared memory.
pub struct DescriptorBudget {
    free: usize,
    shared: Arc<Semaphore>,
}

/// The descriptors that one port may use.
pub struct PortDescriptors {
    own: Arc<Semaphore>,
    shared: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
}

impl DescriptorBudget {
    /// Counts the descriptors that the process could still open.
    pub fn measure() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let open = fs::read_dir("/dev/fd").map_or(0, Iterator::count);
        let free = (limit.min(u32::MAX.into()) as usize).saturating_sub(open);
        Self { free, shared: Arc::new(Semaphore::new(free / 2)) }
    }

    pub fn for_port(&self) -> PortDescriptors {
        let count = (self.free / 32).max(1);
        PortDescriptors {
            own: Arc::new(Semaphore::new(count)),
            shared: Arc::clone(&self.shared),
            refusals: Arc::new(Semaphore::new(count.min(MAX_REFUSALS))),
        }
    }
}

impl PortDescriptors {
    /// Returns a permit for a connection that will be served, if a descriptor is left.
    pub fn for_connection(&self) -> Option<OwnedSemaphorePermit> {
        try_acquire(&self.own).or_else(|| try_acquire(&self.shared))
    }

    /// Returns a permit for a connection that will only be told why it is refused.
    pub fn for_refusal(&self) -> Option<OwnedSemaphorePermit> {
        try_acquire(&self.refusals)
    }
}

fn try_acquire(pool: &Arc<Semaphore>) -> Option<OwnedSemaphorePermit> {
    Arc::clone(pool).try_acquire_owned().ok()
}
