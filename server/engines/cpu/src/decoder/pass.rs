//! Runs a program's ops on the rows of one step.
//!
//! There is one method for each op. This file has those that every model needs around its mixers.

use despina_engine::{
    OnLogits, Program, Row, RowInput,
    program::{
        EmbedPerLayer, Epilogue, MatmulInput, MatrixId, NormId, Op, ParameterId, Part, RopeId,
        Source,
    },
};
use despina_models::files::BLOCK;

use super::{buffers::Buffers, kv_memory::KvMemory, kv_plan::KvPlan, weights::DecoderWeights};
use crate::{
    compute_pool::{ComputePool, Product},
    kernels,
    memory::grow_to,
    packing::STRIP,
};

/// One forward pass.
pub struct Pass<'a> {
    pub program: &'a Program,
    pub weights: &'a DecoderWeights,
    pub kv_plan: &'a KvPlan,
    pub kv_memory: &'a mut KvMemory,
    pub pool: &'a mut ComputePool,
    pub buffers: &'a mut Buffers,
    pub rows: Vec<Row<'a>>,
}

impl Pass<'_> {
    pub fn run(mut self, on_logits: OnLogits<'_>) {
        for (op, &next) in self.program.ops.iter().zip(&self.weights.next_matrices) {
            match *op {
                Op::Embed { table, scale } => self.embed(table, scale),
                Op::EmbedPerLayer(op) => self.embed_per_layer(op),
                Op::RopeAngles(rope) => self.rope_angles(rope),
                Op::RestoreStates => self.restore_states(),
                Op::Prepare { from, norm, feeds } => self.prepare(from, norm, feeds),
                Op::Matmul { input, matrix, then } => self.matmul(input, matrix, then, next),
                Op::AddBranch { norm, scale } => self.add_branch(norm, scale),
                Op::ScaleResidual(factor) => self.scale_residual(factor),
                Op::PrepareQk(op) => self.prepare_qk(op),
                Op::StoreKv { layer, keys, values } => self.store_kv(layer, [keys, values]),
                Op::Attend(op) => self.attend(op),
                Op::StoreLatent(op) => self.store_latent(op),
                Op::AttendLatent(op) => self.attend_latent(op),
                Op::Convolve(op) => self.convolve(op),
                Op::DeltaRule(op) => self.delta_rule(op),
                Op::Route(op) => self.route(op),
                Op::RunExperts { gate_up, down } => self.run_experts(gate_up, down, next),
                Op::CombineExperts(op) => self.combine_experts(op),
                Op::KeepWantedRows => self.keep_wanted_rows(),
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
        let width = table.blocks * BLOCK;
        let residual = self.buffers.residual.reshape(self.rows.len(), width);
        self.pool.for_each_row(residual, width, |_, index, values| {
            let RowInput::Token(token) = self.rows[index].input;
            table.read_output(&self.weights.arena, token as usize, values);
            kernels::scale(values, scale);
        });
    }

    fn embed_per_layer(&mut self, op: EmbedPerLayer) {
        let isa = self.pool.isa;
        let Buffers { per_layer_inputs: inputs, projected, .. } = &mut *self.buffers;
        let table = self.weights.matrix(op.table);
        let size = self.program.norms[op.norm.0].size;
        let stride = size.next_multiple_of(STRIP);
        let layers = projected.parts[op.projection.0].len() / size;
        inputs.parts = (0..layers).map(|layer| layer * stride..layer * stride + size).collect();
        let inputs = inputs.reshape(self.rows.len(), layers * stride);
        self.pool.for_each_row(inputs, layers * stride, |scratch, index, inputs| {
            let RowInput::Token(token) = self.rows[index].input;
            let embeddings = grow_to(&mut scratch.row, table.blocks * BLOCK);
            table.read_output(&self.weights.arena, token as usize, embeddings);
            let projections = projected.part(index, op.projection).chunks_exact(size);
            let sources = projections.zip(embeddings.chunks_exact(size));
            for (input, (projection, embedding)) in inputs.chunks_exact_mut(stride).zip(sources) {
                kernels::copy_scaled(input, projection, op.projection_scale);
                self.weights.normalize(isa, op.norm, input);
                kernels::add_scaled(input, embedding, op.table_scale);
                kernels::scale(input, std::f32::consts::FRAC_1_SQRT_2);
            }
        });
    }

    fn rope_angles(&mut self, id: RopeId) {
        let rope = &self.program.ropes[id.0];
        let width = 2 * rope.frequencies.len();
        let angles = self.buffers.angles[id.0].reshape(self.rows.len(), width);
        self.pool.for_each_row(angles, width, |_, index, angles| {
            let row = &self.rows[index];
            kernels::rope_angles(rope, row.sequence.uses_long_rope, row.position, angles);
        });
    }

    fn prepare(&mut self, from: Source, norm: Option<NormId>, feeds: MatrixId) {
        let isa = self.pool.isa;
        let Buffers { residual, projected, convolved, mixed, per_layer_inputs, prepared, .. } =
            &mut *self.buffers;
        let matrix = self.weights.matrix(feeds);
        self.pool.prepare_input(matrix, self.rows.len(), prepared, |scratch, index| {
            let values = match from {
                Source::Residual => residual.row(index),
                Source::Projected(part) | Source::PerLayerInput { gate: part, .. } => {
                    projected.part(index, part)
                }
                Source::Convolved => convolved.row(index),
                Source::Mixed => mixed.row(index),
            };
            scratch.row[..values.len()].copy_from_slice(values);
            if let Source::PerLayerInput { layer, activation, .. } = from {
                let input = per_layer_inputs.padded_part(index, Part(layer));
                kernels::gate(isa, activation, &mut scratch.row, input);
            }
            self.weights.normalize(isa, norm, &mut scratch.row);
        });
    }

    fn matmul(&mut self, input: MatmulInput, matrix: MatrixId, then: Epilogue, next: MatrixId) {
        let isa = self.pool.isa;
        let Buffers { residual, prepared, gated, projected, branch, logits, .. } =
            &mut *self.buffers;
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
            Epilogue::StoreProjected | Epilogue::StoreBranch => {
                let target = if then == Epilogue::StoreBranch { branch } else { projected };
                target.parts.clone_from(&matrix.parts);
                self.pool.multiply(product, target.reshape(rows, width), STRIP, store);
            }
            Epilogue::AddToResidual { scale } => {
                self.pool.multiply(product, residual.rows_mut(rows), STRIP, |outputs, residual| {
                    kernels::add_scaled(residual, outputs, scale);
                });
            }
            Epilogue::Gate { feeds } => {
                let down = self.weights.matrix(feeds);
                let gated = gated.expect("no product reads the buffer that it writes");
                let gated = grow_to(gated, rows * down.input_row_length());
                // A task's outputs are exactly one block of the next product's input.
                self.pool.multiply(product, gated, down.kernel.block_length(), |outputs, block| {
                    down.kernel.write_input(isa, outputs, block);
                });
            }
            Epilogue::StoreLogits { scale, cap } => {
                self.pool.multiply(
                    product,
                    logits.reshape(rows, width),
                    STRIP,
                    |outputs, logits| match cap {
                        Some(cap) => kernels::copy_capped(isa, logits, outputs, scale, cap),
                        None => kernels::copy_scaled(logits, outputs, scale),
                    },
                );
            }
        }
    }

    fn add_branch(&mut self, norm: Option<NormId>, scale: f32) {
        let isa = self.pool.isa;
        let Buffers { residual, branch, .. } = &mut *self.buffers;
        let width = residual.width();
        self.pool.for_each_row(
            residual.rows_mut(self.rows.len()),
            width,
            |scratch, index, residual| {
                let values = grow_to(&mut scratch.row, width);
                values.copy_from_slice(branch.row(index));
                self.weights.normalize(isa, norm, values);
                kernels::add_scaled(residual, values, scale);
            },
        );
    }

    fn scale_residual(&mut self, factor: ParameterId) {
        let factor = self.weights.parameter(factor)[0];
        let width = self.buffers.residual.width();
        let residual = self.buffers.residual.rows_mut(self.rows.len());
        self.pool.for_each_row(residual, width, |_, _, values| kernels::scale(values, factor));
    }

    fn keep_wanted_rows(&mut self) {
        let wanted = (0..self.rows.len()).filter(|&index| self.rows[index].is_wanted());
        for (to, from) in wanted.enumerate().filter(|(to, from)| to != from) {
            self.buffers.move_row(from, to);
        }
        self.rows.retain(Row::is_wanted);
    }

    /// A row and the draft rows after it make one task, so that their logits are reported in order.
    fn emit_logits(&mut self, on_logits: OnLogits<'_>) {
        let vocab_size = self.program.vocab_size;
        let width = self.buffers.logits.width();
        let mut remaining = self.buffers.logits.rows_mut(self.rows.len());
        let mut tasks = Vec::new();
        for rows in self.rows.chunk_by(|_, next| next.is_draft()) {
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

/// The epilogue that only keeps a product's outputs.
pub fn store(outputs: &[f32], target: &mut [f32]) {
    target.copy_from_slice(outputs);
}
