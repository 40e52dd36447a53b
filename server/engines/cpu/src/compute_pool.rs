//! The threads of a forward pass with their scratch memory, and how they share rows and products.

use std::ops::Range;

use despina_models::files::BLOCK;
use despina_tensor::{Error, Result};

use crate::{
    kernels::{
        self,
        attention::Vector,
        matmul::{MatmulKernel, StripOutputs},
    },
    memory::grow_to,
    simd::{CacheLine, Isa},
    threads::{ThreadPool, Tiling, initial_share},
    weights::{PackedMatrix, WeightArena},
};

/// Work on fewer rows than this takes less time than handing it to another thread.
const ROWS_PER_TASK: usize = 4;

/// Runs the phases of a forward pass. Each method is one phase, and returns when all of it is done.
pub struct ComputePool {
    pub isa: Isa,
    pub threads: ThreadPool,
    /// The scratch memory of each thread.
    pub scratch: Vec<ThreadScratch>,
    /// A second form of a product's input, for the quantised strips of a matrix that has floats too.
    quantized_input: Vec<f32>,
}

/// One thread's scratch memory. It is aligned so that no two threads share a cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct ThreadScratch {
    thread: usize,
    outputs: Vec<StripOutputs>,
    /// Room for the values of one row.
    pub row: Vec<f32>,
    /// Room for attention's partial results, or for the values of a delta rule.
    pub partials: Vec<Vector>,
    /// Room for a span of latents, laid out as keys and values.
    pub span: Vec<CacheLine>,
    /// Room for the piece of a recurrent state that draft tokens advance.
    pub draft_state: Vec<Vector>,
    /// The address of the span of keys and values that attention last prefetched.
    pub prefetched_span: usize,
}

/// The operands of one matrix product.
pub struct Product<'a> {
    pub arena: &'a WeightArena,
    pub matrix: &'a PackedMatrix,
    /// The rows to multiply, in the form that the matrix's kernel takes.
    pub input: &'a [f32],
    /// The matrix of the next product, whose first weights are prefetched meanwhile.
    pub next_matrix: &'a PackedMatrix,
}

/// Says which rows of a product go to which matrix of a stack.
#[derive(Clone, Copy)]
pub struct Bands<'a> {
    /// The rows of each band. They are in order, and no two overlap.
    pub rows: &'a [Range<usize>],
    /// The index in the stack of each band's matrix.
    pub matrices: &'a [usize],
}

impl ComputePool {
    /// Starts a pool of `threads` threads, of which the calling thread is one.
    pub fn start(isa: Isa, threads: usize) -> Result<Self> {
        let threads = ThreadPool::start(threads)
            .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        let new_scratch = |thread| ThreadScratch { thread, ..ThreadScratch::default() };
        let scratch = (0..threads.count()).map(new_scratch).collect();
        Ok(Self { isa, threads, scratch, quantized_input: Vec::new() })
    }

    /// Calls `work` with the index and the values of each row of `buffer`.
    pub fn for_each_row<T: Send>(
        &mut self,
        buffer: &mut [T],
        row_length: usize,
        work: impl Fn(&mut ThreadScratch, usize, &mut [T]) + Sync,
    ) {
        let task_length = ROWS_PER_TASK * row_length;
        self.threads.for_each_chunk(
            &mut self.scratch,
            buffer,
            task_length,
            |scratch, task, rows| {
                for (index, row) in (task * ROWS_PER_TASK..).zip(rows.chunks_exact_mut(row_length))
                {
                    work(scratch, index, row);
                }
            },
        );
    }

    /// Writes `rows` rows of `input` in the form that `matrix` takes. `fill` is given each row's
    /// index, and must put its values in the scratch row, which begins as zeros.
    pub fn prepare_input(
        &mut self,
        matrix: &PackedMatrix,
        rows: usize,
        input: &mut Vec<f32>,
        fill: impl Fn(&mut ThreadScratch, usize) + Sync,
    ) {
        let isa = self.isa;
        let row_length = matrix.input_row_length();
        self.for_each_row(grow_to(input, rows * row_length), row_length, |scratch, index, row| {
            scratch.row.clear();
            scratch.row.resize(matrix.blocks * BLOCK, 0.0);
            fill(scratch, index);
            matrix.kernel.write_input(isa, &scratch.row, row);
        });
    }

