//! A model's dimensions, from config.json or from GGUF's metadata.

use despina_tensor::{Error, Quoted, Result};
use serde::Deserialize;

use crate::{
    KvFormat, Metadata,
    architectures::{self, Architecture},
    files::Tensors,
    rope::{Rope, Scaling},
    simd::Line,
};

const MAX_SIZE: usize = 1 << 24;
const MAX_LAYERS: usize = 1024;
const MAX_HEAD_SIZE: usize = 1024;

pub struct Shape {
    pub vocabulary: usize,
    /// The most tokens that the model was made for.
    pub context: usize,
    /// F16, unless it is changed before the model is loaded.
    pub kv_format: KvFormat,
    pub(crate) architecture: &'static Architecture,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    /// One for each layer. `usize::MAX` sees everything.
    pub(crate) windows: Vec<usize>,
    pub(crate) epsilon: f32,
    pub(crate) rope: Rope,
    /// Whether the embeddings may stand in for missing output weights.
    pub(crate) is_tied: bool,
}

/// The fields of config.json that we read.
#[derive(Default, Deserialize)]
pub(crate) struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Scaling>,
    rope_parameters: Option<Scaling>,
    partial_rotary_factor: Option<f32>,
    /// Left out, it is as in transformers; null means none.
    #[serde(default = "default_window")]
    pub sliding_window: Option<usize>,
    pub use_sliding_window: Option<bool>,
    pub max_window_layers: Option<usize>,
    pub layer_types: Option<Vec<String>>,
}

impl Shape {
    pub fn from_config(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Kind {
            #[serde(default)]
            model_type: String,
            architectures: Option<Vec<String>>,
            quantization_config: Option<serde_json::Value>,
        }
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let invalid = |error: serde_json::Error| Error::invalid(error.to_string());
        let kind: Kind = serde_json::from_slice(json).map_err(invalid)?;
        let classes = kind.architectures.unwrap_or_default();
        let architecture = architectures::of_config(&kind.model_type, &classes)?;
        if let Some(quantization) = kind.quantization_config {
            return Err(Error::unsupported(format!(
                "weights quantised with {} are not supported; use the original ones with \
                 --quantize q8_0, or a GGUF file",
                Quoted(quantization["quant_method"].as_str().unwrap_or("quantization_config"))
            )));
        }
        Self::new(architecture, serde_json::from_slice(json).map_err(invalid)?)
    }

    pub(crate) fn from_gguf(metadata: &Metadata, tensors: &Tensors) -> Result<Self> {
        let architecture = architectures::of_gguf(metadata)?;
        let key = |name: &str| format!("{}.{name}", architecture.gguf_name);
        if metadata.get::<u64>(&key("expert_count"))?.is_some_and(|count| count > 0) {
            return Err(Error::unsupported(
                "a mixture of experts is not supported; use a dense model",
            ));
        }
        let embeddings = tensors.0.get("token_embd.weight").and_then(|stored| stored.dims.first());
        let older_factor = metadata.get(&key("rope.scale_linear"))?;
        let factor = metadata.get(&key("rope.scaling.factor"))?.or(older_factor);
        let factor = factor.filter(|&factor: &f32| factor != 0.0);
        let scaling = Scaling {
            rope_type: metadata.get(&key("rope.scaling.type"))?,
            older_type: factor.map(|_| "linear".to_owned()),
            factor,
            original_max_position_embeddings: metadata
                .get(&key("rope.scaling.original_context_length"))?,
            beta_fast: metadata.get(&key("rope.scaling.yarn_beta_fast"))?,
            beta_slow: metadata.get(&key("rope.scaling.yarn_beta_slow"))?,
            attention_factor: metadata.get(&key("rope.scaling.yarn_attn_factor"))?,
            ..Scaling::default()
        };
        let config = Config {
            // If there are none, loading them says so.
            vocab_size: embeddings.copied().unwrap_or(1),
            hidden_size: metadata.require(&key("embedding_length"))?,
            intermediate_size: metadata.require(&key("feed_forward_length"))?,
            num_hidden_layers: metadata.require(&key("block_count"))?,
            num_attention_heads: metadata.require(&key("attention.head_count"))?,
            num_key_value_heads: metadata.get(&key("attention.head_count_kv"))?,
            head_dim: metadata.get(&key("attention.key_length"))?,
            max_position_embeddings: Some(metadata.require(&key("context_length"))?),
            rms_norm_eps: Some(metadata.require(&key("attention.layer_norm_rms_epsilon"))?),
            tie_word_embeddings: Some(true),
            rope_theta: metadata.get(&key("rope.freq_base"))?,
            rope_scaling: Some(scaling),
            ..Config::default()
        };
        let mut shape = Self::new(architecture, config)?;
        let rotated = metadata.get::<usize>(&key("rope.dimension_count"))?;
        if rotated.is_some_and(|rotated| rotated != shape.head_size) {
            return Err(partly_rotated());
        }
        // Llama 3's scaling, worked out by the converter.
        if tensors.0.contains_key("rope_freqs.weight") {
            let factors = tensors.get("rope_freqs.weight", &[shape.head_size / 2])?.vector()?;
            shape.rope.frequencies.iter_mut().zip(factors).for_each(|(to, factor)| *to /= factor);
        }
        Ok(shape)
    }

