//! Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values. The later layers may have
//! a sliding window, which GGUF files do not keep.

use despina_tensor::Result;

use super::{
    family::Family,
    llama::{self, Biases, LLAMA},
};
use crate::{
    config::{DecoderConfig, Defaults, JsonConfig},
    spec::{Attention, ModelSpec},
};

pub const QWEN2: Family = Family {
    model_type: "qwen2",
    class: "Qwen2ForCausalLM",
    gguf_architecture: "qwen2",
    upstreamed_module: None,
    defaults: Defaults { max_position_embeddings: 32_768, ..LLAMA.defaults },
    from_config: |config, json| build(config, &sliding_windows(config, json)?),
    from_gguf: |config, _| build(config, &vec![None; config.num_hidden_layers]),
};

fn build(config: &DecoderConfig, windows: &[Option<usize>]) -> Result<ModelSpec> {
    let biases = Biases { qkv: true, ..Biases::NONE };
    llama::model(config, |layer| {
        let attention = llama::attention(config, layer, biases)?;
        let attention = Attention { sliding_window: windows[layer], ..attention };
        Ok(llama::decoder_layer(config, layer, attention, llama::mlp(config, layer, biases)))
    })
}

/// Returns each layer's window. Without `layer_types`, the layers from `max_window_layers` on
/// slide.
pub fn sliding_windows(config: &DecoderConfig, json: &JsonConfig) -> Result<Vec<Option<usize>>> {
    let first_sliding: usize = json.get("max_window_layers")?.unwrap_or(28);
    let stated_window = json.nullable("sliding_window", Some(4096))?;
    let window = if json.flag("use_sliding_window")? { stated_window } else { None };
    json.sliding_windows(config.num_hidden_layers, window, |layer| layer >= first_sliding)
}
