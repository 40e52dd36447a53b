//! Lowers the part of a layer that carries information between tokens.

use despina_models::spec::{
    Attention, CausalConv, GatedDeltaRule, KvSource, LatentAttention, Mixer, Projection, RmsNorm,
    ShortConv,
};

use super::{Join, Lowering, add_part, append};
use crate::{
    KvLayer, KvShape, StateShape,
    program::{
        Attend, AttendLatent, ConvKind, Convolve, DeltaRule, KvLayerId, MatmulInput, MatrixSpec,
        NormedHeads, Op, PrepareQk, Source, StateId, StoreLatent,
    },
};

impl Lowering {
    pub(super) fn add_mixer(&mut self, norm: &RmsNorm, mixer: &Mixer, join: Join<'_>) {
        let stored = self.program.kv_layout.layers.len();
        match mixer {
            Mixer::Attention(attention) => self.add_attention(norm, attention, join),
            Mixer::LatentAttention(attention) => self.add_latent_attention(norm, attention, join),
            Mixer::GatedDeltaRule(rule) => self.add_delta_rule(norm, rule, join),
            Mixer::ShortConv(conv) => self.add_short_conv(norm, conv, join),
        }
        let has_stored = self.program.kv_layout.layers.len() > stored;
        self.kv_layers.push(has_stored.then_some(KvLayerId(stored)));
    }

    fn add_attention(&mut self, norm: &RmsNorm, attention: &Attention, join: Join<'_>) {
        let mut parts = Vec::new();
        let mut add_heads = |this: &mut Self, projection, norm: &Option<RmsNorm>| NormedHeads {
            part: add_part(&mut parts, projection),
            norm: this.add_optional_norm(norm.as_ref()),
        };
        let queries = add_heads(self, &attention.q_proj, &attention.q_norm);
        let (layer, keys_and_values) = match &attention.kv {
            KvSource::Own(kv) => {
                let keys = add_heads(self, &kv.k_proj, &kv.k_norm);
                let values = add_heads(self, &kv.v_proj, &kv.v_norm);
                // A window that no sequence can outgrow would only split KV memory for nothing.
                let window = attention.sliding_window.filter(|&window| window < self.max_context);
                (self.add_kv_layer(KvShape::Heads(attention.heads), window), Some([keys, values]))
            }
            &KvSource::Layer(number) => {
                (self.kv_layers[number].expect("a spec shares only keys that are stored"), None)
            }
        };
        let gate = attention.output_gate.as_ref().map(|gate| add_part(&mut parts, gate));
        self.project_with(Source::Residual, Some(norm), MatrixSpec::Concatenated(parts));

        let rope = attention.rope.as_ref().map(|rope| self.find_or_add_rope(rope));
        self.push(Op::PrepareQk(PrepareQk {
            layer,
            queries,
            keys_and_values,
            rope,
            query_scale: attention.scale,
            position_scale: attention.position_scale,
        }));
        if let Some([keys, values]) = keys_and_values {
            self.push(Op::StoreKv { layer, keys: keys.part, values: values.part });
        }
        let sinks = self.add_optional_parameter(attention.sinks.as_ref());
        let feeds = self.add_projection(&attention.o_proj);
        self.push(Op::Attend(Attend {
            layer,
            queries: queries.part,
            score_cap: attention.score_cap,
            sinks,
            gate,
            feeds,
        }));
        self.multiply_and_join(MatmulInput::Prepared, feeds, join);
    }

    fn add_latent_attention(
        &mut self,
        norm: &RmsNorm,
        attention: &LatentAttention,
        join: Join<'_>,
    ) {
        let mut parts = Vec::new();
        let latent = add_part(&mut parts, &attention.latent_proj);
        let key = add_part(&mut parts, &attention.k_rope_proj);
        let (query_source, query_norm) = match &attention.query_compression {
            Some(step) => (Source::Projected(add_part(&mut parts, &step.proj)), &step.norm),
            None => (Source::Residual, norm),
        };
        self.project_with(Source::Residual, Some(norm), MatrixSpec::Concatenated(parts));
        let shape = KvShape::Latent {
            query_heads: attention.k_up_projs.len(),
            latent_size: attention.latent_proj.outputs(),
            rope_size: attention.k_rope_proj.outputs(),
        };
        let layer = self.add_kv_layer(shape, None);
        let rope = self.find_or_add_rope(&attention.rope);
        let norm = self.add_norm(&attention.latent_norm);
        self.push(Op::StoreLatent(StoreLatent { layer, latent, norm, key, rope }));

        let queries = [&attention.q_nope_proj, &attention.q_rope_proj];
        let [unrotated_queries, rotated_queries] =
            self.project(query_source, Some(query_norm), queries);
        let op = AttendLatent {
            layer,
            unrotated_queries,
            k_up: self.add_matrix(MatrixSpec::Stack(attention.k_up_projs.clone())),
            rotated_queries,
            rope,
            query_scale: attention.scale,
            v_up: self.add_matrix(MatrixSpec::Stack(attention.v_up_projs.clone())),
            feeds: self.add_projection(&attention.o_proj),
        };
        self.push(Op::AttendLatent(op));
        self.multiply_and_join(MatmulInput::Prepared, op.feeds, join);
    }

    fn add_delta_rule(&mut self, norm: &RmsNorm, rule: &GatedDeltaRule, join: Join<'_>) {
        let GatedDeltaRule { q_proj, k_proj, v_proj, z_proj, b_proj, a_proj, .. } = rule;
        let projections = [q_proj, k_proj, v_proj, z_proj, b_proj, a_proj];
        let [_, _, _, z, b, a] = self.project(Source::Residual, Some(norm), projections);
        self.add_conv(&rule.conv, &[q_proj, k_proj, v_proj], ConvKind::Silu);
        let op = DeltaRule {
            state: self.add_state(StateShape::Delta(rule.heads)),
            z,
            b,
            a,
            decay_rate: self.add_parameter(&rule.decay_rate),
            dt_bias: self.add_parameter(&rule.dt_bias),
            norm: self.add_norm(&rule.norm),
        };
        self.push(Op::DeltaRule(op));
        self.project_and_join(Source::Mixed, &rule.out_proj, join);
    }

    fn add_short_conv(&mut self, norm: &RmsNorm, conv: &ShortConv, join: Join<'_>) {
        let projections = [&conv.b_proj, &conv.c_proj, &conv.x_proj];
        let [input_gate, output_gate, input] =
            self.project(Source::Residual, Some(norm), projections);
        self.add_conv(
            &conv.conv,
            &[&conv.x_proj],
            ConvKind::Gated { input, input_gate, output_gate },
        );
        self.project_and_join(Source::Convolved, &conv.out_proj, join);
    }

    /// Adds a convolution whose channels are the outputs of `inputs`.
    fn add_conv(&mut self, conv: &CausalConv, inputs: &[&Projection], kind: ConvKind) {
        let channels = inputs.iter().map(|input| input.outputs()).collect();
        let op = Convolve {
            state: self.add_state(StateShape::Conv { channels, taps: conv.taps }),
            weight: self.add_parameter(&conv.weight),
            bias: self.add_optional_parameter(conv.bias.as_ref()),
            kind,
        };
        self.push(Op::Convolve(op));
    }

    fn add_kv_layer(&mut self, shape: KvShape, window: Option<usize>) -> KvLayerId {
        KvLayerId(append(&mut self.program.kv_layout.layers, KvLayer { shape, window }))
    }

    fn add_state(&mut self, shape: StateShape) -> StateId {
        StateId(append(&mut self.program.kv_layout.states, shape))
    }
}
