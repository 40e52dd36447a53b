//! The dense Qwen3 models.

use super::{Architecture, qwen2::QWEN2};

pub const QWEN3: Architecture = Architecture {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    gguf_name: "qwen3",
    normalizes_heads: true,
    ..QWEN2
};
