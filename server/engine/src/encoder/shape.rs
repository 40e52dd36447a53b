//! An encoder's dimensions, from config.json.

use despina_tensor::{Error, Quoted, Result};
use serde_json::{Value, json};

use crate::{Metadata, files::config, kernels::Activation, shape::within};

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
    /// The keys of config.json that were neither used nor known to be harmless.
    pub unknown_keys: Vec<String>,
    pub(super) family: Family,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) intermediate: usize,
    pub(super) positions: usize,
    pub(super) padding: usize,
    pub(super) epsilon: f32,
    pub(super) activation: Activation,
}

impl EncoderShape {
    pub fn knows(model_type: &str) -> bool {
        FAMILIES.iter().any(|family| family.0 == model_type)
    }

    pub fn from_config(json: &Value) -> Result<Self> {
        let model_type = json["model_type"].as_str().unwrap_or_default();
        let Some(&(name, family)) = FAMILIES.iter().find(|family| family.0 == model_type) else {
            return Err(Error::unsupported(format!(
                "encoder {} is not supported from safetensors; those that work are {}, and any ONNX export",
                Quoted(model_type),
                FAMILIES.map(|family| family.0).join(", ")
            )));
        };
        let config = Metadata::new(json.as_object().cloned().unwrap_or_default());
        config::screen(&config)?;
        const EXPORT: &str = "use an ONNX export";
        config.refuse_unless("position_embedding_type", |kind| kind == "absolute", EXPORT)?;
        for key in ["is_decoder", "is_causal"] {
            config.refuse_unless(key, config::is_off, EXPORT)?;
        }
        const HARMLESS: [&str; 5] = [
            // The shape of a table, which is checked as it loads.
            "relative_attention_num_buckets",
            // No layer reads these.
            "tie_word_embeddings",
            "directionality",
            // These are about a cross-encoder's scores, which the backend makes.
            "sentence_transformers",
            "sbert_ce_default_activation_function",
        ];
        config.ignore(|key| HARMLESS.contains(&key) || key.starts_with("pooler_"));
        let activation = match config.get::<String>("hidden_act")?.as_deref().unwrap_or("gelu") {
            "gelu" | "gelu_python" => Activation::Gelu,
            "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::TanhGelu,
            "relu" => Activation::Relu,
            other => {
                let problem = format!("hidden_act {} is not supported; {EXPORT}", Quoted(other));
                return Err(Error::unsupported(problem));
            }
        };
        let size = |key: &str, limit: usize| within(key, config.require(key)?, limit);
        let hidden = size("hidden_size", MAX_SIZE)?;
        let heads = size("num_attention_heads", hidden)?;
        if !hidden.is_multiple_of(heads) {
            return Err(Error::invalid(format!(
                "num_attention_heads ({heads}) must divide hidden_size ({hidden})"
            )));
        }
        let positions: usize = config.get("max_position_embeddings")?.unwrap_or(512);
        let padding: usize =
            if family == Family::Mpnet { 1 } else { config.get("pad_token_id")?.unwrap_or(1) };
        let unused = if family == Family::Bert { 0 } else { padding.saturating_add(1) };
        let types = config.get("type_vocab_size")?.unwrap_or(2);
        Ok(Self {
            name,
            vocabulary: size("vocab_size", MAX_SIZE)?,
            hidden,
            context: within(
                "max_position_embeddings",
                positions.saturating_sub(unused),
                MAX_POSITIONS,
            )?,
            types: if family == Family::Mpnet { 0 } else { within("type_vocab_size", types, 256)? },
            family,
            layers: size("num_hidden_layers", MAX_LAYERS)?,
            heads,
            intermediate: size("intermediate_size", MAX_SIZE)?,
            positions,
            padding,
            epsilon: config.get("layer_norm_eps")?.unwrap_or(1e-12),
            activation,
            unknown_keys: config.unread(),
        })
    }

    /// The row of the table of positions that a text's first token takes.
    pub fn first_position(&self) -> usize {
        self.positions - self.context
    }

    /// All that bears on the states. Each field is named, so that a new one cannot be forgotten.
    pub(super) fn arithmetic(&self) -> Value {
        let Self {
            name: _,
            vocabulary,
            hidden,
            context,
            types,
            unknown_keys: _,
            family,
            layers,
            heads,
            intermediate,
            positions,
            padding,
            epsilon,
            activation,
        } = self;
        json!([
            [vocabulary, hidden, context, types, layers, heads, intermediate, positions, padding],
            [*family as u8, *activation as u8, epsilon],
        ])
    }

    pub(super) fn head_size(&self) -> usize {
        self.hidden / self.heads
    }
}
