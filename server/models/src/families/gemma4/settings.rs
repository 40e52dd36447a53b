//! Reads Gemma 4's settings, many of which differ from layer to layer.

use std::collections::BTreeMap;

use despina_tensor::{Error, Quoted, Result};
use serde::Deserialize;

use super::{PER_LAYER_TABLE, ROUTER};
use crate::{
    config::{DecoderConfig, GgufConfig, JsonConfig, attention_heads},
    families::{
        blocks::experts::{self, ExpertsConfig},
        gemma3::{self, WINDOW_PATTERN, WINDOW_THETA},
        llama::{Biases, QKV_PROJ, V_PROJ},
    },
    is_falsy,
    limits::{MAX_SIZE, within},
    spec::Activation,
};

pub struct Gemma4Config<'a> {
    pub layers: Vec<LayerConfig<'a>>,
    /// The layers from this one on have no keys and values of their own.
    pub first_sharing_layer: usize,
    pub per_layer: Option<PerLayerSizes>,
    pub biases: Biases,
    pub logits_cap: Option<f32>,
}

pub struct LayerConfig<'a> {
    /// The common settings, with this layer's heads, RoPE and `intermediate_size`.
    pub config: DecoderConfig<'a>,
    pub window: Option<usize>,
    /// Whether the projection of the keys also makes the values.
    pub keys_are_values: bool,
    pub experts: Option<ExpertsConfig>,
}

/// The sizes of the embeddings for each layer.
#[derive(Clone, Copy)]
pub struct PerLayerSizes {
    /// The number of values for one token in one layer.
    pub size: usize,
    pub rows: usize,
}

/// An entry of `per_layer_config`.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct HeadOverrides {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

impl<'a> Gemma4Config<'a> {
    pub fn from_config(config: &DecoderConfig<'a>, json: &JsonConfig) -> Result<Self> {
        json.keys.refuse_unless(
            "use_bidirectional_attention",
            |tokens| tokens == "vision" || is_falsy(tokens),
            "a model whose tokens of text see later ones generates no text",
        )?;
        json.keys.refuse_unless("rope_scaling", is_falsy, "put it in 'rope_parameters'")?;
        gemma3::refuse_score_cap(json)?;
        let config = &gemma3::with_activation(config, json)?;
        let layer_count = config.num_hidden_layers;
        let listed = json.sliding_layers(layer_count)?;
        let mut slides =
            listed.map_or_else(|| config.all_but_every("layer_types", WINDOW_PATTERN), Ok)?;
        // `transformers` gives the last layer full attention, whatever the config says.
        slides[layer_count - 1] = false;

        let window = json.or("sliding_window", 512)?;
        let k_eq_v = json.flag("attention_k_eq_v")?;
        let overrides = head_overrides(json, &slides, k_eq_v)?;
        let first_sharing_layer = first_sharing_layer(config, json.or("num_kv_shared_layers", 0)?)?;
        let has_wide_mlp = json.flag("use_double_wide_mlp")?;
        let experts = experts_from_config(config, json)?;
        let layer_config = |layer: usize| {
            let HeadOverrides { head_dim, num_key_value_heads } = overrides[layer];
            let is_wide = has_wide_mlp && layer >= first_sharing_layer;
            let mut config = resized(
                config,
                num_key_value_heads.unwrap_or(config.heads.kv_heads),
                head_dim.unwrap_or(config.heads.head_dim),
                config.intermediate_size * if is_wide { 2 } else { 1 },
            )?;
            config.rope = if slides[layer] {
                json.rope(Some("sliding_attention"), config.heads.head_dim, WINDOW_THETA)?
            } else {
                json.rope(Some("full_attention"), config.heads.head_dim, config.rope.theta)?
            };
            let window = slides[layer].then_some(window);
            Ok(LayerConfig { config, window, keys_are_values: k_eq_v && !slides[layer], experts })
        };
        let size =
            json.nullable("hidden_size_per_layer_input", Some(256))?.filter(|&size| size != 0);
        let rows = json.or("vocab_size_per_layer_input", 262_144)?;
        Ok(Self {
            layers: (0..layer_count).map(layer_config).collect::<Result<_>>()?,
            first_sharing_layer,
            per_layer: size.map(|size| PerLayerSizes { size, rows }),
            biases: Biases::of_attention(json.flag("attention_bias")?),
            logits_cap: json.get("final_logit_softcapping")?,
        })
    }

