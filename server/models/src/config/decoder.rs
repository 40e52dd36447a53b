//! A decoder's common settings once they are checked, whichever kind of file they came from.

use despina_tensor::{Error, Result};

use super::RopeConfig;
use crate::{
    limits::{MAX_HEAD_DIM, MAX_SIZE, within},
    spec::{AttentionHeads, Projection, RmsNorm},
};

/// The common settings, under the names that `transformers` gives them.
pub struct DecoderConfig {
    pub model_type: &'static str,
    pub file_kind: FileKind,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub heads: AttentionHeads,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    pub rope: RopeConfig,
}

/// The kind of file that a model came from, which decides the names of its weights.
#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    HuggingFace,
    Gguf,
}

/// A weight's name in a Hugging Face folder, and then its name in a GGUF file. Neither has the
/// suffix `.weight`.
pub type WeightName = [&'static str; 2];

impl DecoderConfig {
    pub fn is_gguf(&self) -> bool {
        self.file_kind == FileKind::Gguf
    }

    /// Returns the name of a weight that is outside the layers.
    pub fn weight(&self, [hugging_face, gguf]: WeightName) -> String {
        match self.file_kind {
            FileKind::HuggingFace => hugging_face.to_owned(),
            FileKind::Gguf => gguf.to_owned(),
        }
    }

    /// Returns the whole name of a weight in layer number `layer`.
    pub fn layer_weight(&self, layer: usize, [hugging_face, gguf]: WeightName) -> String {
        match self.file_kind {
            FileKind::HuggingFace => format!("model.layers.{layer}.{hugging_face}"),
            FileKind::Gguf => format!("blk.{layer}.{gguf}"),
        }
    }

    /// Describes a linear layer. GGUF's metadata does not say which layers have a bias, so there
    /// any layer may have one, whatever `bias` is.
    pub fn linear(&self, name: String, inputs: usize, outputs: usize, bias: bool) -> Projection {
        Projection::new(name, inputs, outputs, bias || self.is_gguf())
    }

    pub fn rms_norm(&self, name: String, size: usize) -> RmsNorm {
        RmsNorm { name, size, epsilon: self.rms_norm_eps }
    }

    /// Checks the sizes that nothing has needed yet while the settings were read.
    pub(super) fn checked(self) -> Result<Self> {
        within("vocab_size", self.vocab_size, MAX_SIZE)?;
        within("max_position_embeddings", self.rope.max_context(), MAX_SIZE)?;
        within("intermediate_size", self.intermediate_size, MAX_SIZE)?;
        Ok(self)
    }
}

/// Checks the sizes of the heads. By default every query head has its own KV head, and the query
/// heads share the hidden size equally.
pub(super) fn attention_heads(
    hidden_size: usize,
    query_heads: usize,
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
) -> Result<AttentionHeads> {
    within("hidden_size", hidden_size, MAX_SIZE)?;
    within("num_attention_heads", query_heads, MAX_SIZE)?;
    let kv_heads = kv_heads.unwrap_or(query_heads);
    let head_dim = within("head_dim", head_dim.unwrap_or(hidden_size / query_heads), MAX_HEAD_DIM)?;
    if !query_heads.is_multiple_of(kv_heads) || !head_dim.is_multiple_of(2) {
        return Err(Error::invalid(format!(
            "num_key_value_heads ({kv_heads}) must divide num_attention_heads ({query_heads}), \
             and head_dim ({head_dim}) must be even"
        )));
    }
    Ok(AttentionHeads { query_heads, kv_heads, head_dim })
}
