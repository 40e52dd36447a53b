//! An index of which workers hold which KV blocks.

use std::{
    collections::HashMap,
    hash::{BuildHasherDefault, Hasher},
};

use smallvec::SmallVec;

use super::WorkerIndex;

/// The workers that hold each block, by the block's hash. A worker may be listed twice.
#[derive(Default)]
pub struct BlockIndex(HashMap<u64, SmallVec<[u16; 8]>, BuildHasherDefault<PassThroughHasher>>);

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
        self.0.entry(block).or_default().push(worker.0);
    }

    pub fn remove(&mut self, block: u64, worker: WorkerIndex) {
        let Some(holders) = self.0.get_mut(&block) else { return };
        if let Some(at) = holders.iter().position(|holder| *holder == worker.0) {
            holders.swap_remove(at);
        }
        if holders.is_empty() {
            self.0.remove(&block);
        }
    }

    pub fn remove_worker(&mut self, worker: WorkerIndex) {
        self.0.retain(|_, holders| {
            holders.retain(|holder| *holder != worker.0);
            !holders.is_empty()
        });
    }

    pub fn block_count(&self) -> usize {
        self.0.len()
    }

    /// Raises each worker's overlap to the number of a prompt's leading blocks that it holds.
    ///
    /// A worker that holds a block holds those before it, since a prefix is evicted from its end.
    /// So the holders only thin out along a prompt, and bisection finds each place where they do.
    pub fn overlaps(&self, block_hashes: &[u64], overlaps: &mut [usize]) {
        let mut matched = 0;
        while let Some(holders) = block_hashes.get(matched).and_then(|block| self.0.get(block)) {
            let has_as_many =
                |block: &u64| self.0.get(block).is_some_and(|others| others.len() >= holders.len());
            matched += 1 + block_hashes[matched + 1..].partition_point(has_as_many);
            self.raise_overlaps(block_hashes[matched - 1], matched, overlaps);
        }
    }

    /// Raises the overlap of each worker that holds `block` to at least `overlap`.
    pub fn raise_overlaps(&self, block: u64, overlap: usize, overlaps: &mut [usize]) {
        for &holder in self.0.get(&block).into_iter().flatten() {
            overlaps[usize::from(holder)] = overlaps[usize::from(holder)].max(overlap);
        }
    }
}
