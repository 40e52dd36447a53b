//! What a family's configuration class in `transformers` makes of a config.json that omits a key.

use serde_json::Value;

/// The values of the common keys that are missing. A size that is `None` here must be stated.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub vocab_size: Option<usize>,
    pub hidden_size: Option<usize>,
    pub intermediate_size: Option<usize>,
    pub num_hidden_layers: Option<usize>,
    pub num_attention_heads: Option<usize>,
    /// With `None`, there are as many KV heads as query heads.
    pub num_key_value_heads: Option<usize>,
    /// With `None`, the query heads share the hidden size equally.
    pub head_dim: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    pub rope_theta: f32,
    pub partial_rotary_factor: f64,
    /// Returns the object that stands in for `rope_parameters`.
    pub rope_parameters: fn() -> Value,
    /// Whether `rope_parameters` has one set for each layer type, and not one for all layers.
    pub has_rope_by_layer_type: bool,
    /// Pairs of a key and another name for it. The other name wins if a config has both.
    pub aliases: &'static [(&'static str, &'static str)],
}
