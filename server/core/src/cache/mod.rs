//! The response cache, which answers a repeated request without running the model.
//!
//! The server has one [`ResponseCache`] of a fixed size, and all models whose configs enable
//! `response_cache` share it. When it is full, it evicts the response that was used least recently.
//! Each loaded model reaches it through a [`ModelCache`], which stands in front of the model's
//! scheduler. A hit is answered at once. A miss goes on to the scheduler, and its response is
//! copied into the cache on its way back.
//!
//! | File | Holds |
//! |---|---|
//! | [`model_cache`] | A model's look-ups, and the thread for those that are slow |
//! | [`key`] | The hash that says which requests are the same |
//! | [`store`] | The responses, their total size, and eviction |

mod key;
mod model_cache;
mod store;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

pub(crate) use self::model_cache::ModelCache;
use self::store::ResponseStore;
use crate::scheduler::QueueLimits;

/// The server's response cache.
pub struct ResponseCache {
    store: Arc<ResponseStore>,
    next_model_id: AtomicU64,
}

impl ResponseCache {
    /// Makes a cache that holds up to `capacity` bytes.
    pub fn new(capacity: usize) -> Arc<Self> {
        let store = Arc::new(ResponseStore::new(capacity));
        Arc::new(Self { store, next_model_id: AtomicU64::new(0) })
    }

    /// Returns a part of the cache for a model that has just been loaded. `limits` bounds the
    /// requests that may wait for a look-up.
    pub(crate) fn model_cache(&self, limits: QueueLimits) -> Arc<ModelCache> {
        let model_id = self.next_model_id.fetch_add(1, Relaxed);
        Arc::new(ModelCache::new(Arc::clone(&self.store), model_id, limits))
    }
}
