//! The dense Qwen3 models.

use super::{ATTENTION, Architecture, projections_if, qwen2::QWEN2};

pub const QWEN3: Architecture = Architecture {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf_name: "qwen3",
    normalizes_heads: true,
    default_head_size: Some(128),
    biased: |config| projections_if(config, "attention_bias", &ATTENTION),
    ..QWEN2
};
