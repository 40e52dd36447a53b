//! Turns a model's spec into a program. This is where operations are fused, for every executor.
//!
//! This file has the model's frame and the program's tables. The others have the parts of a layer.

mod feed_forward;
mod mixers;

use despina_models::{
    ModelSpec,
    spec::{LayerSpec, Parameter, PerLayerEmbeddings, PerLayerInput, Projection, RmsNorm, Rope},
};

use crate::{
    KvFormat, KvLayout, Program,
    program::{
        EmbedPerLayer, Epilogue, KvLayerId, MatmulInput, MatrixId, MatrixSpec, NormId, Op,
        ParameterId, Part, RopeId, Source,
    },
};

/// A program that is being written.
struct Lowering {
    program: Program,
    max_context: usize,
    /// For each of the spec's layers so far, the KV layer that it stores to, if there is one.
    kv_layers: Vec<Option<KvLayerId>>,
}

/// How the result of a mixer or a feed-forward network joins the residual.
#[derive(Clone, Copy)]
struct Join<'a> {
    norm: Option<&'a RmsNorm>,
    scale: f32,
}

impl Program {
    /// Lowers a spec. Only that of a [`ResolvedModel`](despina_models::ResolvedModel) gives a
    /// program that can be loaded, but any gives the right [`KvLayout`].
    pub fn lower(spec: &ModelSpec, kv_format: KvFormat) -> Self {
        let program = Self {
            ops: Vec::new(),
            matrices: Vec::new(),
            norms: Vec::new(),
            parameters: Vec::new(),
            ropes: Vec::new(),
            kv_layout: KvLayout { format: kv_format, layers: Vec::new(), states: Vec::new() },
            hidden_size: spec.hidden_size,
            vocab_size: spec.vocab_size,
        };
        let mut lowering =
            Lowering { program, max_context: spec.max_context, kv_layers: Vec::new() };
        if let Some(embeddings) = &spec.per_layer_embeddings {
            lowering.add_per_layer_embeddings(embeddings);
        }
        for (number, layer) in spec.layers.iter().enumerate() {
            lowering.add_layer(number, layer);
        }
        lowering.drop_unwanted_rows_early();
        lowering.add_embedding_and_head(spec);
        lowering.program
    }
}

impl Lowering {
    fn add_layer(&mut self, number: usize, layer: &LayerSpec) {
        let scale = layer.residual_scale;
        let join = Join { norm: layer.post_mixer_norm.as_ref(), scale };
        self.add_mixer(&layer.mixer_norm, &layer.mixer, join);
        let join = Join { norm: layer.post_feed_forward_norm.as_ref(), scale };
        self.add_feed_forward(&layer.feed_forward_norm, &layer.feed_forward, join);
        if let Some(input) = &layer.per_layer_input {
            self.add_per_layer_input(number, input);
        }
        if let Some(factor) = &layer.output_scale {
            let factor = self.add_parameter(factor);
            self.push(Op::ScaleResidual(factor));
        }
    }

    fn add_per_layer_embeddings(&mut self, embeddings: &PerLayerEmbeddings) {
        let [projection] = self.project(Source::Residual, None, [&embeddings.projection]);
        let op = EmbedPerLayer {
            table: self.add_matrix(MatrixSpec::Vocabulary(embeddings.table.clone())),
            table_scale: embeddings.table_scale,
            projection,
            projection_scale: embeddings.projection_scale,
            norm: self.add_norm(&embeddings.norm),
        };
        self.push(Op::EmbedPerLayer(op));
    }

    fn add_per_layer_input(&mut self, layer: usize, input: &PerLayerInput) {
        let [gate] = self.project(Source::Residual, None, [&input.gate]);
        let from = Source::PerLayerInput { layer, gate, activation: input.activation };
        self.project_and_join(
            from,
            &input.projection,
            Join { norm: Some(&input.norm), scale: 1.0 },
        );
    }

    /// Most rows of a prompt ask for no logits. They are done once the last op that writes KV
    /// memory has seen them, so all later ops skip them.
    fn drop_unwanted_rows_early(&mut self) {
        let ops = &mut self.program.ops;
        let last_store = ops.iter().rposition(|op| {
            matches!(
                op,
                Op::StoreKv { .. } | Op::StoreLatent(_) | Op::Convolve(_) | Op::DeltaRule(_)
            )
        });
        ops.insert(last_store.map_or(0, |index| index + 1), Op::KeepWantedRows);
    }

