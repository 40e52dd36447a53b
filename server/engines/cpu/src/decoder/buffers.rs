//! The buffers that [`despina_engine::program`] describes. Each keeps the size of the largest step
//! so far, so that a step does not allocate them again.

use std::ops::Range;

use despina_engine::{Program, program::Part};

use super::experts::Routing;
use crate::{kernels::attention::Vector, memory::grow_to, packing::STRIP};

#[derive(Default)]
pub struct Buffers {
    /// A row is whole blocks, and its padding stays zero.
    pub residual: RowBuffer,
    /// For each of the program's RoPEs, each row's cosines and then its sines.
    pub angles: Vec<RowBuffer>,
    /// It has a part for each layer.
    pub per_layer_inputs: RowBuffer,
    pub prepared: Vec<f32>,
    pub gated: Vec<f32>,
    pub projected: RowBuffer,
    pub convolved: RowBuffer,
    pub mixed: RowBuffer,
    pub branch: RowBuffer,
    pub attention_partials: Vec<Vector>,
    /// The keys or the queries of latent attention, in the latent's space.
    pub latents: RowBuffer,
    pub routing: Routing,
    /// The prepared input of each choice of an expert, in the order of the experts.
    pub expert_inputs: Vec<f32>,
    /// The outputs of a stack of matrices, band by band.
    pub stack_outputs: RowBuffer,
    pub logits: RowBuffer,
}

/// Rows of one length, which may change each time that they are written.
#[derive(Clone, Default)]
pub struct RowBuffer {
    values: Vec<f32>,
    width: usize,
    /// The columns of each [`Part`]. Zeros follow each, up to a whole number of strips.
    pub parts: Vec<Range<usize>>,
}

impl Buffers {
    pub fn new(program: &Program) -> Self {
        Self { angles: vec![RowBuffer::default(); program.ropes.len()], ..Self::default() }
    }

    /// Copies a row to an earlier one, in each buffer that can be in use between two ops of a mixer.
    pub fn move_row(&mut self, from: usize, to: usize) {
        let Self { residual, angles, per_layer_inputs, projected, convolved, mixed, .. } = self;
        for buffer in
            [residual, per_layer_inputs, projected, convolved, mixed].into_iter().chain(angles)
        {
            let width = buffer.width;
            buffer.values.copy_within(from * width..(from + 1) * width, to * width);
        }
    }
}

impl RowBuffer {
    /// Returns `rows` rows of a new length. They keep whatever was last written.
    pub fn reshape(&mut self, rows: usize, width: usize) -> &mut [f32] {
        self.width = width;
        grow_to(&mut self.values, rows * width)
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn rows_mut(&mut self, rows: usize) -> &mut [f32] {
        &mut self.values[..rows * self.width]
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values[row * self.width..][..self.width]
    }

    #[inline]
    pub fn part(&self, row: usize, Part(part): Part) -> &[f32] {
        &self.row(row)[self.parts[part].clone()]
    }

    /// Returns a part of a row with the zeros that follow it.
    #[inline]
    pub fn padded_part(&self, row: usize, Part(part): Part) -> &[f32] {
        let Range { start, end } = self.parts[part];
        &self.row(row)[start..end.next_multiple_of(STRIP)]
    }
}
