//! Accounts for the memory in which ONNX Runtime computes on the CPU, and caches freed blocks.
//!
//! A small request can make a graph compute a huge tensor. ONNX Runtime's own arena has no limit and
//! never returns memory, so the system would kill the server. This module replaces that arena:
//!
//! - [`WorkingMemory`] is one budget for all models, which `max-working-bytes` sets.
//! - Each instance has a [`Workspace`], which charges its allocations to the budget. A run that asks
//!   for too much fails, and other runs go on.
//! - A workspace keeps large freed blocks for its next run, which saves page faults.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::block::AlignedBlock;
use crate::limits::{self, MemoryLimits};

/// An instance may use this much even while others have used up the budget.
const GUARANTEED_BYTES: usize = 16 << 20;
/// What ONNX Runtime and the allocator keep for each tensor, besides its elements.
const OVERHEAD_BYTES: usize = 256;
/// A smaller block is not cached, since allocating it is just as quick. A larger one would cost
/// page faults each time.
const MIN_CACHED_BYTES: usize = 64 << 10;
/// The most blocks that one workspace caches.
const MAX_CACHED_BLOCKS: usize = 64;

/// The memory budget that all ONNX models share.
pub struct WorkingMemory {
    limits: MemoryLimits,
    /// The bytes that are charged to all workspaces together.
    used_bytes: AtomicUsize,
    /// The bytes in the caches of all workspaces, which together hold at most half of the limit.
    cached_bytes: AtomicUsize,
}

impl WorkingMemory {
    pub fn new(limits: MemoryLimits) -> Arc<Self> {
        Arc::new(Self { limits, used_bytes: 0.into(), cached_bytes: 0.into() })
    }
}

/// One instance's use of the working memory. It serves one run at a time.
pub struct Workspace {
    shared: Arc<WorkingMemory>,
    /// The bytes that are charged to the current run.
    used_bytes: AtomicUsize,
    /// The number of runs that have ended, which also identifies the current run.
    ended_runs: AtomicUsize,
    /// The most that any run has used. The cache holds at most twice as much.
    peak_bytes: AtomicUsize,
    /// What the run would have held if its last refused allocation had been granted, or 0 if none
    /// has been refused.
    refused_bytes: AtomicUsize,
    has_cache: AtomicBool,
    /// Freed blocks for later runs to reuse, with the oldest first.
    cache: Mutex<Vec<AlignedBlock>>,
}

/// Bytes that count against the working memory until this value is dropped or their run ends.
pub struct WorkspaceCharge {
    workspace: Arc<Workspace>,
    byte_size: usize,
    /// The workspace's `ended_runs` when the charge was made.
    run: usize,
}

impl Workspace {
    pub fn new(shared: &Arc<WorkingMemory>, has_cache: bool) -> Arc<Self> {
        Arc::new(Self {
            shared: Arc::clone(shared),
            used_bytes: 0.into(),
            ended_runs: 0.into(),
            peak_bytes: 0.into(),
            refused_bytes: 0.into(),
            has_cache: has_cache.into(),
            cache: Mutex::default(),
        })
    }

