//! Accounts for the memory and the temporary files of a loaded model, for as long as any part of it is
//! left.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

use crate::scratch::Scratch;

/// The memory that every model is taken to use, for its threads, its config and its runtime's tables.
pub(crate) const BASE_BYTES: usize = 256 << 10;

static RETURN_MEMORY: OnceLock<fn()> = OnceLock::new();

/// Sets the function that has the process's allocator return freed memory to the system. `hook` must
/// not wait.
pub fn set_return_memory_hook(hook: fn()) {
    RETURN_MEMORY.get_or_init(|| hook);
}

/// Asks for freed memory to be returned to the system, after much of it has been freed at once.
pub fn return_memory() {
    if let Some(hook) = RETURN_MEMORY.get() {
        hook();
    }
}

/// A lease on a model's footprint. An unloaded model counts as being in memory, and its temporary files
/// stay, until every lease has been dropped. A scheduler keeps one for as long as it holds work or memory.
#[derive(Clone, Default)]
pub struct ModelLease(pub(crate) Arc<Footprint>);

/// What one version of a model takes up.
#[derive(Default)]
pub(crate) struct Footprint {
    /// The temporary folders that the model was loaded from.
    files: Mutex<Vec<Arc<Scratch>>>,
    /// The memory that the backend has reported.
    bytes: AtomicUsize,
    /// A logical time, which is higher for a model that was asked for later.
    last_used: AtomicU64,
    is_published: AtomicBool,
    is_retired: AtomicBool,
}

impl ModelLease {
    /// Returns the first lease of a new model, which keeps its temporary folder if it has one.
    pub(crate) fn with_files(files: Option<Arc<Scratch>>) -> Self {
        let footprint = Footprint::default();
        footprint.files.lock().extend(files);
        footprint.touch();
        Self(Arc::new(footprint))
    }

    /// Reports memory that the model holds whether or not it has requests.
    pub fn add_bytes(&self, byte_size: usize) {
        self.0.bytes.fetch_add(byte_size, Relaxed);
    }

    /// Returns whether clients can reach the model: its load has succeeded, and it is not retired.
    pub fn is_served(&self) -> bool {
        self.0.is_published.load(Relaxed) && !self.is_retired()
    }

    /// Returns whether the model has been unloaded or replaced, and only finishes its requests.
    pub fn is_retired(&self) -> bool {
        self.0.is_retired()
    }
}

impl Footprint {
    /// Returns whether the model has left the table, so that no client can reach it any more.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Relaxed)
    }

    pub fn publish(&self) {
        self.is_published.store(true, Relaxed);
    }

    pub fn retire(&self) {
        self.is_retired.store(true, Relaxed);
    }

    pub fn byte_size(&self) -> usize {
        BASE_BYTES + self.counted_bytes()
    }

    /// Returns the memory that the backend has [reported](ModelLease::add_bytes).
    pub fn counted_bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// After a change to the model's instances, sets its memory to `kept_bytes` plus that of the new
    /// instances, and keeps their files too.
    pub fn absorb(&self, kept_bytes: usize, added: &Self) {
        self.bytes.store(kept_bytes + added.counted_bytes(), Relaxed);
        let mut files = self.files.lock();
        files.extend(added.files.lock().iter().cloned());
        files.dedup_by(|left, right| Arc::ptr_eq(left, right));
    }

    pub fn last_used(&self) -> u64 {
        self.last_used.load(Relaxed)
    }

    /// Marks the model as the one that was used most recently.
    pub fn touch(&self) {
        static CLOCK: AtomicU64 = AtomicU64::new(0);
        self.last_used.store(CLOCK.fetch_add(1, Relaxed), Relaxed);
    }
}

impl Drop for Footprint {
    fn drop(&mut self) {
        return_memory();
    }
}
