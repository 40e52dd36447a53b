//! Records the launches of a program's ops, for a step of some shape.
//!
//! There is one method for each op. This file has those that every model needs around its mixers.

use std::{mem, mem::offset_of, ops::Range};

use despina_engine::program::{
    EmbedPerLayer, Epilogue, MatmulInput, MatrixId, MatrixSpec, NormId, Op, Part, RopeId, Source,
};

use super::{
    Model,
    buffers::BAND_ROWS,
    shape::{RowSet, StepShape},
};
use crate::{
    driver::Launch,
    kernels::{
        Activation, Recorder, Row, Rows,
        draw::{Draw, DrawArgs, SLICE_TOKENS},
        heads::RopeAnglesArgs,
        matmul::{self, Input, ProductRows},
        rows::{AddBranchArgs, CopyRowsArgs, MixPerLayerArgs, PrepareArgs},
    },
    memory::Address,
    step::StepData,
    weights::Matrix,
};

/// One forward pass, as far as it has been recorded.
pub struct Pass<'a> {
    pub model: &'a Model,
    pub shape: &'a StepShape,
    pub data: &'a StepData,
    pub kv_memory: Address,
    pub recorder: Recorder<'a>,
    /// The rows that the buffers hold.
    pub set: &'a RowSet,
    /// The rows to keep, once only the residual is in use.
    wanted: Option<&'a RowSet>,
    /// These two change places when rows are dropped.
    residual: Rows,
    pub branch: Rows,
    /// The prepared input, which has no scales after attention.
    pub prepared: Input,
    /// The parts of the projected buffer.
    pub parts: &'a [Range<usize>],
    /// The number of experts that each row has chosen.
    pub top_k: usize,
}

impl<'a> Pass<'a> {
    pub fn new(
        model: &'a Model,
        shape: &'a StepShape,
        data: &'a StepData,
        kv_memory: Address,
    ) -> Self {
        Self {
            model,
            shape,
            data,
            kv_memory,
            recorder: model.kernels.recorder(),
            set: &shape.all,
            wanted: None,
            residual: model.buffers.residual,
            branch: model.buffers.branch,
            prepared: model.buffers.prepared,
            parts: &[],
            top_k: 0,
        }
    }

    /// Returns the launches of the whole program, with the logits of the first band of rows.
    pub fn record(mut self) -> Vec<Launch> {
        for op in &self.model.program.ops {
            match *op {
                Op::Embed { table, scale } => self.look_up(table, self.residual, scale),
                Op::EmbedPerLayer(op) => self.embed_per_layer(op),
                Op::RopeAngles(rope) => self.rope_angles(rope),
                Op::Prepare { from, norm, feeds } => self.prepare(from, norm, feeds),
                Op::Matmul { input, matrix, then } => self.matmul(input, matrix, then),
                Op::AddBranch { norm, scale } => self.add_branch(norm, scale),
                Op::ScaleResidual(factor) => {
                    self.copy_residual(self.residual, Address::NULL, self.model.factors[&factor.0]);
                }
                Op::PrepareQk(op) => self.prepare_heads(op),
                Op::Attend(op) => self.attend(op),
                Op::StoreLatent(op) => self.store_latent(op),
                Op::AttendLatent(op) => self.attend_latent(op),
                Op::Convolve(op) => self.convolve(op),
                Op::DeltaRule(op) => self.delta_rule(op),
                Op::Route(op) => self.route(op),
                Op::RunExperts { gate_up, down } => self.run_experts(gate_up, down),
                Op::CombineExperts(op) => self.combine_experts(op),
                Op::KeepWantedRows if self.shape.wanted_rows() == 0 => break,
                Op::KeepWantedRows => self.wanted = self.shape.wanted.as_ref(),
                // `prepare_heads` has stored the keys and values, a recurrent kernel reads its own
                // checkpoint, and the executor reports the logits.
                Op::StoreKv { .. } | Op::RestoreStates | Op::EmitLogits => {}
            }
        }
        self.recorder.launches
    }

    /// Returns the launches for the logits of a later band, which starts at this wanted row.
    pub fn record_band(mut self, first_row: usize) -> Vec<Launch> {
        for op in &self.model.program.ops {
            if let Op::Matmul { matrix, then: Epilogue::StoreLogits { scale, cap }, .. } = *op {
                self.logits(matrix, scale, cap, first_row);
            }
        }
        self.recorder.launches
    }

    pub fn rows(&self) -> usize {
        self.set.rows.count
    }

    /// Returns the address of the list that describes the rows.
    pub fn row_list(&self) -> Address {
        self.data.address(self.set.rows)
    }

