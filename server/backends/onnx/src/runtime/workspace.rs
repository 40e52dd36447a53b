//! The memory in which ONNX Runtime computes on the CPU. It is counted against one budget for all
//! models, so that a run which asks for too much fails before the kernel kills the process.
//!
//! This stands in for ONNX Runtime's arena, which has no limit and never gives memory back.

use std::sync::{
    Arc,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::block::Block;
use crate::limits::{self, Limits};

/// An instance may use this much even while others have used up the budget.
const ASSURED_BYTES: usize = 16 << 20;
/// What ONNX Runtime and the allocator keep for each tensor, besides its elements.
const OVERHEAD_BYTES: usize = 256;
/// A smaller block is as quickly had from the allocator. A larger one costs page faults.
const MIN_CACHED_BYTES: usize = 64 << 10;
const MAX_CACHED_BLOCKS: usize = 64;

pub struct Budget {
    limits: Limits,
    used: AtomicUsize,
    /// In the caches of all workspaces, which together hold at most half as much as the limit.
    cached: AtomicUsize,
}

impl Budget {
    pub fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self { limits, used: 0.into(), cached: 0.into() })
    }
}

/// One instance's share of the budget, for one run at a time.
pub struct Workspace {
    budget: Arc<Budget>,
    used: AtomicUsize,
    /// How many runs have ended.
    runs: AtomicUsize,
    peak: AtomicUsize,
    /// What the workspace would have held, had its last refused allocation been granted.
    refused: AtomicUsize,
    has_cache: AtomicBool,
    /// Freed blocks, from the oldest on, which the next runs take again.
    cache: Mutex<Vec<Block>>,
}

/// Bytes that count against the budget until this is dropped, or their run ends.
pub struct Charge {
    workspace: Arc<Workspace>,
    byte_size: usize,
    run: usize,
}

impl Workspace {
    pub fn new(budget: &Arc<Budget>, has_cache: bool) -> Arc<Self> {
        Arc::new(Self {
            budget: Arc::clone(budget),
            used: 0.into(),
            runs: 0.into(),
            peak: 0.into(),
            refused: 0.into(),
            has_cache: has_cache.into(),
            cache: Mutex::default(),
        })
    }

