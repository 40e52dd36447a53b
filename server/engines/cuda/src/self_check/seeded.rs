//! Makes the blocks of a miniature, and draws their weights.
//!
//! Each block adds about as much to the residual as is there already, so an error in any of them
//! shows in the logits. All weights are BF16, which every device takes without rounding.
//!
//! A router that is nearly tied would choose other experts on another device. So the first
//! [`EXPERTS`] channels of an embedding hold the router's logits for that token, which are well
//! apart, and no block writes to those channels.

use despina_engine::Token;
use despina_models::{
    ModelSpec,
    files::{Tensors, WeightFormat},
    spec::{
        Activation, Attention, AttentionHeads, CausalConv, DeltaHeads, ExpertGroups, FeedForward,
        GatedDeltaRule, GatedMlp, KvProjections, KvSource, LatentAttention, LayerSpec,
        LongContextRope, Mixer, MixtureOfExperts, Parameter, PerLayerEmbeddings, PerLayerInput,
        Projection, QueryCompression, RmsNorm, Rope, Router, RouterScoring, SharedExpert,
        ShortConv, Transform, ValueHeadOrder,
    },
};
use fastrand::Rng;
use half::bf16;

/// The number of tokens that prompts are drawn from. Every miniature has at least these.
pub const VOCABULARY: usize = 301;
pub const HIDDEN: usize = 72;
/// A sequence that is longer than this takes LongRoPE's other frequencies.
pub const LONG_ROPE_AFTER: usize = 100;
const INTERMEDIATE: usize = 56;
const PER_LAYER_INPUT: usize = 12;
const EXPERTS: usize = 12;
const EXPERTS_IN_GROUP: usize = 4;
/// The standard deviation of attention's scores. With less, attention would only average.
const SCORE_DEVIATION: f32 = 2.0;

/// Names and draws one weight after another.
pub struct Builder {
    tensors: Tensors,
    tensor_count: usize,
    rng: Rng,
}

/// A way to choose experts, with the options that real models have along with it.
#[derive(Clone, Copy, PartialEq)]
pub enum RouterKind {
    Softmax,
    SoftmaxWithGatedSharedExpert,
    GroupedSigmoidWithNorms,
}

pub fn tokens(seed: u64, count: usize) -> Vec<Token> {
    let mut rng = Rng::with_seed(seed);
    (0..count).map(|_| rng.u32(..VOCABULARY as Token)).collect()
}

/// Draws a tensor's values from a uniform distribution.
pub fn draw(rng: &mut Rng, dims: &[usize], mean: f32, deviation: f32) -> Vec<f32> {
    let width = 12f32.sqrt() * deviation;
    (0..dims.iter().product::<usize>()).map(|_| mean + width * (rng.f32() - 0.5)).collect()
}

pub fn insert(tensors: &mut Tensors, name: &str, dims: &[usize], values: &[f32]) {
    let bytes = values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect();
    tensors.insert_bytes(name, dims, WeightFormat::BF16, bytes);
}

impl Builder {
    pub fn new() -> Self {
        Self { tensors: Tensors::default(), tensor_count: 0, rng: Rng::with_seed(1) }
    }

    pub fn into_tensors(self) -> Tensors {
        self.tensors
    }

    pub fn model(&mut self, layers: Vec<LayerSpec>, vocab_size: usize) -> ModelSpec {
        ModelSpec {
            model_type: "miniature",
            vocab_size,
            hidden_size: HIDDEN,
            max_context: usize::MAX,
            embed_tokens: self.embeddings(vocab_size),
            embedding_scale: 0.6,
            per_layer_embeddings: None,
            layers,
            final_norm: self.norm(HIDDEN),
            lm_head: self.projection(HIDDEN, vocab_size, false),
            logits_scale: 1.5,
            logits_cap: None,
            tie_word_embeddings: false,
            unknown_keys: Vec::new(),
        }
    }

    pub fn layer(&mut self, mixer: Mixer, feed_forward: FeedForward) -> LayerSpec {
        LayerSpec {
            mixer_norm: self.norm(HIDDEN),
            mixer,
            post_mixer_norm: None,
            feed_forward_norm: self.norm(HIDDEN),
            feed_forward,
            post_feed_forward_norm: None,
            residual_scale: 0.75,
            per_layer_input: None,
            output_scale: None,
        }
    }

