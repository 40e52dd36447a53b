//! The threads of a forward pass, and how they share rows and matrix products.

use crate::{
    kernels::{self, Outputs, attention::Floats},
    simd::Isa,
    threads::Threads,
    weights::{Arena, BLOCK, Linear},
};

/// Work on fewer rows than this takes less time than handing it over.
const ROWS_A_TASK: usize = 4;

pub struct Crew {
    pub isa: Isa,
    pub threads: Threads,
    pub locals: Vec<Local>,
}

/// One thread's scratch memory.
#[derive(Default)]
#[repr(align(128))]
pub struct Local {
    thread: usize,
    outputs: Vec<Outputs>,
    pub row: Vec<f32>,
    pub partials: Vec<Floats>,
    /// The address of the span that attention last prefetched.
    pub fetched: usize,
}

pub struct Product<'a> {
    pub arena: &'a Arena,
    pub linear: &'a Linear,
    pub input: &'a [f32],
    /// The product after this one, whose first weights are fetched meanwhile.
    pub next: &'a Linear,
}

impl Crew {
    pub fn new(isa: Isa, threads: Threads) -> Self {
        let locals = (0..threads.count()).map(|thread| Local { thread, ..Local::default() });
        Self { isa, locals: locals.collect(), threads }
    }

    pub fn rows(
        &mut self,
        buffer: &mut [f32],
        length: usize,
        work: impl Fn(&mut Local, usize, &mut [f32]) + Sync,
    ) {
        self.threads.chunks(&mut self.locals, buffer, ROWS_A_TASK * length, |local, task, rows| {
            for (at, row) in (task * ROWS_A_TASK..).zip(rows.chunks_exact_mut(length)) {
                work(local, at, row);
            }
        });
    }

    /// Writes the input of `linear`. `fill` puts each row's values into the local's zeroed row.
    pub fn prepare(
        &mut self,
        linear: &Linear,
        rows: usize,
        input: &mut Vec<f32>,
        fill: impl Fn(&mut Local, usize) + Sync,
    ) {
        let (isa, length) = (self.isa, linear.row_length());
        self.rows(first(input, rows * length), length, |local, at, to| {
            local.row.clear();
            local.row.resize(linear.blocks * BLOCK, 0.0);
            fill(local, at);
            kernels::prepare(isa, linear.input, &local.row, to);
        });
    }

    /// `deliver` takes a task's outputs for one row to their `width` elements of `target`. Where a
    /// task has two strips, the first gates the second.
    pub fn multiply(
        &mut self,
        Product { arena, linear, input, next }: Product<'_>,
        target: &mut [f32],
        width: usize,
        deliver: impl Fn(&[f32], &mut [f32]) + Sync,
    ) {
        let (isa, threads, tasks) = (self.isa, self.threads.count(), linear.tasks());
        let (length, locals) = (tasks * width, &mut self.locals);
        let rows = target.len() / length;
        self.threads.columns(locals, target, length, 0..tasks, width, |local, task, mut part| {
            let outputs = first(&mut local.outputs, rows * linear.task_strips);
            for (strip, outputs) in (task * linear.task_strips..).zip(outputs.chunks_mut(rows)) {
                let ahead = linear.after(strip, next, local.thread, threads);
                linear.apply(isa, arena, strip, input, outputs, ahead);
            }
            let (outputs, gated) = outputs.split_at_mut(rows);
            if !gated.is_empty() {
                kernels::gate(isa, outputs, gated);
            }
            outputs.iter().enumerate().for_each(|(row, from)| deliver(from, part.row(row)));
        });
    }
}

/// The first `length` elements of a buffer, which grows to have them.
pub fn first<T: Copy + Default>(buffer: &mut Vec<T>, length: usize) -> &mut [T] {
    if buffer.len() < length {
        buffer.resize(length, T::default());
    }
    &mut buffer[..length]
}
