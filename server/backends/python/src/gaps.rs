//! Finds places for blocks in a range of memory, in logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

/// The stretches that are free. No two of them touch.
pub struct Gaps {
    /// The size of each, by its start.
    by_start: BTreeMap<usize, usize>,
    /// The size and start of each.
    by_size: BTreeSet<(usize, usize)>,
}

impl Gaps {
    pub fn new(capacity: usize) -> Self {
        let mut gaps = Self { by_start: BTreeMap::new(), by_size: BTreeSet::new() };
        gaps.add(0, capacity);
        gaps
    }

    /// Gives the start of the smallest gap that fits. The large one at the end is so used last, and
    /// blocks stay among the pages that are likeliest to be in the cache.
    pub fn take(&mut self, size: usize) -> Option<usize> {
        let &(available, start) = self.by_size.range((size, 0)..).next()?;
        self.remove(start);
        self.add(start + size, available - size);
        Some(start)
    }

    pub fn give_back(&mut self, mut start: usize, mut size: usize) {
        size += self.remove(start + size);
        if let Some((&before, &its_size)) = self.by_start.range(..start).next_back()
            && before + its_size == start
        {
            size += self.remove(before);
            start = before;
        }
        self.add(start, size);
    }

    fn add(&mut self, start: usize, size: usize) {
        if size > 0 {
            self.by_start.insert(start, size);
            self.by_size.insert((size, start));
        }
    }

    /// Gives the size of the gap that began there, or 0 if none did.
    fn remove(&mut self, start: usize) -> usize {
        let size = self.by_start.remove(&start).unwrap_or(0);
        self.by_size.remove(&(size, start));
        size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_never_overlap_and_gaps_join_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut gaps = Gaps::new(9);
            let sizes = [2, 3, 4];
            let starts = sizes.map(|size| gaps.take(size).unwrap());
            assert_eq!(starts, [0, 2, 5]);
            for at in order {
                assert_eq!(gaps.take(9), None);
                gaps.give_back(starts[at], sizes[at]);
            }
            assert_eq!(gaps.take(9), Some(0));
        }
    }

    #[test]
    fn a_small_gap_is_filled_before_a_large_one() {
        let mut gaps = Gaps::new(100);
        let first = gaps.take(4).unwrap();
        gaps.take(1).unwrap();
        gaps.give_back(first, 4);
        assert_eq!([gaps.take(5), gaps.take(3)], [Some(5), Some(0)]);
    }
}
