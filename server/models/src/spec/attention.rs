//! The two kinds of attention: with keys and values for each head, and with one latent for all.

use serde::Serialize;

use super::{Parameter, Projection, RmsNorm, Rope};

/// Causal, grouped-query attention.
#[derive(Clone, Serialize)]
pub struct Attention {
    pub heads: AttentionHeads,
    pub q_proj: Projection,
    /// A norm on each query head, which is applied before RoPE.
    pub q_norm: Option<RmsNorm>,
    pub kv: KvSource,
    /// The position embedding, or `None` in a layer that has none.
    pub rope: Option<Rope>,
    /// The factor on the product of a query and a key.
    pub scale: f32,
    pub position_scale: Option<PositionScale>,
    /// With a cap, each scaled score `x` becomes `cap * tanh(x / cap)`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score_cap: Option<f32>,
    /// How many tokens a token attends to, itself included. With `None` it attends to all before
    /// it.
    pub sliding_window: Option<usize>,
    /// One more score for each query head. It joins the softmax, and has no value.
    pub sinks: Option<Parameter>,
    /// A projection of the layer's input, whose sigmoid multiplies the input of `o_proj`.
    pub output_gate: Option<Projection>,
    pub o_proj: Projection,
}

/// The count and the size of one layer's attention heads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct AttentionHeads {
    pub query_heads: usize,
    /// The number of key heads and of value heads. It divides `query_heads`.
    pub kv_heads: usize,
    pub head_dim: usize,
}

/// Where an attention layer gets its keys and values.
#[derive(Clone, Serialize)]
pub enum KvSource {
    Own(Box<KvProjections>),
    /// It reads those of the earlier layer with this number. That layer must have its own, and the
    /// same heads and window.
    Layer(usize),
}

/// The weights that make a layer's keys and values.
#[derive(Clone, Serialize)]
pub struct KvProjections {
    pub k_proj: Projection,
    pub v_proj: Projection,
    /// A norm on each key head, which is applied before RoPE.
    pub k_norm: Option<RmsNorm>,
    /// A norm on each value head.
    pub v_norm: Option<RmsNorm>,
}

/// A factor on the queries that grows with their position, as in Llama 4:
/// `1 + beta * ln(1 + floor(position / interval))`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct PositionScale {
    pub beta: f32,
    /// The number of positions that have the same factor. It is not 0.
    pub interval: usize,
}

/// DeepSeek's multi-head latent attention.
///
/// A token has one *latent* and one rotated key for all heads, and only those are cached. Each head
/// moves its query into the latent's space, attends there, and expands the result. That equals
/// expanding the keys and values of every token, as `transformers` does.
#[derive(Clone, Serialize)]
pub struct LatentAttention {
    pub query_compression: Option<QueryCompression>,
    /// Makes the part of each query head that is not rotated, for one head after another.
    pub q_nope_proj: Projection,
    /// Makes the part of each query head that is rotated, for one head after another.
    pub q_rope_proj: Projection,
    pub latent_proj: Projection,
    pub latent_norm: RmsNorm,
    pub k_rope_proj: Projection,
    /// For each head, the projection from its unrotated query to the latent's space.
    pub k_up_projs: Vec<Projection>,
    /// For each head, the projection from a latent to its value.
    pub v_up_projs: Vec<Projection>,
    /// It rotates all of the outputs of `k_rope_proj`.
    pub rope: Rope,
    /// The factor on the product of a query and a key.
    pub scale: f32,
    pub o_proj: Projection,
}

/// A low-rank step before the query projections, whose input is then `norm(proj(x))`.
#[derive(Clone, Serialize)]
pub struct QueryCompression {
    pub proj: Projection,
    pub norm: RmsNorm,
}

impl AttentionHeads {
    /// Returns the number of values in all of a token's query heads.
    #[inline]
    pub fn query_size(self) -> usize {
        self.query_heads * self.head_dim
    }

    /// Returns the number of values in all of a token's key heads, or in all of its value heads.
    #[inline]
    pub fn kv_size(self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// Returns the number of query heads that share one KV head.
    #[inline]
    pub fn group_size(self) -> usize {
        self.query_heads / self.kv_heads
    }

    /// Returns the usual factor on attention scores, `1 / sqrt(head_dim)`.
    pub fn default_scale(self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}

impl PositionScale {
    #[inline]
    pub fn at(self, position: usize) -> f32 {
        1.0 + self.beta * ((position / self.interval) as f32).ln_1p()
    }
}
