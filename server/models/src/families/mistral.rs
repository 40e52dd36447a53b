//! Mistral: Llama with a sliding window, on every layer or on those that `layer_types` names. GGUF
//! files call it `llama`, and do not keep the window.

use despina_tensor::Result;

use super::{
    family::Family,
    llama::{self, Biases, LLAMA},
};
use crate::{
    config::{DecoderConfig, Defaults, JsonConfig},
    spec::{Attention, ModelSpec},
};

pub const MISTRAL: Family = Family {
    model_type: "mistral",
    class: "MistralForCausalLM",
    defaults: Defaults { max_position_embeddings: 131_072, ..LLAMA.defaults },
    from_config,
    ..LLAMA
};

/// The name under which `transformers` saves a Mistral that has `layer_types`.
pub const MINISTRAL: Family =
    Family { model_type: "ministral", class: "MinistralForCausalLM", ..MISTRAL };

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let window = json.nullable("sliding_window", Some(4096))?;
    let windows = json.sliding_windows(config.num_hidden_layers, window, |_| true)?;
    llama::model(config, |layer| {
        let attention = llama::attention(config, layer, Biases::NONE)?;
        let attention = Attention { sliding_window: windows[layer], ..attention };
        Ok(llama::decoder_layer(config, layer, attention, llama::mlp(config, layer, Biases::NONE)))
    })
}
