//! Lends thread pools to the models that run on rten.
//!
//! A run occupies a pool's thread until it ends, so models that shared a pool would wait for each
//! other. But a permanent pool for each model would cost many idle threads. So a model leases a pool
//! while any of its instances is running, and returns it when the last has finished.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rten::ThreadPool;

/// The most idle pools that are kept. Any further pool that is returned ends its threads.
const MAX_IDLE_POOLS: usize = 8;

/// The pools that no model is using.
pub struct ThreadPools {
    threads_per_pool: usize,
    idle: Mutex<Vec<Arc<ThreadPool>>>,
}

/// One model's access to the pools. All of the model's instances share one lease.
pub struct ModelThreadPool {
    pools: Arc<ThreadPools>,
    /// The lease that the running instances hold, if any are running.
    current: Mutex<Weak<PoolLease>>,
}

/// The use of one pool, which is returned on drop.
pub struct PoolLease {
    pub pool: Arc<ThreadPool>,
    pools: Arc<ThreadPools>,
}

impl ThreadPools {
    pub fn new(threads_per_pool: usize) -> Arc<Self> {
        Arc::new(Self { threads_per_pool, idle: Mutex::default() })
    }
}

impl ModelThreadPool {
    pub fn new(pools: &Arc<ThreadPools>) -> Self {
        Self { pools: Arc::clone(pools), current: Mutex::default() }
    }

    /// Returns the model's current lease. If it has none, this takes an idle pool or starts one.
    pub fn lease(&self) -> Arc<PoolLease> {
        let mut current = self.current.lock();
        if let Some(lease) = current.upgrade() {
            return lease;
        }
        let idle = self.pools.idle.lock().pop();
        let start_pool = || Arc::new(ThreadPool::with_num_threads(self.pools.threads_per_pool));
        let pool = idle.unwrap_or_else(start_pool);
        let lease = Arc::new(PoolLease { pool, pools: Arc::clone(&self.pools) });
        *current = Arc::downgrade(&lease);
        lease
    }
}

impl Drop for PoolLease {
    fn drop(&mut self) {
        let mut idle = self.pools.idle.lock();
        if idle.len() < MAX_IDLE_POOLS {
            idle.push(Arc::clone(&self.pool));
        }
    }
}
