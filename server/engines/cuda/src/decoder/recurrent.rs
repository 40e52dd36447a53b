//! The ops that advance a sequence's recurrent state.

use despina_engine::{
    StateShape,
    program::{ConvKind, Convolve, DeltaRule, StateId},
};
use despina_models::spec::ValueHeadOrder;

use super::{kv_plan::conv_width, pass::Pass};
use crate::kernels::recurrent::{ConvolveArgs, DeltaRuleArgs, GateHeadsArgs, States};

impl Pass<'_> {
    pub(super) fn convolve(&mut self, op: Convolve) {
        let StateShape::Conv { channels, taps } = &self.model.program.kv_layout.states[op.state.0]
        else {
            unreachable!("a convolution names a state of its own kind")
        };
        let mut args = ConvolveArgs {
            states: self.states(op.state),
            input: self.model.buffers.projected,
            output: self.model.buffers.convolved,
            weights: self.model.constants.parameter(op.weight),
            channels: conv_width(channels) as u32,
            taps: *taps as u32,
            ..ConvolveArgs::default()
        };
        if let ConvKind::Gated { input, input_gate, output_gate } = op.kind {
            args.input = self.part(input);
            args.input_gates = self.part(input_gate);
            args.output_gates = self.part(output_gate);
        }
        self.recorder.convolve(self.shape.chunks.count, args);
    }

    pub(super) fn delta_rule(&mut self, op: DeltaRule) {
        let StateShape::Delta(heads) = self.model.program.kv_layout.states[op.state.0] else {
            unreachable!("a delta rule names a state of its own kind")
        };
        let buffers = &self.model.buffers;
        let constants = &self.model.constants;
        // The convolved buffer has the same first parts as the projected one.
        let [queries, keys, values] =
            [0, 1, 2].map(|part| buffers.convolved.starting_at(self.parts[part].start));
        let args = DeltaRuleArgs {
            states: self.states(op.state),
            queries,
            keys,
            values,
            a: self.part(op.a),
            b: self.part(op.b),
            output: buffers.mixed,
            decay_rates: constants.parameter(op.decay_rate),
            dt_biases: constants.parameter(op.dt_bias),
            key_heads: heads.key_heads as u32,
            value_heads: heads.value_heads as u32,
            key_dim: heads.key_dim as u32,
            value_dim: heads.value_dim as u32,
            is_tiled: (heads.order == ValueHeadOrder::Tiled).into(),
            padding: 0,
        };
        self.recorder.delta_rule(self.shape.chunks.count, args);
        let args = GateHeadsArgs {
            heads: buffers.mixed,
            gates: self.part(op.z),
            norm: constants.norm(op.norm),
        };
        self.recorder.gate_heads(self.rows(), heads.value_heads, args);
    }

    fn states(&self, StateId(id): StateId) -> States {
        States {
            memory: self.kv_memory,
            page_bytes: self.model.kv_plan.geometry.page_bytes as u64,
            tables: self.data.address(self.shape.tables),
            chunks: self.data.address(self.shape.chunks),
            pieces: self.model.constants.state_pieces[id],
        }
    }
}
