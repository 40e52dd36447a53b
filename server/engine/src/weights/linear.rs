//! A matrix product's strips, and how they are shared among threads.

use super::{Arena, STRIP, arena::Slot, pack::unpack};
use crate::{
    kernels::{self, Input, Outputs},
    simd::Isa,
    threads::share,
};

#[derive(Clone)]
pub struct Linear {
    pub input: Input,
    /// The depth, padded to whole blocks.
    pub blocks: usize,
    /// The strips that one task computes.
    pub task_strips: usize,
    pub(super) strips: Vec<Part>,
}

#[derive(Clone)]
pub(super) struct Part {
    pub slot: Slot,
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
        arena: &Arena,
        strip: usize,
        input: &[f32],
        outputs: &mut [Outputs],
        ahead: Option<Slot>,
    ) {
        let Part { slot, bias } = &self.strips[strip];
        let input = &input[..outputs.len() * self.row_length()];
        kernels::multiply(isa, arena.strip(*slot), input, outputs, ahead.map(|it| arena.strip(it)));
        if let Some(bias) = bias {
            outputs.iter_mut().for_each(|row| kernels::add(row, &**bias));
        }
    }

    /// The strip that a thread is likely to want after `strip`: the next of its share, or else
    /// the first of its share of the `next` product.
    pub fn after(&self, strip: usize, next: &Self, thread: usize, threads: usize) -> Option<Slot> {
        let own = |linear: &Self| {
            let tasks = share(linear.tasks(), thread, threads);
            tasks.start * linear.task_strips..tasks.end * linear.task_strips
        };
        let following = match own(self) {
            own if !own.contains(&strip) => None,
            own if strip + 1 < own.end => self.strips.get(strip + 1),
            _ => own(next).next().map(|first| &next.strips[first]),
        };
        following.map(|strip| strip.slot)
    }

    /// The weights of one output. `weights` holds whole blocks.
    pub fn column(&self, arena: &Arena, output: usize, weights: &mut [f32]) {
        unpack(arena.strip(self.strips[output / STRIP].slot), output % STRIP, weights);
    }
}
