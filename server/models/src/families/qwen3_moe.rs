//! Qwen3 MoE and Qwen3-Coder: Qwen3 with a mixture of experts in all or some of its layers, and with
//! one window for all layers, which GGUF files do not keep.

use despina_tensor::Result;

use super::{
    blocks::experts::{self, ExpertsConfig, ROUTER},
    family::Family,
    llama::{self, Biases},
    qwen2::QWEN2,
    qwen3::{QK_NORMS, add_qk_norms},
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig},
    spec::{FeedForward, ModelSpec},
};

pub const QWEN3_MOE: Family = Family {
    model_type: "qwen3_moe",
    class: "Qwen3MoeForCausalLM",
    gguf_architecture: "qwen3moe",
    upstreamed_module: None,
    defaults: Defaults {
        intermediate_size: Some(6144),
        num_key_value_heads: Some(4),
        aliases: &[("num_experts", "num_local_experts")],
        ..QWEN2.defaults
    },
    from_config,
    from_gguf,
};

/// The defaults of the keys about experts, in which Qwen's families differ.
pub struct ExpertDefaults {
    pub num_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    pub norm_topk_prob: bool,
}

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let defaults = ExpertDefaults {
        num_experts: 128,
        num_experts_per_tok: 8,
        moe_intermediate_size: 768,
        norm_topk_prob: false,
    };
    let experts = layer_experts(config, json, &defaults)?;
    // Published configs have these keys of other Qwen families, which this one's code does not read.
    json.ignore(&[
        "max_window_layers",
        "qkv_bias",
        "shared_expert_intermediate_size",
        "use_qk_norm",
    ]);
    let stated_window = json.nullable("sliding_window", Some(4096))?;
    let window = if json.flag("use_sliding_window")? { stated_window } else { None };
    build(config, Biases::of_attention(json.flag("attention_bias")?), &experts, window)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    // Some files state a size for the shared expert that this family does not have.
    gguf.ignore(&["expert_shared_feed_forward_length"]);
    build(config, Biases::NONE, &layer_experts_in_gguf(config, gguf)?, None)
}

/// Returns the experts of each layer, or `None` for a dense one.
pub fn layer_experts(
    config: &DecoderConfig,
    json: &JsonConfig,
    defaults: &ExpertDefaults,
) -> Result<Vec<Option<ExpertsConfig>>> {
    experts::ignore_training_keys(json);
    let count = json.or("num_experts", defaults.num_experts)?;
    let top_k = json.or("num_experts_per_tok", defaults.num_experts_per_tok)?;
    let size = json.or("moe_intermediate_size", defaults.moe_intermediate_size)?;
    let normalizes = json.or("norm_topk_prob", defaults.norm_topk_prob)?;
    let dense_layers: Vec<usize> = json.or("mlp_only_layers", Vec::new())?;
    let skipped =
        config.all_but_every("decoder_sparse_step", json.or("decoder_sparse_step", 1)?)?;
    if count == 0 {
        return Ok(vec![None; config.num_hidden_layers]);
    }
    let experts = ExpertsConfig { normalizes, ..ExpertsConfig::new(config, count, top_k, size)? };
    let is_sparse = |layer: usize| !skipped[layer] && !dense_layers.contains(&layer);
    Ok((0..config.num_hidden_layers).map(|layer| is_sparse(layer).then_some(experts)).collect())
}

/// Returns the experts of each layer of a GGUF file, or `None` for a dense one.
pub fn layer_experts_in_gguf(
    config: &DecoderConfig,
    gguf: &GgufConfig<'_>,
) -> Result<Vec<Option<ExpertsConfig>>> {
    let experts = ExpertsConfig::from_gguf_if_any(config, gguf)?;
    let sparse_layers = experts::sparse_layers_in_gguf(config);
    Ok(sparse_layers.into_iter().map(|is_sparse| experts.filter(|_| is_sparse)).collect())
}

fn build(
    config: &DecoderConfig,
    biases: Biases,
    experts: &[Option<ExpertsConfig>],
    window: Option<usize>,
) -> Result<ModelSpec> {
    llama::model(config, |layer| {
        let mut attention = llama::attention(config, layer, biases)?;
        add_qk_norms(config, layer, QK_NORMS, &mut attention);
        attention.sliding_window = window;
        let feed_forward: FeedForward = match &experts[layer] {
            Some(experts) => {
                let networks = experts.networks(config, layer, "mlp.experts");
                experts.mixture(config, layer, ROUTER, networks).into()
            }
            None => llama::mlp(config, layer, biases).into(),
        };
        Ok(llama::decoder_layer(config, layer, attention, feed_forward))
    })
}
