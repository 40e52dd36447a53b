//! Rows that are checked against their memory once.
//!
//! With a slice for each row, a kernel's loop keeps a length and a branch for each. The branches cut
//! it into pieces, and the compiler then moves its sums from registers to the stack.

#[derive(Clone, Copy)]
pub(crate) struct Grid<'a, T> {
    cells: &'a [T],
    rows: usize,
    length: usize,
    apart: usize,
}

impl<'a, T> Grid<'a, T> {
    /// `rows` of `length` cells, whose starts are so far `apart`.
    #[inline(always)]
    pub fn new(cells: &'a [T], rows: usize, length: usize, apart: usize) -> Self {
        assert!(rows.saturating_sub(1).saturating_mul(apart).saturating_add(length) <= cells.len());
        Self { cells, rows, length, apart }
    }

    /// The check costs nothing where `row` is a constant and `at` counts up to the length.
    #[inline(always)]
    pub fn get(&self, row: usize, at: usize) -> &'a T {
        assert!(row < self.rows && at < self.length);
        // SAFETY: `new` found the end of the last row inside the cells.
        unsafe { &*self.cells.as_ptr().add(row * self.apart).add(at) }
    }
}
