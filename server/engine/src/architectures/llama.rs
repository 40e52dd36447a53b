//! Llama 1 to 3, and the many models that copy them.

use super::{ATTENTION, Architecture, FEED_FORWARD, projections_if};

pub const LLAMA: Architecture = Architecture {
    name: "llama",
    class: "LlamaForCausalLM",
    gguf_name: "llama",
    gguf_interleaves: true,
    normalizes_heads: false,
    default_context: 2048,
    default_head_size: None,
    windows: |_, layers| Ok(vec![None; layers]),
    biased: |config| {
        let attention = projections_if(config, "attention_bias", &ATTENTION)?;
        Ok([attention, projections_if(config, "mlp_bias", &FEED_FORWARD)?].concat())
    },
};
