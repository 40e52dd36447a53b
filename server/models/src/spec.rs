//! A decoder-only language model as data: its layers, and the names of their weights.
//!
//! A spec says what is computed, and an engine decides how. Its serialised form is part of a
//! model's fingerprint, so a new field is hashed unless it is marked `#[serde(skip)]`. Skip only a
//! field that cannot change the logits.

use std::ops::Range;

use despina_tensor::Result;
use serde::Serialize;

use crate::files::{StoredTensor, Tensors};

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
    pub layers: Vec<LayerSpec>,
    pub final_norm: RmsNorm,
    pub lm_head: Projection,
    /// The factor on the logits.
    pub logits_scale: f32,
    /// Whether `embed_tokens` and `lm_head` may stand in for each other.
    #[serde(skip)]
    pub tie_word_embeddings: bool,
    /// The keys of config.json that were neither used nor known to be harmless.
    #[serde(skip)]
    pub unknown_keys: Vec<String>,
}

/// One pre-norm layer, which updates the residual stream `x` twice:
///
/// ```text
/// x += residual_scale * mixer(mixer_norm(x))
/// x += residual_scale * feed_forward(feed_forward_norm(x))
/// ```
#[derive(Clone, Serialize)]
pub struct LayerSpec {
    pub mixer_norm: RmsNorm,
    pub mixer: Mixer,
    pub feed_forward_norm: RmsNorm,
    pub feed_forward: FeedForward,
    pub residual_scale: f32,
}

/// The part of a layer that carries information between tokens.
#[derive(Clone, Serialize)]
pub enum Mixer {
    Attention(Attention),
}

/// The part of a layer that works on each token alone.
#[derive(Clone, Serialize)]
pub enum FeedForward {
    Dense(GatedMlp),
}

/// Causal, grouped-query attention.
#[derive(Clone, Serialize)]
pub struct Attention {
    pub heads: AttentionHeads,
    pub q_proj: Projection,
    pub k_proj: Projection,
    pub v_proj: Projection,
    pub o_proj: Projection,
    /// A norm on each query head, which is applied before RoPE.
    pub q_norm: Option<RmsNorm>,
    /// A norm on each key head, which is applied before RoPE.
    pub k_norm: Option<RmsNorm>,
    /// The position embedding, or `None` in a layer that has none.
    pub rope: Option<Rope>,
    /// The factor on the product of a query and a key.
    pub scale: f32,
    /// How many tokens a token attends to, itself included. With `None` it attends to all before
    /// it.
    pub sliding_window: Option<usize>,
}

/// The count and the size of one layer's attention heads.
#[derive(Clone, Copy, Serialize)]
pub struct AttentionHeads {
    pub query_heads: usize,
    /// The number of key heads and of value heads. It divides `query_heads`.
    pub kv_heads: usize,
    pub head_dim: usize,
}

/// A SwiGLU feed-forward network: `down_proj(silu(gate_proj(x)) * up_proj(x))`.
#[derive(Clone, Serialize)]
pub struct GatedMlp {
    pub gate_proj: Projection,
    pub up_proj: Projection,
    pub down_proj: Projection,
}

/// RMS normalisation with a learned weight.
#[derive(Clone, Serialize)]
pub struct RmsNorm {
    /// The name of the weight in the model's files, without `.weight`.
    pub name: String,
    pub size: usize,
    pub epsilon: f32,
}

/// A linear layer. Its weights are some or all of the rows of one stored matrix.
#[derive(Clone, PartialEq, Serialize)]
pub struct Projection {
    /// The name of the matrix in the model's files, without `.weight` or `.bias`.
    pub name: String,
    /// The number of rows in the stored matrix.
    pub stored_rows: usize,
    /// The stored rows that are this layer's outputs.
    pub rows: Range<usize>,
    pub inputs: usize,
    /// Whether the layer has a bias. [`Checkpoint::resolve`](crate::Checkpoint::resolve) clears
    /// this if the files hold none.
    pub bias: bool,
    pub row_order: RowOrder,
}

/// The order in which a file stores a projection's rows.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub enum RowOrder {
    /// Row `n` is output `n`.
    Natural,
    /// Within each head, the rows of its first and its second half take turns, so that the two
    /// dimensions that RoPE rotates together are neighbours.
    InterleavedHalves { head_dim: usize },
}

