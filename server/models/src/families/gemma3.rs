//! Gemma 3: most layers have a window and a RoPE of their own, each block has a norm on both sides,
//! and the gate is GELU. The larger models are published with a vision tower.

use despina_tensor::{Error, Quoted, Result};

use super::{
    family::Family,
    llama::{self, Biases, LLAMA, POST_ATTENTION_NORM},
    qwen3::{QK_NORMS, add_qk_norms},
    wrapper::Wrapper,
};
use crate::{
    config::{
        DecoderConfig, Defaults, GgufConfig, JsonConfig, RopeConfig, RopeScaling, WeightName,
    },
    is_falsy,
    limits::positive,
    spec::{Activation, Attention, FeedForward, LayerSpec, ModelSpec, Rope},
};

pub const GEMMA3_TEXT: Family = Family {
    model_type: "gemma3_text",
    class: "Gemma3ForCausalLM",
    gguf_architecture: "gemma3",
    upstreamed_module: None,
    // The published `text_config` leaves out even the sizes that equal these.
    defaults: Defaults {
        vocab_size: Some(262_208),
        hidden_size: Some(2304),
        intermediate_size: Some(9216),
        num_hidden_layers: Some(26),
        num_attention_heads: Some(8),
        num_key_value_heads: Some(4),
        head_dim: Some(256),
        max_position_embeddings: 131_072,
        tie_word_embeddings: true,
        rope_theta: 1_000_000.0,
        has_rope_by_layer_type: true,
        ..LLAMA.defaults
    },
    from_config,
    from_gguf,
};

pub const GEMMA3: Wrapper = Wrapper {
    model_type: "gemma3",
    class: "Gemma3ForConditionalGeneration",
    text_family: &GEMMA3_TEXT,
    takes_any_family: false,
    tie_word_embeddings: true,
    caps_logits: false,
    towers: &["vision_tower", "multi_modal_projector"],
    tower_keys: &["mm_tokens_per_image"],
};

const PRE_FEED_FORWARD_NORM: WeightName = ["pre_feedforward_layernorm", "ffn_norm"];
const POST_FEED_FORWARD_NORM: WeightName = ["post_feedforward_layernorm", "post_ffw_norm"];

/// By default, the last of every so many layers has no window.
pub const WINDOW_PATTERN: usize = 6;
/// The default RoPE base of the layers that have a window.
pub const WINDOW_THETA: f32 = 10_000.0;
/// The number of layers by which llama.cpp knows Gemma 3 27B.
const LAYERS_OF_27B: usize = 62;

struct Gemma3Config {
    /// Whether each layer has the window and its RoPE.
    slides: Vec<bool>,
    window: Option<usize>,
    window_rope: Rope,
    /// Attention scores are divided by the root of this.
    query_pre_attn_scalar: f32,
    biases: Biases,
    logits_cap: Option<f32>,
}

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    refuse_bidirectional(json)?;
    refuse_score_cap(json)?;
    let config = &with_activation(config, json)?;
    let pattern = json.or("sliding_window_pattern", WINDOW_PATTERN)?;
    let listed = json.sliding_layers(config.num_hidden_layers)?;
    let window_theta = json.or("rope_local_base_freq", WINDOW_THETA)?;
    let window_rope = json.rope(Some("sliding_attention"), config.heads.head_dim, window_theta)?;
    let gemma = Gemma3Config {
        slides: listed
            .map_or_else(|| config.all_but_every("sliding_window_pattern", pattern), Ok)?,
        window: json.nullable("sliding_window", Some(4096))?,
        window_rope: window_rope.full()?,
        query_pre_attn_scalar: json.or("query_pre_attn_scalar", 256.0)?,
        biases: Biases::of_attention(json.flag("attention_bias")?),
        logits_cap: json.get("final_logit_softcapping")?,
    };
    build(config, &gemma)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    let &DecoderConfig { hidden_size, num_hidden_layers, heads, .. } = config;
    let window = gguf.nonzero("attention.sliding_window")?;
    let slides = gguf.sliding_layers(config, WINDOW_PATTERN)?;
    // The file has no place for this setting, which is not the head's size in one published model.
    let is_27b = num_hidden_layers == LAYERS_OF_27B;
    let scalar = if is_27b { hidden_size / heads.query_heads } else { heads.head_dim };
    let gemma = Gemma3Config {
        slides: if window.is_some() { slides } else { vec![false; num_hidden_layers] },
        window,
        window_rope: window_rope_in_gguf(config, gguf, heads.head_dim)?.full()?,
        query_pre_attn_scalar: scalar as f32,
        biases: Biases::NONE,
        logits_cap: gguf.nonzero("final_logit_softcapping")?,
    };
    build(&DecoderConfig { activation: Activation::TanhGelu, ..config.clone() }, &gemma)
}

