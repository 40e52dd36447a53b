//! Qwen2 and Qwen2.5, whose later layers may have a sliding window.

use super::{ATTENTION, Architecture, sliding_windows};

pub const QWEN2: Architecture = Architecture {
    name: "qwen2",
    class: "Qwen2ForCausalLM",
    gguf_name: "qwen2",
    gguf_interleaves: false,
    normalizes_heads: false,
    default_context: 32_768,
    default_head_size: None,
    windows: |config, layers| {
        let first = config.get("max_window_layers")?.unwrap_or(28);
        let windows = sliding_windows(config, layers, first)?;
        let slides = config.get("use_sliding_window")? == Some(true);
        Ok(if slides { windows } else { vec![None; layers] })
    },
    biased: |_| Ok(ATTENTION[..3].to_vec()),
};
