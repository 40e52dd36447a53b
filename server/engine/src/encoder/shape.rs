//! An encoder's dimensions, from config.json.

use despina_tensor::{Error, Quoted, Result};
use serde::Deserialize;

use crate::kernels::Activation;

const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;
/// Attention's time grows with the square of this.
const MAX_POSITIONS: usize = 1 << 15;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Bert,
    /// Positions are counted from after the padding token's id.
    Roberta,
    /// As RoBERTa, with a bias for each distance and no segments.
    Mpnet,
}

const FAMILIES: [(&str, Family); 5] = [
    ("bert", Family::Bert),
    ("roberta", Family::Roberta),
    ("xlm-roberta", Family::Roberta),
    ("camembert", Family::Roberta),
    ("mpnet", Family::Mpnet),
];

pub struct EncoderShape {
    pub name: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    /// The most tokens in a text.
    pub context: usize,
    /// How many segments it tells apart. With under two, a token's type is not read.
    pub types: usize,
    pub(super) family: Family,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) intermediate: usize,
    pub(super) positions: usize,
    pub(super) padding: usize,
    pub(super) epsilon: f32,
    pub(super) activation: Activation,
}

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    max_position_embeddings: Option<usize>,
    type_vocab_size: Option<usize>,
    pad_token_id: Option<usize>,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    position_embedding_type: Option<String>,
    is_decoder: Option<bool>,
    auto_map: Option<serde_json::Map<String, serde_json::Value>>,
}

impl EncoderShape {
    pub fn knows(model_type: &str) -> bool {
        FAMILIES.iter().any(|family| family.0 == model_type)
    }

    pub fn from_config(json: &serde_json::Value) -> Result<Self> {
        let model_type = json["model_type"].as_str().unwrap_or_default();
        let Some(&(name, family)) = FAMILIES.iter().find(|family| family.0 == model_type) else {
            return Err(Error::unsupported(format!(
                "encoder {} is not supported from safetensors; those that work are {}, and any ONNX export",
                Quoted(model_type),
                FAMILIES.map(|family| family.0).join(", ")
            )));
        };
        let config =
            Config::deserialize(json).map_err(|error| Error::invalid(error.to_string()))?;
        let lacking = [
            (
                "position_embedding_type",
                config.position_embedding_type.is_some_and(|it| it != "absolute"),
            ),
            ("is_decoder", config.is_decoder == Some(true)),
            ("auto_map", config.auto_map.is_some_and(|classes| classes.contains_key("AutoModel"))),
        ];
        let refuse = |key: &str| {
            Error::unsupported(format!("{key} {} is not supported; use an ONNX export", json[key]))
        };
        if let Some((key, _)) = lacking.into_iter().find(|lacking| lacking.1) {
            return Err(refuse(key));
        }
        let activation = match config.hidden_act.as_deref().unwrap_or("gelu") {
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::TanhGelu,
            "relu" => Activation::Relu,
            _ => return Err(refuse("hidden_act")),
        };
        let within = |name: &str, value: usize, limit: usize| match value {
            1.. if value <= limit => Ok(value),
            _ => Err(Error::invalid(format!("{name} is {value}, but must be 1 to {limit}"))),
        };
        let hidden = within("hidden_size", config.hidden_size, MAX_SIZE)?;
        let heads = within("num_attention_heads", config.num_attention_heads, hidden)?;
        if !hidden.is_multiple_of(heads) {
            return Err(Error::invalid(format!(
                "num_attention_heads ({heads}) must divide hidden_size ({hidden})"
            )));
        }
        let positions = config.max_position_embeddings.unwrap_or(512);
        let padding = if family == Family::Mpnet { 1 } else { config.pad_token_id.unwrap_or(1) };
        let unused = if family == Family::Bert { 0 } else { padding.saturating_add(1) };
        let types = config.type_vocab_size.unwrap_or(2);
        Ok(Self {
            name,
            vocabulary: within("vocab_size", config.vocab_size, MAX_SIZE)?,
            hidden,
            context: within(
                "max_position_embeddings",
                positions.saturating_sub(unused),
                MAX_POSITIONS,
            )?,
            types: if family == Family::Mpnet { 0 } else { within("type_vocab_size", types, 256)? },
            family,
            layers: within("num_hidden_layers", config.num_hidden_layers, MAX_LAYERS)?,
            heads,
            intermediate: within("intermediate_size", config.intermediate_size, MAX_SIZE)?,
            positions,
            padding,
            epsilon: config.layer_norm_eps.unwrap_or(1e-12),
            activation,
        })
    }

    pub(super) fn head_size(&self) -> usize {
        self.hidden / self.heads
    }
}
