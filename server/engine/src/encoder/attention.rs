//! One head's attention within one text. Its keys and values are packed as strips of weights, so both
//! products run on the same kernel as the layers.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::{
    crew::first,
    kernels::{self, Outputs},
    simd::Isa,
    weights::{FLOAT_PLANES, Format, STRIP, Spacing, Strip},
};

/// The queries whose scores are held at once.
const QUERIES: usize = 48;

/// A strip's weights for one input.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
struct Rung(Outputs);

#[derive(Default)]
pub struct Scratch {
    keys: Vec<Rung>,
    values: Vec<Rung>,
    queries: Vec<f32>,
    scores: Vec<f32>,
    outputs: Vec<Outputs>,
}

pub struct Head<'a> {
    /// The text's rows. Each has the queries, keys and values of all heads, each part `width` long.
    pub qkv: &'a [f32],
    pub width: usize,
    /// Where the head begins in each part.
    pub start: usize,
    pub size: usize,
    /// A bias for each distance, with 0 in the middle.
    pub distances: Option<&'a [f32]>,
}

impl Head<'_> {
    /// Fills `mixed`, which has a row for each of the text's first tokens.
    pub fn attend(&self, isa: Isa, scratch: &mut Scratch, mixed: &mut [f32]) {
        let (size, length) = (self.size, self.qkv.len() / (3 * self.width));
        let (depth, span) =
            (size.next_multiple_of(FLOAT_PLANES), length.next_multiple_of(FLOAT_PLANES));
        let Scratch { keys, values, queries, scores, outputs } = scratch;
        let keys = zeroed(keys, length.div_ceil(STRIP) * depth);
        let values = zeroed(values, size.div_ceil(STRIP) * span);
        for token in 0..length {
            let rungs = &mut keys[token / STRIP * depth..];
            for (at, &key) in self.part(token, 1).iter().enumerate() {
                rungs[place(at, depth)].0[token % STRIP] = key;
            }
            for (strip, part) in self.part(token, 2).chunks(STRIP).enumerate() {
                values[strip * span + place(token, span)].0[..part.len()].copy_from_slice(part);
            }
        }
        let scale = (size as f32).sqrt().recip();
        for (block, mixed) in mixed.chunks_mut(QUERIES * size).enumerate() {
            let (from, count) = (block * QUERIES, mixed.len() / size);
            let (queries, outputs) = (first(queries, count * depth), first(outputs, count));
            for (token, row) in (from..).zip(queries.chunks_exact_mut(depth)) {
                row.iter_mut().zip(self.part(token, 0)).for_each(|(to, query)| *to = query * scale);
                row[size..].fill(0.0);
            }
            let scores = first(scores, count * span);
            multiply(isa, keys, queries, outputs, scores);
            let mut totals = [0.0; QUERIES];
            for ((token, row), total) in
                (from..).zip(scores.chunks_exact_mut(span)).zip(&mut totals)
            {
                let row = &mut row[..length];
                if let Some(distances) = self.distances {
                    kernels::add(row, &distances[distances.len() / 2 - token..]);
                }
                *total = kernels::exponentiate(isa, row, kernels::maximum(isa, row), 1.0);
            }
            multiply(isa, values, scores, outputs, mixed);
            for (row, total) in mixed.chunks_exact_mut(size).zip(totals) {
                row.iter_mut().for_each(|value| *value *= total.recip());
            }
        }
    }

    fn part(&self, token: usize, part: usize) -> &[f32] {
        &self.qkv[(3 * token + part) * self.width + self.start..][..self.size]
    }
}

/// `input` and `to` have a row for each of `outputs`. Columns that `to` has no room for are dropped.
fn multiply(isa: Isa, strips: &[Rung], input: &[f32], outputs: &mut [Outputs], to: &mut [f32]) {
    let (depth, width) = (input.len() / outputs.len(), to.len() / outputs.len());
    for (column, strip) in (0..).step_by(STRIP).zip(strips.chunks_exact(depth)) {
        let lines = cast_slice(strip);
        let spacing = Spacing { plane: lines.len() / FLOAT_PLANES, outer: 0 };
        kernels::multiply(isa, Strip { format: Format::F32, lines, spacing }, input, outputs, None);
        for (row, outputs) in to.chunks_exact_mut(width).zip(&*outputs) {
            match row[column..].first_chunk_mut() {
                Some(whole) => *whole = *outputs,
                None => row[column..].copy_from_slice(&outputs[..width - column]),
            }
        }
    }
}

/// Which of a strip's rungs is an input's.
fn place(input: usize, depth: usize) -> usize {
    input % FLOAT_PLANES * (depth / FLOAT_PLANES) + input / FLOAT_PLANES
}

fn zeroed(buffer: &mut Vec<Rung>, length: usize) -> &mut [Rung] {
    let rungs = first(buffer, length);
    cast_slice_mut::<_, f32>(rungs).fill(0.0);
    rungs
}
