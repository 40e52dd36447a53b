//! Runs a program's ops on the rows of one step. There is one method for each op.

use despina_engine::{
    KvFormat, OnLogits, Program, Row, RowInput, RowOutput,
    program::{Epilogue, KvLayerId, MatmulInput, MatrixId, NormId, Op, PrepareQk, RopeId},
};
use despina_models::files::BLOCK;

use super::{
    attention::{self, LayerAttention, QkvOffsets},
    kv_memory::KvMemory,
    weights::DecoderWeights,
};
use crate::{
    compute_pool::{ComputePool, Product},
    kernels::{self, attention::Vector},
    memory::grow_to,
    packing::STRIP,
};

/// One forward pass.
pub struct Pass<'a> {
    pub program: &'a Program,
    pub weights: &'a DecoderWeights,
    pub kv_memory: &'a mut KvMemory,
    pub pool: &'a mut ComputePool,
    pub buffers: &'a mut Buffers,
    pub rows: Vec<Row<'a>>,
}

/// The buffers that [`despina_engine::program`] describes. Each keeps the size of the largest step
/// so far, so that a step does not allocate them again.
#[derive(Default)]
pub struct Buffers {
    residual: Vec<f32>,
    /// The length of a row of the residual. It is whole blocks, and its padding stays zero.
    residual_width: usize,
    /// For each of the program's RoPEs, each row's cosines and then its sines.
    angles: Vec<Vec<f32>>,
    prepared: Vec<f32>,
    gated: Vec<f32>,
    qkv: Vec<f32>,
    /// The length of a row of `qkv`, as it was last written.
    qkv_width: usize,
    attention_partials: Vec<Vector>,
    logits: Vec<f32>,
}

impl Buffers {
    pub fn new(program: &Program) -> Self {
        Self {
            residual_width: program.hidden_size.next_multiple_of(BLOCK),
            angles: vec![Vec::new(); program.ropes.len()],
            ..Self::default()
        }
    }
}

