//! An encoder's sizes and arithmetic, read from its config.json.

use despina_tensor::{Error, Quoted, Result};
use serde::Serialize;
use serde_json::Value;

use super::families::{EncoderFamily, FAMILIES, RelativeBias};
use crate::{
    Metadata,
    config::screen::{refuse_per_layer_config, screen},
    is_falsy,
    limits::{MAX_LAYERS, MAX_SIZE, within},
};

/// The limit on a text's tokens. Attention's time grows with the square of this.
const MAX_POSITIONS: usize = 1 << 15;
const MAX_TOKEN_TYPES: usize = 256;

/// The advice for a model that needs something that we lack.
const USE_ONNX: &str = "use an ONNX export";

/// A post-norm encoder with learned positions. As with a decoder's spec, its serialised form is
/// part of the model's fingerprint.
#[derive(Clone, Serialize)]
pub struct EncoderSpec {
    #[serde(skip)]
    pub model_type: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    /// The most tokens in a text.
    pub max_context: usize,
    /// The number of segments that the model tells apart. With under two, a token's type is not
    /// read.
    pub type_vocab_size: usize,
    pub layer_norm_eps: f32,
    pub activation: EncoderActivation,
    /// The keys of config.json that were neither used nor known to be harmless.
    #[serde(skip)]
    pub unknown_keys: Vec<String>,
    pub(super) family: &'static EncoderFamily,
    pub(super) max_position_embeddings: usize,
    pad_token_id: usize,
}

/// The activation in an encoder's feed-forward network.
#[derive(Clone, Copy, Serialize)]
pub enum EncoderActivation {
    Gelu,
    /// The approximation of GELU with a hyperbolic tangent.
    TanhGelu,
    Relu,
}

impl EncoderSpec {
    pub fn supports(model_type: &str) -> bool {
        FAMILIES.iter().any(|(known, _)| *known == model_type)
    }

    pub fn from_config(json: &Value) -> Result<Self> {
        let stated = json["model_type"].as_str().unwrap_or_default();
        let Some(&(model_type, family)) = FAMILIES.iter().find(|(known, _)| *known == stated)
        else {
            return Err(Error::unsupported(format!(
                "encoder {} is not supported from safetensors; those that work are {}, and any ONNX export",
                Quoted(stated),
                FAMILIES.map(|(known, _)| known).join(", ")
            )));
        };
        let config = Metadata::new(json.as_object().cloned().unwrap_or_default());
        screen_encoder(&config)?;
        let activation = activation(&config)?;
        let size = |key: &str, limit: usize| within(key, config.require(key)?, limit);
        let hidden_size = size("hidden_size", MAX_SIZE)?;
        let heads = size("num_attention_heads", hidden_size)?;
        if !hidden_size.is_multiple_of(heads) {
            return Err(Error::invalid(format!(
                "num_attention_heads ({heads}) must divide hidden_size ({hidden_size})"
            )));
        }
        let positions: usize = config.get("max_position_embeddings")?.unwrap_or(512);
        let pad_token_id = match family.fixed_pad_token_id {
            Some(fixed) => fixed,
            None => config.get("pad_token_id")?.unwrap_or(1),
        };
        let first_position =
            if family.positions_follow_padding { pad_token_id.saturating_add(1) } else { 0 };
        let context = positions.saturating_sub(first_position);
        let token_types = config.get("type_vocab_size")?.unwrap_or(2);
        Ok(Self {
            model_type,
            vocab_size: size("vocab_size", MAX_SIZE)?,
            hidden_size,
            max_context: within("max_position_embeddings", context, MAX_POSITIONS)?,
            type_vocab_size: if family.has_token_types {
                within("type_vocab_size", token_types, MAX_TOKEN_TYPES)?
            } else {
                0
            },
            num_hidden_layers: size("num_hidden_layers", MAX_LAYERS)?,
            num_attention_heads: heads,
            intermediate_size: size("intermediate_size", MAX_SIZE)?,
            layer_norm_eps: config.get("layer_norm_eps")?.unwrap_or(1e-12),
            activation,
            family,
            max_position_embeddings: positions,
            pad_token_id,
            unknown_keys: config.unread(),
        })
    }

    #[inline]
    pub fn head_dim(&self) -> usize {
        self.hidden_size / self.num_attention_heads
    }

    /// Returns the row of the position embeddings that a text's first token takes.
    pub fn first_position(&self) -> usize {
        self.max_position_embeddings - self.max_context
    }

    /// Returns the row of the position embeddings for each of a text's tokens.
    #[inline]
    pub fn position_ids(&self, tokens: &[u32]) -> impl Iterator<Item = usize> {
        let mut last_position = self.pad_token_id;
        tokens.iter().enumerate().map(move |(index, &token)| {
            if !self.family.positions_follow_padding {
                index
            } else if token as usize == self.pad_token_id {
                self.pad_token_id
            } else {
                last_position += 1;
                last_position
            }
        })
    }

    pub fn relative_bias(&self) -> Option<RelativeBias> {
        self.family.relative_bias
    }
}

/// Refuses the keys that ask for what we lack, and marks as read those that change no state.
fn screen_encoder(config: &Metadata) -> Result<()> {
    const HARMLESS: [&str; 5] = [
        // This is the shape of a table, which is checked as the table loads.
        "relative_attention_num_buckets",
        // No layer reads these.
        "tie_word_embeddings",
        "directionality",
        // These are about a cross-encoder's scores, which the backend makes.
        "sentence_transformers",
        "sbert_ce_default_activation_function",
    ];
    screen(config, None)?;
    refuse_per_layer_config(config)?;
    config.refuse_unless("position_embedding_type", |kind| kind == "absolute", USE_ONNX)?;
    for key in ["is_decoder", "is_causal"] {
        config.refuse_unless(key, is_falsy, USE_ONNX)?;
    }
    config.ignore(|key| HARMLESS.contains(&key) || key.starts_with("pooler_"));
    Ok(())
}

fn activation(config: &Metadata) -> Result<EncoderActivation> {
    let name: Option<String> = config.get("hidden_act")?;
    match name.as_deref().unwrap_or("gelu") {
        "gelu" | "gelu_python" => Ok(EncoderActivation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(EncoderActivation::TanhGelu),
        "relu" => Ok(EncoderActivation::Relu),
        other => Err(Error::unsupported(format!(
            "hidden_act {} is not supported; {USE_ONNX}",
            Quoted(other)
        ))),
    }
}
