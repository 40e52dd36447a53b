//! Reads a decoder's settings from GGUF's metadata, as llama.cpp does.

use despina_tensor::{Error, Result};
use serde::de::DeserializeOwned;

use super::{
    DecoderConfig, RopeConfig,
    decoder::{FileKind, attention_heads},
    rope::RopeScaling,
};
use crate::{
    Metadata,
    files::Tensors,
    is_falsy,
    limits::{MAX_LAYERS, within},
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

    /// Reads the settings that every decoder has.
    pub fn decoder(&self, model_type: &'static str) -> Result<DecoderConfig> {
        if self.nonzero::<u64>("expert_count")?.is_some() {
            return Err(Error::unsupported("a mixture of experts is not supported")
                .with_advice("use a dense model"));
        }
        let prediction_layers = self.key("nextn_predict_layers");
        self.metadata.refuse_unless(&prediction_layers, is_falsy, "use a file without them")?;
        let harmless = HARMLESS.map(|name| self.key(name));
        self.metadata.ignore(|key| harmless.iter().any(|known| known == key));

        let embeddings = self.tensors.find("token_embd.weight");
        // If the embeddings are missing, the check of the weights says so later.
        let vocab_size = embeddings.and_then(|tensor| tensor.dims.first().copied()).unwrap_or(1);
        let hidden_size = self.require("embedding_length")?;
        let intermediate_size = self.require("feed_forward_length")?;
        let heads = attention_heads(
            hidden_size,
            self.require("attention.head_count")?,
            self.get("attention.head_count_kv")?,
            self.get("attention.key_length")?,
        )?;
        let config = DecoderConfig {
            model_type,
            file_kind: FileKind::Gguf,
            vocab_size,
            hidden_size,
            intermediate_size,
            rope: self.rope(heads.head_dim)?,
            num_hidden_layers: within(
                "num_hidden_layers",
                self.require("block_count")?,
                MAX_LAYERS,
            )?,
            heads,
            rms_norm_eps: self.require("attention.layer_norm_rms_epsilon")?,
            // A file with tied embeddings simply has no output matrix.
            tie_word_embeddings: true,
        };
        config.checked()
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
            // For these architectures, llama.cpp reads none of the keys `rope.scaling.yarn_*`.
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
