//! A packed matrix, and how its strips are shared among threads.

use std::ops::Range;

use super::{WeightArena, arena::StripLocation};
use crate::{
    kernels::{
        self,
        matmul::{self, MatmulKernel, StripOutputs},
    },
    packing::{STRIP, unpack},
    simd::Isa,
    threads::initial_share,
};

/// The strips of one matrix product. Their weights are in a [`WeightArena`].
pub struct PackedMatrix {
    pub kernel: MatmulKernel,
    /// The number of inputs, in whole blocks.
    pub blocks: usize,
    /// The number of strips that one task computes: 1, or 2 for a gate and its up projection.
    pub strips_per_task: usize,
    pub(super) strips: Vec<MatrixStrip>,
}

pub(super) struct MatrixStrip {
    pub location: StripLocation,
    pub bias: Option<Box<StripOutputs>>,
}

impl PackedMatrix {
    pub fn tasks(&self) -> usize {
        self.strips.len() / self.strips_per_task
    }

    /// Returns the number of elements that one row takes in the buffer of the product's input.
    pub fn input_row_length(&self) -> usize {
        self.blocks * self.kernel.block_length()
    }

    /// Returns the number of outputs for each row, padded to whole strips.
    pub fn output_row_length(&self) -> usize {
        self.tasks() * STRIP
    }

    /// Computes one strip for `outputs.len()` rows of `input`, and meanwhile fetches `prefetch`.
    pub fn multiply_strip(
        &self,
        isa: Isa,
        arena: &WeightArena,
        strip: usize,
        input: &[f32],
        outputs: &mut [StripOutputs],
        prefetch: Option<StripLocation>,
    ) {
        let MatrixStrip { location, bias } = &self.strips[strip];
        let input = &input[..outputs.len() * self.input_row_length()];
        let prefetch = prefetch.map(|location| arena.strip(location));
        matmul::multiply(isa, arena.strip(*location), input, outputs, prefetch);
        // The compiler can see that a copy of the bias overlaps no row, and so it adds in vectors.
        if let Some(bias) = bias.as_deref().copied() {
            for row in outputs {
                kernels::add(row, &bias);
            }
        }
    }

    /// Returns the strip that a thread is likely to compute after `strip`: the next in its share of
    /// this matrix, or else the first in its share of `next_matrix`.
    pub fn strip_after(
        &self,
        strip: usize,
        next_matrix: &Self,
        thread: usize,
        threads: usize,
    ) -> Option<StripLocation> {
        let own_strips = self.share(thread, threads);
        if !own_strips.contains(&strip) {
            // The thread is helping another, so there is no telling what it does next.
            None
        } else if strip + 1 < own_strips.end {
            Some(self.strips[strip + 1].location)
        } else {
            let first = next_matrix.share(thread, threads).next()?;
            Some(next_matrix.strips[first].location)
        }
    }

    /// Decodes the weights of one output, such as a token's embedding. `weights` holds whole
    /// blocks.
    pub fn read_output(&self, arena: &WeightArena, output: usize, weights: &mut [f32]) {
        unpack(arena.strip(self.strips[output / STRIP].location), output % STRIP, weights);
    }

    /// Returns the strips that a thread starts with.
    fn share(&self, thread: usize, threads: usize) -> Range<usize> {
        let tasks = initial_share(self.tasks(), thread, threads);
        tasks.start * self.strips_per_task..tasks.end * self.strips_per_task
    }
}
