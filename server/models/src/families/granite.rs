//! IBM's Granite 3 models: Llama with four multipliers, either dense or with experts.

use despina_tensor::Result;

use super::{
    blocks::experts::{self, ExpertsConfig},
    family::Family,
    llama::{self, Biases, LLAMA},
};
use crate::{
    config::{DecoderConfig, GgufConfig, JsonConfig, WeightName},
    spec::{FeedForward, LayerSpec, MixtureOfExperts, ModelSpec},
};

pub const GRANITE: Family = Family {
    model_type: "granite",
    class: "GraniteForCausalLM",
    gguf_architecture: "granite",
    upstreamed_module: None,
    defaults: LLAMA.defaults,
    from_config: |config, json| from_config(config, json, Biases::from_config(json)?, None),
    from_gguf,
};

pub const GRANITE_MOE: Family = Family {
    model_type: "granitemoe",
    class: "GraniteMoeForCausalLM",
    gguf_architecture: "granitemoe",
    from_config: moe_from_config,
    ..GRANITE
};

/// The published names. `transformers` renames these tensors as it loads them.
const PUBLISHED_ROUTER: WeightName = ["block_sparse_moe.router.layer", "ffn_gate_inp"];
const INPUT_LINEAR: WeightName =
    ["block_sparse_moe.input_linear.weight", "ffn_gate_up_exps.weight"];
const OUTPUT_LINEAR: WeightName = ["block_sparse_moe.output_linear.weight", "ffn_down_exps.weight"];
const RENAMED_ROUTER: WeightName = ["block_sparse_moe.router", "ffn_gate_inp"];

struct GraniteConfig {
    embedding_multiplier: f32,
    attention_multiplier: f32,
    residual_multiplier: f32,
    /// The logits are divided by this.
    logits_scaling: f32,
    use_rope: bool,
    biases: Biases,
    experts: Option<ExpertsConfig>,
}

fn moe_from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    experts::ignore_training_keys(json);
    let experts = ExpertsConfig::new(
        config,
        json.or("num_local_experts", 8)?,
        json.or("num_experts_per_tok", 2)?,
        config.intermediate_size,
    )?;
    from_config(config, json, Biases::of_attention(json.flag("attention_bias")?), Some(experts))
}

fn from_config(
    config: &DecoderConfig,
    json: &JsonConfig,
    biases: Biases,
    experts: Option<ExpertsConfig>,
) -> Result<ModelSpec> {
    let granite = GraniteConfig {
        embedding_multiplier: json.get("embedding_multiplier")?.unwrap_or(1.0),
        attention_multiplier: json.get("attention_multiplier")?.unwrap_or(1.0),
        residual_multiplier: json.get("residual_multiplier")?.unwrap_or(1.0),
        logits_scaling: json.get("logits_scaling")?.unwrap_or(1.0),
        use_rope: true,
        biases,
        experts,
    };
    build(config, &granite)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    gguf.refuse("expert_shared_feed_forward_length", "use a Granite with no shared expert")?;
    let is_dense_architecture = gguf.architecture == GRANITE.gguf_architecture;
    let default_scale = config.heads.default_scale();
    let granite = GraniteConfig {
        embedding_multiplier: gguf.nonzero("embedding_scale")?.unwrap_or(1.0),
        attention_multiplier: gguf.nonzero("attention.scale")?.unwrap_or(default_scale),
        residual_multiplier: gguf.nonzero("residual_scale")?.unwrap_or(1.0),
        logits_scaling: gguf.require("logit_scale")?,
        // For the dense Granite, llama.cpp takes this key as a switch for RoPE.
        use_rope: !is_dense_architecture || gguf.get("rope.scaling.finetuned")?.unwrap_or(true),
        biases: Biases::NONE,
        experts: ExpertsConfig::from_gguf_if_any(config, gguf)?,
    };
    build(config, &granite)
}

fn build(config: &DecoderConfig, granite: &GraniteConfig) -> Result<ModelSpec> {
    let model = llama::model(config, |layer| {
        let attention = llama::attention(config, layer, granite.biases)?;
        let mut attention = llama::permuted_in_gguf(config, attention);
        attention.scale = granite.attention_multiplier;
        attention.rope = attention.rope.filter(|_| granite.use_rope);
        let feed_forward: FeedForward = match &granite.experts {
            Some(experts) => mixture(config, layer, experts).into(),
            None => llama::mlp(config, layer, granite.biases).into(),
        };
        Ok(LayerSpec {
            residual_scale: granite.residual_multiplier,
            ..llama::decoder_layer(config, layer, attention, feed_forward)
        })
    })?;
    Ok(ModelSpec {
        embedding_scale: granite.embedding_multiplier,
        logits_scale: granite.logits_scaling.recip(),
        ..model
    })
}

fn mixture(config: &DecoderConfig, layer: usize, experts: &ExpertsConfig) -> MixtureOfExperts {
    if config.is_gguf() || config.layout.has_module(layer, RENAMED_ROUTER) {
        let routed = experts.networks(config, layer, "block_sparse_moe.experts");
        return experts.mixture(config, layer, RENAMED_ROUTER, routed);
    }
    let [gate_up, down] =
        [INPUT_LINEAR, OUTPUT_LINEAR].map(|name| config.layout.name_in(layer, name));
    experts.mixture(config, layer, PUBLISHED_ROUTER, experts.fused_networks(config, gate_up, down))
}
