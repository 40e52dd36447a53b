//! A decoder's common settings once they are checked, whichever kind of file they came from.

use despina_tensor::{Error, Result};

use super::{RopeConfig, WeightLayout, WeightName};
use crate::{
    limits::{MAX_HEAD_DIM, MAX_HEADS, MAX_SIZE, within},
    spec::{Activation, AttentionHeads, CausalConv, Parameter, Projection, RmsNorm, Transform},
};

/// The common settings, under the names that `transformers` gives them. A family whose layers
/// differ changes a copy for each layer.
#[derive(Clone)]
pub struct DecoderConfig<'a> {
    pub model_type: &'static str,
    pub layout: &'a WeightLayout<'a>,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub heads: AttentionHeads,
    pub activation: Activation,
    pub rms_norm_eps: f32,
    /// What is done to the stored weight of each norm.
    pub norm_transform: Transform,
    pub tie_word_embeddings: bool,
    pub rope: RopeConfig,
}

impl DecoderConfig<'_> {
    pub fn is_gguf(&self) -> bool {
        self.layout.is_gguf()
    }

    /// States that each norm multiplies by 1 plus its weight. llama.cpp's converter adds the 1.
    pub fn with_zero_centered_norms(&self) -> Self {
        let norm_transform = if self.is_gguf() { Transform::None } else { Transform::PlusOne };
        Self { norm_transform, ..self.clone() }
    }

    /// Describes a linear layer within a layer. GGUF's metadata does not say which have a bias, so
    /// there any may have one, whatever `bias` is.
    pub fn linear(
        &self,
        layer: usize,
        name: WeightName,
        inputs: usize,
        outputs: usize,
        bias: bool,
    ) -> Projection {
        Projection::new(self.layout.name_in(layer, name), inputs, outputs, bias || self.is_gguf())
    }

    /// Describes the norm that has the whole name `name`.
    pub fn rms_norm(&self, name: &str, size: usize) -> RmsNorm {
        let mut norm = RmsNorm::new(name, size, self.rms_norm_eps);
        norm.weight = norm.weight.map(|weight| weight.transformed(self.norm_transform));
        norm
    }

    /// Describes a norm of the hidden state within a layer.
    pub fn hidden_norm(&self, layer: usize, name: WeightName) -> RmsNorm {
        self.rms_norm(&self.layout.name_in(layer, name), self.hidden_size)
    }

    /// Describes a vector within a layer. Nothing is added to the end of its name.
    pub fn vector(&self, layer: usize, name: WeightName, size: usize) -> Parameter {
        Parameter::new(self.layout.name_in(layer, name), &[size])
    }

    /// Describes a depthwise `nn.Conv1d`. llama.cpp's tools drop its dimensions of size 1.
    pub fn causal_conv(
        &self,
        layer: usize,
        name: WeightName,
        channels: usize,
        taps: usize,
        bias: bool,
    ) -> CausalConv {
        let module = self.layout.name_in(layer, name);
        let weight = format!("{module}.weight");
        let shape = match self.layout.find(&weight).map(|stored| stored.dims.len()) {
            Some(1) if taps == 1 => vec![channels],
            Some(2) => vec![channels, taps],
            _ => vec![channels, 1, taps],
        };
        let stored_bias = Parameter::new(format!("{module}.bias"), &[channels]);
        let has_bias = bias || (self.is_gguf() && self.layout.has(&stored_bias.name));
        let weight = Parameter::new(weight, &shape);
        CausalConv { taps, weight, bias: has_bias.then_some(stored_bias) }
    }

    /// Returns for each layer whether it is not the last of a run of `interval` layers. That is how
    /// hybrid and window models place their full attention. `key` is the setting's name.
    pub fn all_but_every(&self, key: &str, interval: usize) -> Result<Vec<bool>> {
        within(key, interval, usize::MAX)?;
        Ok((1..=self.num_hidden_layers).map(|number| !number.is_multiple_of(interval)).collect())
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
pub fn attention_heads(
    hidden_size: usize,
    query_heads: usize,
    kv_heads: Option<usize>,
    head_dim: Option<usize>,
) -> Result<AttentionHeads> {
    within("hidden_size", hidden_size, MAX_SIZE)?;
    within("num_attention_heads", query_heads, MAX_HEADS)?;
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
