//! Qwen3.5 and its successors: Qwen3-Next's layers, either dense or with experts, behind a vision
//! tower. Their RoPE has an axis each for time, height and width. A token of text has the same
//! position on all three, so it gets the usual RoPE.

use despina_tensor::Result;
use serde_json::json;

use super::{
    blocks::experts::ExpertsConfig,
    family::Family,
    qwen3_moe::{self, ExpertDefaults},
    qwen3_next::{self, QWEN3_NEXT},
    wrapper::Wrapper,
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig},
    spec::{ModelSpec, ValueHeadOrder},
};

pub const QWEN3_5_TEXT: Family = Family {
    model_type: "qwen3_5_text",
    class: "Qwen3_5ForCausalLM",
    gguf_architecture: "qwen35",
    upstreamed_module: None,
    defaults: Defaults {
        intermediate_size: Some(12_288),
        num_key_value_heads: Some(4),
        ..QWEN3_NEXT.defaults
    },
    from_config: dense_from_config,
    from_gguf,
};

pub const QWEN3_5_MOE_TEXT: Family = Family {
    model_type: "qwen3_5_moe_text",
    class: "Qwen3_5MoeForCausalLM",
    gguf_architecture: "qwen35moe",
    defaults: QWEN3_NEXT.defaults,
    from_config: moe_from_config,
    ..QWEN3_5_TEXT
};

pub const QWEN3_5: Wrapper = Wrapper {
    model_type: "qwen3_5",
    class: "Qwen3_5ForConditionalGeneration",
    text_family: &QWEN3_5_TEXT,
    takes_any_family: false,
    tie_word_embeddings: false,
    caps_logits: false,
    towers: &["visual", "language_model.visual"],
    tower_keys: &["language_model_only"],
};

pub const QWEN3_5_MOE: Wrapper = Wrapper {
    model_type: "qwen3_5_moe",
    class: "Qwen3_5MoeForConditionalGeneration",
    text_family: &QWEN3_5_MOE_TEXT,
    ..QWEN3_5
};

fn dense_from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    json.ignore(&["mlp_only_layers"]);
    from_config(config, json, vec![None; config.num_hidden_layers])
}

fn moe_from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    // This family's code has these settings of Qwen3-Next's built in.
    json.refuse_other_than("norm_topk_prob", true)?;
    json.refuse_other_than("decoder_sparse_step", 1)?;
    json.refuse_other_than("mlp_only_layers", json!([]))?;
    let defaults =
        ExpertDefaults { num_experts: 256, num_experts_per_tok: 8, ..qwen3_next::EXPERT_DEFAULTS };
    from_config(config, json, qwen3_moe::layer_experts(config, json, &defaults)?)
}

fn from_config(
    config: &DecoderConfig,
    json: &JsonConfig,
    experts: Vec<Option<ExpertsConfig>>,
) -> Result<ModelSpec> {
    json.rope_parameters.ignore(|key| key == "mrope_section" || key == "mrope_interleaved");
    // The text class also loads a checkpoint that still has its tower.
    config.layout.discard("model.visual");
    qwen3_next::from_config(config, json, experts)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    gguf.ignore(&["rope.dimension_sections"]);
    qwen3_next::from_gguf(config, gguf, ValueHeadOrder::Tiled)
}
