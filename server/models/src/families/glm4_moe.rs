//! GLM-4.5 and its successors: DeepSeek V3's experts behind ordinary attention, which rotates only a
//! part of each head. GLM-4.7-Flash has DeepSeek's latent attention too.

use despina_tensor::Result;

use super::{
    blocks::{
        latent_attention::LatentConfig,
        sigmoid_experts::{SigmoidDefaults, SigmoidExperts},
    },
    deepseek_v3::{self, DEEPSEEK_V3},
    family::Family,
    llama::{self, Biases, LLAMA, POST_ATTENTION_NORM},
    qwen3::{QK_NORMS, add_qk_norms},
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig},
    spec::{LayerSpec, ModelSpec},
};

pub const GLM4_MOE: Family = Family {
    model_type: "glm4_moe",
    class: "Glm4MoeForCausalLM",
    gguf_architecture: "glm4moe",
    upstreamed_module: None,
    defaults: Defaults {
        intermediate_size: Some(10_944),
        num_key_value_heads: Some(8),
        max_position_embeddings: 131_072,
        rms_norm_eps: 1e-5,
        partial_rotary_factor: 0.5,
        aliases: &[("n_routed_experts", "num_local_experts")],
        ..LLAMA.defaults
    },
    from_config,
    from_gguf,
};

pub const GLM4_MOE_LITE: Family = Family {
    model_type: "glm4_moe_lite",
    class: "Glm4MoeLiteForCausalLM",
    upstreamed_module: None,
    defaults: Defaults {
        intermediate_size: Some(10_240),
        max_position_embeddings: 202_752,
        rms_norm_eps: 1e-5,
        ..DEEPSEEK_V3.defaults
    },
    from_config: lite_from_config,
    ..DEEPSEEK_V3
};

const EXPERT_DEFAULTS: SigmoidDefaults = SigmoidDefaults {
    n_routed_experts: 128,
    num_experts_per_tok: 8,
    moe_intermediate_size: 1408,
    routed_scaling_factor: 1.0,
    n_group: 1,
    topk_group: 1,
};

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let first_sparse: usize = json.or("first_k_dense_replace", 1)?;
    let is_sparse = (0..config.num_hidden_layers).map(|layer| layer >= first_sparse).collect();
    let experts = SigmoidExperts::from_config(config, json, &EXPERT_DEFAULTS, is_sparse)?;
    let biases = Biases { qkv: json.flag("attention_bias")?, ..Biases::NONE };
    build(config, &experts, biases, json.flag("use_qk_norm")?)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    let use_qk_norm = config.layout.has_module(0, QK_NORMS[0]);
    build(config, &SigmoidExperts::from_gguf(config, gguf)?, Biases::NONE, use_qk_norm)
}

fn build(
    config: &DecoderConfig,
    experts: &SigmoidExperts,
    biases: Biases,
    use_qk_norm: bool,
) -> Result<ModelSpec> {
    llama::model(config, |layer| {
        let qkv = llama::qkv_projections(config, layer, config.heads.query_size(), biases);
        let mut attention =
            llama::attention_from(config, layer, qkv, biases, config.rope.partial()?);
        if use_qk_norm {
            add_qk_norms(config, layer, QK_NORMS, &mut attention);
        }
        Ok(LayerSpec {
            feed_forward_norm: config.hidden_norm(layer, POST_ATTENTION_NORM),
            ..llama::decoder_layer(config, layer, attention, experts.feed_forward(config, layer))
        })
    })
}

fn lite_from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let layers = config.num_hidden_layers;
    // The published config has this key of DeepSeek's, which this family's code does not read.
    json.ignore(&["first_k_dense_replace"]);
    let listed = json.layer_kinds("mlp_layer_types", layers, ["sparse", "dense"])?;
    let is_sparse = listed.unwrap_or_else(|| (0..layers).map(|layer| layer > 0).collect());
    let expert_defaults = SigmoidDefaults {
        n_routed_experts: 64,
        num_experts_per_tok: 4,
        moe_intermediate_size: 1536,
        routed_scaling_factor: 1.8,
        ..EXPERT_DEFAULTS
    };
    let latent_defaults = LatentConfig {
        q_lora_rank: Some(768),
        qk_nope_head_dim: 192,
        v_head_dim: 256,
        ..deepseek_v3::LATENT_DEFAULTS
    };
    let experts = SigmoidExperts::from_config(config, json, &expert_defaults, is_sparse)?;
    deepseek_v3::build(config, &latent_defaults.updated_from(config, json)?, &experts)
}