    pub fn matrix(&self, MatrixId(id): MatrixId) -> &'a Matrix {
        &self.model.weights.matrices[id]
    }

    /// Returns a part of the projected buffer, or no rows at all.
    pub fn part(&self, part: impl Into<Option<Part>>) -> Rows {
        let projected = self.model.buffers.projected;
        part.into()
            .map_or_else(Rows::default, |Part(part)| projected.starting_at(self.parts[part].start))
    }

    /// Returns the epilogue of a gate and an up projection.
    pub fn gate(&self, MatrixId(id): MatrixId) -> matmul::Epilogue {
        let MatrixSpec::GateUp { activation, .. } = self.model.program.matrices[id] else {
            unreachable!("only such a matrix has a gate")
        };
        matmul::Epilogue::Gate { target: self.model.buffers.gated, activation: activation.into() }
    }

    fn look_up(&mut self, table: MatrixId, output: Rows, scale: f32) {
        let tokens = self.row_list().at::<u8>(offset_of!(Row, token));
        self.recorder.look_up(self.matrix(table), tokens, self.rows(), output, scale, false);
    }

    fn embed_per_layer(&mut self, op: EmbedPerLayer) {
        let inputs = self.model.buffers.per_layer_inputs;
        self.look_up(op.table, inputs, op.table_scale);
        let norm = self.model.constants.norm(op.norm);
        let layers = self.parts[op.projection.0].len() / norm.size as usize;
        let projections = self.part(op.projection);
        let args = MixPerLayerArgs {
            inputs,
            projections,
            norm,
            projection_scale: op.projection_scale,
            padding: 0,
        };
        self.recorder.mix_per_layer(self.rows(), layers, args);
    }

    fn rope_angles(&mut self, RopeId(id): RopeId) {
        let rope = &self.model.program.ropes[id];
        let args = RopeAnglesArgs {
            rows: self.row_list(),
            frequencies: self.model.constants.frequencies[id],
            angles: self.model.buffers.angles[id],
            pairs: rope.frequencies.len() as u32,
            attention_factor: rope.attention_factor,
        };
        self.recorder.rope_angles(self.rows(), args);
    }

    fn prepare(&mut self, from: Source, norm: Option<NormId>, feeds: MatrixId) {
        let buffers = &self.model.buffers;
        let size = self.matrix(feeds).inputs;
        let source = match from {
            Source::Residual => {
                self.drop_unwanted_rows();
                self.residual
            }
            Source::Projected(part) | Source::PerLayerInput { gate: part, .. } => self.part(part),
            Source::Convolved => buffers.convolved,
            Source::Mixed => buffers.mixed,
        };
        self.prepared = buffers.prepared;
        let mut args = PrepareArgs::new(source, size, self.prepared);
        args.norm = self.model.constants.norm(norm);
        if let Source::PerLayerInput { layer, activation, .. } = from {
            args.ups = buffers.per_layer_inputs.starting_at(layer * size);
            args.rows = self.row_list();
            args.activation = Activation::from(activation);
        }
        self.recorder.prepare(self.rows(), args);
    }

    /// Rows are dropped a little later than the program asks, when the residual is next read, since
    /// only that has to move then. The angles and the per-layer inputs are found by a row's origin.
    fn drop_unwanted_rows(&mut self) {
        if let Some(wanted) = self.wanted.take() {
            self.set = wanted;
            self.copy_residual(self.branch, self.row_list(), 1.0);
            mem::swap(&mut self.residual, &mut self.branch);
        }
    }

    fn copy_residual(&mut self, target: Rows, origins: Address, scale: f32) {
        let size = self.model.program.hidden_size as u32;
        let args = CopyRowsArgs { target, source: self.residual, rows: origins, size, scale };
        self.recorder.copy_rows(self.rows(), args);
    }

    fn matmul(&mut self, input: MatmulInput, id: MatrixId, then: Epilogue) {
        let matrix = self.matrix(id);
        let input = match input {
            MatmulInput::Prepared => self.prepared,
            MatmulInput::Gated => self.model.buffers.gated,
        };
        let epilogue = match then {
            Epilogue::StoreProjected => {
                self.parts = &matrix.parts;
                matmul::Epilogue::store(self.model.buffers.projected)
            }
            Epilogue::StoreBranch => matmul::Epilogue::store(self.branch),
            Epilogue::AddToResidual { scale } => {
                matmul::Epilogue::Add { target: self.residual, scale }
            }
            Epilogue::Gate { .. } => self.gate(id),
            Epilogue::StoreLogits { scale, cap } => return self.logits(id, scale, cap, 0),
        };
        self.recorder.matmul(matrix, input, ProductRows::Dense(self.rows()), epilogue);
    }

    /// Computes the logits of one band of the wanted rows, and draws their tokens.
    fn logits(&mut self, head: MatrixId, scale: f32, cap: Option<f32>, first_row: usize) {
        let buffers = &self.model.buffers;
        let head = self.matrix(head);
        let rows = BAND_ROWS.min(self.shape.wanted_rows() - first_row);
        let input = buffers.prepared.starting_at(first_row, head.inputs);
        let store = matmul::Epilogue::Store { target: buffers.logits, scale, cap };
        self.recorder.matmul(head, input, ProductRows::Dense(rows), store);
        if self.shape.draws.count > 0 {
            let vocab_size = self.model.program.vocab_size;
            let args = DrawArgs {
                logits: buffers.logits,
                draws: self.data.address(self.shape.draws).at::<Draw>(first_row),
                slices: buffers.slices,
                tokens: buffers.tokens,
                vocab_size: vocab_size as u32,
                slice_count: vocab_size.div_ceil(SLICE_TOKENS) as u32,
            };
            self.recorder.draw_tokens(rows, args);
        }
    }

    fn add_branch(&mut self, norm: Option<NormId>, scale: f32) {
        let args = AddBranchArgs {
            residual: self.residual,
            branch: self.branch,
            norm: self.model.constants.norm(norm),
            size: self.model.program.hidden_size as u32,
            scale,
        };
        self.recorder.add_branch(self.rows(), args);
    }
}
