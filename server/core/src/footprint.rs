//! What a loaded model takes up, for as long as any part of it is left.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::scratch::Scratch;

/// For its threads, its config and its runtime's tables.
pub(crate) const BASE_BYTES: usize = 256 << 10;

static AFTER_UNLOAD: OnceLock<fn()> = OnceLock::new();

/// `hook` is called whenever a model has gone, for the sake of the process's allocator. It must not wait.
pub fn after_unload(hook: fn()) {
    AFTER_UNLOAD.get_or_init(|| hook);
}

/// A model counts as unloading, and its temporary files stay, until every clone of this has gone.
/// A scheduler keeps one for as long as it holds work or memory.
#[derive(Clone, Default)]
pub struct Alive(pub(crate) Arc<Footprint>);

#[derive(Default)]
pub(crate) struct Footprint {
    files: Mutex<Vec<Arc<Scratch>>>,
    bytes: AtomicUsize,
    /// Higher for a model that was asked for later.
    recency: AtomicU64,
    is_retired: AtomicBool,
}

impl Alive {
    pub(crate) fn with_files(files: Option<Arc<Scratch>>) -> Self {
        let footprint = Footprint::default();
        footprint.files.lock().extend(files);
        footprint.touch();
        Self(Arc::new(footprint))
    }

    /// Reports memory that the model holds whether or not it has requests.
    pub fn count(&self, byte_size: usize) {
        self.0.bytes.fetch_add(byte_size, Relaxed);
    }
}

impl Footprint {
    /// Whether the model has left the table, so that no client can reach it any more.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    pub fn byte_size(&self) -> usize {
        BASE_BYTES + self.counted_bytes()
    }

    /// What the backend has [reported](Alive::count).
    pub fn counted_bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// After a change to the model's instances, takes over what the new ones hold.
    pub fn absorb(&self, kept_bytes: usize, added: &Self) {
        self.bytes.store(kept_bytes + added.counted_bytes(), Relaxed);
        let mut files = self.files.lock();
        files.extend(added.files.lock().iter().cloned());
        files.dedup_by(|one, other| Arc::ptr_eq(one, other));
    }

    pub fn recency(&self) -> u64 {
        self.recency.load(Relaxed)
    }

    pub fn touch(&self) {
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        self.recency.store(CLOCK.fetch_add(1, Relaxed), Relaxed);
    }
}

impl Drop for Footprint {
    fn drop(&mut self) {
        AFTER_UNLOAD.get().into_iter().for_each(|hook| hook());
    }
}
