//! A best-fit allocator of offsets in a range of memory. Each operation takes logarithmic time.

use std::collections::{BTreeMap, BTreeSet};

/// The free ranges of the memory. Adjacent ranges are always merged.
pub struct FreeList {
    /// The size of each free range, by its start.
    by_start: BTreeMap<usize, usize>,
    /// The size and the start of each free range.
    by_size: BTreeSet<(usize, usize)>,
}

impl FreeList {
    pub fn new(capacity: usize) -> Self {
        let mut free_list = Self { by_start: BTreeMap::new(), by_size: BTreeSet::new() };
        free_list.add(0, capacity);
        free_list
    }

    /// Allocates from the smallest range that fits, and returns the block's offset. The large range
    /// at the end is therefore used last, and blocks stay in the pages likeliest to be cached.
    pub fn allocate(&mut self, size: usize) -> Option<usize> {
        let &(available, start) = self.by_size.range((size, 0)..).next()?;
        self.remove(start);
        self.add(start + size, available - size);
        Some(start)
    }

    /// Frees a block, and merges it with the free ranges on either side.
    pub fn free(&mut self, mut start: usize, mut size: usize) {
        size += self.remove(start + size);
        if let Some((&previous_start, &previous_size)) = self.by_start.range(..start).next_back()
            && previous_start + previous_size == start
        {
            size += self.remove(previous_start);
            start = previous_start;
        }
        self.add(start, size);
    }

    fn add(&mut self, start: usize, size: usize) {
        if size > 0 {
            self.by_start.insert(start, size);
            self.by_size.insert((size, start));
        }
    }

    /// Removes the free range that begins at `start`. Returns its size, or 0 if there is none.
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
    fn blocks_never_overlap_and_free_ranges_merge_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut free_list = FreeList::new(9);
            let sizes = [2, 3, 4];
            let starts = sizes.map(|size| free_list.allocate(size).unwrap());
            assert_eq!(starts, [0, 2, 5]);
            for index in order {
                assert_eq!(free_list.allocate(9), None);
                free_list.free(starts[index], sizes[index]);
            }
            assert_eq!(free_list.allocate(9), Some(0));
        }
    }

    #[test]
    fn a_small_range_is_filled_before_a_large_one() {
        let mut free_list = FreeList::new(100);
        let first = free_list.allocate(4).unwrap();
        free_list.allocate(1).unwrap();
        free_list.free(first, 4);
        assert_eq!([free_list.allocate(5), free_list.allocate(3)], [Some(5), Some(0)]);
    }
}