    pub fn attention(&mut self, head_dim: usize, has_bias: bool) -> Box<Attention> {
        // Large heads are few, to keep the check quick.
        let (query_heads, kv_heads) = if head_dim <= 128 { (6, 2) } else { (2, 1) };
        let heads = AttentionHeads { query_heads, kv_heads, head_dim };
        let kv = KvProjections {
            k_proj: self.projection(HIDDEN, heads.kv_size(), has_bias),
            v_proj: self.projection(HIDDEN, heads.kv_size(), has_bias),
            k_norm: None,
            v_norm: None,
        };
        Box::new(Attention {
            heads,
            q_proj: self.projection(HIDDEN, heads.query_size(), has_bias),
            q_norm: None,
            kv: KvSource::Own(Box::new(kv)),
            rope: Some(rope(head_dim, 1000.0)),
            scale: SCORE_DEVIATION * heads.default_scale(),
            position_scale: None,
            score_cap: None,
            sliding_window: None,
            sinks: None,
            output_gate: None,
            o_proj: self.output_projection(heads.query_size(), has_bias),
        })
    }

    pub fn long_rope(dimensions: usize) -> Rope {
        let frequencies = rope(dimensions, 50_000.0).frequencies;
        let long_context = Some(LongContextRope { original_context: LONG_ROPE_AFTER, frequencies });
        Rope { attention_factor: 1.2, long_context, ..rope(dimensions, 1000.0) }
    }

    pub fn latent_attention(&mut self, latent_size: usize, compresses_queries: bool) -> Mixer {
        let heads = 3;
        let head_dim = 28;
        let rope_size = (latent_size / 8).max(16);
        let query_inputs = if compresses_queries { 44 } else { HIDDEN };
        let query_compression = compresses_queries.then(|| QueryCompression {
            proj: self.projection(HIDDEN, query_inputs, false),
            norm: self.norm(query_inputs),
        });
        Mixer::LatentAttention(Box::new(LatentAttention {
            query_compression,
            q_nope_proj: self.projection(query_inputs, heads * head_dim, false),
            q_rope_proj: self.projection(query_inputs, heads * rope_size, false),
            latent_proj: self.projection(HIDDEN, latent_size, false),
            latent_norm: self.norm(latent_size),
            k_rope_proj: self.projection(HIDDEN, rope_size, false),
            // As in a real model, these are the transposes of what makes a key from a latent.
            k_up_projs: (0..heads)
                .map(|_| self.projection(latent_size, head_dim, false).transposed())
                .collect(),
            v_up_projs: (0..heads).map(|_| self.projection(latent_size, head_dim, false)).collect(),
            rope: rope(rope_size, 1000.0),
            scale: SCORE_DEVIATION / ((head_dim + rope_size) as f32).sqrt(),
            o_proj: self.output_projection(heads * head_dim, false),
        }))
    }

    pub fn delta_rule(&mut self, key_dim: usize, order: ValueHeadOrder) -> Mixer {
        let heads = DeltaHeads { key_heads: 2, value_heads: 4, key_dim, value_dim: 40, order };
        let keys = heads.key_heads * key_dim;
        let values = heads.value_heads * heads.value_dim;
        let decay_rate = self.parameter(&[heads.value_heads], -3.0, 0.7);
        Mixer::GatedDeltaRule(Box::new(GatedDeltaRule {
            heads,
            q_proj: self.projection(HIDDEN, keys, false),
            k_proj: self.projection(HIDDEN, keys, false),
            v_proj: self.projection(HIDDEN, values, false),
            z_proj: self.projection(HIDDEN, values, false),
            b_proj: self.projection(HIDDEN, heads.value_heads, false),
            a_proj: self.projection(HIDDEN, heads.value_heads, false),
            conv: self.conv(2 * keys + values, 4, order == ValueHeadOrder::Grouped),
            decay_rate: decay_rate.transformed(Transform::NegatedExp),
            dt_bias: self.parameter(&[heads.value_heads], 0.0, 1.0),
            // A query may be nearly orthogonal to the keys so far. With a tiny epsilon, the norm
            // would then magnify the rounding of its result.
            norm: RmsNorm { epsilon: 1e-2 / key_dim as f32, ..self.norm(heads.value_dim) },
            out_proj: self.output_projection(values, false),
        }))
    }

