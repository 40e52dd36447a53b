//! Llama 1 to 3, and the many models that copy them.

use super::Architecture;

pub const LLAMA: Architecture = Architecture {
    name: "llama",
    class: "LlamaForCausalLM",
    gguf_name: "llama",
    gguf_interleaves: true,
    normalizes_heads: false,
    window: |_, _| None,
};
