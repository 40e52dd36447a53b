//! Liquid AI's LFM2: most layers have a gated short convolution, and the others have Qwen3's
//! attention.

use despina_tensor::Result;
use serde_json::Value;

use super::{
    family::Family,
    llama::{self, Biases, LLAMA},
    qwen3::add_qk_norms,
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig, WeightName},
    limits::{MAX_SIZE, MAX_TAPS, within},
    spec::{Attention, LayerSpec, Mixer, ModelSpec, ShortConv},
};

pub const LFM2: Family = Family {
    model_type: "lfm2",
    class: "Lfm2ForCausalLM",
    gguf_architecture: "lfm2",
    upstreamed_module: Some("modeling_lfm2"),
    defaults: Defaults {
        intermediate_size: Some(12_288),
        num_key_value_heads: Some(8),
        max_position_embeddings: 128_000,
        rms_norm_eps: 1e-5,
        tie_word_embeddings: true,
        rope_theta: 1_000_000.0,
        aliases: &[("intermediate_size", "block_ff_dim"), ("tie_word_embeddings", "tie_embedding")],
        ..LLAMA.defaults
    },
    from_config,
    from_gguf,
};

const FINAL_NORM: WeightName = ["embedding_norm", "token_embd_norm"];
const OPERATOR_NORM: WeightName = ["operator_norm", "attn_norm"];
const FFN_NORM: WeightName = ["ffn_norm", "ffn_norm"];
const QK_NORMS: [WeightName; 2] =
    [["self_attn.q_layernorm", "attn_q_norm"], ["self_attn.k_layernorm", "attn_k_norm"]];
const ATTENTION_OUT_PROJ: WeightName = ["self_attn.out_proj", "attn_output"];
const CONV: WeightName = ["conv.conv", "shortconv.conv"];
const CONV_IN_PROJ: WeightName = ["conv.in_proj", "shortconv.in_proj"];
const CONV_OUT_PROJ: WeightName = ["conv.out_proj", "shortconv.out_proj"];
const MLP: [WeightName; 3] = [
    ["feed_forward.w1", "ffn_gate"],
    ["feed_forward.w3", "ffn_up"],
    ["feed_forward.w2", "ffn_down"],
];

/// Keys of the published configs that repeat others, or that say how the weights were initialised.
const HARMLESS: [&str; 9] = [
    "block_dim",
    "block_mlp_init_scale",
    "block_norm_eps",
    "block_out_init_scale",
    "block_use_xavier_init",
    "conv_dim",
    "conv_dim_out",
    "conv_use_xavier_init",
    "num_heads",
];

struct Lfm2Config {
    /// Whether each layer has the convolution.
    is_conv: Vec<bool>,
    taps: usize,
    conv_bias: bool,
    sliding_window: Option<usize>,
}

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    json.ignore(&HARMLESS);
    json.refuse_other_than("block_use_swiglu", true)?;
    json.refuse_other_than("use_pos_enc", true)?;
    let is_rope_theta =
        |theta: &Value| theta.as_f64().map(|theta| theta as f32) == Some(config.rope.theta);
    json.keys.refuse_unless("theta", is_rope_theta, "state the RoPE base as 'rope_theta'")?;
    let layers = config.num_hidden_layers;
    let attending: Option<Vec<usize>> = json.get("full_attn_idxs")?;
    let is_conv = |layer| attending.as_ref().is_some_and(|listed| !listed.contains(&layer));
    let listed = json.layer_kinds("layer_types", layers, ["conv", "full_attention"])?;
    let lfm2 = Lfm2Config {
        is_conv: listed.unwrap_or_else(|| (0..layers).map(is_conv).collect()),
        taps: json.or("conv_L_cache", 3)?,
        conv_bias: json.flag("conv_bias")?,
        sliding_window: None,
    };
    let config = DecoderConfig {
        intermediate_size: adjusted_intermediate_size(config.intermediate_size, json)?,
        rms_norm_eps: json.or("norm_eps", LFM2.defaults.rms_norm_eps)?,
        ..config.clone()
    };
    build(&config, &lfm2)
}

/// As in Llama's first code, the MLP may have two thirds of the stated size, rounded up.
fn adjusted_intermediate_size(stated: usize, json: &JsonConfig) -> Result<usize> {
    let multiplier = json.nullable("block_ffn_dim_multiplier", Some(1.0_f64))?;
    let multiple_of = json.or("block_multiple_of", 256)?;
    if !json.or("block_auto_adjust_ff_dim", true)? {
        return Ok(stated);
    }
    let mut size = 2 * stated / 3;
    if let Some(multiplier) = multiplier {
        let multiplied = ((multiplier * size as f64) as usize).min(MAX_SIZE + 1);
        size = multiplied.next_multiple_of(within("block_multiple_of", multiple_of, MAX_SIZE)?);
    }
    within("the adjusted intermediate_size", size, MAX_SIZE)
}

/// A GGUF file marks a layer with the convolution by giving it no KV heads.
fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    let layers = config.num_hidden_layers;
    let kv_heads = gguf.per_layer("attention.head_count_kv", layers)?;
    let is_conv = |layer: usize| kv_heads.as_ref().is_some_and(|counts| counts[layer] == 0);
    let lfm2 = Lfm2Config {
        is_conv: (0..layers).map(is_conv).collect(),
        taps: gguf.require("shortconv.l_cache")?,
        conv_bias: false,
        sliding_window: gguf.nonzero("attention.sliding_window")?,
    };
    build(config, &lfm2)
}

fn build(config: &DecoderConfig, lfm2: &Lfm2Config) -> Result<ModelSpec> {
    within("conv_L_cache", lfm2.taps, MAX_TAPS)?;
    let model = llama::model(config, |layer| {
        let mixer: Mixer = if lfm2.is_conv[layer] {
            short_conv(config, layer, lfm2).into()
        } else {
            Attention { sliding_window: lfm2.sliding_window, ..attention(config, layer)? }.into()
        };
        let mlp = llama::named_mlp(config, layer, MLP, config.intermediate_size, false);
        Ok(LayerSpec {
            mixer_norm: config.hidden_norm(layer, OPERATOR_NORM),
            feed_forward_norm: config.hidden_norm(layer, FFN_NORM),
            ..llama::decoder_layer(config, layer, mixer, mlp)
        })
    })?;
    let final_norm = config.rms_norm(&config.layout.name(FINAL_NORM), config.hidden_size);
    Ok(ModelSpec { final_norm, ..model })
}

fn attention(config: &DecoderConfig, layer: usize) -> Result<Attention> {
    let mut attention = llama::attention(config, layer, Biases::NONE)?;
    add_qk_norms(config, layer, QK_NORMS, &mut attention);
    let inputs = config.heads.query_size();
    attention.o_proj = config.linear(layer, ATTENTION_OUT_PROJ, inputs, config.hidden_size, false);
    Ok(attention)
}

fn short_conv(config: &DecoderConfig, layer: usize, lfm2: &Lfm2Config) -> ShortConv {
    let size = config.hidden_size;
    let in_proj = config.linear(layer, CONV_IN_PROJ, size, 3 * size, lfm2.conv_bias);
    let [b_proj, c_proj, x_proj] = in_proj.split([size; 3]);
    ShortConv {
        b_proj,
        c_proj,
        x_proj,
        conv: config.causal_conv(layer, CONV, size, lfm2.taps, lfm2.conv_bias),
        out_proj: config.linear(layer, CONV_OUT_PROJ, size, size, lfm2.conv_bias),
    }
}
