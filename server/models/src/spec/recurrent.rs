//! The mixers that keep a state of a fixed size, in place of keys and values for each token.

use serde::Serialize;

use super::{Parameter, Projection, RmsNorm};

/// The linear attention of Gated DeltaNet, as Qwen3.5 has it.
///
/// The queries, keys and values go through `conv` and SiLU, and each query and key head is scaled to
/// unit length. Each value head then has a matrix `S` as its state, and computes for each token:
///
/// ```text
/// S *= exp(decay_rate * softplus(a + dt_bias))
/// S += outer(k, sigmoid(b) * (v - k S))
/// output = norm(q S / sqrt(key_dim)) * silu(z)
/// ```
#[derive(Clone, Serialize)]
pub struct GatedDeltaRule {
    pub heads: DeltaHeads,
    pub q_proj: Projection,
    pub k_proj: Projection,
    pub v_proj: Projection,
    pub z_proj: Projection,
    pub b_proj: Projection,
    pub a_proj: Projection,
    /// Its channels are the queries, then the keys, and then the values.
    pub conv: CausalConv,
    /// A negative value for each value head. It is `-exp(A_log)`.
    pub decay_rate: Parameter,
    pub dt_bias: Parameter,
    pub norm: RmsNorm,
    pub out_proj: Projection,
}

/// The count and the size of the heads of a delta rule.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct DeltaHeads {
    /// The number of query heads and of key heads. It divides `value_heads`.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub order: ValueHeadOrder,
}

/// Which value heads share a key head.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum ValueHeadOrder {
    /// Consecutive value heads do, as in `transformers`.
    Grouped,
    /// The key heads take turns, as in Qwen3.5's GGUF files.
    Tiled,
}

/// LFM2's gated short convolution: `out_proj(c_proj(x) * conv(b_proj(x) * x_proj(x)))`.
#[derive(Clone, Serialize)]
pub struct ShortConv {
    pub b_proj: Projection,
    pub c_proj: Projection,
    pub x_proj: Projection,
    pub conv: CausalConv,
    pub out_proj: Projection,
}

/// A convolution of each channel with its own last few values.
#[derive(Clone, Serialize)]
pub struct CausalConv {
    /// The number of tokens that an output depends on, its own included. It is not 0.
    pub taps: usize,
    /// The taps of one channel after another. A channel's last tap is for the current token.
    pub weight: Parameter,
    pub bias: Option<Parameter>,
}

impl DeltaHeads {
    /// Returns the number of the query and key head that a value head uses.
    #[inline]
    pub fn key_head_of(self, value_head: usize) -> usize {
        match self.order {
            ValueHeadOrder::Grouped => value_head / (self.value_heads / self.key_heads),
            ValueHeadOrder::Tiled => value_head % self.key_heads,
        }
    }
}
