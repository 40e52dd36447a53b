//! The miniature decoders: what each one has, and which of them a model calls for.

use std::fmt;

use despina_engine::{
    KvFormat, KvShape, Program, StateShape,
    program::{ConvKind, Convolve, Epilogue, KvLayerId, MatrixSpec, Op},
};
use despina_models::{
    ModelSpec,
    files::Tensors,
    spec::{Activation, KvSource, LayerSpec, Mixer, PositionScale, ValueHeadOrder},
};

use super::seeded::{Builder, HIDDEN, RouterKind, VOCABULARY};

/// The sizes of head that a miniature may have. Kernels differ by the size of a head.
pub const HEAD_DIMS: [usize; 3] = [64, 128, 256];
/// The size of a head where attention is not what is checked. It fills no whole tile.
const ODD_HEAD_DIM: usize = 20;
/// A window that ends inside a page and inside a span.
const WINDOW: usize = 53;
/// The kernels that draw tokens take a vocabulary in slices of this size.
const DRAW_SLICE_TOKENS: usize = 2048;
const LARGE_VOCABULARY: usize = 2 * DRAW_SLICE_TOKENS + 700;
const CLAMPED: Activation = Activation::ClampedSwiGlu { alpha: 1.702, limit: 1.5 };

/// A tiny decoder with seeded weights, named after what it checks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Miniature {
    /// The options are all that Llama's attention lacks.
    Attention {
        head_dim: usize,
        kv_format: KvFormat,
        has_options: bool,
    },
    LatentAttention {
        latent_size: usize,
    },
    DeltaRule {
        key_dim: usize,
    },
    ShortConv,
    Experts,
    /// What some models do around their blocks: norms on their results, per-layer inputs, stored
    /// factors and capped logits. It also has each activation but SiLU.
    LayerOptions,
    LargeVocabulary,
}

/// Returns the size of a miniature's head that takes the same kernels as a head of this size.
pub fn head_dim_like(size: usize) -> usize {
    HEAD_DIMS.into_iter().find(|&dim| size <= dim).unwrap_or(HEAD_DIMS[HEAD_DIMS.len() - 1])
}

impl Miniature {
    /// Returns the miniatures that have all of a program's ops and options between them.
    pub fn for_program(program: &Program) -> Vec<Self> {
        let mut miniatures = Vec::new();
        for miniature in program.ops.iter().filter_map(|op| Self::for_op(program, op)) {
            if !miniatures.contains(&miniature) {
                miniatures.push(miniature);
            }
        }
        let is_not_silu = |matrix: &MatrixSpec| matches!(matrix, MatrixSpec::GateUp { activation, .. } if *activation != Activation::Silu);
        if program.matrices.iter().any(is_not_silu) && !miniatures.contains(&Self::LayerOptions) {
            miniatures.push(Self::LayerOptions);
        }
        // The miniature with options takes all the paths that the plain one does.
        let all = miniatures.clone();
        miniatures.retain(|&miniature| match miniature {
            Self::Attention { head_dim, kv_format, has_options: false } => {
                !all.contains(&Self::Attention { head_dim, kv_format, has_options: true })
            }
            _ => true,
        });
        miniatures
    }

    /// Returns miniatures that have every op and option, with each size of head in each KV format.
    pub fn all() -> impl Iterator<Item = Self> {
        let attentions = HEAD_DIMS.into_iter().flat_map(|head_dim| {
            [KvFormat::F16, KvFormat::Int8].map(|kv_format| Self::Attention {
                head_dim,
                kv_format,
                has_options: true,
            })
        });
        attentions.chain([
            Self::LatentAttention { latent_size: 64 },
            Self::LatentAttention { latent_size: 256 },
            Self::DeltaRule { key_dim: 64 },
            Self::DeltaRule { key_dim: 128 },
            Self::ShortConv,
            Self::Experts,
            Self::LayerOptions,
            Self::LargeVocabulary,
        ])
    }

