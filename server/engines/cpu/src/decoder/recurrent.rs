//! The ops that advance a sequence's recurrent state. A task is one piece of the state of one chunk.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use despina_engine::{
    PAGE_TOKENS, Row, StatePiece, StateShape,
    program::{ConvKind, Convolve, DeltaRule, Part, StateId},
};
use despina_models::spec::Activation;

use super::{
    buffers::Buffers,
    kv_memory::KvMemory,
    kv_plan::{CONV_PIECE_CHANNELS, conv_width},
    pass::Pass,
};
use crate::{
    kernels::{
        self,
        attention::Vector,
        conv::{self, ConvInput},
        delta_rule::{self, Gates},
    },
    memory::{grow_to, split_disjoint},
    simd::{CacheLine, Isa, LANES},
    threads::Tiling,
};

/// The parts of the convolved buffer that a delta rule reads.
const QUERIES: Part = Part(0);
const KEYS: Part = Part(1);
const VALUES: Part = Part(2);

/// The memory that one task writes.
struct PieceMemory<'a> {
    live: &'a mut [CacheLine],
    /// The piece in each of the sequence's new checkpoints.
    checkpoints: Vec<&'a mut [CacheLine]>,
}

impl Pass<'_> {
    pub(super) fn restore_states(&mut self) {
        let isa = self.pool.isa;
        let memory = self.kv_memory.lines_mut();
        for chunk in chunks(&self.rows) {
            let sequence = self.rows[chunk.start].sequence;
            let Some(checkpoint) = &sequence.resumed_checkpoint else { continue };
            for (shape, pieces) in self.program.kv_layout.states.iter().zip(&self.kv_plan.states) {
                for piece in pieces {
                    let ranges = [
                        piece.live.in_block(&sequence.state),
                        piece.checkpoint.in_block(checkpoint),
                    ];
                    let [live, saved] =
                        memory.get_disjoint_mut(ranges).expect("they are different pages");
                    match shape {
                        StateShape::Conv { .. } => live.copy_from_slice(saved),
                        StateShape::Delta(heads) => {
                            delta_rule::restore(isa, cast_slice_mut(live), heads.key_dim, saved);
                        }
                    }
                }
            }
        }
    }

    pub(super) fn convolve(&mut self, op: Convolve) {
        let isa = self.pool.isa;
        let (shape, pieces) = self.state(op.state);
        let &StateShape::Conv { ref channels, taps } = shape else {
            unreachable!("a convolution names a state of its own kind")
        };
        let Buffers { projected, convolved, .. } = &mut *self.buffers;
        let weights: &[Vector] = self.weights.parameter(op.weight).as_chunks().0;
        let width = conv_width(channels);
        convolved.parts.clear();
        convolved.parts.extend_from_slice(&projected.parts[..channels.len()]);
        let chunks = chunks(&self.rows);
        self.pool.threads.for_each_tile(
            &mut self.pool.scratch,
            convolved.reshape(self.rows.len(), width),
            Tiling { row_length: width, bands: &chunks, block_width: CONV_PIECE_CHANNELS },
            &mut split_memory(self.kv_memory, &self.rows, &chunks, pieces),
            |scratch, task, mut tile, memory| {
                let chunk = chunks[task / pieces.len()].clone();
                let first = task % pieces.len() * CONV_PIECE_CHANNELS;
                let weights = &weights[first / LANES * (taps + 1)..];
                let rows = &self.rows[chunk.clone()];
                memory.advance(isa, shape, rows, &mut scratch.draft_state, |run, history| {
                    for row in run {
                        let part = |part| &projected.padded_part(chunk.start + row, part)[first..];
                        let input = match op.kind {
                            ConvKind::Silu => {
                                ConvInput::Silu(&projected.row(chunk.start + row)[first..])
                            }
                            ConvKind::Gated { input, input_gate, output_gate } => {
                                ConvInput::Gated {
                                    input: part(input),
                                    input_gate: part(input_gate),
                                    output_gate: part(output_gate),
                                }
                            }
                        };
                        conv::step(isa, taps, weights, history, input, tile.row(row));
                    }
                });
            },
        );
    }

    pub(super) fn delta_rule(&mut self, op: DeltaRule) {
        let isa = self.pool.isa;
        let (shape, pieces) = self.state(op.state);
        let StateShape::Delta(heads) = *shape else {
            unreachable!("a delta rule names a state of its own kind")
        };
        let Buffers { projected, convolved, mixed, .. } = &mut *self.buffers;
        let [decay_rates, dt_biases] =
            [op.decay_rate, op.dt_bias].map(|id| self.weights.parameter(id));
        let (key_dim, value_dim) = (heads.key_dim, heads.value_dim);
        let columns = value_dim.div_ceil(LANES);
        let width = heads.value_heads * value_dim;
        let chunks = chunks(&self.rows);
        self.pool.threads.for_each_tile(
            &mut self.pool.scratch,
            mixed.reshape(self.rows.len(), width),
            Tiling { row_length: width, bands: &chunks, block_width: value_dim },
            &mut split_memory(self.kv_memory, &self.rows, &chunks, pieces),
            |scratch, task, mut tile, memory| {
                let chunk = chunks[task / pieces.len()].clone();
                let head = task % pieces.len();
                let in_keys =
                    heads.key_head_of(head) * key_dim..(heads.key_head_of(head) + 1) * key_dim;
                let in_values = head * value_dim..(head + 1) * value_dim;
                let rows = &self.rows[chunk.clone()];
                memory.advance(isa, shape, rows, &mut scratch.draft_state, |run, state| {
                    let gates = &mut [Gates::default(); PAGE_TOKENS][..run.len()];
                    let pairs = grow_to(&mut scratch.row, run.len() * 2 * key_dim);
                    let vectors = grow_to(&mut scratch.partials, (run.len() + 1) * columns);
                    let (z, values) = vectors.split_at_mut(columns);
                    for (token, row) in run.clone().map(|row| chunk.start + row).enumerate() {
                        let [query, key] =
                            [QUERIES, KEYS].map(|part| &convolved.part(row, part)[in_keys.clone()]);
                        let pair = &mut pairs[token * 2 * key_dim..][..2 * key_dim];
                        let rate = softplus(projected.part(row, op.a)[head] + dt_biases[head]);
                        gates[token] = Gates {
                            decay: (decay_rates[head] * rate).exp(),
                            beta: kernels::sigmoid(projected.part(row, op.b)[head]),
                            query_dot_key: delta_rule::normalize(isa, query, key, pair),
                        };
                        let value = &convolved.part(row, VALUES)[in_values.clone()];
                        copy_padded(&mut values[token * columns..][..columns], value);
                    }
                    delta_rule::advance(isa, state, gates, pairs, values);
                    for (row, output) in run.zip(values.chunks_exact_mut(columns)) {
                        let output = output.as_flattened_mut();
                        self.weights.normalize(isa, op.norm, output);
                        copy_padded(z, &projected.part(chunk.start + row, op.z)[in_values.clone()]);
                        kernels::gate(isa, Activation::Silu, z.as_flattened_mut(), output);
                        tile.row(row).copy_from_slice(&z.as_flattened()[..value_dim]);
                    }
                });
            },
        );
    }
}

