//! Llama 1 to 3, and the many models that copy them. As in `transformers`, the other families are
//! built from the parts in this file.

use despina_tensor::Result;

use super::family::Family;
use crate::{
    config::{DecoderConfig, Defaults, JsonConfig, WeightName},
    spec::{Attention, FeedForward, GatedMlp, LayerSpec, Mixer, ModelSpec, RowOrder},
};

pub const LLAMA: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    gguf_architecture: "llama",
    upstreamed_module: None,
    defaults: Defaults {
        max_position_embeddings: 2048,
        num_key_value_heads: None,
        head_dim: None,
        rms_norm_eps: 1e-6,
        rope_theta: 10_000.0,
        tie_word_embeddings: false,
    },
    from_config: |config, json| build(config, Biases::from_config(json)?),
    from_gguf: |config, _| build(config, Biases::NONE),
};

const EMBED_TOKENS: WeightName = ["model.embed_tokens", "token_embd"];
const FINAL_NORM: WeightName = ["model.norm", "output_norm"];
const LM_HEAD: WeightName = ["lm_head", "output"];
const INPUT_LAYERNORM: WeightName = ["input_layernorm", "attn_norm"];
const POST_ATTENTION_LAYERNORM: WeightName = ["post_attention_layernorm", "ffn_norm"];
const Q_PROJ: WeightName = ["self_attn.q_proj", "attn_q"];
const K_PROJ: WeightName = ["self_attn.k_proj", "attn_k"];
const V_PROJ: WeightName = ["self_attn.v_proj", "attn_v"];
pub const O_PROJ: WeightName = ["self_attn.o_proj", "attn_output"];
const GATE_PROJ: WeightName = ["mlp.gate_proj", "ffn_gate"];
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

    pub fn from_config(json: &JsonConfig) -> Result<Self> {
        let attention_bias = json.flag("attention_bias")?;
        Ok(Self { qkv: attention_bias, o_proj: attention_bias, mlp: json.flag("mlp_bias")? })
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
    let &DecoderConfig { vocab_size, hidden_size, .. } = config;
    let table = |name| config.linear(config.weight(name), hidden_size, vocab_size, false);
    Ok(ModelSpec {
        model_type: config.model_type,
        vocab_size,
        hidden_size,
        max_context: config.rope.max_context(),
        embed_tokens: table(EMBED_TOKENS),
        embedding_scale: 1.0,
        layers: (0..config.num_hidden_layers).map(build_layer).collect::<Result<_>>()?,
        final_norm: config.rms_norm(config.weight(FINAL_NORM), hidden_size),
        lm_head: table(LM_HEAD),
        logits_scale: 1.0,
        tie_word_embeddings: config.tie_word_embeddings,
        unknown_keys: Vec::new(),
    })
}

/// Describes `LlamaDecoderLayer`.
pub fn decoder_layer(
    config: &DecoderConfig,
    layer: usize,
    attention: Attention,
    mlp: GatedMlp,
) -> LayerSpec {
    let norm = |name| config.rms_norm(config.layer_weight(layer, name), config.hidden_size);
    LayerSpec {
        mixer_norm: norm(INPUT_LAYERNORM),
        mixer: Mixer::Attention(attention),
        feed_forward_norm: norm(POST_ATTENTION_LAYERNORM),
        feed_forward: FeedForward::Dense(mlp),
        residual_scale: 1.0,
    }
}

/// Describes `LlamaAttention`.
pub fn attention(config: &DecoderConfig, layer: usize, biases: Biases) -> Result<Attention> {
    let &DecoderConfig { hidden_size, heads, .. } = config;
    let name = |weight| config.layer_weight(layer, weight);
    Ok(Attention {
        heads,
        q_proj: config.linear(name(Q_PROJ), hidden_size, heads.query_size(), biases.qkv),
        k_proj: config.linear(name(K_PROJ), hidden_size, heads.kv_size(), biases.qkv),
        v_proj: config.linear(name(V_PROJ), hidden_size, heads.kv_size(), biases.qkv),
        o_proj: config.linear(name(O_PROJ), heads.query_size(), hidden_size, biases.o_proj),
        q_norm: None,
        k_norm: None,
        rope: Some(config.rope.full()?),
        scale: heads.default_scale(),
        sliding_window: None,
    })
}

/// Describes `LlamaMLP`.
pub fn mlp(config: &DecoderConfig, layer: usize, biases: Biases) -> GatedMlp {
    let &DecoderConfig { hidden_size, intermediate_size, .. } = config;
    let name = |weight| config.layer_weight(layer, weight);
    GatedMlp {
        gate_proj: config.linear(name(GATE_PROJ), hidden_size, intermediate_size, biases.mlp),
        up_proj: config.linear(name(UP_PROJ), hidden_size, intermediate_size, biases.mlp),
        down_proj: config.linear(name(DOWN_PROJ), intermediate_size, hidden_size, biases.mlp),
    }
}

/// States that a GGUF file has the rows of the query and key matrices permuted. llama.cpp's
/// converter does that for each class that it derives from its `LlamaModel`.
pub fn permuted_in_gguf(config: &DecoderConfig, mut attention: Attention) -> Attention {
    if config.is_gguf() {
        let row_order = RowOrder::InterleavedHalves { head_dim: attention.heads.head_dim };
        attention.q_proj.row_order = row_order;
        attention.k_proj.row_order = row_order;
    }
    attention
}
