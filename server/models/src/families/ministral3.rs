//! Ministral 3: Mistral with YaRN, and with a factor on the queries that grows with their position.
//! Mistral Small 3 wraps this family or Mistral with a vision tower. GGUF files call them all
//! `mistral3`, and do not keep a window.

use despina_tensor::Result;
use serde_json::json;

use super::{
    family::Family,
    llama::{self, Biases, LLAMA},
    mistral::MISTRAL,
    wrapper::Wrapper,
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig},
    limits::within,
    spec::{Attention, ModelSpec, PositionScale},
};

pub const MINISTRAL3: Family = Family {
    model_type: "ministral3",
    class: "Ministral3ForCausalLM",
    gguf_architecture: "mistral3",
    upstreamed_module: None,
    defaults: Defaults {
        num_key_value_heads: Some(8),
        head_dim: Some(128),
        max_position_embeddings: 262_144,
        rms_norm_eps: 1e-5,
        rope_parameters: || {
            json!({
                "rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
                "original_max_position_embeddings": 16_384, "mscale": 1, "mscale_all_dim": 1,
                "llama_4_scaling_beta": 0.1,
            })
        },
        ..LLAMA.defaults
    },
    from_config,
    from_gguf,
};

pub const MISTRAL3: Wrapper = Wrapper {
    model_type: "mistral3",
    class: "Mistral3ForConditionalGeneration",
    text_family: &MISTRAL,
    takes_any_family: true,
    tie_word_embeddings: true,
    caps_logits: false,
    towers: &["vision_tower", "multi_modal_projector"],
    tower_keys: &[
        "multimodal_projector_bias",
        "projector_hidden_act",
        "spatial_merge_size",
        "vision_feature_layer",
    ],
};

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    // `transformers` saves a copy of the outer key here, and does not read it.
    json.rope_parameters.ignore(|key| key == "max_position_embeddings");
    build(config, json.rope_parameters.get("llama_4_scaling_beta")?, json.get("sliding_window")?)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    let mut config = gguf.with_yarn_ramp(config)?;
    // The file has no place for `mscale`, which llama.cpp takes to be 1.
    config.rope.scaling.mscale = Some(1.0);
    config.rope.scaling.mscale_all_dim = gguf.nonzero("rope.scaling.yarn_log_multiplier")?;
    build(&config, gguf.get("attention.temperature_scale")?, None)
}

fn build(
    config: &DecoderConfig,
    beta: Option<f32>,
    sliding_window: Option<usize>,
) -> Result<ModelSpec> {
    let rope = &config.rope;
    let original_context = rope.scaling.original_context.unwrap_or(rope.max_position_embeddings);
    let interval = within("original_max_position_embeddings", original_context, usize::MAX)?;
    let position_scale =
        beta.filter(|&beta| beta != 0.0).map(|beta| PositionScale { beta, interval });
    llama::model(config, |layer| {
        let attention =
            llama::permuted_in_gguf(config, llama::attention(config, layer, Biases::NONE)?);
        let attention = Attention { position_scale, sliding_window, ..attention };
        Ok(llama::decoder_layer(config, layer, attention, llama::mlp(config, layer, Biases::NONE)))
    })
}
