//! rten's threads. A run occupies a pool's thread until it ends, so models that shared a pool would
//! wait for each other. Each busy model has a pool to itself, and an idle one has no threads.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rten::ThreadPool;

/// Any further pool ends its threads when its model falls idle.
const MAX_IDLE_POOLS: usize = 8;

pub struct Pools {
    threads: usize,
    idle: Mutex<Vec<Arc<ThreadPool>>>,
}

/// One model's access to the pools. Its instances share the pool that it has.
pub struct ModelPool {
    pools: Arc<Pools>,
    current: Mutex<Weak<Lease>>,
}

pub struct Lease {
    pub pool: Arc<ThreadPool>,
    pools: Arc<Pools>,
}

impl Pools {
    pub fn new(threads: usize) -> Arc<Self> {
        Arc::new(Self { threads, idle: Mutex::default() })
    }
}

impl ModelPool {
    pub fn new(pools: &Arc<Pools>) -> Self {
        Self { pools: Arc::clone(pools), current: Mutex::default() }
    }

    pub fn lease(&self) -> Arc<Lease> {
        let mut current = self.current.lock();
        current.upgrade().unwrap_or_else(|| {
            let idle = self.pools.idle.lock().pop();
            let start = || Arc::new(ThreadPool::with_num_threads(self.pools.threads));
            let pool = idle.unwrap_or_else(start);
            let lease = Arc::new(Lease { pool, pools: Arc::clone(&self.pools) });
            *current = Arc::downgrade(&lease);
            lease
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut idle = self.pools.idle.lock();
        if idle.len() < MAX_IDLE_POOLS {
            idle.push(Arc::clone(&self.pool));
        }
    }
}