    /// Returns the miniature that checks an op, or `None` if every miniature does.
    fn for_op(program: &Program, op: &Op) -> Option<Self> {
        let layout = &program.kv_layout;
        let attention = |KvLayerId(layer), has_options: bool| match layout.layers[layer].shape {
            KvShape::Heads(heads) => Self::Attention {
                head_dim: head_dim_like(heads.head_dim),
                kv_format: layout.format,
                has_options: has_options || layout.layers[layer].window.is_some(),
            },
            KvShape::Latent { latent_size, .. } => {
                Self::LatentAttention { latent_size: head_dim_like(latent_size) }
            }
        };
        match *op {
            Op::PrepareQk(op) => {
                let KvShape::Heads(heads) = layout.layers[op.layer.0].shape else { return None };
                let has_plain_rope =
                    op.rope.map(|rope| &program.ropes[rope.0]).is_some_and(|rope| {
                        2 * rope.frequencies.len() == heads.head_dim && rope.long_context.is_none()
                    });
                let is_plain = has_plain_rope
                    && op.queries.norm.is_none()
                    && op
                        .keys_and_values
                        .is_some_and(|kv| kv.iter().all(|heads| heads.norm.is_none()))
                    && op.position_scale.is_none();
                Some(attention(op.layer, !is_plain))
            }
            Op::Attend(op) => Some(attention(
                op.layer,
                op.sinks.is_some() || op.gate.is_some() || op.score_cap.is_some(),
            )),
            Op::AttendLatent(op) => Some(attention(op.layer, false)),
            Op::DeltaRule(op) => match layout.states[op.state.0] {
                StateShape::Delta(heads) => {
                    Some(Self::DeltaRule { key_dim: head_dim_like(heads.key_dim) })
                }
                StateShape::Conv { .. } => None,
            },
            Op::Convolve(Convolve { kind: ConvKind::Gated { .. }, .. }) => Some(Self::ShortConv),
            Op::Route(_) => Some(Self::Experts),
            Op::EmitLogits => {
                (program.vocab_size > DRAW_SLICE_TOKENS).then_some(Self::LargeVocabulary)
            }
            Op::EmbedPerLayer(_)
            | Op::ScaleResidual(_)
            | Op::AddBranch { norm: Some(_), .. }
            | Op::Matmul { then: Epilogue::StoreLogits { cap: Some(_), .. }, .. } => {
                Some(Self::LayerOptions)
            }
            // Each of these comes only with one of the ops above, or is in every miniature.
            Op::StoreKv { .. }
            | Op::StoreLatent(_)
            | Op::Convolve(_)
            | Op::RestoreStates
            | Op::RunExperts { .. }
            | Op::CombineExperts(_)
            | Op::AddBranch { .. }
            | Op::RopeAngles(_)
            | Op::Embed { .. }
            | Op::Prepare { .. }
            | Op::Matmul { .. }
            | Op::KeepWantedRows => None,
        }
    }

    pub fn kv_format(self) -> KvFormat {
        match self {
            Self::Attention { kv_format, .. } => kv_format,
            _ => KvFormat::F16,
        }
    }

    pub fn build(self) -> (ModelSpec, Tensors) {
        let mut builder = Builder::new();
        let mixers = match self {
            Self::Attention { head_dim, has_options: true, .. } => {
                attention_with_options(&mut builder, head_dim)
            }
            Self::Attention { head_dim, .. } => plain_attention(&mut builder, head_dim, 2),
            Self::Experts | Self::LayerOptions => plain_attention(&mut builder, ODD_HEAD_DIM, 3),
            Self::LargeVocabulary => plain_attention(&mut builder, ODD_HEAD_DIM, 1),
            Self::LatentAttention { latent_size } => [true, false]
                .map(|compresses| builder.latent_attention(latent_size, compresses))
                .into(),
            Self::DeltaRule { key_dim } => [ValueHeadOrder::Grouped, ValueHeadOrder::Tiled]
                .map(|order| builder.delta_rule(key_dim, order))
                .into(),
            Self::ShortConv => [true, false].map(|has_bias| builder.short_conv(has_bias)).into(),
        };
        let layers = mixers.into_iter().enumerate();
        let layers =
            layers.map(|(number, mixer)| self.layer(&mut builder, number, mixer)).collect();
        let vocab_size = if self == Self::LargeVocabulary { LARGE_VOCABULARY } else { VOCABULARY };
        let mut spec = builder.model(layers, vocab_size);
        if self == Self::LayerOptions {
            spec.per_layer_embeddings = Some(builder.per_layer_embeddings(spec.layers.len()));
            spec.lm_head = spec.embed_tokens.clone();
            spec.logits_scale = 0.25;
            spec.logits_cap = Some(3.0);
        }
        (spec, builder.into_tensors())
    }

