//! Llama with a sliding window on every layer. GGUF files call it `llama`.

use super::{Architecture, llama::LLAMA};

pub const MISTRAL: Architecture = Architecture {
    name: "mistral",
    class: "MistralForCausalLM",
    window: |config, _| config.sliding_window,
    ..LLAMA
};
