//! SmolLM3: Llama with no position embedding in some layers, by default every fourth. Those layers
//! may have a sliding window.

use despina_tensor::{Error, Result};

use super::{
    family::Family,
    llama::{self, Biases, LLAMA},
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig},
    spec::ModelSpec,
};

pub const SMOLLM3: Family = Family {
    model_type: "smollm3",
    class: "SmolLM3ForCausalLM",
    gguf_architecture: "smollm3",
    upstreamed_module: None,
    defaults: Defaults {
        max_position_embeddings: 32_768,
        num_key_value_heads: Some(4),
        rope_theta: 2_000_000.0,
        tie_word_embeddings: true,
        ..LLAMA.defaults
    },
    from_config,
    from_gguf,
};

const NO_ROPE_LAYER_INTERVAL: usize = 4;

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let layers = config.num_hidden_layers;
    let interval = json.get("no_rope_layer_interval")?.unwrap_or(NO_ROPE_LAYER_INTERVAL);
    // Despite its name, `no_rope_layers` holds 1 for each layer that has RoPE.
    let flags: Option<Vec<u8>> = json.get("no_rope_layers")?;
    let listed = flags.map(|flags| flags.iter().map(|&flag| flag != 0).collect());
    let use_rope = layers_with_rope("no_rope_layers", listed, interval, config)?;
    let slides = json.flag("use_sliding_window")?;
    let window = json.get("sliding_window")?;
    let windows = json.sliding_windows(layers, window, |layer| slides && !use_rope[layer])?;
    // The published config has this key of Qwen2's, which SmolLM3's code does not read.
    json.ignore(&["max_window_layers"]);
    build(config, Biases::from_config(json)?, &use_rope, &windows)
}

/// A GGUF file keeps no windows, and only newer ones list the layers with RoPE.
fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    const PATTERN: &str = "attention.rope_pattern";
    let layers = config.num_hidden_layers;
    let use_rope = layers_with_rope(PATTERN, gguf.get(PATTERN)?, NO_ROPE_LAYER_INTERVAL, config)?;
    build(config, Biases::NONE, &use_rope, &vec![None; layers])
}

/// Returns whether each layer has RoPE. Unless `key` lists that, the last of every `interval`
/// layers has none.
fn layers_with_rope(
    key: &str,
    listed: Option<Vec<bool>>,
    interval: usize,
    config: &DecoderConfig,
) -> Result<Vec<bool>> {
    let layers = config.num_hidden_layers;
    match listed {
        Some(flags) if flags.len() >= layers => Ok(flags),
        Some(flags) => Err(Error::invalid(format!(
            "'{key}' has {} entries, but num_hidden_layers is {layers}",
            flags.len()
        ))),
        None => config.all_but_every("no_rope_layer_interval", interval),
    }
}

fn build(
    config: &DecoderConfig,
    biases: Biases,
    use_rope: &[bool],
    windows: &[Option<usize>],
) -> Result<ModelSpec> {
    llama::model(config, |layer| {
        let attention = llama::attention(config, layer, biases)?;
        let mut attention = llama::permuted_in_gguf(config, attention);
        attention.rope = attention.rope.filter(|_| use_rope[layer]);
        attention.sliding_window = windows[layer];
        Ok(llama::decoder_layer(config, layer, attention, llama::mlp(config, layer, biases)))
    })
}