impl Pass<'_> {
    pub fn run(mut self, on_logits: OnLogits<'_>) {
        for (&op, &next_matrix) in self.program.ops.iter().zip(&self.weights.next_matrices) {
            match op {
                Op::Embed { table, scale } => self.embed(table, scale),
                Op::RopeAngles(rope) => self.rope_angles(rope),
                Op::RmsNorm { norm, feeds } => self.rms_norm(norm, feeds),
                Op::Matmul { input, matrix, then } => self.matmul(input, matrix, then, next_matrix),
                Op::PrepareQk(prepare) => self.prepare_qk(prepare),
                Op::StoreKv(layer) => self.store_kv(layer),
                Op::KeepWantedRows => self.keep_wanted_rows(),
                Op::Attend { layer, sliding_window, feeds } => {
                    self.attend(layer, sliding_window, feeds)
                }
                Op::EmitLogits => self.emit_logits(on_logits),
            }
            if self.rows.is_empty() {
                return;
            }
        }
    }

    /// A token's embedding is read back from the packed matrix, so tied weights are held only once.
    fn embed(&mut self, table: MatrixId, scale: f32) {
        let table = self.weights.matrix(table);
        let width = self.buffers.residual_width;
        let residual = grow_to(&mut self.buffers.residual, self.rows.len() * width);
        self.pool.for_each_row(residual, width, |_, index, values| {
            match self.rows[index].input {
                RowInput::Token(token) => {
                    table.read_output(&self.weights.arena, token as usize, values)
                }
            }
            kernels::scale(values, scale);
        });
    }

    fn rope_angles(&mut self, id: RopeId) {
        let rope = &self.program.ropes[id.0];
        let width = 2 * rope.frequencies.len();
        let angles = grow_to(&mut self.buffers.angles[id.0], self.rows.len() * width);
        self.pool.for_each_row(angles, width, |_, index, angles| {
            let row = &self.rows[index];
            kernels::rope_angles(rope, row.sequence.uses_long_rope, row.position, angles);
        });
    }

    fn rms_norm(&mut self, norm: NormId, feeds: MatrixId) {
        let isa = self.pool.isa;
        let weight = &self.weights.norms[norm.0];
        let epsilon = self.program.norms[norm.0].epsilon;
        let width = self.buffers.residual_width;
        let Buffers { residual, prepared, .. } = &mut *self.buffers;
        let matrix = self.weights.matrix(feeds);
        self.pool.prepare_input(matrix, self.rows.len(), prepared, |scratch, index| {
            scratch.row.copy_from_slice(&residual[index * width..][..width]);
            kernels::rms_norm(isa, &mut scratch.row, weight, epsilon);
        });
    }

    fn matmul(&mut self, input: MatmulInput, matrix: MatrixId, then: Epilogue, next: MatrixId) {
        let Buffers { residual, prepared, gated, qkv, qkv_width, logits, .. } = &mut *self.buffers;
        let (input, gated) = match input {
            MatmulInput::Prepared => (&prepared[..], Some(gated)),
            MatmulInput::Gated => (&gated[..], None),
        };
        let matrix = self.weights.matrix(matrix);
        let next_matrix = self.weights.matrix(next);
        let product = Product { arena: &self.weights.arena, matrix, input, next_matrix };
        let rows = self.rows.len();
        let width = matrix.output_row_length();
        match then {
            Epilogue::StoreQkv => {
                *qkv_width = width;
                let qkv = grow_to(qkv, rows * width);
                self.pool
                    .multiply(product, qkv, STRIP, |outputs, qkv| qkv.copy_from_slice(outputs));
            }
            Epilogue::AddToResidual { scale } => {
                let residual = &mut residual[..rows * width];
                self.pool.multiply(product, residual, STRIP, |outputs, residual| {
                    kernels::add_scaled(residual, outputs, scale);
                });
            }
            Epilogue::SwiGlu { feeds } => {
                let isa = self.pool.isa;
                let down = self.weights.matrix(feeds);
                let gated = gated.expect("no product reads the buffer that it writes");
                let gated = grow_to(gated, rows * down.input_row_length());
                // A task's outputs are exactly one block of the next product's input.
                self.pool.multiply(product, gated, down.kernel.block_length(), |outputs, block| {
                    down.kernel.write_input(isa, outputs, block);
                });
            }
            Epilogue::StoreLogits { scale } => {
                let logits = grow_to(logits, rows * width);
                self.pool.multiply(product, logits, STRIP, |outputs, logits| {
                    kernels::copy_scaled(logits, outputs, scale);
                });
            }
        }
    }

    fn prepare_qk(&mut self, op: PrepareQk) {
        let isa = self.pool.isa;
        let layer = self.kv_memory.layer(op.layer);
        let heads = layer.heads;
        let offsets = QkvOffsets::new(heads);
        let Self { program, weights, .. } = *self;
        let prepare = |values: &mut [f32], norm: Option<NormId>, angles: &[f32], scale: f32| {
            if let Some(NormId(norm)) = norm {
                for head in values.chunks_exact_mut(heads.head_dim) {
                    kernels::rms_norm(isa, head, &weights.norms[norm], program.norms[norm].epsilon);
                }
            }
            kernels::rope(isa, values, heads.head_dim, angles, scale);
            if layer.format == KvFormat::Int8 {
                kernels::kv_page::hadamard(isa, values, heads.head_dim);
            }
        };
        // A layer without RoPE has no angles, so its heads are only scaled.
        let (all_angles, angles_width) = match op.rope {
            Some(RopeId(id)) => {
                (&self.buffers.angles[id][..], 2 * program.ropes[id].frequencies.len())
            }
            None => (&[][..], 0),
        };
        let qkv = &mut self.buffers.qkv[..self.rows.len() * offsets.end];
        self.pool.for_each_row(qkv, offsets.end, |_, index, row| {
            let angles = &all_angles[index * angles_width..][..angles_width];
            let (queries, keys) = row.split_at_mut(offsets.keys);
            prepare(&mut queries[..heads.query_size()], op.q_norm, angles, op.query_scale);
            prepare(&mut keys[..heads.kv_size()], op.k_norm, angles, 1.0);
        });
    }

    fn store_kv(&mut self, layer: KvLayerId) {
        let layer = self.kv_memory.layer(layer);
        let memory = self.kv_memory.lines_mut();
        attention::store_kv(self.pool, &layer, &self.rows, &self.buffers.qkv, memory);
    }

    fn keep_wanted_rows(&mut self) {
        let Buffers { residual, residual_width, qkv, qkv_width, .. } = &mut *self.buffers;
        let move_row = |buffer: &mut [f32], width: usize, from: usize, to: usize| {
            buffer.copy_within(from * width..(from + 1) * width, to * width);
        };
        let wanted = (0..self.rows.len()).filter(|&index| self.rows[index].is_wanted());
        for (to, from) in wanted.enumerate() {
            move_row(residual, *residual_width, from, to);
            move_row(qkv, *qkv_width, from, to);
        }
        self.rows.retain(Row::is_wanted);
    }

    /// Attention takes two phases. The first computes partial results, and the second merges each
    /// row's while it writes the input of the output projection.
    fn attend(&mut self, layer: KvLayerId, sliding_window: Option<usize>, feeds: MatrixId) {
        let Buffers { prepared, qkv, attention_partials: partials, .. } = &mut *self.buffers;
        let attention = LayerAttention {
            isa: self.pool.isa,
            layer: self.kv_memory.layer(layer),
            window: sliding_window.unwrap_or(usize::MAX),
            memory: self.kv_memory.lines(),
            rows: &self.rows,
            qkv,
        };
        let split = attention.compute_partials(self.pool, partials);
        let matrix = self.weights.matrix(feeds);
        self.pool.prepare_input(matrix, self.rows.len(), prepared, |scratch, index| {
            attention.finish_row(split, partials, index, &mut scratch.partials, &mut scratch.row);
        });
    }

    /// A row and the draft rows after it make one task, so that their logits are reported in order.
    fn emit_logits(&mut self, on_logits: OnLogits<'_>) {
        let vocab_size = self.program.vocab_size;
        let width = vocab_size.next_multiple_of(STRIP);
        let mut remaining = &mut self.buffers.logits[..];
        let mut tasks = Vec::new();
        for rows in self.rows.chunk_by(|_, next| next.output == RowOutput::DraftLogits) {
            let logits = remaining.split_off_mut(..rows.len() * width);
            tasks.push((rows, logits.expect("every row has logits")));
        }
        let ComputePool { threads, scratch, .. } = self.pool;
        threads.for_each_chunk(scratch, &mut tasks, 1, |_, _, task| {
            let (rows, logits) = &mut task[0];
            for (row, logits) in rows.iter().zip(logits.chunks_exact_mut(width)) {
                on_logits(row.chunk, row.slot, &mut logits[..vocab_size]);
            }
        });
    }
}
