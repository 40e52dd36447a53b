//! Reads a decoder's config.json as `transformers` does.

use despina_tensor::{Error, Quoted, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    DecoderConfig, Defaults, WeightLayout, attention_heads, json_rope::rope_parameters,
    screen::refuse_per_layer_config,
};
use crate::{
    Metadata,
    limits::{MAX_LAYERS, within},
    spec::{Activation, Transform},
};

/// A config.json. It remembers which keys were read, so that none is passed over in silence.
pub struct JsonConfig {
    pub keys: Metadata,
    /// The object under `rope_parameters`, or under its older name `rope_scaling`.
    pub rope_parameters: Metadata,
    pub(super) defaults: Defaults,
}

impl JsonConfig {
    pub fn new(keys: Metadata, defaults: Defaults) -> Result<Self> {
        keys.refuse_unless(
            "is_causal",
            |is_causal| is_causal == true,
            "a model whose tokens see later ones makes embeddings, and generates no text",
        )?;
        Ok(Self { rope_parameters: rope_parameters(&keys, &defaults)?, keys, defaults })
    }

    /// Returns the value of a top-level key or of its alias, or `None` if it is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.keys.get(key)?;
        match self.defaults.aliases.iter().find(|(name, _)| *name == key) {
            Some((_, alias)) => Ok(self.keys.get(alias)?.or(value)),
            None => Ok(value),
        }
    }

    /// Returns the value of a key, or `default` if it is missing or null.
    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// Marks as read the keys that change no answer in this family.
    pub fn ignore(&self, harmless: &[&str]) {
        self.keys.ignore(|key| harmless.contains(&key));
    }

    /// Refuses a key by name, unless it is absent or has the one value that is implemented.
    pub fn refuse_other_than(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        let implemented = implemented.into();
        let advice = format!("only the value {implemented} is implemented");
        self.keys.refuse_unless(key, |value| *value == implemented, &advice)
    }

    /// Returns the value of a switch that is off by default.
    pub fn flag(&self, key: &str) -> Result<bool> {
        self.or(key, false)
    }

    /// Returns the value of a key for which null means "none", and only absence means `default`.
    pub fn nullable<T: DeserializeOwned>(
        &self,
        key: &str,
        default: Option<T>,
    ) -> Result<Option<T>> {
        if self.keys.has(key) { self.get(key) } else { Ok(default) }
    }

    /// Reads a list with one of two `kinds` for each layer, and returns whether each layer has the
    /// first kind.
    pub fn layer_kinds(
        &self,
        key: &str,
        layers: usize,
        kinds: [&str; 2],
    ) -> Result<Option<Vec<bool>>> {
        let Some(listed) = self.get::<Vec<String>>(key)? else { return Ok(None) };
        if listed.len() != layers {
            return Err(Error::invalid(format!(
                "'{key}' has {} entries, but num_hidden_layers is {layers}",
                listed.len()
            )));
        }
        let [first, second] = kinds;
        let is_first = |name: &String| {
            // `transformers` still reads these two older names.
            let kind = match name.as_str() {
                "attention" => "full_attention",
                "mamba" => "linear_attention",
                other => other,
            };
            if kinds.contains(&kind) {
                return Ok(kind == first);
            }
            Err(Error::unsupported(format!(
                "{} in '{key}' is not supported; {second} and {first} are",
                Quoted(name)
            )))
        };
        listed.iter().map(is_first).collect::<Result<_>>().map(Some)
    }

    /// Returns whether each layer has a sliding window, if `layer_types` says so.
    pub fn sliding_layers(&self, layers: usize) -> Result<Option<Vec<bool>>> {
        self.layer_kinds("layer_types", layers, ["sliding_attention", "full_attention"])
    }

    /// Returns each layer's sliding window. `layer_types` says which layers have the `window`, and
    /// without that key `slides_by_default` does.
    pub fn sliding_windows(
        &self,
        layers: usize,
        window: Option<usize>,
        slides_by_default: impl Fn(usize) -> bool,
    ) -> Result<Vec<Option<usize>>> {
        let listed = self.sliding_layers(layers)?;
        let slides = listed.unwrap_or_else(|| (0..layers).map(slides_by_default).collect());
        Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }

    /// Reads the settings that every decoder has.
    pub fn decoder<'a>(
        &self,
        model_type: &'static str,
        layout: &'a WeightLayout<'a>,
    ) -> Result<DecoderConfig<'a>> {
        let defaults = &self.defaults;
        let size = |key: &str, default: Option<usize>| {
            self.get(key)?.or(default).map_or_else(|| self.keys.require(key), Ok)
        };
        let layers = size("num_hidden_layers", defaults.num_hidden_layers)?;
        let num_hidden_layers = within("num_hidden_layers", layers, MAX_LAYERS)?;
        let vocab_size = size("vocab_size", defaults.vocab_size)?;
        let hidden_size = size("hidden_size", defaults.hidden_size)?;
        let intermediate_size = size("intermediate_size", defaults.intermediate_size)?;
        let heads = attention_heads(
            hidden_size,
            size("num_attention_heads", defaults.num_attention_heads)?,
            self.nullable("num_key_value_heads", defaults.num_key_value_heads)?,
            self.get("head_dim")?.or(defaults.head_dim),
        )?;
        let layer_type = defaults.has_rope_by_layer_type.then_some("full_attention");
        let theta = self.or("rope_theta", defaults.rope_theta)?;
        let config = DecoderConfig {
            model_type,
            layout,
            vocab_size,
            hidden_size,
            intermediate_size,
            num_hidden_layers,
            heads,
            activation: Activation::Silu,
            rms_norm_eps: self.or("rms_norm_eps", defaults.rms_norm_eps)?,
            norm_transform: Transform::None,
            tie_word_embeddings: self.or("tie_word_embeddings", defaults.tie_word_embeddings)?,
            rope: self.rope(layer_type, heads.head_dim, theta)?,
        };
        config.checked()
    }

    /// Refuses the keys that change the arithmetic of any family, if this one has not read them.
    pub fn refuse_unread(&self, context: usize) -> Result<()> {
        const ADVICE: &str =
            "this architecture has no window, so remove the key or correct 'model_type'";
        let unread = self.keys.unread();
        let is_unread = |key: &str| unread.iter().any(|name| name == key);
        if is_unread("hidden_act") {
            let activation: String = self.keys.require("hidden_act")?;
            if activation != "silu" && activation != "swish" {
                let problem = format!("hidden_act {} is not supported", Quoted(&activation));
                return Err(Error::unsupported(format!("{problem}; 'silu' is")));
            }
        }
        if is_unread("per_layer_config") {
            refuse_per_layer_config(&self.keys)?;
        }
        // Whatever the architecture, these keys make `transformers` drop old tokens from its cache.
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
}
