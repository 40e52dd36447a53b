//! One head's attention within one text.
//!
//! The keys and the values are packed as strips of F32 weights, so both of attention's products run
//! on the same kernel as the layers. For the scores, each token's key is one output. For the
//! weighted sum, each token's value is the weights of one input.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use despina_models::files::WeightFormat;

use crate::{
    kernels::{
        self,
        matmul::{self, StripOutputs},
    },
    memory::grow_to,
    packing::{FLOAT_PLANES, STRIP, Strides, Strip},
    simd::Isa,
};

/// The number of queries whose scores are held at once.
const QUERY_BLOCK: usize = 48;

/// The attention of one head in one text.
pub struct HeadAttention<'a> {
    /// The text's rows. Each has the queries, the keys and the values of all heads.
    pub qkv: &'a [f32],
    /// The length of each of those three parts.
    pub width: usize,
    /// Where this head begins in each part.
    pub head_start: usize,
    pub head_dim: usize,
    /// The bias for each distance from a query to a key, with distance 0 in the middle.
    pub distance_biases: Option<&'a [f32]>,
}

/// One thread's memory for [`HeadAttention::attend`].
#[derive(Default)]
pub struct AttentionScratch {
    keys: Vec<InputWeights>,
    values: Vec<InputWeights>,
    queries: Vec<f32>,
    scores: Vec<f32>,
    outputs: Vec<StripOutputs>,
}

/// A strip's 32 weights for one input.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
struct InputWeights([f32; STRIP]);

/// The parts of a row of the QKV buffer, in their order.
#[derive(Clone, Copy)]
enum QkvPart {
    Query,
    Key,
    Value,
}

impl HeadAttention<'_> {
    /// Fills `results`, which has a row of `head_dim` for each of the text's first tokens.
    pub fn attend(&self, isa: Isa, scratch: &mut AttentionScratch, results: &mut [f32]) {
        let head_dim = self.head_dim;
        let tokens = self.qkv.len() / (3 * self.width);
        // The kernel takes its inputs in whole records.
        let padded_dim = head_dim.next_multiple_of(FLOAT_PLANES);
        let padded_tokens = tokens.next_multiple_of(FLOAT_PLANES);

        let keys = zeroed(&mut scratch.keys, tokens.div_ceil(STRIP) * padded_dim);
        let values = zeroed(&mut scratch.values, head_dim.div_ceil(STRIP) * padded_tokens);
        for token in 0..tokens {
            let key_strip = &mut keys[token / STRIP * padded_dim..];
            for (dim, &key) in self.vector(token, QkvPart::Key).iter().enumerate() {
                key_strip[packed_index(dim, padded_dim)].0[token % STRIP] = key;
            }
            for (strip, value) in self.vector(token, QkvPart::Value).chunks(STRIP).enumerate() {
                let weights =
                    &mut values[strip * padded_tokens + packed_index(token, padded_tokens)];
                weights.0[..value.len()].copy_from_slice(value);
            }
        }

        let scale = (head_dim as f32).sqrt().recip();
        for (block, results) in results.chunks_mut(QUERY_BLOCK * head_dim).enumerate() {
            let first_token = block * QUERY_BLOCK;
            let count = results.len() / head_dim;
            let queries = grow_to(&mut scratch.queries, count * padded_dim);
            for (token, query) in (first_token..).zip(queries.chunks_exact_mut(padded_dim)) {
                kernels::copy_scaled(query, self.vector(token, QkvPart::Query), scale);
                query[head_dim..].fill(0.0);
            }
            let outputs = grow_to(&mut scratch.outputs, count);
            let scores = grow_to(&mut scratch.scores, count * padded_tokens);
            multiply(isa, keys, queries, outputs, scores);

            let mut weight_sums = [0.0; QUERY_BLOCK];
            for (index, scores) in scores.chunks_exact_mut(padded_tokens).enumerate() {
                let scores = &mut scores[..tokens];
                if let Some(biases) = self.distance_biases {
                    kernels::add(scores, &biases[biases.len() / 2 - (first_token + index)..]);
                }
                let max = kernels::maximum(isa, scores);
                weight_sums[index] = kernels::exponentiate(isa, scores, max, 1.0);
            }
            multiply(isa, values, scores, outputs, results);
            for (result, weight_sum) in results.chunks_exact_mut(head_dim).zip(weight_sums) {
                kernels::scale(result, weight_sum.recip());
            }
        }
    }

    /// Returns one token's query, key or value for this head.
    fn vector(&self, token: usize, part: QkvPart) -> &[f32] {
        &self.qkv[(3 * token + part as usize) * self.width + self.head_start..][..self.head_dim]
    }
}

/// Multiplies the rows of `input` with consecutive `strips`. `outputs` is scratch memory with an
/// element for each row. Outputs that a row of `results` has no room for are dropped.
fn multiply(
    isa: Isa,
    strips: &[InputWeights],
    input: &[f32],
    outputs: &mut [StripOutputs],
    results: &mut [f32],
) {
    let inputs = input.len() / outputs.len();
    let width = results.len() / outputs.len();
    for (column, strip) in (0..).step_by(STRIP).zip(strips.chunks_exact(inputs)) {
        let lines = cast_slice(strip);
        let strides = Strides { plane: lines.len() / FLOAT_PLANES, super_scales: 0 };
        let strip = Strip { format: WeightFormat::F32, lines, strides };
        matmul::multiply(isa, strip, input, outputs, None);
        for (row, outputs) in results.chunks_exact_mut(width).zip(&*outputs) {
            match row[column..].first_chunk_mut() {
                Some(whole_strip) => *whole_strip = *outputs,
                None => row[column..].copy_from_slice(&outputs[..width - column]),
            }
        }
    }
}

/// Returns where one input's weights are in a standalone strip that has `inputs` inputs.
fn packed_index(input: usize, inputs: usize) -> usize {
    input % FLOAT_PLANES * (inputs / FLOAT_PLANES) + input / FLOAT_PLANES
}

fn zeroed(buffer: &mut Vec<InputWeights>, length: usize) -> &mut [InputWeights] {
    let weights = grow_to(buffer, length);
    cast_slice_mut::<_, f32>(weights).fill(0.0);
    weights
}