    pub fn limits(&self) -> &Limits {
        &self.budget.limits
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// After `None`, [`Self::take_refusal`] gives the error.
    pub fn charge(self: &Arc<Self>, byte_size: usize) -> Option<Charge> {
        let limit = self.budget.limits.working_bytes;
        let wanted = self.used().saturating_add(byte_size);
        let is_assured = wanted <= ASSURED_BYTES.min(limit);
        let grow =
            |used: usize| used.checked_add(byte_size).filter(|&it| it <= limit || is_assured);
        if self.budget.used.fetch_update(Relaxed, Relaxed, grow).is_err() {
            self.refused.store(wanted, Relaxed);
            return None;
        }
        self.used.fetch_add(byte_size, Relaxed);
        if wanted > self.peak.load(Relaxed) {
            self.peak.store(wanted, Relaxed);
        }
        Some(Charge { workspace: Arc::clone(self), byte_size, run: self.runs.load(Relaxed) })
    }

    pub fn try_charge(self: &Arc<Self>, byte_size: usize) -> Result<Charge> {
        self.charge(byte_size)
            .ok_or_else(|| self.take_refusal().expect("a refused charge leaves its size"))
    }

    /// Ends the charges that a run has left, which are those of its outputs. The limits on answers
    /// count these from here on, so a caller that does not read them takes no memory from other runs.
    pub fn end_run(&self) {
        self.runs.fetch_add(1, Relaxed);
        if self.used() > 0 {
            self.budget.used.fetch_sub(self.used.swap(0, Relaxed), Relaxed);
        }
    }

    /// Why memory was refused to the run, if any was.
    pub fn take_refusal(&self) -> Option<Error> {
        if self.refused.load(Relaxed) == 0 {
            return None;
        }
        let needed = self.refused.swap(0, Relaxed);
        let limits = self.limits();
        Some(if needed > limits.working_bytes {
            Error::invalid(format!("the request needs {}", limits.more_than_working_bytes()))
        } else {
            Error::unavailable(format!(
                "other requests hold the {} bytes of working memory that ONNX models have; try again, or raise {}",
                limits.working_bytes,
                limits::flag(limits::WORKING_BYTES_KEY)
            ))
        })
    }

    /// The block has at least that many bytes.
    pub fn allocate(self: &Arc<Self>, byte_size: usize) -> Option<(Block, Charge)> {
        let cached = self.take_cached(byte_size);
        let capacity = cached.as_ref().map_or(byte_size, Block::capacity);
        let charge = self.charge(capacity.saturating_add(OVERHEAD_BYTES))?;
        Some((cached.or_else(|| Block::new(byte_size))?, charge))
    }

    fn take_cached(&self, byte_size: usize) -> Option<Block> {
        if byte_size < MIN_CACHED_BYTES {
            return None;
        }
        let mut cache = self.cache.lock();
        let suitable = byte_size..=byte_size.saturating_mul(2);
        // Of equal blocks, the newest is the likeliest to be in the CPU's caches.
        let places = (0..cache.len()).rev().filter(|&at| suitable.contains(&cache[at].capacity()));
        let best = places.min_by_key(|&at| cache[at].capacity())?;
        self.budget.cached.fetch_sub(cache[best].capacity(), Relaxed);
        Some(cache.remove(best))
    }

    fn recycle(&self, block: Block) {
        let shared_limit = self.budget.limits.working_bytes / 2;
        if !(MIN_CACHED_BYTES..=shared_limit).contains(&block.capacity()) {
            return;
        }
        let mut cache = self.cache.lock();
        if !self.has_cache.load(Relaxed) {
            return;
        }
        self.budget.cached.fetch_add(block.capacity(), Relaxed);
        cache.push(block);
        let mut cached: usize = cache.iter().map(Block::capacity).sum();
        while cache.len() > MAX_CACHED_BLOCKS
            || cached > 2 * self.peak.load(Relaxed)
            || (cached > 0 && self.budget.cached.load(Relaxed) > shared_limit)
        {
            let oldest = cache.remove(0);
            cached -= oldest.capacity();
            self.budget.cached.fetch_sub(oldest.capacity(), Relaxed);
        }
    }

    /// Frees the blocks that it has cached.
    pub fn clear(&self) {
        for block in self.cache.lock().drain(..) {
            self.budget.cached.fetch_sub(block.capacity(), Relaxed);
        }
    }

    /// Its instance has gone, though outputs of it may live on.
    pub fn close(&self) {
        self.has_cache.store(false, Relaxed);
        self.clear();
    }
}

impl Charge {
    /// Ends the charge for a block, which its workspace may keep for a later run.
    pub fn release(self, block: Block) {
        self.workspace.recycle(block);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.run == self.workspace.runs.load(Relaxed) {
            self.workspace.used.fetch_sub(self.byte_size, Relaxed);
            self.workspace.budget.used.fetch_sub(self.byte_size, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use despina_tensor::ErrorKind;

    use super::*;

    const MIB: usize = 1 << 20;

    fn budget() -> Arc<Budget> {
        Budget::new(Limits { working_bytes: 100 * MIB, ..Limits::DEFAULT })
    }

    #[test]
    fn a_full_budget_refuses_large_work_for_now_and_small_work_never() {
        let budget = budget();
        let [greedy, other] = [(); 2].map(|()| Workspace::new(&budget, true));
        let refusal = |byte_size| other.try_charge(byte_size).err().map(|error| error.kind());
        let all = greedy.charge(100 * MIB).unwrap();
        assert_eq!(refusal(MIB), None);
        assert_eq!(refusal(50 * MIB), Some(ErrorKind::Unavailable));
        assert_eq!(refusal(101 * MIB), Some(ErrorKind::Invalid));
        drop(all);
        assert_eq!(refusal(50 * MIB), None);
    }

    #[test]
    fn the_caches_of_all_instances_hold_at_most_half_of_the_budget() {
        let budget = budget();
        let workspaces = [(); 4].map(|()| Workspace::new(&budget, true));
        for workspace in &workspaces {
            let (block, charge) = workspace.allocate(20 * MIB).unwrap();
            charge.release(block);
        }
        assert_eq!(budget.cached.load(Relaxed), 40 * MIB);
        assert_eq!(workspaces[0].allocate(15 * MIB).unwrap().0.capacity(), 20 * MIB);
        workspaces.iter().for_each(|workspace| workspace.close());
        assert_eq!([budget.cached.load(Relaxed), budget.used.load(Relaxed)], [0, 0]);
    }
}
