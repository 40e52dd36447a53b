//! A packed matrix, or a stack of them, as a list of strips.

use std::ops::Range;

use despina_models::spec::Activation;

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
    /// The kernel whose form the input has.
    pub kernel: MatmulKernel,
    /// Whether some strips are floats and others are quantised. The input is then floats.
    pub is_mixed: bool,
    /// The number of inputs, in whole blocks.
    pub blocks: usize,
    /// If there is one, a task computes two strips: one of a gate and one of its up projection.
    pub activation: Option<Activation>,
    /// The outputs of each projection. Each part begins a strip.
    pub parts: Vec<Range<usize>>,
    /// The strips of one matrix of the stack after another.
    pub(super) strips: Vec<MatrixStrip>,
}

pub(super) struct MatrixStrip {
    pub location: StripLocation,
    pub bias: Option<Box<StripOutputs>>,
}

impl PackedMatrix {
    /// Returns the number of tasks for one matrix of the stack.
    pub fn tasks(&self) -> usize {
        self.parts.last().map_or(0, |part| part.end.div_ceil(STRIP))
    }

    pub fn strips_per_task(&self) -> usize {
        1 + usize::from(self.activation.is_some())
    }

    /// Returns the first strip of a task of the stack's matrix number `matrix`.
    pub fn first_strip(&self, matrix: usize, task: usize) -> usize {
        (matrix * self.tasks() + task) * self.strips_per_task()
    }

    pub fn location(&self, strip: usize) -> StripLocation {
        self.strips[strip].location
    }

    pub fn strip_kernel(&self, strip: usize) -> MatmulKernel {
        if self.location(strip).format.is_float() {
            MatmulKernel::Floats
        } else {
            MatmulKernel::Integers
        }
    }

    /// Returns the number of elements that one row takes in the buffer of the product's input.
    pub fn input_row_length(&self) -> usize {
        self.blocks * self.kernel.block_length()
    }

    /// Returns the number of outputs for each row, padded to whole strips.
    pub fn output_row_length(&self) -> usize {
        self.tasks() * STRIP
    }

    /// Computes one strip for the rows of `input`, and meanwhile fetches `prefetch`.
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
        let prefetch = prefetch.map(|location| arena.strip(location));
        matmul::multiply(isa, arena.strip(*location), input, outputs, prefetch);
        // The compiler can see that a copy of the bias overlaps no row, and so it adds in vectors.
        if let Some(bias) = bias.as_deref().copied() {
            for row in outputs {
                kernels::add(row, &bias);
            }
        }
    }

    /// Returns the strip that a thread starts this matrix with.
    pub fn first_of_thread(&self, thread: usize, threads: usize) -> Option<StripLocation> {
        let task = initial_share(self.tasks(), thread, threads).next()?;
        Some(self.location(self.first_strip(0, task)))
    }

    /// Decodes the weights of one output, such as a token's embedding. `weights` holds whole
    /// blocks.
    pub fn read_output(&self, arena: &WeightArena, output: usize, weights: &mut [f32]) {
        unpack(arena.strip(self.strips[output / STRIP].location), output % STRIP, weights);
    }
}
