//! Reads a decoder's settings from GGUF's metadata, as llama.cpp does.

use despina_tensor::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{DecoderConfig, RopeConfig, RopeScaling, WeightLayout, attention_heads};
use crate::{
    Metadata,
    files::Tensors,
    is_falsy,
    limits::{MAX_LAYERS, within},
    spec::{Activation, Transform},
};

/// Keys that only repeat the shape of a tensor, or that say how the model was trained.
const HARMLESS: [&str; 4] =
    ["attention.value_length", "expert_used_count", "rope.scaling.finetuned", "vocab_size"];

/// llama.cpp takes this RoPE base for every architecture whose file states none.
const DEFAULT_ROPE_THETA: f32 = 10_000.0;

/// The settings in a GGUF file. Their keys begin with the architecture's name, which the methods
/// here add.
pub struct GgufConfig<'a> {
    pub architecture: &'static str,
    pub metadata: &'a Metadata,
    pub tensors: &'a Tensors,
}

impl GgufConfig<'_> {
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.metadata.get(&self.key(name))
    }

    pub fn require<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.metadata.require(&self.key(name))
    }

    /// Returns a number for which 0 means that it is not set, as many do in GGUF.
    pub fn nonzero<T>(&self, name: &str) -> Result<Option<T>>
    where
        T: DeserializeOwned + Default + PartialEq,
    {
        Ok(self.get(name)?.filter(|value| *value != T::default()))
    }

    /// Reads a tensor of `length` values that holds settings, if the file has it.
    pub fn vector(&self, name: &str, length: usize) -> Result<Option<Vec<f32>>> {
        if !self.tensors.contains(name) {
            return Ok(None);
        }
        self.tensors.get(name, &[length])?.read_values().map(Some)
    }

    /// Marks as read the keys that change no answer in this family.
    pub fn ignore(&self, names: &[&str]) {
        let keys: Vec<_> = names.iter().map(|name| self.key(name)).collect();
        self.metadata.ignore(|key| keys.iter().any(|harmless| harmless == key));
    }

    /// Refuses a setting by name, unless it is absent or zero.
    pub fn refuse(&self, name: &str, advice: &str) -> Result<()> {
        self.metadata.refuse_unless(&self.key(name), is_falsy, advice)
    }

    /// Reads a size that is stated once for all of the `layers`, or in a list for each.
    pub fn per_layer(&self, name: &str, layers: usize) -> Result<Option<Vec<usize>>> {
        match self.get::<Value>(name)? {
            None => Ok(None),
            Some(Value::Array(_)) => self.list(name, layers).map(Some),
            Some(_) => Ok(Some(vec![self.require(name)?; layers])),
        }
    }

    /// Reads a size that may differ from layer to layer, and returns the largest unless that is 0.
    /// If a family takes it for all layers and they differ, the check of the weights says so.
    pub fn largest(&self, name: &str, layers: usize) -> Result<Option<usize>> {
        let sizes = self.per_layer(name, layers)?.unwrap_or_default();
        Ok(sizes.into_iter().max().filter(|&size| size != 0))
    }

    /// Reads a list with a switch for each of the `layers`, if the key holds a list.
    pub fn layer_flags(&self, name: &str, layers: usize) -> Result<Option<Vec<bool>>> {
        let Some(Value::Array(_)) = self.get(name)? else { return Ok(None) };
        let flags: Vec<Value> = self.list(name, layers)?;
        Ok(Some(flags.iter().map(|flag| !is_falsy(flag)).collect()))
    }

    /// Returns whether each layer has a sliding window. The file lists them, or states how often a
    /// layer has none, or leaves that to the architecture's `interval`.
    pub fn sliding_layers(&self, config: &DecoderConfig, interval: usize) -> Result<Vec<bool>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        if let Some(listed) = self.layer_flags(PATTERN, config.num_hidden_layers)? {
            return Ok(listed);
        }
        match self.get(PATTERN)?.unwrap_or(interval) {
            0 => Ok(vec![true; config.num_hidden_layers]),
            interval => config.all_but_every(PATTERN, interval),
        }
    }

    /// Returns `config` with the ramp of YaRN that the converter took from config.json.
    pub fn with_yarn_ramp<'a>(&self, config: &DecoderConfig<'a>) -> Result<DecoderConfig<'a>> {
        let mut config = config.clone();
        let scaling = &mut config.rope.scaling;
        scaling.beta_fast = self.nonzero("rope.scaling.yarn_beta_fast")?;
        scaling.beta_slow = self.nonzero("rope.scaling.yarn_beta_slow")?;
        scaling.truncate = self.get("rope.scaling.yarn_truncate")?;
        Ok(config)
    }

    /// Reads the settings that every decoder has.
    pub fn decoder<'a>(
        &self,
        model_type: &'static str,
        layout: &'a WeightLayout<'a>,
    ) -> Result<DecoderConfig<'a>> {
        let advice = "its weights are rotated, so use a file whose weights are not";
        self.metadata.refuse_unless("prism.hadamard.version", is_falsy, advice)?;
        self.ignore(&HARMLESS);
        let layers = self.count_layers(layout)?;

        let embeddings = self.tensors.find("token_embd.weight");
        // If the embeddings are missing, the check of the weights says so later.
        let vocab_size = embeddings.and_then(|tensor| tensor.dims.first().copied()).unwrap_or(1);
        let hidden_size = self.require("embedding_length")?;
        let expert_size = || self.largest("expert_feed_forward_length", layers);
        let intermediate_size = match self.largest("feed_forward_length", layers)? {
            Some(size) => size,
            None => expert_size()?.map_or_else(|| self.require("feed_forward_length"), Ok)?,
        };
        // With latent attention, only the rotated part of a head has the size of a usual one.
        let is_latent = self.metadata.has(&self.key("attention.kv_lora_rank"));
        let query_heads = self.largest("attention.head_count", layers)?;
        let heads = attention_heads(
            hidden_size,
            query_heads.map_or_else(|| self.require("attention.head_count"), Ok)?,
            self.largest("attention.head_count_kv", layers)?,
            self.get(if is_latent { "rope.dimension_count" } else { "attention.key_length" })?,
        )?;
        let config = DecoderConfig {
            model_type,
            layout,
            vocab_size,
            hidden_size,
            intermediate_size,
            rope: self.rope(heads.head_dim)?,
            num_hidden_layers: layers,
            heads,
            activation: Activation::Silu,
            norm_transform: Transform::None,
            rms_norm_eps: self.require("attention.layer_norm_rms_epsilon")?,
            // A file with tied embeddings simply has no output matrix.
            tie_word_embeddings: true,
        };
        config.checked()
    }

    /// Refuses experts in an architecture whose family has not read their count.
    pub fn refuse_unread(&self) -> Result<()> {
        if self.metadata.unread().contains(&self.key("expert_count")) {
            self.refuse("expert_count", "this architecture has no experts")?;
        }
        Ok(())
    }

    /// Returns the number of the model's own layers, and discards those after them, which only
    /// predict further tokens.
    fn count_layers(&self, layout: &WeightLayout) -> Result<usize> {
        let blocks = within("num_hidden_layers", self.require("block_count")?, MAX_LAYERS)?;
        let predicting: usize = self.get("nextn_predict_layers")?.unwrap_or(0);
        if predicting >= blocks {
            return Err(Error::invalid(format!(
                "'nextn_predict_layers' is {predicting}, but must be less than 'block_count' \
                 ({blocks})"
            )));
        }
        (blocks - predicting..blocks).for_each(|layer| layout.discard_layer(layer));
        Ok(blocks - predicting)
    }

    /// Reads a list with a value for each of the `layers`, and perhaps for discarded ones.
    fn list<T: DeserializeOwned>(&self, name: &str, layers: usize) -> Result<Vec<T>> {
        let mut values: Vec<T> = self.require(name)?;
        if values.len() < layers {
            return Err(Error::invalid(format!(
                "'{}' has {} entries, but the model has {layers} layers",
                self.key(name),
                values.len()
            )));
        }
        values.truncate(layers);
        Ok(values)
    }

    fn rope(&self, head_dim: usize) -> Result<RopeConfig> {
        let older_factor = self.get("rope.scale_linear")?;
        let factor: Option<f32> = self.get("rope.scaling.factor")?.or(older_factor);
        let rotary_dim = self.get("rope.dimension_count")?.unwrap_or(head_dim);
        Ok(RopeConfig {
            theta: self.get("rope.freq_base")?.unwrap_or(DEFAULT_ROPE_THETA),
            head_dim,
            rotary_dim,
            max_position_embeddings: self.require("context_length")?,
            // Only some families go on to read the keys `rope.scaling.yarn_*`.
            scaling: RopeScaling {
                rope_type: self.get("rope.scaling.type")?.or(Some("linear".to_owned())),
                factor: factor.filter(|&factor| factor != 0.0).or(Some(1.0)),
                original_context: self.nonzero("rope.scaling.original_context_length")?,
                ..RopeScaling::default()
            },
            gguf_attention_factor: self.get("rope.scaling.attn_factor")?.unwrap_or(1.0),
            gguf_frequency_divisors: self.vector("rope_freqs.weight", rotary_dim / 2)?,
        })
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }
}