/// Rotary position embeddings. With `n` frequencies, dimension `i` of a head is rotated together
/// with dimension `n + i`, and the dimensions from `2 * n` on are not rotated.
#[derive(Clone, PartialEq, Serialize)]
pub struct Rope {
    /// The radians for each position, for each pair of dimensions. `transformers` calls this
    /// `inv_freq`.
    pub frequencies: Vec<f32>,
    /// The factor on each cosine and sine.
    pub attention_factor: f32,
    /// LongRoPE's frequencies for long sequences.
    pub long_context: Option<LongContextRope>,
}

/// The frequencies that replace the usual ones at every position of a long sequence.
///
/// As in `transformers`, a sequence that grows past `original_context` is computed again from its
/// start with these.
#[derive(Clone, PartialEq, Serialize)]
pub struct LongContextRope {
    /// The length of the longest sequence that keeps the usual frequencies.
    pub original_context: usize,
    pub frequencies: Vec<f32>,
}

impl Rope {
    /// Returns the frequencies for a sequence, which `is_long` if it has more tokens than
    /// [`ModelSpec::long_rope_after`] allows.
    #[inline]
    pub fn frequencies_for(&self, is_long: bool) -> &[f32] {
        match &self.long_context {
            Some(long) if is_long => &long.frequencies,
            _ => &self.frequencies,
        }
    }
}

impl ModelSpec {
    /// Returns the attention of each layer that has any, in order.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => attention,
        })
    }

    /// Returns the length beyond which a sequence takes LongRoPE's other frequencies, if the model
    /// has any. All of its layers switch at the same length.
    pub fn long_rope_after(&self) -> Option<usize> {
        let mut ropes = self.attentions().filter_map(|attention| attention.rope.as_ref());
        ropes.find_map(|rope| Some(rope.long_context.as_ref()?.original_context))
    }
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

impl RmsNorm {
    /// Returns the stored weight, after checking its shape.
    pub fn find_weight<'a>(&self, tensors: &'a Tensors) -> Result<&'a StoredTensor> {
        tensors.get(&format!("{}.weight", self.name), &[self.size])
    }
}

impl Projection {
    /// Describes a whole stored matrix. The arguments have the order of PyTorch's `nn.Linear`.
    pub fn new(name: String, inputs: usize, outputs: usize, bias: bool) -> Self {
        let row_order = RowOrder::Natural;
        Self { name, stored_rows: outputs, rows: 0..outputs, inputs, bias, row_order }
    }

    /// Cuts a fused matrix into consecutive projections, which have `sizes` outputs.
    pub fn split<const N: usize>(self, sizes: [usize; N]) -> [Self; N] {
        let mut end = self.rows.start;
        sizes.map(|size| {
            let start = end;
            end += size;
            Self { rows: start..end, ..self.clone() }
        })
    }

    pub fn outputs(&self) -> usize {
        self.rows.len()
    }

    /// Returns the row of the stored matrix that holds the weights of `output`.
    pub fn stored_row(&self, output: usize) -> usize {
        let row = match self.row_order {
            RowOrder::Natural => output,
            RowOrder::InterleavedHalves { head_dim } => {
                let half = head_dim / 2;
                let in_head = output % head_dim;
                output - in_head + in_head % half * 2 + in_head / half
            }
        };
        self.rows.start + row
    }

    /// Returns the stored matrix, after checking its shape.
    pub fn find_weight<'a>(&self, tensors: &'a Tensors) -> Result<&'a StoredTensor> {
        tensors.get(&format!("{}.weight", self.name), &[self.stored_rows, self.inputs])
    }

    /// Returns the stored bias, which has a value for each stored row, if the layer has one.
    pub fn find_bias<'a>(&self, tensors: &'a Tensors) -> Result<Option<&'a StoredTensor>> {
        if !self.bias {
            return Ok(None);
        }
        tensors.get(&format!("{}.bias", self.name), &[self.stored_rows]).map(Some)
    }

    /// Checks that the files hold the layer's weights, and notes whether they hold its bias.
    pub(crate) fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        self.find_weight(tensors)?;
        self.bias &= tensors.contains(&format!("{}.bias", self.name));
        self.find_bias(tensors)?;
        Ok(())
    }
}
