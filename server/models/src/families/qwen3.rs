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
    spec::{Attention, ModelSpec},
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

const Q_NORM: WeightName = ["self_attn.q_norm", "attn_q_norm"];
const K_NORM: WeightName = ["self_attn.k_norm", "attn_k_norm"];

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let attention_bias = json.flag("attention_bias")?;
    let biases = Biases { qkv: attention_bias, o_proj: attention_bias, mlp: false };
    build(config, biases, &qwen2::sliding_windows(config, json)?)
}

fn build(config: &DecoderConfig, biases: Biases, windows: &[Option<usize>]) -> Result<ModelSpec> {
    llama::model(config, |layer| {
        let norm = |name| config.rms_norm(config.layer_weight(layer, name), config.heads.head_dim);
        let attention = Attention {
            q_norm: Some(norm(Q_NORM)),
            k_norm: Some(norm(K_NORM)),
            sliding_window: windows[layer],
            ..llama::attention(config, layer, biases)?
        };
        Ok(llama::decoder_layer(config, layer, attention, llama::mlp(config, layer, biases)))
    })
}
