//! Llama with a sliding window, on every layer or on those that `layer_types` names. GGUF files
//! call it `llama`.

use super::{Architecture, llama::LLAMA, sliding_windows};

pub const MISTRAL: Architecture = Architecture {
    name: "mistral",
    class: "MistralForCausalLM",
    default_context: 131_072,
    windows: |config, layers| sliding_windows(config, layers, 0),
    biased: |_| Ok(Vec::new()),
    ..LLAMA
};

/// The name under which `transformers` saves a Mistral that has `layer_types`.
pub const MINISTRAL: Architecture =
    Architecture { name: "ministral", class: "MinistralForCausalLM", ..MISTRAL };
