//! Safe ways for the tasks of one phase to write different parts of one buffer.

use std::{marker::PhantomData, ops::Range};

use super::ThreadPool;

/// Cuts a buffer of rows into tiles. A tile is one *band* of rows by one block of columns.
pub struct Tiling<'a> {
    pub row_length: usize,
    /// The rows of each band. They are in order, and no two overlap.
    pub bands: &'a [Range<usize>],
    pub block_width: usize,
}

impl ThreadPool {
    /// Takes `buffer` as rows of `row_length`, cuts `columns` into blocks of `block_width`, and
    /// runs a task for each block. A task is given its thread's element of `scratch`, its own
    /// number, and its block.
    pub fn for_each_column_block<S: Send, T: Send>(
        &mut self,
        scratch: &mut [S],
        buffer: &mut [T],
        row_length: usize,
        columns: Range<usize>,
        block_width: usize,
        task: impl Fn(&mut S, usize, ColumnBlock<'_, T>) + Sync,
    ) {
        assert!(scratch.len() >= self.count() && columns.end <= row_length);
        let rows = buffer.len().checked_div(row_length).unwrap_or(0);
        let scratch = SharedPointer(scratch.as_mut_ptr());
        let buffer = SharedPointer(buffer.as_mut_ptr());
        self.run_phase(columns.len().div_ceil(block_width), &|thread, number| {
            let first = columns.start + number * block_width;
            let block = ColumnBlock {
                buffer: buffer.get(),
                rows,
                row_length,
                columns: first..first + block_width.min(columns.end - first),
                _borrow: PhantomData,
            };
            // SAFETY: `scratch` is borrowed for this call, and no two threads have the same number.
            task(unsafe { &mut *scratch.get().add(thread) }, number, block);
        });
    }

    /// Runs a task for each `chunk_length` elements of `buffer`. A task is given its thread's
    /// element of `scratch`, its own number, and its chunk.
    pub fn for_each_chunk<S: Send, T: Send>(
        &mut self,
        scratch: &mut [S],
        buffer: &mut [T],
        chunk_length: usize,
        task: impl Fn(&mut S, usize, &mut [T]) + Sync,
    ) {
        let length = buffer.len();
        self.for_each_column_block(
            scratch,
            buffer,
            length,
            0..length,
            chunk_length,
            |scratch, number, mut block| task(scratch, number, block.row(0)),
        );
    }

    /// Runs a task for each tile of `buffer`, band by band. A task is given its thread's element of
    /// `scratch`, its own number, its tile, and its own element of `items`.
    pub fn for_each_tile<S: Send, T: Send, I: Send>(
        &mut self,
        scratch: &mut [S],
        buffer: &mut [T],
        Tiling { row_length, bands, block_width }: Tiling<'_>,
        items: &mut [I],
        task: impl Fn(&mut S, usize, ColumnBlock<'_, T>, &mut I) + Sync,
    ) {
        let blocks = row_length.div_ceil(block_width);
        let bounds = bands.iter().flat_map(|band| [band.start, band.end]);
        assert!(bounds.chain([buffer.len() / row_length]).is_sorted());
        assert!(scratch.len() >= self.count() && items.len() == bands.len() * blocks);
        let tasks = items.len();
        let scratch = SharedPointer(scratch.as_mut_ptr());
        let buffer = SharedPointer(buffer.as_mut_ptr());
        let items = SharedPointer(items.as_mut_ptr());
        self.run_phase(tasks, &|thread, number| {
            let rows = &bands[number / blocks];
            let first = number % blocks * block_width;
            let tile = ColumnBlock {
                buffer: buffer.get().wrapping_add(rows.start * row_length),
                rows: rows.len(),
                row_length,
                columns: first..first + block_width.min(row_length - first),
                _borrow: PhantomData,
            };
            // SAFETY: both slices are borrowed for this call, and are long enough. No two threads
            // have the same number, and no two tasks do.
            let (scratch, item) =
                unsafe { (&mut *scratch.get().add(thread), &mut *items.get().add(number)) };
            task(scratch, number, tile, item);
        });
    }
}

/// A pointer to the start of a slice whose elements are divided among threads.
struct SharedPointer<T>(*mut T);

// SAFETY: each thread uses the pointer only to reach elements that no other thread reaches.
unsafe impl<T: Send> Sync for SharedPointer<T> {}

impl<T> SharedPointer<T> {
    /// A closure that calls this captures the whole wrapper, and not the bare pointer in it.
    fn get(&self) -> *mut T {
        self.0
    }
}

/// The same columns of some rows of a buffer, which one task may write.
pub struct ColumnBlock<'a, T> {
    buffer: *mut T,
    rows: usize,
    row_length: usize,
    columns: Range<usize>,
    _borrow: PhantomData<&'a mut [T]>,
}

impl<T> ColumnBlock<'_, T> {
    /// Returns the block's columns of one row.
    #[inline(always)]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(row < self.rows);
        let first = row * self.row_length + self.columns.start;
        // SAFETY: the row and the columns lie inside the buffer, and no other task has these
        // columns of this row.
        unsafe { std::slice::from_raw_parts_mut(self.buffer.add(first), self.columns.len()) }
    }
}