fn build(config: &DecoderConfig, gemma: &Gemma3Config) -> Result<ModelSpec> {
    let config = &config.with_zero_centered_norms();
    let scale = positive("query_pre_attn_scalar", gemma.query_pre_attn_scalar)?.sqrt().recip();
    let model = llama::model(config, |layer| {
        let mut attention = Attention { scale, ..llama::attention(config, layer, gemma.biases)? };
        add_qk_norms(config, layer, QK_NORMS, &mut attention);
        if gemma.slides[layer] {
            attention.sliding_window = gemma.window;
            attention.rope = Some(gemma.window_rope.clone());
        }
        Ok(decoder_layer(config, layer, attention, llama::mlp(config, layer, gemma.biases)))
    })?;
    let embedding_scale = (config.hidden_size as f32).sqrt();
    Ok(ModelSpec { embedding_scale, logits_cap: gemma.logits_cap, ..model })
}

/// Describes `Gemma3DecoderLayer`.
pub fn decoder_layer(
    config: &DecoderConfig,
    layer: usize,
    attention: Attention,
    feed_forward: impl Into<FeedForward>,
) -> LayerSpec {
    LayerSpec {
        post_mixer_norm: Some(config.hidden_norm(layer, POST_ATTENTION_NORM)),
        feed_forward_norm: config.hidden_norm(layer, PRE_FEED_FORWARD_NORM),
        post_feed_forward_norm: Some(config.hidden_norm(layer, POST_FEED_FORWARD_NORM)),
        ..llama::decoder_layer(config, layer, attention, feed_forward)
    }
}

pub fn refuse_bidirectional(json: &JsonConfig) -> Result<()> {
    let advice = "a model whose tokens see later ones makes embeddings, and generates no text";
    json.keys.refuse_unless("use_bidirectional_attention", is_falsy, advice)
}

/// Refuses a key that the configs of later generations have kept from Gemma 2.
pub fn refuse_score_cap(json: &JsonConfig) -> Result<()> {
    let advice = "transformers caps attention scores only in Gemma 2";
    json.keys.refuse_unless("attn_logit_softcapping", is_falsy, advice)
}

/// Returns `config` with the activation that Gemma's own key names.
pub fn with_activation<'a>(
    config: &DecoderConfig<'a>,
    json: &JsonConfig,
) -> Result<DecoderConfig<'a>> {
    json.ignore(&["cache_implementation", "hidden_act"]);
    let activation = match json.get::<String>("hidden_activation")?.as_deref() {
        None | Some("gelu_pytorch_tanh" | "gelu_new") => Activation::TanhGelu,
        Some("gelu") => Activation::Gelu,
        Some("silu" | "swish") => Activation::Silu,
        Some(other) => {
            return Err(Error::unsupported(format!(
                "hidden_activation {} is not supported; gelu_pytorch_tanh, gelu and silu are",
                Quoted(other)
            )));
        }
    };
    Ok(DecoderConfig { activation, ..config.clone() })
}

/// Returns the RoPE of the layers that have a window, which a GGUF file never scales.
pub fn window_rope_in_gguf(
    config: &DecoderConfig,
    gguf: &GgufConfig<'_>,
    head_dim: usize,
) -> Result<RopeConfig> {
    Ok(RopeConfig {
        theta: gguf.get("rope.freq_base_swa")?.unwrap_or(WINDOW_THETA),
        head_dim,
        rotary_dim: gguf.get("rope.dimension_count_swa")?.unwrap_or(head_dim),
        scaling: RopeScaling::default(),
        gguf_frequency_divisors: None,
        ..config.rope.clone()
    })
}
