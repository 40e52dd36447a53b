//! An index of which workers hold which KV blocks.

use std::{
    collections::HashMap,
    hash::{BuildHasherDefault, Hasher},
};

use smallvec::SmallVec;

use super::WorkerIndex;

/// The workers that hold each block, by the block's hash. A worker may be listed twice.
#[derive(Default)]
pub struct BlockIndex {
    holders: HashMap<u64, SmallVec<[u16; 8]>, BuildHasherDefault<PassThroughHasher>>,
    /// See [`Router::set_blocks_to_resume`](super::Router::set_blocks_to_resume).
    pub blocks_to_resume: usize,
}

/// A hasher for keys that are cryptographic hashes already. It only moves their lowest bit, which
/// is always 0, away from the bits that choose a bucket.
#[derive(Default)]
struct PassThroughHasher(u64);

impl Hasher for PassThroughHasher {
    fn write(&mut self, _: &[u8]) {
        unreachable!("the keys are u64");
    }

    fn write_u64(&mut self, key: u64) {
        self.0 = key.rotate_right(32);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

impl BlockIndex {
    pub fn insert(&mut self, block: u64, worker: WorkerIndex) {
        self.holders.entry(block).or_default().push(worker.0);
    }

    pub fn remove(&mut self, block: u64, worker: WorkerIndex) {
        let Some(holders) = self.holders.get_mut(&block) else { return };
        if let Some(at) = holders.iter().position(|holder| *holder == worker.0) {
            holders.swap_remove(at);
        }
        if holders.is_empty() {
            self.holders.remove(&block);
        }
    }

    pub fn remove_worker(&mut self, worker: WorkerIndex) {
        self.holders.retain(|_, holders| {
            holders.retain(|holder| *holder != worker.0);
            !holders.is_empty()
        });
    }

    pub fn block_count(&self) -> usize {
        self.holders.len()
    }

    /// Raises each worker's overlap to the number of a prompt's leading blocks that it can skip.
    ///
    /// Where all of them are needed, a worker that holds a block holds those before it, since a
    /// prefix is evicted from its end. So the holders only thin out along a prompt, and bisection
    /// finds each place where they do.
    pub fn overlaps(&self, block_hashes: &[u64], overlaps: &mut [usize]) {
        if self.blocks_to_resume > 0 {
            return self.overlaps_of_runs(block_hashes, overlaps);
        }
        let mut matched = 0;
        while let Some(holders) =
            block_hashes.get(matched).and_then(|block| self.holders.get(block))
        {
            let has_as_many = |block: &u64| {
                self.holders.get(block).is_some_and(|others| others.len() >= holders.len())
            };
            matched += 1 + block_hashes[matched + 1..].partition_point(has_as_many);
            self.raise_overlaps(block_hashes[matched - 1], matched, overlaps);
        }
    }

    /// Does what [`Self::overlaps`] does, where a run of blocks is enough to resume after it.
    fn overlaps_of_runs(&self, block_hashes: &[u64], overlaps: &mut [usize]) {
        // These are the latest consecutive blocks that each worker holds.
        let mut runs = vec![0..0; overlaps.len()];
        for (index, block) in block_hashes.iter().enumerate() {
            for holder in self.holders.get(block).into_iter().flatten().map(|&at| usize::from(at)) {
                let run = &mut runs[holder];
                *run = if run.end < index { index } else { run.start }..index + 1;
                if run.start == 0 || run.len() >= self.blocks_to_resume {
                    overlaps[holder] = overlaps[holder].max(run.end);
                }
            }
        }
    }

    /// Raises the overlap of each worker that holds `block` to at least `overlap`.
    pub fn raise_overlaps(&self, block: u64, overlap: usize, overlaps: &mut [usize]) {
        for &holder in self.holders.get(&block).into_iter().flatten() {
            overlaps[usize::from(holder)] = overlaps[usize::from(holder)].max(overlap);
        }
    }
}
