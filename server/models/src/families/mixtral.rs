//! Mixtral: Mistral with a mixture of experts in each layer. GGUF files call it `llama`, and do not
//! keep the window.

use despina_tensor::Result;

use super::{
    blocks::experts::{self, ExpertsConfig, ROUTER},
    family::Family,
    llama::{self, Biases, LLAMA},
};
use crate::{
    config::{DecoderConfig, Defaults, JsonConfig, WeightName},
    spec::{Attention, ModelSpec},
};

pub const MIXTRAL: Family = Family {
    model_type: "mixtral",
    class: "MixtralForCausalLM",
    gguf_architecture: "llama",
    upstreamed_module: None,
    defaults: Defaults {
        num_key_value_heads: Some(8),
        max_position_embeddings: 131_072,
        rms_norm_eps: 1e-5,
        rope_theta: 1_000_000.0,
        aliases: &[("num_local_experts", "num_experts")],
        ..LLAMA.defaults
    },
    from_config,
    from_gguf: |config, gguf| build(config, &ExpertsConfig::from_gguf(config, gguf)?, None),
};

/// The published name. `transformers` renames `block_sparse_moe` to `mlp` as it loads a model.
const PUBLISHED_ROUTER: WeightName = ["block_sparse_moe.gate", "ffn_gate_inp"];

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    experts::ignore_training_keys(json);
    let count = json.or("num_local_experts", 8)?;
    let top_k = json.or("num_experts_per_tok", 2)?;
    let experts = ExpertsConfig::new(config, count, top_k, config.intermediate_size)?;
    build(config, &experts, json.get("sliding_window")?)
}

fn build(
    config: &DecoderConfig,
    experts: &ExpertsConfig,
    sliding_window: Option<usize>,
) -> Result<ModelSpec> {
    let model = llama::model(config, |layer| {
        let attention = llama::attention(config, layer, Biases::NONE)?;
        let attention = Attention { sliding_window, ..llama::permuted_in_gguf(config, attention) };
        let (router, module) = if config.layout.has_module(layer, ROUTER) {
            (ROUTER, "mlp.experts")
        } else {
            (PUBLISHED_ROUTER, "block_sparse_moe.experts")
        };
        let mixture =
            experts.mixture(config, layer, router, experts.networks(config, layer, module));
        Ok(llama::decoder_layer(config, layer, attention, mixture))
    })?;
    Ok(ModelSpec { model_type: MIXTRAL.model_type, ..model })
}
