//! IBM's dense Granite 3 models: Llama with four multipliers.

use despina_tensor::Result;

use super::{
    family::Family,
    llama::{self, Biases, LLAMA},
};
use crate::{
    config::{DecoderConfig, GgufConfig, JsonConfig},
    spec::{LayerSpec, ModelSpec},
};

pub const GRANITE: Family = Family {
    model_type: "granite",
    class: "GraniteForCausalLM",
    gguf_architecture: "granite",
    upstreamed_module: None,
    defaults: LLAMA.defaults,
    from_config,
    from_gguf,
};

struct GraniteConfig {
    embedding_multiplier: f32,
    attention_multiplier: f32,
    residual_multiplier: f32,
    /// The logits are divided by this.
    logits_scaling: f32,
    use_rope: bool,
    biases: Biases,
}

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    let granite = GraniteConfig {
        embedding_multiplier: json.get("embedding_multiplier")?.unwrap_or(1.0),
        attention_multiplier: json.get("attention_multiplier")?.unwrap_or(1.0),
        residual_multiplier: json.get("residual_multiplier")?.unwrap_or(1.0),
        logits_scaling: json.get("logits_scaling")?.unwrap_or(1.0),
        use_rope: true,
        biases: Biases::from_config(json)?,
    };
    build(config, &granite)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    let default_scale = config.heads.default_scale();
    let granite = GraniteConfig {
        embedding_multiplier: gguf.nonzero("embedding_scale")?.unwrap_or(1.0),
        attention_multiplier: gguf.nonzero("attention.scale")?.unwrap_or(default_scale),
        residual_multiplier: gguf.nonzero("residual_scale")?.unwrap_or(1.0),
        logits_scaling: gguf.require("logit_scale")?,
        // For Granite, llama.cpp takes this key as a switch for RoPE.
        use_rope: gguf.get("rope.scaling.finetuned")?.unwrap_or(true),
        biases: Biases::NONE,
    };
    build(config, &granite)
}

fn build(config: &DecoderConfig, granite: &GraniteConfig) -> Result<ModelSpec> {
    let model = llama::model(config, |layer| {
        let attention = llama::attention(config, layer, granite.biases)?;
        let mut attention = llama::permuted_in_gguf(config, attention);
        attention.scale = granite.attention_multiplier;
        attention.rope = attention.rope.filter(|_| granite.use_rope);
        let mlp = llama::mlp(config, layer, granite.biases);
        Ok(LayerSpec {
            residual_scale: granite.residual_multiplier,
            ..llama::decoder_layer(config, layer, attention, mlp)
        })
    })?;
    Ok(ModelSpec {
        embedding_scale: granite.embedding_multiplier,
        logits_scale: granite.logits_scaling.recip(),
        ..model
    })
}
