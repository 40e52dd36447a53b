//! Qwen2 and Qwen2.5, whose later layers may have a sliding window.

use super::Architecture;

pub const QWEN2: Architecture = Architecture {
    name: "qwen2",
    class: "Qwen2ForCausalLM",
    gguf_name: "qwen2",
    gguf_interleaves: false,
    normalizes_heads: false,
    window: |config, layer| {
        let slides = match &config.layer_types {
            Some(types) => types.get(layer).is_some_and(|kind| kind == "sliding_attention"),
            None => layer >= config.max_window_layers.unwrap_or(28),
        };
        config.sliding_window.filter(|_| slides && config.use_sliding_window == Some(true))
    },
};