    pub fn short_conv(&mut self, has_bias: bool) -> Mixer {
        Mixer::ShortConv(Box::new(ShortConv {
            b_proj: self.projection(HIDDEN, HIDDEN, has_bias),
            c_proj: self.projection(HIDDEN, HIDDEN, has_bias),
            x_proj: self.projection(HIDDEN, HIDDEN, has_bias),
            conv: self.conv(HIDDEN, 3, has_bias),
            out_proj: self.output_projection(HIDDEN, has_bias),
        }))
    }

    pub fn dense(&mut self, activation: Activation, has_bias: bool) -> FeedForward {
        FeedForward::Dense(Box::new(self.mlp(activation, has_bias)))
    }

    pub fn experts(
        &mut self,
        kind: RouterKind,
        activation: Activation,
        has_bias: bool,
    ) -> FeedForward {
        let has_norms = kind == RouterKind::GroupedSigmoidWithNorms;
        let shared = (kind != RouterKind::Softmax).then(|| SharedExpert {
            mlp: self.mlp(activation, has_bias),
            output_norm: has_norms.then(|| self.norm(HIDDEN)),
            gate: (!has_norms).then(|| self.projection(HIDDEN, 1, false)),
        });
        FeedForward::Experts(Box::new(MixtureOfExperts {
            router: self.router(kind),
            experts: (0..EXPERTS).map(|_| self.mlp(activation, has_bias)).collect(),
            input_norm: has_norms.then(|| self.norm(HIDDEN)),
            output_norm: has_norms.then(|| self.norm(HIDDEN)),
            shared,
        }))
    }

    pub fn per_layer_embeddings(&mut self, layers: usize) -> PerLayerEmbeddings {
        let width = layers * PER_LAYER_INPUT;
        PerLayerEmbeddings {
            table: self.projection(width, VOCABULARY, false),
            table_scale: (width as f32).sqrt(),
            projection: self.projection(HIDDEN, width, false),
            projection_scale: 0.5,
            norm: self.norm(PER_LAYER_INPUT),
        }
    }

    pub fn per_layer_input(&mut self, activation: Activation) -> PerLayerInput {
        PerLayerInput {
            gate: self.projection(HIDDEN, PER_LAYER_INPUT, false),
            // The clamped activation needs a second input, which a per-layer input lacks.
            activation: match activation {
                Activation::ClampedSwiGlu { .. } => Activation::Silu,
                other => other,
            },
            projection: self.output_projection(PER_LAYER_INPUT, true),
            norm: self.norm(HIDDEN),
        }
    }

    pub fn norm(&mut self, size: usize) -> RmsNorm {
        RmsNorm { weight: Some(self.parameter(&[size], 1.0, 0.3)), size, epsilon: 1e-5 }
    }

    pub fn parameter(&mut self, dims: &[usize], mean: f32, deviation: f32) -> Parameter {
        let values = draw(&mut self.rng, dims, mean, deviation);
        Parameter::new(self.add(dims, &values), dims)
    }

    /// Makes a projection that keeps the size of its input's values.
    pub fn projection(&mut self, inputs: usize, outputs: usize, has_bias: bool) -> Projection {
        self.projection_from(0, inputs, outputs, has_bias)
    }

    /// Makes a projection to the residual, which leaves the router's channels as they are.
    fn output_projection(&mut self, inputs: usize, has_bias: bool) -> Projection {
        self.projection_from(EXPERTS, inputs, HIDDEN, has_bias)
    }

    /// Makes a projection whose outputs before `first_output` are zero.
    fn projection_from(
        &mut self,
        first_output: usize,
        inputs: usize,
        outputs: usize,
        has_bias: bool,
    ) -> Projection {
        let dims = [outputs, inputs];
        let mut weights = draw(&mut self.rng, &dims, 0.0, (inputs as f32).sqrt().recip());
        weights[..first_output * inputs].fill(0.0);
        let bias = has_bias.then(|| {
            let mut values = draw(&mut self.rng, &[outputs], 0.0, 0.3);
            values[..first_output].fill(0.0);
            self.add(&[outputs], &values)
        });
        Projection::whole(self.add(&dims, &weights), bias, &dims)
    }

