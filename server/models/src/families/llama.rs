//! Llama 1 to 3, and the many models that copy them. As in `transformers`, the other families are
//! built from the parts in this file.

use despina_tensor::Result;
use serde_json::Value;

use super::{family::Family, mixtral};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig, WeightName},
    spec::{
        Attention, FeedForward, GatedMlp, KvProjections, KvSource, LayerSpec, Mixer, ModelSpec,
        Projection, Rope, RowOrder,
    },
};

pub const LLAMA: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    gguf_architecture: "llama",
    upstreamed_module: None,
    defaults: Defaults {
        vocab_size: None,
        hidden_size: None,
        intermediate_size: None,
        num_hidden_layers: None,
        num_attention_heads: None,
        num_key_value_heads: None,
        head_dim: None,
        max_position_embeddings: 2048,
        rms_norm_eps: 1e-6,
        tie_word_embeddings: false,
        rope_theta: 10_000.0,
        partial_rotary_factor: 1.0,
        rope_parameters: || Value::Null,
        has_rope_by_layer_type: false,
        aliases: &[],
    },
    from_config: |config, json| build(config, Biases::from_config(json)?),
    from_gguf,
};

const EMBED_TOKENS: WeightName = ["embed_tokens", "token_embd"];
const FINAL_NORM: WeightName = ["norm", "output_norm"];
const INPUT_LAYERNORM: WeightName = ["input_layernorm", "attn_norm"];
const POST_ATTENTION_LAYERNORM: WeightName = ["post_attention_layernorm", "ffn_norm"];
/// The name that later architectures have in GGUF for the norm after attention.
pub const POST_ATTENTION_NORM: WeightName = ["post_attention_layernorm", "post_attention_norm"];
pub const Q_PROJ: WeightName = ["self_attn.q_proj", "attn_q"];
pub const K_PROJ: WeightName = ["self_attn.k_proj", "attn_k"];
pub const V_PROJ: WeightName = ["self_attn.v_proj", "attn_v"];
pub const QKV_PROJ: WeightName = ["self_attn.qkv_proj", "attn_qkv"];
pub const O_PROJ: WeightName = ["self_attn.o_proj", "attn_output"];
pub const GATE_PROJ: WeightName = ["mlp.gate_proj", "ffn_gate"];
const UP_PROJ: WeightName = ["mlp.up_proj", "ffn_up"];
pub const DOWN_PROJ: WeightName = ["mlp.down_proj", "ffn_down"];

/// Which of a layer's projections config.json gives a bias.
#[derive(Clone, Copy)]
pub struct Biases {
    pub qkv: bool,
    pub o_proj: bool,
    pub mlp: bool,
}

impl Biases {
    pub const NONE: Self = Self { qkv: false, o_proj: false, mlp: false };

    /// Puts a bias on all four projections of attention, or on none.
    pub fn of_attention(bias: bool) -> Self {
        Self { qkv: bias, o_proj: bias, mlp: false }
    }

    pub fn from_config(json: &JsonConfig) -> Result<Self> {
        Ok(Self { mlp: json.flag("mlp_bias")?, ..Self::of_attention(json.flag("attention_bias")?) })
    }
}

/// GGUF files also give this architecture's name to Mixtral.
fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    match gguf.nonzero::<usize>("expert_count")? {
        Some(_) => (mixtral::MIXTRAL.from_gguf)(config, gguf),
        None => build(config, Biases::NONE),
    }
}

fn build(config: &DecoderConfig, biases: Biases) -> Result<ModelSpec> {
    model(config, |layer| {
        let attention = permuted_in_gguf(config, attention(config, layer, biases)?);
        Ok(decoder_layer(config, layer, attention, mlp(config, layer, biases)))
    })
}

/// Describes `LlamaForCausalLM` around the layers that `build_layer` returns for each number.
pub fn model(
    config: &DecoderConfig,
    build_layer: impl Fn(usize) -> Result<LayerSpec>,
) -> Result<ModelSpec> {
    let &DecoderConfig { vocab_size, hidden_size, layout, .. } = config;
    let table = |name, bias| Projection::new(name, hidden_size, vocab_size, bias);
    Ok(ModelSpec {
        model_type: config.model_type,
        vocab_size,
        hidden_size,
        max_context: config.rope.max_context(),
        embed_tokens: table(layout.name(EMBED_TOKENS), false),
        embedding_scale: 1.0,
        per_layer_embeddings: None,
        layers: (0..config.num_hidden_layers).map(build_layer).collect::<Result<_>>()?,
        final_norm: config.rms_norm(&layout.name(FINAL_NORM), hidden_size),
        lm_head: table(layout.head_name().to_owned(), config.is_gguf()),
        logits_scale: 1.0,
        logits_cap: None,
        tie_word_embeddings: config.tie_word_embeddings,
        unknown_keys: Vec::new(),
    })
}

