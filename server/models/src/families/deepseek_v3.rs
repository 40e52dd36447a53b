//! DeepSeek V3 and R1, and Kimi K2: latent attention, and after a few dense layers a mixture with
//! sigmoid scores, groups of experts and shared experts.

use despina_tensor::Result;

use super::{
    blocks::{
        latent_attention::LatentConfig,
        sigmoid_experts::{SigmoidDefaults, SigmoidExperts},
    },
    family::Family,
    llama::{self, LLAMA},
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig},
    spec::ModelSpec,
};

pub const DEEPSEEK_V3: Family = Family {
    model_type: "deepseek_v3",
    class: "DeepseekV3ForCausalLM",
    gguf_architecture: "deepseek2",
    upstreamed_module: Some("modeling_deepseek"),
    defaults: Defaults {
        intermediate_size: Some(18_432),
        head_dim: Some(64),
        max_position_embeddings: 4096,
        aliases: &[("head_dim", "qk_rope_head_dim"), ("n_routed_experts", "num_local_experts")],
        ..LLAMA.defaults
    },
    from_config,
    from_gguf,
};

pub const KIMI_K2: Family = Family { model_type: "kimi_k2", ..DEEPSEEK_V3 };

pub const LATENT_DEFAULTS: LatentConfig = LatentConfig {
    q_lora_rank: Some(1536),
    kv_lora_rank: 512,
    qk_nope_head_dim: 128,
    v_head_dim: 128,
    rope_interleave: true,
    attention_bias: false,
};

const EXPERT_DEFAULTS: SigmoidDefaults = SigmoidDefaults {
    n_routed_experts: 256,
    num_experts_per_tok: 8,
    moe_intermediate_size: 2048,
    routed_scaling_factor: 2.5,
    n_group: 8,
    topk_group: 4,
};

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let first_sparse: usize = json.or("first_k_dense_replace", 3)?;
    let is_sparse = (0..config.num_hidden_layers).map(|layer| layer >= first_sparse).collect();
    let experts = SigmoidExperts::from_config(config, json, &EXPERT_DEFAULTS, is_sparse)?;
    build(config, &LATENT_DEFAULTS.updated_from(config, json)?, &experts)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    gguf.refuse("attention.temperature_scale", "latent attention has no scale by position")?;
    let mut config = gguf.with_yarn_ramp(config)?;
    // The file has a tenth of `mscale_all_dim`, and llama.cpp takes `mscale` to equal that.
    let multiplier: Option<f32> = gguf.nonzero("rope.scaling.yarn_log_multiplier")?;
    config.rope.scaling.mscale_all_dim = multiplier.map(|tenth| tenth / 0.1);
    config.rope.scaling.mscale = config.rope.scaling.mscale_all_dim;
    let experts = SigmoidExperts::from_gguf(&config, gguf)?;
    build(&config, &LatentConfig::from_gguf(&config, gguf)?, &experts)
}

pub fn build(
    config: &DecoderConfig,
    latent: &LatentConfig,
    experts: &SigmoidExperts,
) -> Result<ModelSpec> {
    llama::model(config, |layer| {
        let attention = latent.attention(config, layer)?;
        Ok(llama::decoder_layer(config, layer, attention, experts.feed_forward(config, layer)))
    })
}
