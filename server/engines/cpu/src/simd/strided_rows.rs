//! A view of equally spaced rows whose bounds are checked against their memory only once.
//!
//! With a slice for each row, a kernel's loop keeps a length and a branch for each. The branches
//! cut the loop into pieces, and the compiler then moves its sums from registers to the stack.

#[derive(Clone, Copy)]
pub(crate) struct StridedRows<'a, T> {
    elements: &'a [T],
    rows: usize,
    length: usize,
    stride: usize,
}

impl<'a, T> StridedRows<'a, T> {
    /// Views `elements` as `rows` rows of `length`, whose starts are `stride` apart.
    #[inline(always)]
    pub fn new(elements: &'a [T], rows: usize, length: usize, stride: usize) -> Self {
        let end = rows.saturating_sub(1).saturating_mul(stride).saturating_add(length);
        assert!(end <= elements.len());
        Self { elements, rows, length, stride }
    }

    /// Returns one element. The check costs nothing where `row` is a constant and `column` counts
    /// up to the length.
    #[inline(always)]
    pub fn get(&self, row: usize, column: usize) -> &'a T {
        assert!(row < self.rows && column < self.length);
        // SAFETY: `new` found the end of the last row inside the elements.
        unsafe { &*self.elements.as_ptr().add(row * self.stride).add(column) }
    }
}