/// Describes `LlamaDecoderLayer`.
pub fn decoder_layer(
    config: &DecoderConfig,
    layer: usize,
    mixer: impl Into<Mixer>,
    feed_forward: impl Into<FeedForward>,
) -> LayerSpec {
    LayerSpec {
        mixer_norm: config.hidden_norm(layer, INPUT_LAYERNORM),
        mixer: mixer.into(),
        post_mixer_norm: None,
        feed_forward_norm: config.hidden_norm(layer, POST_ATTENTION_LAYERNORM),
        feed_forward: feed_forward.into(),
        post_feed_forward_norm: None,
        residual_scale: 1.0,
        per_layer_input: None,
        output_scale: None,
    }
}

/// Describes `LlamaAttention`.
pub fn attention(config: &DecoderConfig, layer: usize, biases: Biases) -> Result<Attention> {
    let qkv = qkv_projections(config, layer, config.heads.query_size(), biases);
    Ok(attention_from(config, layer, qkv, biases, config.rope.full()?))
}

/// Describes the projections of the queries, the keys and the values. llama.cpp's converter can be
/// asked to store them as one matrix.
pub fn qkv_projections(
    config: &DecoderConfig,
    layer: usize,
    query_size: usize,
    biases: Biases,
) -> [Projection; 3] {
    let linear = |name, size| config.linear(layer, name, config.hidden_size, size, biases.qkv);
    let kv_size = config.heads.kv_size();
    if config.is_gguf() && config.layout.has_module(layer, QKV_PROJ) {
        return linear(QKV_PROJ, query_size + 2 * kv_size).split([query_size, kv_size, kv_size]);
    }
    [linear(Q_PROJ, query_size), linear(K_PROJ, kv_size), linear(V_PROJ, kv_size)]
}

/// Describes `LlamaAttention` with a family's own projections and RoPE.
pub fn attention_from(
    config: &DecoderConfig,
    layer: usize,
    [q_proj, k_proj, v_proj]: [Projection; 3],
    biases: Biases,
    rope: Rope,
) -> Attention {
    let &DecoderConfig { hidden_size, heads, .. } = config;
    Attention {
        heads,
        q_proj,
        q_norm: None,
        kv: KvSource::Own(Box::new(KvProjections { k_proj, v_proj, k_norm: None, v_norm: None })),
        rope: Some(rope),
        scale: heads.default_scale(),
        position_scale: None,
        score_cap: None,
        sliding_window: None,
        sinks: None,
        output_gate: None,
        o_proj: config.linear(layer, O_PROJ, heads.query_size(), hidden_size, biases.o_proj),
    }
}

/// Describes `LlamaMLP`.
pub fn mlp(config: &DecoderConfig, layer: usize, biases: Biases) -> GatedMlp {
    let names = [GATE_PROJ, UP_PROJ, DOWN_PROJ];
    named_mlp(config, layer, names, config.intermediate_size, biases.mlp)
}

/// Describes `LlamaMLP` with another inner size, or with other names for its three projections.
pub fn named_mlp(
    config: &DecoderConfig,
    layer: usize,
    [gate, up, down]: [WeightName; 3],
    size: usize,
    bias: bool,
) -> GatedMlp {
    let &DecoderConfig { hidden_size, activation, .. } = config;
    GatedMlp {
        gate_proj: config.linear(layer, gate, hidden_size, size, bias),
        up_proj: config.linear(layer, up, hidden_size, size, bias),
        down_proj: config.linear(layer, down, size, hidden_size, bias),
        activation,
    }
}

/// States that a GGUF file has the rows of the query and key matrices permuted. llama.cpp's
/// converter does that for each class that it derives from its `LlamaModel`.
pub fn permuted_in_gguf(config: &DecoderConfig, mut attention: Attention) -> Attention {
    if let (true, KvSource::Own(kv)) = (config.is_gguf(), &mut attention.kv) {
        let row_order = RowOrder::InterleavedHalves { head_dim: attention.heads.head_dim };
        attention.q_proj.row_order = row_order;
        kv.k_proj.row_order = row_order;
    }
    attention
}
