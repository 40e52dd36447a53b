//! Shares the process's file descriptors among its ports, so that a crowd at one silences no other.

use std::{fs, sync::Arc};

use rustix::process::{Resource, getrlimit};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most connections to a port that are being told why they are refused.
const MAX_REFUSALS: usize = 256;

/// Of the descriptors that are free as the ports open, half go to the connections of any port. Each
/// of up to four ports has a 32nd more of its own, and a 32nd for refusals. That leaves a quarter for
/// models, files and shared memory.
pub struct Descriptors {
    free: usize,
    shared: Arc<Semaphore>,
}

/// One port's part.
pub struct Share {
    own: Arc<Semaphore>,
    shared: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
}

impl Descriptors {
    pub fn measure() -> Self {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let open = fs::read_dir("/dev/fd").map_or(0, Iterator::count);
        let free = (limit.min(u32::MAX.into()) as usize).saturating_sub(open);
        Self { free, shared: Arc::new(Semaphore::new(free / 2)) }
    }

    pub fn share(&self) -> Share {
        let count = (self.free / 32).max(1);
        Share {
            own: Arc::new(Semaphore::new(count)),
            shared: Arc::clone(&self.shared),
            refusals: Arc::new(Semaphore::new(count.min(MAX_REFUSALS))),
        }
    }
}

impl Share {
    pub fn for_connection(&self) -> Option<OwnedSemaphorePermit> {
        [&self.own, &self.shared]
            .into_iter()
            .find_map(|pool| Arc::clone(pool).try_acquire_owned().ok())
    }

    pub fn for_refusal(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.refusals).try_acquire_owned().ok()
    }
}
