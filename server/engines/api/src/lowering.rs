//! Turns a model's spec into a program. This is where operations are fused, for every executor.

use despina_models::{
    ModelSpec,
    spec::{Attention, FeedForward, GatedMlp, LayerSpec, Mixer, RmsNorm, Rope},
};

use crate::{
    KvFormat, KvLayout, Program,
    program::{
        Epilogue, KvLayerId, MatmulInput, MatrixId, MatrixSpec, NormId, Op, PrepareQk, RopeId,
    },
};

impl Program {
    /// Lowers the spec of a [`ResolvedModel`](despina_models::ResolvedModel).
    pub fn lower(spec: &ModelSpec, kv_format: KvFormat) -> Self {
        let mut program = Self {
            ops: Vec::new(),
            matrices: Vec::new(),
            norms: Vec::new(),
            ropes: Vec::new(),
            kv_layout: KvLayout { format: kv_format, layers: Vec::new() },
            hidden_size: spec.hidden_size,
            vocab_size: spec.vocab_size,
        };
        for layer in &spec.layers {
            program.add_layer(layer);
        }
        program.drop_unwanted_rows_early();
        program.add_embedding_and_head(spec);
        program
    }

    fn add_layer(&mut self, layer: &LayerSpec) {
        let add_to_residual = Epilogue::AddToResidual { scale: layer.residual_scale };
        match &layer.mixer {
            Mixer::Attention(attention) => {
                self.add_attention(&layer.mixer_norm, attention, add_to_residual);
            }
        }
        match &layer.feed_forward {
            FeedForward::Dense(mlp) => self.add_mlp(&layer.feed_forward_norm, mlp, add_to_residual),
        }
    }

    fn add_attention(&mut self, norm: &RmsNorm, attention: &Attention, then: Epilogue) {
        let projections = [&attention.q_proj, &attention.k_proj, &attention.v_proj];
        let qkv = self.add_matrix(MatrixSpec::Qkv(projections.map(Clone::clone)));
        let output = self.add_matrix(MatrixSpec::Single(attention.o_proj.clone()));
        let layer = KvLayerId(self.kv_layout.layers.len());
        self.kv_layout.layers.push(attention.heads);
        let ops = [
            Op::RmsNorm { norm: self.add_norm(norm), feeds: qkv },
            Op::Matmul { input: MatmulInput::Prepared, matrix: qkv, then: Epilogue::StoreQkv },
            Op::PrepareQk(PrepareQk {
                layer,
                q_norm: attention.q_norm.as_ref().map(|norm| self.add_norm(norm)),
                k_norm: attention.k_norm.as_ref().map(|norm| self.add_norm(norm)),
                rope: attention.rope.as_ref().map(|rope| self.find_or_add_rope(rope)),
                query_scale: attention.scale,
            }),
            Op::StoreKv(layer),
            Op::Attend { layer, sliding_window: attention.sliding_window, feeds: output },
            Op::Matmul { input: MatmulInput::Prepared, matrix: output, then },
        ];
        self.ops.extend(ops);
    }

    fn add_mlp(&mut self, norm: &RmsNorm, mlp: &GatedMlp, then: Epilogue) {
        let gate_up =
            self.add_matrix(MatrixSpec::GateUp([mlp.gate_proj.clone(), mlp.up_proj.clone()]));
        let down = self.add_matrix(MatrixSpec::Single(mlp.down_proj.clone()));
        let swiglu = Epilogue::SwiGlu { feeds: down };
        let ops = [
            Op::RmsNorm { norm: self.add_norm(norm), feeds: gate_up },
            Op::Matmul { input: MatmulInput::Prepared, matrix: gate_up, then: swiglu },
            Op::Matmul { input: MatmulInput::Gated, matrix: down, then },
        ];
        self.ops.extend(ops);
    }

    /// Most rows of a prompt ask for no logits. They are done once the last layer has stored their
    /// keys and values, so the rest of that layer skips them.
    fn drop_unwanted_rows_early(&mut self) {
        let last_store = self.ops.iter().rposition(|op| matches!(op, Op::StoreKv(_)));
        self.ops.insert(last_store.map_or(0, |index| index + 1), Op::KeepWantedRows);
    }

    /// Puts the embedding and the RoPE angles before the layers' ops, and the output head after
    /// them.
    fn add_embedding_and_head(&mut self, spec: &ModelSpec) {
        let table = self.add_matrix(MatrixSpec::Vocabulary(spec.embed_tokens.clone()));
        let embed = Op::Embed { table, scale: spec.embedding_scale };
        let angles = (0..self.ropes.len()).map(|index| Op::RopeAngles(RopeId(index)));
        self.ops.splice(..0, [embed].into_iter().chain(angles));

        let head = if spec.lm_head == spec.embed_tokens {
            table
        } else {
            self.add_matrix(MatrixSpec::Vocabulary(spec.lm_head.clone()))
        };
        let store_logits = Epilogue::StoreLogits { scale: spec.logits_scale };
        let ops = [
            Op::RmsNorm { norm: self.add_norm(&spec.final_norm), feeds: head },
            Op::Matmul { input: MatmulInput::Prepared, matrix: head, then: store_logits },
            Op::EmitLogits,
        ];
        self.ops.extend(ops);
    }

    fn add_matrix(&mut self, matrix: MatrixSpec) -> MatrixId {
        self.matrices.push(matrix);
        MatrixId(self.matrices.len() - 1)
    }

    fn add_norm(&mut self, norm: &RmsNorm) -> NormId {
        self.norms.push(norm.clone());
        NormId(self.norms.len() - 1)
    }

    fn find_or_add_rope(&mut self, rope: &Rope) -> RopeId {
        if let Some(index) = self.ropes.iter().position(|known| known == rope) {
            return RopeId(index);
        }
        self.ropes.push(rope.clone());
        RopeId(self.ropes.len() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn angles_are_computed_once_and_rows_are_dropped_after_the_last_store() {
        let config = br#"{
            "model_type": "smollm3", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,
            "num_attention_heads": 4, "num_hidden_layers": 3, "no_rope_layers": [1, 0, 1]
        }"#;
        let program = Program::lower(&ModelSpec::from_config(config).unwrap(), KvFormat::F16);
        let rope_of = |op: &Op| match op {
            Op::PrepareQk(prepare) => Some(prepare.rope),
            _ => None,
        };
        let ropes: Vec<_> = program.ops.iter().filter_map(rope_of).collect();
        assert_eq!(ropes, [Some(RopeId(0)), None, Some(RopeId(0))]);
        assert_eq!(program.ops.iter().filter(|op| matches!(op, Op::RopeAngles(_))).count(), 1);
        let keep = program.ops.iter().position(|op| *op == Op::KeepWantedRows).unwrap();
        assert_eq!(program.ops[keep - 1], Op::StoreKv(KvLayerId(2)));
    }
}