    fn new(architecture: &'static Architecture, config: Config) -> Result<Self> {
        let within = |name: &str, value: usize, limit: usize| match value {
            1.. if value <= limit => Ok(value),
            _ => Err(Error::invalid(format!("{name} is {value}, but must be 1 to {limit}"))),
        };
        let hidden = within("hidden_size", config.hidden_size, MAX_SIZE)?;
        let heads = within("num_attention_heads", config.num_attention_heads, MAX_SIZE)?;
        let kv_heads = config.num_key_value_heads.unwrap_or(heads);
        let head_size =
            within("head_dim", config.head_dim.unwrap_or(hidden / heads), MAX_HEAD_SIZE)?;
        if !heads.is_multiple_of(kv_heads) || !head_size.is_multiple_of(2) {
            return Err(Error::invalid(format!(
                "num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), \
                 and head_dim ({head_size}) must be even"
            )));
        }
        if let Some(other) =
            config.hidden_act.as_ref().filter(|name| !["silu", "swish"].contains(&name.as_str()))
        {
            let problem = format!("hidden_act {} is not supported; 'silu' is", Quoted(other));
            return Err(Error::unsupported(problem));
        }
        let scaling = config.rope_scaling.as_ref().or(config.rope_parameters.as_ref());
        let scaling = scaling.cloned().unwrap_or_default();
        if scaling
            .partial_rotary_factor
            .or(config.partial_rotary_factor)
            .is_some_and(|part| part != 1.0)
        {
            return Err(partly_rotated());
        }
        let theta = scaling.rope_theta.or(config.rope_theta).unwrap_or(10_000.0);
        let context = config.max_position_embeddings.unwrap_or(2048);
        let (rope, context) = Rope::new(theta, head_size, context, &scaling)?;
        let layers = 0..within("num_hidden_layers", config.num_hidden_layers, MAX_LAYERS)?;
        let window = |layer| (architecture.window)(&config, layer).unwrap_or(usize::MAX);
        Ok(Self {
            vocabulary: within("vocab_size", config.vocab_size, MAX_SIZE)?,
            context: within("max_position_embeddings", context.min(MAX_SIZE), MAX_SIZE)?,
            architecture,
            hidden,
            intermediate: within("intermediate_size", config.intermediate_size, MAX_SIZE)?,
            heads,
            kv_heads,
            head_size,
            windows: (layers.map(|layer| within("sliding_window", window(layer), usize::MAX)))
                .collect::<Result<_>>()?,
            epsilon: config.rms_norm_eps.unwrap_or(1e-6),
            rope,
            kv_format: KvFormat::F16,
            is_tied: config.tie_word_embeddings.unwrap_or(false),
        })
    }

    /// The KV memory that a page of tokens takes.
    pub fn page_bytes(&self) -> usize {
        self.windows.len()
            * self.kv_heads
            * self.kv_format.page_lines(self.head_size)
            * size_of::<Line>()
    }
}

fn default_window() -> Option<usize> {
    Some(4096)
}

fn partly_rotated() -> Error {
    Error::unsupported("rotating only a part of each head is not supported")
}
