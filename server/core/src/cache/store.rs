//! Holds the cached responses of all models, and evicts the least recently used to stay within its
//! size.

use lru::LruCache;
use parking_lot::Mutex;

use super::key::CacheKey;
use crate::Response;

/// The bytes that an entry is taken to need beyond those of its response.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// The cached responses, under a lock of their own.
pub(super) struct ResponseStore {
    /// The most bytes that the entries may have together.
    capacity: usize,
    entries: Mutex<CacheEntries>,
}

struct CacheEntries {
    /// The entries. `LruCache` can only limit their number, so it is unbounded and the store
    /// evicts.
    by_key: LruCache<CacheKey, CacheEntry>,
    byte_size: usize,
}

/// A response, and the id of the model that gave it.
pub(super) struct CacheEntry {
    pub model_id: u64,
    pub response: Response,
}

impl ResponseStore {
    pub fn new(capacity: usize) -> Self {
        let entries = CacheEntries { by_key: LruCache::unbounded(), byte_size: 0 };
        Self { capacity, entries: Mutex::new(entries) }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Returns the response under this key, and makes it the most recently used.
    pub fn get(&self, key: &CacheKey) -> Option<Response> {
        self.entries.lock().by_key.get(key).map(|entry| entry.response.clone())
    }

    /// Adds or replaces an entry, and evicts others to make room. The entry must not be larger than
    /// the capacity.
    pub fn insert(&self, key: CacheKey, entry: CacheEntry) {
        let byte_size = entry.byte_size();
        let mut entries = self.entries.lock();
        entries.remove(&key);
        while entries.byte_size + byte_size > self.capacity
            && let Some((_, evicted)) = entries.by_key.pop_lru()
        {
            entries.byte_size -= evicted.byte_size();
        }
        entries.byte_size += byte_size;
        entries.by_key.put(key, entry);
    }

    /// Removes all the entries of one model.
    pub fn remove_model(&self, model_id: u64) {
        let mut entries = self.entries.lock();
        let own = entries.by_key.iter().filter(|(_, entry)| entry.model_id == model_id);
        let keys: Vec<CacheKey> = own.map(|(key, _)| *key).collect();
        for key in &keys {
            entries.remove(key);
        }
    }
}

impl CacheEntries {
    fn remove(&mut self, key: &CacheKey) {
        if let Some(entry) = self.by_key.pop(key) {
            self.byte_size -= entry.byte_size();
        }
    }
}

impl CacheEntry {
    pub fn byte_size(&self) -> usize {
        ENTRY_OVERHEAD_BYTES + self.response.byte_size()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing;

    fn key(number: u8) -> CacheKey {
        blake3::hash(&[number])
    }

    fn entry(model_id: u64) -> CacheEntry {
        CacheEntry { model_id, response: testing::response(&[0; 100]) }
    }

    /// Returns a store that has room for three entries, and holds those with the keys 0, 1 and 2.
    /// Each belongs to the model with the same number.
    fn full_store() -> ResponseStore {
        let store = ResponseStore::new(3 * entry(0).byte_size());
        for number in 0..3 {
            store.insert(key(number), entry(number.into()));
        }
        store
    }

    fn stored_keys(store: &ResponseStore) -> Vec<u8> {
        (0..4).filter(|&number| store.get(&key(number)).is_some()).collect()
    }

    #[test]
    fn the_entry_that_was_used_least_recently_is_evicted() {
        let store = full_store();
        assert!(store.get(&key(0)).is_some());
        store.insert(key(3), entry(3));
        assert_eq!(stored_keys(&store), [0, 2, 3]);
    }

    #[test]
    fn an_entry_that_is_replaced_or_removed_frees_its_room() {
        let store = full_store();
        store.insert(key(2), entry(2));
        assert_eq!(stored_keys(&store), [0, 1, 2]);
        store.remove_model(1);
        store.insert(key(3), entry(3));
        assert_eq!(stored_keys(&store), [0, 2, 3]);
    }
}
