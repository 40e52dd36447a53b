//! A packed matrix, or a stack of them, as the places of its parts.

use std::{ops::Range, sync::Arc};

use super::{PackedFormat, STRIP_OUTPUTS};
use crate::{
    kernels::matmul::{MatmulKernels, OutputBound},
    memory::Address,
};

/// The weights of one matrix product.
#[derive(Default)]
pub struct Matrix {
    pub inputs: usize,
    /// The outputs of each projection. Each part begins a strip. A gate and its up projection are
    /// one part, which has an output for each pair.
    pub parts: Vec<Range<usize>>,
    /// The number of matrices, which is 1 unless this is a stack.
    pub stacked: usize,
    /// There is more than one only if the projections have different formats. A model that is only
    /// being measured has none.
    pub segments: Vec<Segment>,
    /// In a matrix that feeds an activation, the bound on its outputs: its gates, and then any ups.
    pub bounds: [OutputBound; 2],
}

/// Consecutive strips of one format, which one launch computes.
pub struct Segment {
    pub format: PackedFormat,
    pub kernels: Arc<MatmulKernels>,
    /// The strips of one matrix of the stack after another.
    pub weights: Address,
    /// The scale and the bias of each of those strips' outputs.
    pub affine: Address,
    pub first_output: usize,
    /// The number of strips in each matrix of the stack.
    pub strips: usize,
}

impl Matrix {
    /// Returns the number of outputs for each row, padded to whole strips.
    pub fn width(&self) -> usize {
        self.parts.last().map_or(0, |part| part.end.next_multiple_of(STRIP_OUTPUTS))
    }
}