    /// Puts the embedding and what else all layers need before their ops, and the output head after
    /// them.
    fn add_embedding_and_head(&mut self, spec: &ModelSpec) {
        let table = self.add_matrix(MatrixSpec::Vocabulary(spec.embed_tokens.clone()));
        let Program { ops, ropes, kv_layout, .. } = &mut self.program;
        let embed = Op::Embed { table, scale: spec.embedding_scale };
        let angles = (0..ropes.len()).map(|index| Op::RopeAngles(RopeId(index)));
        let restore = (!kv_layout.states.is_empty()).then_some(Op::RestoreStates);
        ops.splice(..0, [embed].into_iter().chain(angles).chain(restore));

        let head = if spec.lm_head == spec.embed_tokens {
            table
        } else {
            self.add_matrix(MatrixSpec::Vocabulary(spec.lm_head.clone()))
        };
        self.prepare(Source::Residual, Some(&spec.final_norm), head);
        let then = Epilogue::StoreLogits { scale: spec.logits_scale, cap: spec.logits_cap };
        self.push(Op::Matmul { input: MatmulInput::Prepared, matrix: head, then });
        self.push(Op::EmitLogits);
    }

    /// Adds the ops that put some projections of one input in the projected buffer.
    fn project<const N: usize>(
        &mut self,
        from: Source,
        norm: Option<&RmsNorm>,
        projections: [&Projection; N],
    ) -> [Part; N] {
        self.project_with(
            from,
            norm,
            MatrixSpec::Concatenated(projections.map(Clone::clone).into()),
        );
        std::array::from_fn(Part)
    }

    fn project_with(&mut self, from: Source, norm: Option<&RmsNorm>, matrix: MatrixSpec) {
        let matrix = self.add_matrix(matrix);
        self.prepare(from, norm, matrix);
        self.push(Op::Matmul {
            input: MatmulInput::Prepared,
            matrix,
            then: Epilogue::StoreProjected,
        });
    }

    fn project_and_join(&mut self, from: Source, projection: &Projection, join: Join<'_>) {
        let matrix = self.add_projection(projection);
        self.prepare(from, None, matrix);
        self.multiply_and_join(MatmulInput::Prepared, matrix, join);
    }

    /// A norm needs a whole row, so only a result that has none is added as it is computed.
    fn multiply_and_join(&mut self, input: MatmulInput, matrix: MatrixId, join: Join<'_>) {
        if join.norm.is_some() {
            self.push(Op::Matmul { input, matrix, then: Epilogue::StoreBranch });
            self.add_branch(join);
        } else {
            self.push(Op::Matmul {
                input,
                matrix,
                then: Epilogue::AddToResidual { scale: join.scale },
            });
        }
    }

    fn add_branch(&mut self, Join { norm, scale }: Join<'_>) {
        let norm = self.add_optional_norm(norm);
        self.push(Op::AddBranch { norm, scale });
    }

    fn prepare(&mut self, from: Source, norm: Option<&RmsNorm>, feeds: MatrixId) {
        let norm = self.add_optional_norm(norm);
        self.push(Op::Prepare { from, norm, feeds });
    }

    fn push(&mut self, op: Op) {
        self.program.ops.push(op);
    }

    fn add_matrix(&mut self, matrix: MatrixSpec) -> MatrixId {
        MatrixId(append(&mut self.program.matrices, matrix))
    }

    fn add_projection(&mut self, projection: &Projection) -> MatrixId {
        self.add_matrix(MatrixSpec::Concatenated(vec![projection.clone()]))
    }

    fn add_norm(&mut self, norm: &RmsNorm) -> NormId {
        NormId(append(&mut self.program.norms, norm.clone()))
    }

    fn add_optional_norm(&mut self, norm: Option<&RmsNorm>) -> Option<NormId> {
        norm.map(|norm| self.add_norm(norm))
    }

    fn add_parameter(&mut self, parameter: &Parameter) -> ParameterId {
        ParameterId(append(&mut self.program.parameters, parameter.clone()))
    }

    fn add_optional_parameter(&mut self, parameter: Option<&Parameter>) -> Option<ParameterId> {
        parameter.map(|parameter| self.add_parameter(parameter))
    }

    fn find_or_add_rope(&mut self, rope: &Rope) -> RopeId {
        let ropes = &mut self.program.ropes;
        let known = ropes.iter().position(|known| known == rope);
        RopeId(known.unwrap_or_else(|| append(ropes, rope.clone())))
    }
}

/// Adds an item to a list, and returns its index.
fn append<T>(list: &mut Vec<T>, item: T) -> usize {
    list.push(item);
    list.len() - 1
}

/// Adds a projection to those of a matrix, and returns where its outputs will be.
fn add_part(projections: &mut Vec<Projection>, projection: &Projection) -> Part {
    Part(append(projections, projection.clone()))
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
        assert!(matches!(program.ops[keep - 1], Op::StoreKv { layer: KvLayerId(2), .. }));
    }
}