    /// Computes a product, whose rows are those of `target`.
    ///
    /// Each task has `task_width` elements in each row of `target`. `epilogue` is given a task's
    /// outputs for one row, and writes those elements. Where a task has two strips, they are a gate
    /// and an up projection, and the epilogue is given the result of their activation.
    pub fn multiply(
        &mut self,
        product: Product<'_>,
        target: &mut [f32],
        task_width: usize,
        epilogue: impl Fn(&[f32], &mut [f32]) + Sync,
    ) {
        let rows = 0..target.len() / (product.matrix.tasks() * task_width);
        let bands = Bands { rows: std::slice::from_ref(&rows), matrices: &[0] };
        self.multiply_stack(product, bands, target, task_width, epilogue);
    }

    /// Does what [`Self::multiply`] does, with a matrix of its own for each band of rows.
    pub fn multiply_stack(
        &mut self,
        product: Product<'_>,
        bands: Bands<'_>,
        target: &mut [f32],
        task_width: usize,
        epilogue: impl Fn(&[f32], &mut [f32]) + Sync,
    ) {
        let Product { arena, matrix, input, next_matrix } = product;
        let isa = self.isa;
        let threads = self.threads.count();
        let band_tasks = matrix.tasks();
        let tasks = bands.rows.len() * band_tasks;
        let tiling = Tiling {
            row_length: band_tasks * task_width,
            bands: bands.rows,
            block_width: task_width,
        };
        if matrix.is_mixed {
            self.quantize_input(matrix, input, target.len() / tiling.row_length);
        }
        let first_strip =
            |task: usize| matrix.first_strip(bands.matrices[task / band_tasks], task % band_tasks);
        // A thread's next task is likely to be the next in its share of this product, or else the
        // first in its share of the next. If it is helping another thread, there is no telling.
        let strip_after_task = |task: usize, thread: usize| {
            let share = initial_share(tasks, thread, threads);
            match share.contains(&task) {
                true if task + 1 < share.end => Some(matrix.location(first_strip(task + 1))),
                true => next_matrix.first_of_thread(thread, threads),
                false => None,
            }
        };
        let quantized_input = &self.quantized_input;
        let no_items = &mut vec![(); tasks];
        self.threads.for_each_tile(
            &mut self.scratch,
            target,
            tiling,
            no_items,
            |scratch, task, mut tile, ()| {
                let band = &bands.rows[task / band_tasks];
                let strips = first_strip(task)..first_strip(task) + matrix.strips_per_task();
                let outputs = grow_to(&mut scratch.outputs, band.len() * strips.len());
                for (strip, outputs) in strips.clone().zip(outputs.chunks_mut(band.len())) {
                    let prefetch = if strip + 1 < strips.end {
                        Some(matrix.location(strip + 1))
                    } else {
                        strip_after_task(task, scratch.thread)
                    };
                    let kernel = matrix.strip_kernel(strip);
                    let input = if kernel == matrix.kernel { input } else { quantized_input };
                    let length = matrix.blocks * kernel.block_length();
                    let input = &input[band.start * length..band.end * length];
                    matrix.multiply_strip(isa, arena, strip, input, outputs, prefetch);
                }
                let (outputs, ups) = outputs.split_at_mut(band.len());
                if let Some(activation) = matrix.activation {
                    kernels::gate(isa, activation, outputs.as_flattened_mut(), ups.as_flattened());
                }
                for (row, outputs) in outputs.iter().enumerate() {
                    epilogue(outputs, tile.row(row));
                }
            },
        );
    }

    fn quantize_input(&mut self, matrix: &PackedMatrix, input: &[f32], rows: usize) {
        let isa = self.isa;
        let from_length = matrix.input_row_length();
        let to_length = matrix.blocks * MatmulKernel::Integers.block_length();
        let mut quantized = std::mem::take(&mut self.quantized_input);
        self.for_each_row(grow_to(&mut quantized, rows * to_length), to_length, |_, index, row| {
            MatmulKernel::Integers.write_input(
                isa,
                &input[index * from_length..][..from_length],
                row,
            );
        });
        self.quantized_input = quantized;
    }
}
