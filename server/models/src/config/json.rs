//! Reads a decoder's config.json as `transformers` does.

use despina_tensor::{Error, Quoted, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{
    DecoderConfig, RopeConfig,
    decoder::{FileKind, attention_heads},
    rope::RopeScaling,
};
use crate::{
    Metadata,
    limits::{MAX_LAYERS, within},
};

/// A config.json. It remembers which keys were read, so that none is passed over in silence.
pub struct JsonConfig {
    pub keys: Metadata,
    /// The object under `rope_parameters`, or under its older name `rope_scaling`.
    pub rope_parameters: Metadata,
}

/// What a family's configuration class in `transformers` takes for a key that is missing.
#[derive(Clone, Copy)]
pub struct Defaults {
    pub max_position_embeddings: usize,
    /// With `None`, there are as many KV heads as query heads.
    pub num_key_value_heads: Option<usize>,
    /// With `None`, the query heads share the hidden size equally.
    pub head_dim: Option<usize>,
    pub rms_norm_eps: f32,
    pub rope_theta: f32,
    pub tie_word_embeddings: bool,
}

impl JsonConfig {
    pub fn new(keys: Metadata) -> Result<Self> {
        refuse_other_arithmetic(&keys)?;
        Ok(Self { rope_parameters: rope_parameters(&keys)?, keys })
    }

    /// Returns the value of a top-level key, or `None` if it is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.keys.get(key)
    }

    /// Returns the value of a switch that is off by default.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// Returns the value of a key for which null means "none", and only absence means `default`.
    pub fn nullable(&self, key: &str, default: Option<usize>) -> Result<Option<usize>> {
        if self.keys.has(key) { self.get(key) } else { Ok(default) }
    }

    /// Returns each layer's sliding window. `layer_types` says which layers have the `window`, and
    /// without that key `slides_by_default` does.
    pub fn sliding_windows(
        &self,
        layers: usize,
        window: Option<usize>,
        slides_by_default: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let Some(layer_types) = self.get::<Vec<String>>("layer_types")? else {
            return Ok((0..layers)
                .map(|layer| window.filter(|_| slides_by_default(layer)))
                .collect());
        };
        if layer_types.len() != layers {
            return Err(Error::invalid(format!(
                "'layer_types' has {} entries, but num_hidden_layers is {layers}",
                layer_types.len()
            )));
        }
        let window_of = |layer_type: &String| match layer_type.as_str() {
            "full_attention" => Ok(None),
            "sliding_attention" => Ok(window),
            other => Err(Error::unsupported(format!(
                "{} in 'layer_types' is not supported; full_attention and sliding_attention are",
                Quoted(other)
            ))),
        };
        layer_types.iter().map(window_of).collect()
    }

    /// Reads the settings that every decoder has.
    pub fn decoder(&self, model_type: &'static str, defaults: &Defaults) -> Result<DecoderConfig> {
        let keys = &self.keys;
        let layers = within("num_hidden_layers", keys.require("num_hidden_layers")?, MAX_LAYERS)?;
        let vocab_size = keys.require("vocab_size")?;
        let hidden_size = keys.require("hidden_size")?;
        let intermediate_size = keys.require("intermediate_size")?;
        let heads = attention_heads(
            hidden_size,
            keys.require("num_attention_heads")?,
            self.nullable("num_key_value_heads", defaults.num_key_value_heads)?,
            keys.get("head_dim")?.or(defaults.head_dim),
        )?;
        let tie_word_embeddings = keys.get("tie_word_embeddings")?;
        let config = DecoderConfig {
            model_type,
            file_kind: FileKind::HuggingFace,
            vocab_size,
            hidden_size,
            intermediate_size,
            num_hidden_layers: layers,
            heads,
            rms_norm_eps: keys.get("rms_norm_eps")?.unwrap_or(defaults.rms_norm_eps),
            tie_word_embeddings: tie_word_embeddings.unwrap_or(defaults.tie_word_embeddings),
            rope: self.rope(heads.head_dim, defaults)?,
        };
        config.checked()
    }

    /// Refuses a window that the family has not read. Whatever the architecture, these keys make
    /// `transformers` drop old tokens from its cache.
    pub fn refuse_unread_windows(&self, context: usize) -> Result<()> {
        const ADVICE: &str =
            "this architecture has no window, so remove the key or correct 'model_type'";
        let unread = self.keys.unread();
        let is_unread = |key: &str| unread.iter().any(|name| name == key);
        let covers_context = |size: &Value| size.as_u64().is_none_or(|size| size >= context as u64);
        for key in ["sliding_window", "attention_chunk_size"] {
            if is_unread(key) {
                self.keys.refuse_unless(key, covers_context, ADVICE)?;
            }
        }
        if is_unread("layer_types") {
            let is_all_full = |types: &Value| {
                let types = types.as_array();
                types.is_some_and(|types| types.iter().all(|kind| kind == "full_attention"))
            };
            self.keys.refuse_unless("layer_types", is_all_full, ADVICE)?;
        }
        Ok(())
    }

    /// Returns the keys that nothing has read, and that might ask for something.
    pub fn unknown_keys(&self) -> Vec<String> {
        /// These belong to other architectures, and ask for nothing while they are false.
        const SWITCHES: [&str; 7] = [
            "attention_bias",
            "bias",
            "is_decoder",
            "mlp_bias",
            "rope_interleaved",
            "use_mrope",
            "use_sliding_window",
        ];
        let is_switched_off =
            |key: &str| SWITCHES.contains(&key) && matches!(self.get(key), Ok(Some(false)));
        let mut unknown = self.keys.unread();
        unknown.retain(|key| !is_switched_off(key));
        let nested = self.rope_parameters.unread();
        unknown.extend(nested.iter().map(|key| format!("rope_parameters.{key}")));
        unknown
    }

    fn rope(&self, head_dim: usize, defaults: &Defaults) -> Result<RopeConfig> {
        const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
        let keys = &self.keys;
        let rope = &self.rope_parameters;
        let rotated_share =
            rope.get("partial_rotary_factor")?.or(keys.get("partial_rotary_factor")?);
        let rope_type: Option<String> = rope.get("rope_type")?.or(rope.get("type")?);
        let is_yarn = rope_type.as_deref() == Some("yarn");
        let unless_zero = |key: &str| -> Result<Option<f32>> {
            Ok(rope.get(key)?.filter(|&value: &f32| value != 0.0))
        };
        let context = keys.get("max_position_embeddings")?;
        Ok(RopeConfig {
            theta: rope
                .get("rope_theta")?
                .or(keys.get("rope_theta")?)
                .unwrap_or(defaults.rope_theta),
            head_dim,
            rotary_dim: (head_dim as f64 * rotated_share.unwrap_or(1.0_f64)) as usize,
            max_position_embeddings: context.unwrap_or(defaults.max_position_embeddings),
            scaling: RopeScaling {
                rope_type,
                factor: rope.get("factor")?,
                original_context: keys.get(ORIGINAL_CONTEXT)?.or(rope.get(ORIGINAL_CONTEXT)?),
                low_freq_factor: rope.get("low_freq_factor")?,
                high_freq_factor: rope.get("high_freq_factor")?,
                attention_factor: if is_yarn { rope.get("attention_factor")? } else { None },
                beta_fast: unless_zero("beta_fast")?,
                beta_slow: unless_zero("beta_slow")?,
                mscale: unless_zero("mscale")?,
                mscale_all_dim: unless_zero("mscale_all_dim")?,
                truncate: rope.get("truncate")?,
            },
            gguf_attention_factor: 1.0,
            gguf_frequency_divisors: None,
        })
    }
}

fn refuse_other_arithmetic(keys: &Metadata) -> Result<()> {
    let activation: Option<String> = keys.get("hidden_act")?;
    if let Some(other) = activation.filter(|name| name != "silu" && name != "swish") {
        let problem = format!("hidden_act {} is not supported; 'silu' is", Quoted(&other));
        return Err(Error::unsupported(problem));
    }
    keys.refuse_unless(
        "is_causal",
        |is_causal| is_causal == true,
        "a model whose tokens see later ones makes embeddings, and generates no text",
    )
}

/// Returns the RoPE parameters. If a file has both names, the older `rope_scaling` wins.
fn rope_parameters(keys: &Metadata) -> Result<Metadata> {
    let mut chosen = Map::new();
    for key in ["rope_parameters", "rope_scaling"] {
        let parameters: Map<String, Value> = keys.get(key)?.unwrap_or_default();
        if let Some((layer_type, _)) = parameters.iter().find(|(_, value)| value.is_object()) {
            return Err(Error::unsupported(format!(
                "'{key}' by layer type ({}) is not supported; give one set for all layers",
                Quoted(layer_type)
            )));
        }
        if !parameters.is_empty() {
            chosen = parameters;
        }
    }
    Ok(Metadata::new(chosen))
}