    pub fn limits(&self) -> &MemoryLimits {
        &self.shared.limits
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    /// Charges bytes to the current run, or returns `None` if the budget has no room for them.
    ///
    /// The allocator cannot pass an error through ONNX Runtime. So a refusal is recorded, and
    /// [`Self::take_refusal`] turns it into an error once the run has failed.
    pub fn charge(self: &Arc<Self>, byte_size: usize) -> Option<WorkspaceCharge> {
        let limit = self.shared.limits.working_bytes;
        let run_total = self.used_bytes().saturating_add(byte_size);
        let is_guaranteed = run_total <= GUARANTEED_BYTES.min(limit);
        let add_if_allowed = |used: usize| {
            used.checked_add(byte_size).filter(|&total| total <= limit || is_guaranteed)
        };
        if self.shared.used_bytes.fetch_update(Relaxed, Relaxed, add_if_allowed).is_err() {
            self.refused_bytes.store(run_total, Relaxed);
            return None;
        }
        self.used_bytes.fetch_add(byte_size, Relaxed);
        if run_total > self.peak_bytes.load(Relaxed) {
            self.peak_bytes.store(run_total, Relaxed);
        }
        let run = self.ended_runs.load(Relaxed);
        Some(WorkspaceCharge { workspace: Arc::clone(self), byte_size, run })
    }

    /// Does what [`Self::charge`] does, but returns a refusal as an error at once.
    pub fn try_charge(self: &Arc<Self>, byte_size: usize) -> Result<WorkspaceCharge> {
        self.charge(byte_size)
            .ok_or_else(|| self.take_refusal().expect("a refused charge leaves its size"))
    }

    /// Ends the charges that a run has left, which are those of its outputs.
    ///
    /// From here on, the server's limits on responses count those outputs. So a caller that does not
    /// read its response takes no working memory from other runs.
    pub fn end_run(&self) {
        self.ended_runs.fetch_add(1, Relaxed);
        if self.used_bytes() > 0 {
            let output_bytes = self.used_bytes.swap(0, Relaxed);
            self.shared.used_bytes.fetch_sub(output_bytes, Relaxed);
        }
    }

    /// Returns the error for the last refused charge, if there was one, and forgets that refusal.
    pub fn take_refusal(&self) -> Option<Error> {
        if self.refused_bytes.load(Relaxed) == 0 {
            return None;
        }
        let needed = self.refused_bytes.swap(0, Relaxed);
        let limits = self.limits();
        Some(if needed > limits.working_bytes {
            Error::invalid(format!("the request needs {}", limits.more_than_working_bytes()))
        } else {
            Error::unavailable(format!(
                "other requests hold the {} bytes of working memory that ONNX models have; try again, or raise {}",
                limits.working_bytes,
                limits::backend_flag(limits::WORKING_BYTES_KEY)
            ))
        })
    }

    /// Returns a block of at least `byte_size` bytes, from the cache if possible, with its charge.
    pub fn allocate(self: &Arc<Self>, byte_size: usize) -> Option<(AlignedBlock, WorkspaceCharge)> {
        let cached = self.take_cached(byte_size);
        let capacity = cached.as_ref().map_or(byte_size, AlignedBlock::capacity);
        let charge = self.charge(capacity.saturating_add(OVERHEAD_BYTES))?;
        let block = cached.or_else(|| AlignedBlock::new(byte_size))?;
        Some((block, charge))
    }

    /// Takes the smallest cached block that is large enough, and at most twice as large as needed.
    fn take_cached(&self, byte_size: usize) -> Option<AlignedBlock> {
        if byte_size < MIN_CACHED_BYTES {
            return None;
        }
        let mut cache = self.cache.lock();
        let suitable = byte_size..=byte_size.saturating_mul(2);
        // Of equal blocks, the newest is the likeliest to be in the CPU's caches.
        let newest_first = (0..cache.len()).rev();
        let candidates = newest_first.filter(|&index| suitable.contains(&cache[index].capacity()));
        let best = candidates.min_by_key(|&index| cache[index].capacity())?;
        self.shared.cached_bytes.fetch_sub(cache[best].capacity(), Relaxed);
        Some(cache.remove(best))
    }

    /// Caches a freed block if it is worth keeping, and evicts the oldest blocks to stay in bounds.
    fn recycle(&self, block: AlignedBlock) {
        let shared_limit = self.shared.limits.working_bytes / 2;
        if !(MIN_CACHED_BYTES..=shared_limit).contains(&block.capacity()) {
            return;
        }
        let mut cache = self.cache.lock();
        if !self.has_cache.load(Relaxed) {
            return;
        }
        self.shared.cached_bytes.fetch_add(block.capacity(), Relaxed);
        cache.push(block);
        let mut own_bytes: usize = cache.iter().map(AlignedBlock::capacity).sum();
        while cache.len() > MAX_CACHED_BLOCKS
            || own_bytes > 2 * self.peak_bytes.load(Relaxed)
            || (own_bytes > 0 && self.shared.cached_bytes.load(Relaxed) > shared_limit)
        {
            let oldest = cache.remove(0);
            own_bytes -= oldest.capacity();
            self.shared.cached_bytes.fetch_sub(oldest.capacity(), Relaxed);
        }
    }

    /// Frees the cached blocks.
    pub fn clear_cache(&self) {
        for block in self.cache.lock().drain(..) {
            self.shared.cached_bytes.fetch_sub(block.capacity(), Relaxed);
        }
    }

    /// Stops caching for good, when the instance is dropped. Its outputs may live on, and their
    /// blocks must not return to a cache that no run will use.
    pub fn close(&self) {
        self.has_cache.store(false, Relaxed);
        self.clear_cache();
    }
}

impl WorkspaceCharge {
    /// Ends the charge for a block, which the workspace may keep for a later run.
    pub fn release(self, block: AlignedBlock) {
        self.workspace.recycle(block);
    }
}

impl Drop for WorkspaceCharge {
    fn drop(&mut self) {
        // If the run has ended, `end_run` has subtracted these bytes already.
        if self.run == self.workspace.ended_runs.load(Relaxed) {
            self.workspace.used_bytes.fetch_sub(self.byte_size, Relaxed);
            self.workspace.shared.used_bytes.fetch_sub(self.byte_size, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use despina_tensor::ErrorKind;

    use super::*;

    const MIB: usize = 1 << 20;

    fn budget() -> Arc<WorkingMemory> {
        WorkingMemory::new(MemoryLimits { working_bytes: 100 * MIB, ..MemoryLimits::DEFAULT })
    }

    fn caching_workspace(budget: &Arc<WorkingMemory>) -> Arc<Workspace> {
        let has_cache = true;
        Workspace::new(budget, has_cache)
    }

    #[test]
    fn a_full_budget_refuses_large_work_for_now_and_small_work_never() {
        let budget = budget();
        let greedy = caching_workspace(&budget);
        let other = caching_workspace(&budget);
        let refusal = |byte_size| other.try_charge(byte_size).err().map(|error| error.kind());
        let whole_budget = greedy.charge(100 * MIB).unwrap();
        assert_eq!(refusal(MIB), None);
        assert_eq!(refusal(50 * MIB), Some(ErrorKind::Unavailable));
        assert_eq!(refusal(101 * MIB), Some(ErrorKind::Invalid));
        drop(whole_budget);
        assert_eq!(refusal(50 * MIB), None);
    }

    #[test]
    fn the_caches_of_all_instances_hold_at_most_half_of_the_budget() {
        let budget = budget();
        let workspaces: Vec<_> = (0..4).map(|_| caching_workspace(&budget)).collect();
        for workspace in &workspaces {
            let (block, charge) = workspace.allocate(20 * MIB).unwrap();
            charge.release(block);
        }
        assert_eq!(budget.cached_bytes.load(Relaxed), 40 * MIB);
        assert_eq!(workspaces[0].allocate(15 * MIB).unwrap().0.capacity(), 20 * MIB);
        for workspace in &workspaces {
            workspace.close();
        }
        assert_eq!(budget.cached_bytes.load(Relaxed), 0);
        assert_eq!(budget.used_bytes.load(Relaxed), 0);
    }
}
