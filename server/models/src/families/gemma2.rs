//! Gemma 2: every other layer has a window, and both the attention scores and the logits are capped.
//! Its layers are otherwise Gemma 3's, without the norms on queries and keys.

use despina_tensor::Result;

use super::{
    family::Family,
    gemma3::{self, GEMMA3_TEXT},
    llama::{self, Biases},
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig, RopeConfig},
    limits::positive,
    spec::{Activation, Attention, ModelSpec, Rope},
};

pub const GEMMA2: Family = Family {
    model_type: "gemma2",
    class: "Gemma2ForCausalLM",
    gguf_architecture: "gemma2",
    upstreamed_module: None,
    defaults: Defaults {
        vocab_size: Some(256_000),
        max_position_embeddings: 8192,
        rope_theta: 10_000.0,
        has_rope_by_layer_type: false,
        ..GEMMA3_TEXT.defaults
    },
    from_config,
    from_gguf,
};

// `transformers` and llama.cpp have the same defaults for these settings.
const WINDOW: usize = 4096;
const SCORE_CAP: f32 = 50.0;
const LOGITS_CAP: f32 = 30.0;
/// The last of every so many layers has no window.
const WINDOW_PATTERN: usize = 2;

/// The number of layers by which llama.cpp knows Gemma 2 27B.
const LAYERS_OF_27B: usize = 46;

struct Gemma2Config {
    /// Each layer's window.
    windows: Vec<Option<usize>>,
    window_rope: Rope,
    /// Attention scores are divided by the root of this.
    query_pre_attn_scalar: f32,
    biases: Biases,
    score_cap: Option<f32>,
    logits_cap: Option<f32>,
}

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    gemma3::refuse_bidirectional(json)?;
    // The published configs of two sizes repeat their window under this key, which nothing reads.
    json.ignore(&["sliding_window_size"]);
    let window = json.nullable("sliding_window", Some(WINDOW))?;
    let slides = |layer: usize| !(layer + 1).is_multiple_of(WINDOW_PATTERN);
    let gemma = Gemma2Config {
        windows: json.sliding_windows(config.num_hidden_layers, window, slides)?,
        window_rope: config.rope.full()?,
        query_pre_attn_scalar: json.or("query_pre_attn_scalar", 256.0)?,
        biases: Biases::of_attention(json.flag("attention_bias")?),
        score_cap: json.nullable("attn_logit_softcapping", Some(SCORE_CAP))?,
        logits_cap: json.nullable("final_logit_softcapping", Some(LOGITS_CAP))?,
    };
    build(&gemma3::with_activation(config, json)?, &gemma)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    let &DecoderConfig { hidden_size, num_hidden_layers, heads, .. } = config;
    let window = gguf.get("attention.sliding_window")?.unwrap_or(WINDOW);
    let slides = gguf.sliding_layers(config, WINDOW_PATTERN)?;
    let theta = gguf.get("rope.freq_base_swa")?.unwrap_or(config.rope.theta);
    // The file has no place for this setting, which is not the head's size in one published model.
    let is_27b = num_hidden_layers == LAYERS_OF_27B;
    let scalar = if is_27b { hidden_size / heads.query_heads } else { heads.head_dim };
    let gemma = Gemma2Config {
        windows: slides.into_iter().map(|slides| slides.then_some(window)).collect(),
        window_rope: RopeConfig { theta, ..config.rope.clone() }.full()?,
        query_pre_attn_scalar: scalar as f32,
        biases: Biases::NONE,
        score_cap: Some(gguf.get("attn_logit_softcapping")?.unwrap_or(SCORE_CAP)),
        logits_cap: Some(gguf.get("final_logit_softcapping")?.unwrap_or(LOGITS_CAP)),
    };
    build(&DecoderConfig { activation: Activation::TanhGelu, ..config.clone() }, &gemma)
}

fn build(config: &DecoderConfig, gemma: &Gemma2Config) -> Result<ModelSpec> {
    let config = &config.with_zero_centered_norms();
    let scale = positive("query_pre_attn_scalar", gemma.query_pre_attn_scalar)?.sqrt().recip();
    let model = llama::model(config, |layer| {
        let mut attention = Attention {
            scale,
            score_cap: gemma.score_cap,
            sliding_window: gemma.windows[layer],
            ..llama::attention(config, layer, gemma.biases)?
        };
        if attention.sliding_window.is_some() {
            attention.rope = Some(gemma.window_rope.clone());
        }
        Ok(gemma3::decoder_layer(config, layer, attention, llama::mlp(config, layer, gemma.biases)))
    })?;
    let embedding_scale = (config.hidden_size as f32).sqrt();
    Ok(ModelSpec { embedding_scale, logits_cap: gemma.logits_cap, ..model })
}
