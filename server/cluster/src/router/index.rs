//! Which workers hold which blocks.

use std::{
    collections::HashMap,
    hash::{BuildHasherDefault, Hasher},
};

use smallvec::SmallVec;

use super::Seat;

/// By a block's hash. A seat may be listed twice.
#[derive(Default)]
pub struct Index(HashMap<u64, SmallVec<[u16; 8]>, BuildHasherDefault<Unchanged>>);

/// The keys are cryptographic hashes already, but for their lowest bit.
#[derive(Default)]
struct Unchanged(u64);

impl Hasher for Unchanged {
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

impl Index {
    pub fn insert(&mut self, block: u64, seat: Seat) {
        self.0.entry(block).or_default().push(seat.0);
    }

    pub fn remove(&mut self, block: u64, seat: Seat) {
        let Some(holders) = self.0.get_mut(&block) else { return };
        if let Some(at) = holders.iter().position(|holder| *holder == seat.0) {
            holders.swap_remove(at);
        }
        if holders.is_empty() {
            self.0.remove(&block);
        }
    }

    pub fn clear(&mut self, seat: Seat) {
        self.0.retain(|_, holders| {
            holders.retain(|holder| *holder != seat.0);
            !holders.is_empty()
        });
    }

    pub fn blocks(&self) -> usize {
        self.0.len()
    }

    /// Raises each seat's depth to the number of the chain's blocks that it holds.
    ///
    /// Whoever holds a block holds those before it, since a chain's end is evicted first. So the
    /// holders only thin out along a chain, and bisection finds each place where they do.
    pub fn depths(&self, chain: &[u64], depths: &mut [usize]) {
        let mut first = 0;
        while let Some(holders) = chain.get(first).and_then(|block| self.0.get(block)) {
            let has_as_many =
                |block: &u64| self.0.get(block).is_some_and(|it| it.len() >= holders.len());
            first += 1 + chain[first + 1..].partition_point(has_as_many);
            self.raise(chain[first - 1], first, depths);
        }
    }

    pub fn raise(&self, block: u64, depth: usize, depths: &mut [usize]) {
        for &holder in self.0.get(&block).into_iter().flatten() {
            depths[usize::from(holder)] = depths[usize::from(holder)].max(depth);
        }
    }
}
