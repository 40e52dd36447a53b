//! The dense Qwen3 models: Llama with a norm on each query head and each key head, and with Qwen2's
//! sliding windows.

use despina_tensor::Result;

use super::{
    family::Family,
    llama::{self, Biases},
    qwen2::{self, QWEN2},
};
use crate::{
    config::{DecoderConfig, Defaults, JsonConfig, WeightName},
    spec::{Attention, KvSource, ModelSpec},
};

pub const QWEN3: Family = Family {
    model_type: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf_architecture: "qwen3",
    upstreamed_module: None,
    defaults: Defaults { head_dim: Some(128), ..QWEN2.defaults },
    from_config,
    from_gguf: |config, _| build(config, Biases::NONE, &vec![None; config.num_hidden_layers]),
};

/// The names of the norm on each query head, and of that on each key head.
pub const QK_NORMS: [WeightName; 2] =
    [["self_attn.q_norm", "attn_q_norm"], ["self_attn.k_norm", "attn_k_norm"]];

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let biases = Biases::of_attention(json.flag("attention_bias")?);
    build(config, biases, &qwen2::sliding_windows(config, json)?)
}

fn build(config: &DecoderConfig, biases: Biases, windows: &[Option<usize>]) -> Result<ModelSpec> {
    llama::model(config, |layer| {
        let mut attention = llama::attention(config, layer, biases)?;
        add_qk_norms(config, layer, QK_NORMS, &mut attention);
        attention.sliding_window = windows[layer];
        Ok(llama::decoder_layer(config, layer, attention, llama::mlp(config, layer, biases)))
    })
}

/// Gives `attention` a norm on each query head and on each key head.
pub fn add_qk_norms(
    config: &DecoderConfig,
    layer: usize,
    [q_norm, k_norm]: [WeightName; 2],
    attention: &mut Attention,
) {
    let norm = |name| config.rms_norm(&config.layout.name_in(layer, name), config.heads.head_dim);
    attention.q_norm = Some(norm(q_norm));
    if let KvSource::Own(kv) = &mut attention.kv {
        kv.k_norm = Some(norm(k_norm));
    }
}
