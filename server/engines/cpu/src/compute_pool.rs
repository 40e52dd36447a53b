//! The threads of a forward pass with their scratch memory, and how they share rows and products.

use std::panic::{AssertUnwindSafe, catch_unwind};

use despina_models::files::BLOCK;
use despina_tensor::{Error, Result};

use crate::{
    kernels::{self, attention::Vector, matmul::StripOutputs},
    memory::grow_to,
    simd::Isa,
    threads::ThreadPool,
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
}

/// One thread's scratch memory. It is aligned so that no two threads share a cache line.
#[derive(Default)]
#[repr(align(128))]
pub struct ThreadScratch {
    thread: usize,
    outputs: Vec<StripOutputs>,
    /// Room for the values of one row.
    pub row: Vec<f32>,
    /// Room for attention's partial results.
    pub partials: Vec<Vector>,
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

impl ComputePool {
    /// Starts a pool of `threads` threads, of which the calling thread is one.
    pub fn start(isa: Isa, threads: usize) -> Result<Self> {
        let threads = ThreadPool::start(threads)
            .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        let new_scratch = |thread| ThreadScratch { thread, ..ThreadScratch::default() };
        Ok(Self { isa, scratch: (0..threads.count()).map(new_scratch).collect(), threads })
    }

    /// Calls `work` with the index and the values of each row of `buffer`.
    pub fn for_each_row(
        &mut self,
        buffer: &mut [f32],
        row_length: usize,
        work: impl Fn(&mut ThreadScratch, usize, &mut [f32]) + Sync,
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
    /// and an up projection, and the epilogue is given their SwiGLU.
    pub fn multiply(
        &mut self,
        product: Product<'_>,
        target: &mut [f32],
        task_width: usize,
        epilogue: impl Fn(&[f32], &mut [f32]) + Sync,
    ) {
        let Product { arena, matrix, input, next_matrix } = product;
        let isa = self.isa;
        let threads = self.threads.count();
        let row_length = matrix.tasks() * task_width;
        let rows = target.len() / row_length;
        self.threads.for_each_column_block(
            &mut self.scratch,
            target,
            row_length,
            0..row_length,
            task_width,
            |scratch, task, mut block| {
                let outputs = grow_to(&mut scratch.outputs, rows * matrix.strips_per_task);
                let strips = task * matrix.strips_per_task..;
                for (strip, outputs) in strips.zip(outputs.chunks_mut(rows)) {
                    let prefetch = matrix.strip_after(strip, next_matrix, scratch.thread, threads);
                    matrix.multiply_strip(isa, arena, strip, input, outputs, prefetch);
                }
                let (outputs, ups) = outputs.split_at_mut(rows);
                if !ups.is_empty() {
                    kernels::swiglu(isa, outputs.as_flattened_mut(), ups.as_flattened());
                }
                for (row, outputs) in outputs.iter().enumerate() {
                    epilogue(outputs, block.row(row));
                }
            },
        );
    }
}

/// Runs a forward pass, and turns a panic in it into an error, so that only its requests fail.
pub fn catch_panic<T>(pass: impl FnOnce() -> T) -> Result<T> {
    catch_unwind(AssertUnwindSafe(pass))
        .map_err(|_| Error::internal("the engine panicked; the log has the details"))
}