    fn layer(self, builder: &mut Builder, number: usize, mixer: Mixer) -> LayerSpec {
        let has_bias = number == 0;
        match self {
            Self::Experts => {
                let (router, activation) = [
                    (RouterKind::Softmax, CLAMPED),
                    (RouterKind::SoftmaxWithGatedSharedExpert, Activation::Silu),
                    (RouterKind::GroupedSigmoidWithNorms, Activation::TanhGelu),
                ][number];
                let experts = builder.experts(router, activation, has_bias);
                builder.layer(mixer, experts)
            }
            Self::LayerOptions => {
                let activation = [Activation::Gelu, Activation::TanhGelu, CLAMPED][number];
                let network = builder.dense(activation, has_bias);
                LayerSpec {
                    post_mixer_norm: Some(builder.norm(HIDDEN)),
                    post_feed_forward_norm: Some(builder.norm(HIDDEN)),
                    per_layer_input: Some(builder.per_layer_input(activation)),
                    output_scale: Some(builder.parameter(&[1], 0.6, 0.05)),
                    ..builder.layer(mixer, network)
                }
            }
            _ => {
                let network = builder.dense(Activation::Silu, has_bias);
                builder.layer(mixer, network)
            }
        }
    }
}

fn plain_attention(builder: &mut Builder, head_dim: usize, layers: usize) -> Vec<Mixer> {
    (0..layers).map(|number| Mixer::Attention(builder.attention(head_dim, number == 0))).collect()
}

/// The first layer has every option but a window, so its spans are split for a single token. The
/// second has only a window, and the third reads the second one's keys.
fn attention_with_options(builder: &mut Builder, head_dim: usize) -> Vec<Mixer> {
    let mut first = builder.attention(head_dim, true);
    first.rope = Some(Builder::long_rope(head_dim / 2));
    first.position_scale = Some(PositionScale { beta: 0.5, interval: 50 });
    first.score_cap = Some(5.0);
    first.sinks = Some(builder.parameter(&[first.heads.query_heads], 4.0, 1.0));
    first.output_gate = Some(builder.projection(HIDDEN, first.heads.query_size(), false));
    first.q_norm = Some(builder.norm(head_dim));
    if let KvSource::Own(kv) = &mut first.kv {
        kv.k_norm = Some(builder.norm(head_dim));
        kv.v_norm = Some(builder.norm(head_dim));
    }
    let mut second = builder.attention(head_dim, false);
    second.sliding_window = Some(WINDOW);
    let mut third = builder.attention(head_dim, false);
    third.kv = KvSource::Layer(1);
    third.sliding_window = Some(WINDOW);
    third.rope = None;
    [first, second, third].map(Mixer::Attention).into()
}

impl fmt::Display for Miniature {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Attention { head_dim, kv_format, has_options } => write!(
                formatter,
                "attention with heads of {head_dim}{} and {} keys",
                if has_options { ", every option" } else { "" },
                kv_format.name()
            ),
            Self::LatentAttention { latent_size } => {
                write!(formatter, "attention with a latent of {latent_size}")
            }
            Self::DeltaRule { key_dim } => write!(formatter, "a delta rule with keys of {key_dim}"),
            Self::ShortConv => formatter.write_str("a short convolution"),
            Self::LargeVocabulary => formatter.write_str("a large vocabulary"),
            Self::Experts => formatter.write_str("a mixture of experts"),
            Self::LayerOptions => formatter.write_str("norms and scales around a layer's blocks"),
        }
    }
}