    pub fn from_gguf(config: &DecoderConfig<'a>, gguf: &GgufConfig<'_>) -> Result<Self> {
        gguf.ignore(&["attention.value_length_swa", "expert_feed_forward_length"]);
        let config = &DecoderConfig { activation: Activation::TanhGelu, ..config.clone() };
        let &DecoderConfig { num_hidden_layers: layer_count, layout, .. } = config;
        let slides = gguf.sliding_layers(config, WINDOW_PATTERN)?;
        let window = gguf.require("attention.sliding_window")?;
        let window_head_dim = gguf.require("attention.key_length_swa")?;
        let window_rope = gemma3::window_rope_in_gguf(config, gguf, window_head_dim)?;
        let kv_heads = gguf.per_layer("attention.head_count_kv", layer_count)?;
        let mlp_sizes = gguf.per_layer("feed_forward_length", layer_count)?;
        let experts = ExpertsConfig::from_gguf_if_any(config, gguf)?;
        let layer_config = |layer: usize| {
            let mut config = resized(
                config,
                kv_heads.as_ref().map_or(config.heads.kv_heads, |counts| counts[layer]),
                if slides[layer] { window_head_dim } else { config.heads.head_dim },
                mlp_sizes.as_ref().map_or(config.intermediate_size, |sizes| sizes[layer]),
            )?;
            if slides[layer] {
                config.rope = window_rope.clone();
            }
            let has = |module| layout.has_module(layer, module);
            Ok(LayerConfig {
                config,
                window: slides[layer].then_some(window),
                keys_are_values: !has(V_PROJ) && !has(QKV_PROJ),
                experts: experts.filter(|_| has(ROUTER)),
            })
        };
        // The converter drops the padding rows of the main table, but not those of this one.
        let table = layout.find(&format!("{}.weight", layout.name(PER_LAYER_TABLE)));
        let rows = table.and_then(|table| table.dims.first().copied()).unwrap_or(config.vocab_size);
        let size = gguf.nonzero("embedding_length_per_layer_input")?;
        let sharing_layers = gguf.get("attention.shared_kv_layers")?.unwrap_or(0);
        Ok(Self {
            layers: (0..layer_count).map(layer_config).collect::<Result<_>>()?,
            first_sharing_layer: first_sharing_layer(config, sharing_layers)?,
            per_layer: size.map(|size| PerLayerSizes { size, rows }),
            biases: Biases::NONE,
            logits_cap: gguf.nonzero("final_logit_softcapping")?,
        })
    }
}

/// Returns how each layer's heads differ from the common ones. `transformers` saves that as
/// `per_layer_config`, and the published configs have two keys for the layers with no window.
fn head_overrides(json: &JsonConfig, slides: &[bool], k_eq_v: bool) -> Result<Vec<HeadOverrides>> {
    let global = HeadOverrides {
        head_dim: Some(json.or("global_head_dim", 512)?),
        num_key_value_heads: json.get("num_global_key_value_heads")?.filter(|_| k_eq_v),
    };
    let mut overrides = vec![HeadOverrides::default(); slides.len()];
    if !json.keys.has("per_layer_config") {
        let full_layers = overrides.iter_mut().zip(slides).filter(|(_, slides)| !**slides);
        full_layers.for_each(|(entry, _)| *entry = global);
    }
    for (key, stated) in json.or("per_layer_config", BTreeMap::<String, HeadOverrides>::new())? {
        let Some(entry) = key.parse().ok().and_then(|layer: usize| overrides.get_mut(layer)) else {
            let problem = format!("'per_layer_config' has the key {}", Quoted(&key));
            return Err(Error::invalid(format!("{problem}, which is not the number of a layer")));
        };
        *entry = stated;
    }
    Ok(overrides)
}

fn experts_from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<Option<ExpertsConfig>> {
    experts::ignore_training_keys(json);
    let keys = ["num_experts", "top_k_experts", "moe_intermediate_size"];
    json.ignore(&keys);
    if !json.flag("enable_moe_block")? {
        return Ok(None);
    }
    let [count, top_k, size] = keys.map(|key| json.keys.require(key));
    ExpertsConfig::new(config, count?, top_k?, size?).map(Some)
}

fn first_sharing_layer(config: &DecoderConfig, sharing_layers: usize) -> Result<usize> {
    let layers = config.num_hidden_layers;
    if sharing_layers >= layers {
        return Err(Error::invalid(format!(
            "num_kv_shared_layers is {sharing_layers}, but must be less than num_hidden_layers \
             ({layers})"
        )));
    }
    Ok(layers - sharing_layers)
}

/// Returns the common settings with one layer's sizes, after checking those.
fn resized<'a>(
    config: &DecoderConfig<'a>,
    kv_heads: usize,
    head_dim: usize,
    intermediate_size: usize,
) -> Result<DecoderConfig<'a>> {
    let query_heads = config.heads.query_heads;
    Ok(DecoderConfig {
        heads: attention_heads(config.hidden_size, query_heads, Some(kv_heads), Some(head_dim))?,
        intermediate_size: within("intermediate_size", intermediate_size, MAX_SIZE)?,
        ..config.clone()
    })
}
