//! A decoder-only language model as data: its layers, and the names of their weights.
//!
//! A spec says what is computed, and an engine decides how. Its serialised form is part of a
//! model's fingerprint, so a new field is hashed unless it is marked `#[serde(skip)]`. Skip only a
//! field that cannot change the logits.

mod attention;
mod feed_forward;
mod reader;
mod recurrent;
mod resolve;
mod rope;
mod weights;

use serde::Serialize;

pub(crate) use self::resolve::Resolve;
pub use self::{
    attention::{
        Attention, AttentionHeads, KvProjections, KvSource, LatentAttention, PositionScale,
        QueryCompression,
    },
    feed_forward::{
        Activation, ExpertGroups, FeedForward, GatedMlp, MixtureOfExperts, Router, RouterScoring,
        SharedExpert,
    },
    reader::{ProjectionReader, StoredProjection},
    recurrent::{CausalConv, DeltaHeads, GatedDeltaRule, ShortConv, ValueHeadOrder},
    rope::{LongContextRope, Rope},
    weights::{Parameter, Projection, RmsNorm, RowOrder, Transform},
};

/// The whole model: embeddings, a stack of layers, a final norm and the output head.
#[derive(Clone, Serialize)]
pub struct ModelSpec {
    /// The family's `model_type` in config.json.
    pub model_type: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The most tokens that the model was made for.
    #[serde(skip)]
    pub max_context: usize,
    /// The table of embeddings, with a row for each token.
    pub embed_tokens: Projection,
    /// The factor on each token's embedding.
    pub embedding_scale: f32,
    pub per_layer_embeddings: Option<PerLayerEmbeddings>,
    pub layers: Vec<LayerSpec>,
    pub final_norm: RmsNorm,
    pub lm_head: Projection,
    /// The factor on the logits.
    pub logits_scale: f32,
    /// With a cap, each scaled logit `x` becomes `cap * tanh(x / cap)`.
    pub logits_cap: Option<f32>,
    /// Whether `embed_tokens` and `lm_head` may stand in for each other.
    #[serde(skip)]
    pub tie_word_embeddings: bool,
    /// The keys of config.json that were neither used nor known to be harmless.
    #[serde(skip)]
    pub unknown_keys: Vec<String>,
}

/// One pre-norm layer, which updates the residual stream `x` in this order. Each part that is
/// `None` is left out.
///
/// ```text
/// x += residual_scale * post_mixer_norm(mixer(mixer_norm(x)))
/// x += residual_scale * post_feed_forward_norm(feed_forward(feed_forward_norm(x)))
/// x += per_layer_input(x)
/// x *= output_scale
/// ```
#[derive(Clone, Serialize)]
pub struct LayerSpec {
    pub mixer_norm: RmsNorm,
    pub mixer: Mixer,
    pub post_mixer_norm: Option<RmsNorm>,
    pub feed_forward_norm: RmsNorm,
    pub feed_forward: FeedForward,
    pub post_feed_forward_norm: Option<RmsNorm>,
    pub residual_scale: f32,
    pub per_layer_input: Option<PerLayerInput>,
    /// A stored factor, which is one value.
    pub output_scale: Option<Parameter>,
}

/// The part of a layer that carries information between tokens.
#[derive(Clone, Serialize)]
pub enum Mixer {
    Attention(Box<Attention>),
    LatentAttention(Box<LatentAttention>),
    GatedDeltaRule(Box<GatedDeltaRule>),
    ShortConv(Box<ShortConv>),
}

/// Gives each token a further small embedding for each layer, as Gemma 4 does. Both matrices have
/// `norm.size` values for each layer, one layer after another. A token's input for a layer is:
///
/// ```text
/// (table_scale * table[token] + norm(projection_scale * projection(embedding))) / sqrt(2)
/// ```
#[derive(Clone, Serialize)]
pub struct PerLayerEmbeddings {
    /// The table, with a row for each token.
    pub table: Projection,
    pub table_scale: f32,
    /// A projection of the token's main embedding, after that has been scaled.
    pub projection: Projection,
    pub projection_scale: f32,
    pub norm: RmsNorm,
}

/// Mixes a layer's `input` from [`PerLayerEmbeddings`] into the residual stream `x`:
/// `norm(projection(activation(gate(x)) * input))`.
#[derive(Clone, Serialize)]
pub struct PerLayerInput {
    pub gate: Projection,
    pub activation: Activation,
    pub projection: Projection,
    pub norm: RmsNorm,
}

impl ModelSpec {
    /// Returns the attention of each layer that has the ordinary kind, in order.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(&**attention),
            _ => None,
        })
    }

    /// Returns the length beyond which a sequence takes LongRoPE's other frequencies, if the model
    /// has any. All of its layers switch at the same length.
    pub fn long_rope_after(&self) -> Option<usize> {
        let mut ropes = self.attentions().filter_map(|attention| attention.rope.as_ref());
        ropes.find_map(|rope| Some(rope.long_context.as_ref()?.original_context))
    }
}
