//! The ops of a mixture of experts. The host never learns which experts were chosen.

use despina_engine::program::{CombineExperts, MatrixId, Route};
use despina_models::spec::{ExpertGroups, RouterScoring};

use super::pass::Pass;
use crate::kernels::{
    Rows,
    experts::{CombineExpertsArgs, RouteArgs, SortChoicesArgs},
    matmul::{Epilogue, ExpertRows, ProductRows, Tile},
};

impl Pass<'_> {
    pub(super) fn route(&mut self, op: Route) {
        let constants = &self.model.constants;
        let groups = op.groups.unwrap_or(ExpertGroups { count: 1, kept: 1 });
        self.top_k = op.top_k;
        let args = RouteArgs {
            logits: self.part(op.logits),
            selection_bias: constants.parameter(op.selection_bias),
            expert_scales: constants.parameter(op.expert_scales),
            choices: self.model.buffers.choices,
            experts: self.parts[op.logits.0].len() as u32,
            top_k: op.top_k as u32,
            uses_softmax: (op.scoring == RouterScoring::Softmax).into(),
            groups: groups.count as u32,
            kept_groups: groups.kept as u32,
            normalizes: op.normalizes.into(),
            scale: op.scale,
            padding: 0,
        };
        self.recorder.route(self.rows(), args);
    }

    pub(super) fn run_experts(&mut self, gate_up: MatrixId, down: MatrixId) {
        let buffers = &self.model.buffers;
        let choices = self.rows() * self.top_k;
        let experts = self.matrix(down).stacked;
        let tile = Tile::for_experts(choices, experts);
        let tile_count = tile.count_for_experts(choices, experts);
        self.recorder.sort_choices(SortChoicesArgs {
            choices: buffers.choices,
            sorted_choices: buffers.sorted_choices,
            tiles: buffers.expert_tiles,
            choice_count: choices as u32,
            experts: experts as u32,
            tile_rows: tile.rows as u32,
            tile_count: tile_count as u32,
        });
        let rows = |choices_per_input| {
            ProductRows::Experts(ExpertRows {
                tile,
                tile_count,
                tiles: buffers.expert_tiles,
                sorted_choices: buffers.sorted_choices,
                choices_per_input,
            })
        };
        self.recorder.matmul(
            self.matrix(gate_up),
            self.prepared,
            rows(self.top_k),
            self.gate(gate_up),
        );
        self.recorder.matmul(
            self.matrix(down),
            buffers.gated,
            rows(1),
            Epilogue::store(self.expert_outputs()),
        );
    }

    pub(super) fn combine_experts(&mut self, op: CombineExperts) {
        let constants = &self.model.constants;
        let args = CombineExpertsArgs {
            branch: self.branch,
            outputs: self.expert_outputs(),
            choices: self.model.buffers.choices,
            norm: constants.norm(op.norm),
            shared_norm: constants.norm(op.shared.and_then(|shared| shared.norm)),
            shared_gates: self.part(op.shared.and_then(|shared| shared.gate)),
            has_shared: op.shared.is_some().into(),
            top_k: self.top_k as u32,
            size: self.model.program.hidden_size as u32,
            padding: 0,
        };
        self.recorder.combine_experts(self.rows(), args);
    }

    /// Returns the buffer that has the output of each choice, which is as wide as the branch.
    fn expert_outputs(&self) -> Rows {
        Rows { values: self.model.buffers.stack_outputs, ..self.branch }
    }
}
