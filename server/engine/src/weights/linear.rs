//! A matrix product's strips, and how they are shared among threads.

use std::ops::Range;

use super::{Format, STRIP, pack::unpack};
use crate::{
    kernels::{self, Input, Outputs},
    simd::{Isa, Line},
    threads::share,
};

#[derive(Clone)]
pub struct Linear {
    pub input: Input,
    /// The depth, padded to whole blocks.
    pub blocks: usize,
    /// The strips that one task computes.
    pub task_strips: usize,
    pub(super) strips: Vec<Strip>,
}

#[derive(Clone)]
pub(super) struct Strip {
    /// In the arena.
    pub lines: Range<usize>,
    pub format: Format,
    pub bias: Option<Box<Outputs>>,
}

impl Linear {
    pub fn tasks(&self) -> usize {
        self.strips.len() / self.task_strips
    }

    /// The elements of the input's buffer that a row takes.
    pub fn row_length(&self) -> usize {
        self.blocks * self.input.block_length()
    }

    /// Computes one strip for `outputs.len()` rows.
    pub fn apply(
        &self,
        isa: Isa,
        arena: &[Line],
        strip: usize,
        input: &[f32],
        outputs: &mut [Outputs],
        ahead: Range<usize>,
    ) {
        let Strip { lines, format, bias } = &self.strips[strip];
        let input = &input[..outputs.len() * self.row_length()];
        kernels::multiply(isa, *format, &arena[lines.clone()], input, outputs, &arena[ahead]);
        if let Some(bias) = bias {
            outputs.iter_mut().for_each(|row| kernels::add(row, &**bias));
        }
    }

    /// The lines that a thread is likely to want after `strip`: the next of its share, or else
    /// the first of its share of the `next` product.
    pub fn after(&self, strip: usize, next: &Self, thread: usize, threads: usize) -> Range<usize> {
        let own = |linear: &Self| {
            let tasks = share(linear.tasks(), thread, threads);
            tasks.start * linear.task_strips..tasks.end * linear.task_strips
        };
        let following = match own(self) {
            own if !own.contains(&strip) => None,
            own if strip + 1 < own.end => self.strips.get(strip + 1),
            _ => own(next).next().map(|first| &next.strips[first]),
        };
        following.map_or(0..0, |strip| strip.lines.clone())
    }

    /// The weights of one output. `weights` holds whole blocks.
    pub fn column(&self, arena: &[Line], output: usize, weights: &mut [f32]) {
        let Strip { lines, format, .. } = &self.strips[output / STRIP];
        unpack(*format, &arena[lines.clone()], output % STRIP, weights);
    }
}
