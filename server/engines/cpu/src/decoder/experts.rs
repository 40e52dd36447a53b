//! The ops of a mixture of experts.
//!
//! A step's choices are sorted by expert, so that each expert's weights are read once for all of its
//! rows. A row's result does not depend on which other rows chose the same expert.

use std::ops::Range;

use despina_engine::program::{CombineExperts, MatrixId, Route};

use super::{
    buffers::Buffers,
    pass::{Pass, store},
};
use crate::{
    compute_pool::{Bands, Product},
    kernels::{
        self,
        routing::{self, Choice},
    },
    memory::grow_to,
    packing::STRIP,
};

/// Which experts each row has chosen, and in which order the choices are computed.
#[derive(Default)]
pub struct Routing {
    top_k: usize,
    /// The choices of one row after another.
    choices: Vec<Choice>,
    /// The indices of `choices`, sorted by expert. The experts' products have a row for each.
    sorted: Vec<usize>,
    /// The index in `sorted` of each of `choices`.
    places: Vec<usize>,
    /// The experts that any row has chosen, and the range of `sorted` that each has.
    experts: Vec<usize>,
    bands: Vec<Range<usize>>,
}

impl Pass<'_> {
    pub(super) fn route(&mut self, op: Route) {
        let isa = self.pool.isa;
        let Buffers { projected, routing, .. } = &mut *self.buffers;
        let [bias, expert_scales] =
            [op.selection_bias, op.expert_scales].map(|id| Some(self.weights.parameter(id?)));
        routing.top_k = op.top_k;
        routing.choices.resize(self.rows.len() * op.top_k, Choice::default());
        self.pool.for_each_row(&mut routing.choices, op.top_k, |scratch, index, choices| {
            routing::choose(
                isa,
                &op,
                bias,
                projected.part(index, op.logits),
                &mut scratch.row,
                choices,
            );
            for choice in choices {
                choice.weight *= expert_scales.map_or(1.0, |scales| scales[choice.expert]);
            }
        });
        routing.sort();
    }

    pub(super) fn run_experts(&mut self, gate_up: MatrixId, down: MatrixId, next: MatrixId) {
        let isa = self.pool.isa;
        let Buffers { prepared, expert_inputs, gated, stack_outputs, routing, .. } =
            &mut *self.buffers;
        let arena = &self.weights.arena;
        let [gate_up, down, next_matrix] = [gate_up, down, next].map(|id| self.weights.matrix(id));
        let bands = Bands { rows: &routing.bands, matrices: &routing.experts };
        let count = routing.sorted.len();

        let length = gate_up.input_row_length();
        let inputs = grow_to(expert_inputs, count * length);
        let gather = |index: usize, input: &mut [f32]| {
            let row = routing.sorted[index] / routing.top_k;
            input.copy_from_slice(&prepared[row * length..][..length]);
        };
        if self.rows.len() == 1 {
            // One row is too little work to be worth a phase.
            inputs
                .chunks_exact_mut(length)
                .enumerate()
                .for_each(|(index, input)| gather(index, input));
        } else {
            self.pool.for_each_row(inputs, length, |_, index, input| gather(index, input));
        }

        let product = Product { arena, matrix: gate_up, input: inputs, next_matrix };
        let gated = grow_to(gated, count * down.input_row_length());
        self.pool.multiply_stack(
            product,
            bands,
            gated,
            down.kernel.block_length(),
            |outputs, block| {
                down.kernel.write_input(isa, outputs, block);
            },
        );
        let product = Product { arena, matrix: down, input: gated, next_matrix };
        let outputs = stack_outputs.reshape(count, down.output_row_length());
        self.pool.multiply_stack(product, bands, outputs, STRIP, store);
    }

    pub(super) fn combine_experts(&mut self, op: CombineExperts) {
        let isa = self.pool.isa;
        let Buffers { projected, branch, stack_outputs, routing, .. } = &mut *self.buffers;
        let width = stack_outputs.width();
        self.pool.for_each_row(
            branch.reshape(self.rows.len(), width),
            width,
            |scratch, index, branch| {
                let sum = grow_to(&mut scratch.row, width);
                sum.fill(0.0);
                for choice in index * routing.top_k..(index + 1) * routing.top_k {
                    let output = stack_outputs.row(routing.places[choice]);
                    kernels::add_scaled(sum, output, routing.choices[choice].weight);
                }
                self.weights.normalize(isa, op.norm, sum);
                if let Some(shared) = op.shared {
                    self.weights.normalize(isa, shared.norm, branch);
                    let gate = shared
                        .gate
                        .map_or(1.0, |gate| kernels::sigmoid(projected.part(index, gate)[0]));
                    kernels::add_scaled(sum, branch, gate);
                }
                branch.copy_from_slice(sum);
            },
        );
    }
}

impl Routing {
    /// Works out the other fields from the choices.
    fn sort(&mut self) {
        let Self { choices, sorted, places, experts, bands, .. } = self;
        sorted.clear();
        sorted.extend(0..choices.len());
        sorted.sort_unstable_by_key(|&index| choices[index].expert);
        places.resize(choices.len(), 0);
        experts.clear();
        bands.clear();
        for (place, &index) in sorted.iter().enumerate() {
            places[index] = place;
            match bands.last_mut() {
                Some(band) if experts.last() == Some(&choices[index].expert) => band.end += 1,
                _ => {
                    experts.push(choices[index].expert);
                    bands.push(place..place + 1);
                }
            }
        }
    }
}