    /// The router's logits for a token are evenly spaced. A group of experts gets consecutive ones,
    /// so the groups' sums are well apart too.
    fn embeddings(&mut self, vocab_size: usize) -> Projection {
        let dims = [vocab_size, HIDDEN];
        let mut values = draw(&mut self.rng, &dims, 0.0, 1.0);
        for embedding in values.chunks_mut(HIDDEN) {
            let mut groups: [[f32; EXPERTS_IN_GROUP]; EXPERTS / EXPERTS_IN_GROUP] =
                std::array::from_fn(|group| {
                    std::array::from_fn(|at| (group * EXPERTS_IN_GROUP + at) as f32 / 4.0 - 1.375)
                });
            groups.iter_mut().for_each(|group| self.rng.shuffle(group));
            self.rng.shuffle(&mut groups);
            embedding[..EXPERTS].copy_from_slice(groups.as_flattened());
        }
        Projection::whole(self.add(&dims, &values), None, &dims)
    }

    fn router(&mut self, kind: RouterKind) -> Router {
        let dims = [EXPERTS, HIDDEN];
        let mut weights = vec![0.0; EXPERTS * HIDDEN];
        weights.iter_mut().step_by(HIDDEN + 1).for_each(|weight| *weight = 2.0);
        let plain = Router {
            input_norm: Some(RmsNorm { weight: None, size: HIDDEN, epsilon: 1e-5 }),
            proj: Projection::whole(self.add(&dims, &weights), None, &dims),
            scoring: RouterScoring::Softmax,
            selection_bias: None,
            groups: None,
            top_k: 2,
            normalizes: kind != RouterKind::SoftmaxWithGatedSharedExpert,
            scale: 1.5,
            expert_scales: None,
        };
        if kind != RouterKind::GroupedSigmoidWithNorms {
            return plain;
        }
        // A score is under 1, so an expert with this bias comes after all that have none. The kept
        // groups have four of those, and the fifth choice shows that the other group was left out.
        let bias: Vec<_> = (0..EXPERTS).map(|expert| [0.0, -2.0][expert % 2]).collect();
        Router {
            scoring: RouterScoring::Sigmoid,
            selection_bias: Some(Parameter::new(self.add(&[EXPERTS], &bias), &[EXPERTS])),
            groups: Some(ExpertGroups { count: EXPERTS / EXPERTS_IN_GROUP, kept: 2 }),
            top_k: 5,
            expert_scales: Some(self.parameter(&[EXPERTS], 1.0, 0.4)),
            ..plain
        }
    }

    fn mlp(&mut self, activation: Activation, has_bias: bool) -> GatedMlp {
        GatedMlp {
            gate_proj: self.projection(HIDDEN, INTERMEDIATE, has_bias),
            up_proj: self.projection(HIDDEN, INTERMEDIATE, has_bias),
            down_proj: self.output_projection(INTERMEDIATE, has_bias),
            activation,
        }
    }

    fn conv(&mut self, channels: usize, taps: usize, has_bias: bool) -> CausalConv {
        CausalConv {
            taps,
            weight: self.parameter(&[channels, taps], 0.0, (taps as f32).sqrt().recip()),
            bias: has_bias.then(|| self.parameter(&[channels], 0.0, 0.3)),
        }
    }

    /// Adds a tensor, and returns its name.
    fn add(&mut self, dims: &[usize], values: &[f32]) -> String {
        let name = format!("tensor.{}", self.tensor_count);
        self.tensor_count += 1;
        insert(&mut self.tensors, &name, dims, values);
        name
    }
}

/// Returns the usual RoPE over the first `dimensions` of a head.
fn rope(dimensions: usize, theta: f32) -> Rope {
    let frequency = |pair: usize| theta.powf(-2.0 * pair as f32 / dimensions as f32);
    let frequencies = (0..dimensions / 2).map(frequency).collect();
    Rope { frequencies, attention_factor: 1.0, long_context: None }
}