impl<'a> Pass<'a> {
    fn state(&self, StateId(id): StateId) -> (&'a StateShape, &'a [StatePiece]) {
        (&self.program.kv_layout.states[id], &self.kv_plan.states[id])
    }
}

impl PieceMemory<'_> {
    /// Takes the piece through the `rows` of one chunk, and writes its checkpoints. `step` advances
    /// a state by a run of those rows, which lie in one block.
    ///
    /// Draft tokens advance a copy in `draft_state`, since a state cannot be rewound.
    fn advance(
        &mut self,
        isa: Isa,
        shape: &StateShape,
        rows: &[Row<'_>],
        draft_state: &mut Vec<Vector>,
        mut step: impl FnMut(Range<usize>, &mut [Vector]),
    ) {
        let live: &mut [Vector] = cast_slice_mut(self.live);
        if rows[0].slot == 0 {
            live.fill([0.0; LANES]);
        }
        draft_state.clear();
        let mut start = 0;
        for run in rows
            .chunk_by(|row, next| row.is_draft() == next.is_draft() && next.slot % PAGE_TOKENS > 0)
        {
            let last = &run[run.len() - 1];
            if last.is_draft() && draft_state.is_empty() {
                draft_state.extend_from_slice(live);
            }
            let state = if last.is_draft() { &mut draft_state[..] } else { &mut *live };
            step(start..start + run.len(), state);
            start += run.len();

            let tokens = last.slot + 1;
            let mut planned = last.sequence.new_checkpoints.iter().zip(&mut self.checkpoints);
            let saved = planned.find(|(checkpoint, _)| checkpoint.tokens == tokens);
            match (shape, saved.map(|(_, lines)| &mut **lines)) {
                (StateShape::Delta(heads), saved) if tokens.is_multiple_of(PAGE_TOKENS) => {
                    delta_rule::round(isa, state, heads.key_dim, saved);
                }
                (StateShape::Conv { .. }, Some(saved)) => saved.copy_from_slice(cast_slice(state)),
                _ => {}
            }
        }
    }
}

/// Returns the rows of each chunk.
fn chunks(rows: &[Row<'_>]) -> Vec<Range<usize>> {
    let mut end = 0;
    let place = |chunk: &[Row<'_>]| {
        end += chunk.len();
        end - chunk.len()..end
    };
    rows.chunk_by(|row, next| row.chunk == next.chunk).map(place).collect()
}

/// Returns the memory of each piece of one chunk after another.
fn split_memory<'a>(
    memory: &'a mut KvMemory,
    rows: &[Row<'_>],
    chunks: &[Range<usize>],
    pieces: &[StatePiece],
) -> Vec<PieceMemory<'a>> {
    let sequences = chunks.iter().map(|chunk| rows[chunk.start].sequence);
    let tasks = sequences.flat_map(|sequence| pieces.iter().map(move |piece| (sequence, piece)));
    let mut ranges = Vec::new();
    for (sequence, piece) in tasks.clone() {
        ranges.push(piece.live.in_block(&sequence.state));
        let checkpoints = sequence.new_checkpoints.iter();
        ranges.extend(checkpoints.map(|checkpoint| piece.checkpoint.in_block(&checkpoint.pages)));
    }
    let mut parts = split_disjoint(memory.lines_mut(), &ranges).into_iter();
    tasks
        .map(|(sequence, _)| PieceMemory {
            live: parts.next().expect("each range has a part"),
            checkpoints: parts.by_ref().take(sequence.new_checkpoints.len()).collect(),
        })
        .collect()
}

/// Copies `values` to just enough vectors to hold them, and fills the rest with zeros.
fn copy_padded(vectors: &mut [Vector], values: &[f32]) {
    let (copy, padding) = vectors.as_flattened_mut().split_at_mut(values.len());
    copy.copy_from_slice(values);
    padding.fill(0.0);
}

/// Returns `ln(1 + exp(x))`, in a form that cannot overflow.
fn softplus(x: f32) -> f32 {
    (x + x.abs()) / 2.0 + (-x.abs()).exp().ln_1p()
}
