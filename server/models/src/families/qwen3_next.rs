//! Qwen3-Next: most layers have a gated delta rule, and the others have attention with an output
//! gate. Beside the routed experts there is a shared one, with a gate of its own.

use despina_tensor::Result;

use super::{
    blocks::{
        delta_rule::DeltaRuleConfig,
        experts::{ExpertsConfig, ROUTER},
    },
    family::Family,
    llama::{self, Biases, POST_ATTENTION_NORM},
    qwen2::QWEN2,
    qwen3::{QK_NORMS, add_qk_norms},
    qwen3_moe::{self, ExpertDefaults},
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig, WeightName},
    limits::{MAX_SIZE, within},
    spec::{
        Attention, FeedForward, LayerSpec, Mixer, MixtureOfExperts, ModelSpec, Projection,
        SharedExpert, ValueHeadOrder,
    },
};

pub const QWEN3_NEXT: Family = Family {
    model_type: "qwen3_next",
    class: "Qwen3NextForCausalLM",
    gguf_architecture: "qwen3next",
    upstreamed_module: None,
    defaults: Defaults {
        intermediate_size: Some(5632),
        num_key_value_heads: Some(2),
        head_dim: Some(256),
        partial_rotary_factor: 0.25,
        ..QWEN2.defaults
    },
    from_config: |config, json| {
        from_config(config, json, qwen3_moe::layer_experts(config, json, &EXPERT_DEFAULTS)?)
    },
    from_gguf: |config, gguf| from_gguf(config, gguf, ValueHeadOrder::Grouped),
};

pub const EXPERT_DEFAULTS: ExpertDefaults = ExpertDefaults {
    num_experts: 512,
    num_experts_per_tok: 10,
    moe_intermediate_size: 512,
    norm_topk_prob: true,
};

const SHARED_EXPERT: [WeightName; 3] = [
    ["mlp.shared_expert.gate_proj", "ffn_gate_shexp"],
    ["mlp.shared_expert.up_proj", "ffn_up_shexp"],
    ["mlp.shared_expert.down_proj", "ffn_down_shexp"],
];
const SHARED_EXPERT_GATE: WeightName =
    ["mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"];

/// The key that says how often a layer has attention. It is the same in both kinds of file.
const INTERVAL: &str = "full_attention_interval";

struct HybridConfig {
    delta_rule: DeltaRuleConfig,
    /// Whether each layer has the delta rule.
    is_linear: Vec<bool>,
    biases: Biases,
    /// The experts of each layer, or `None` for a dense one.
    experts: Vec<Option<ExpertsConfig>>,
    shared_expert_size: usize,
}

/// Reads the keys that Qwen3.5 has too.
pub fn from_config(
    config: &DecoderConfig,
    json: &JsonConfig,
    experts: Vec<Option<ExpertsConfig>>,
) -> Result<ModelSpec> {
    json.refuse_other_than("attn_output_gate", true)?;
    json.keys.refuse_unless(
        "output_gate_type",
        |gate| gate == "silu" || gate == "swish",
        "the delta rule's output gate must be silu",
    )?;
    // The multi-token head only drafts tokens, and the state is always kept in 32 bits.
    json.keys.ignore(|key| key.starts_with("mtp_") || key == "mamba_ssm_dtype");
    config.layout.discard("mtp");
    config.layout.discard("model.mtp");

    let interval = json.or(INTERVAL, 4)?;
    let kinds = ["linear_attention", "full_attention"];
    let listed = json.layer_kinds("layer_types", config.num_hidden_layers, kinds)?;
    let hybrid = HybridConfig {
        delta_rule: DeltaRuleConfig::from_config(json)?,
        is_linear: listed.map_or_else(|| config.all_but_every(INTERVAL, interval), Ok)?,
        biases: Biases::of_attention(json.flag("attention_bias")?),
        experts,
        shared_expert_size: json.or("shared_expert_intermediate_size", 512)?,
    };
    build(config, &hybrid)
}

pub fn from_gguf(
    config: &DecoderConfig,
    gguf: &GgufConfig<'_>,
    order: ValueHeadOrder,
) -> Result<ModelSpec> {
    let interval = gguf.get(INTERVAL)?.unwrap_or(4);
    let listed = gguf.layer_flags("attention.recurrent_layers", config.num_hidden_layers)?;
    let shared_expert_size = gguf.nonzero("expert_shared_feed_forward_length")?;
    let hybrid = HybridConfig {
        delta_rule: DeltaRuleConfig::from_gguf(gguf, order)?,
        is_linear: listed.map_or_else(|| config.all_but_every(INTERVAL, interval), Ok)?,
        biases: Biases::NONE,
        experts: qwen3_moe::layer_experts_in_gguf(config, gguf)?,
        shared_expert_size: shared_expert_size.unwrap_or(config.intermediate_size),
    };
    build(config, &hybrid)
}

fn build(config: &DecoderConfig, hybrid: &HybridConfig) -> Result<ModelSpec> {
    let config = &config.with_zero_centered_norms();
    llama::model(config, |layer| {
        let mixer: Mixer = if hybrid.is_linear[layer] {
            hybrid.delta_rule.rule(config, layer).into()
        } else {
            gated_attention(config, layer, hybrid.biases)?.into()
        };
        let feed_forward: FeedForward = match &hybrid.experts[layer] {
            Some(experts) => mixture(config, layer, experts, hybrid.shared_expert_size)?.into(),
            None => llama::mlp(config, layer, hybrid.biases).into(),
        };
        Ok(LayerSpec {
            feed_forward_norm: config.hidden_norm(layer, POST_ATTENTION_NORM),
            ..llama::decoder_layer(config, layer, mixer, feed_forward)
        })
    })
}

/// In the stored `q_proj`, each head's query is followed by its gate.
fn gated_attention(config: &DecoderConfig, layer: usize, biases: Biases) -> Result<Attention> {
    let heads = config.heads;
    let [fused, k_proj, v_proj] =
        llama::qkv_projections(config, layer, 2 * heads.query_size(), biases);
    let [q_proj, gate] = fused.split_groups(heads.query_heads, [heads.head_dim; 2]);
    let rope = config.rope.partial()?;
    let mut attention =
        llama::attention_from(config, layer, [q_proj, k_proj, v_proj], biases, rope);
    add_qk_norms(config, layer, QK_NORMS, &mut attention);
    Ok(Attention { output_gate: Some(gate), ..attention })
}

fn mixture(
    config: &DecoderConfig,
    layer: usize,
    experts: &ExpertsConfig,
    shared_size: usize,
) -> Result<MixtureOfExperts> {
    within("shared_expert_intermediate_size", shared_size, MAX_SIZE)?;
    let gate = config.layout.name_in(layer, SHARED_EXPERT_GATE);
    // llama.cpp's tools store this one row as a vector.
    let is_vector = config.layout.find(&gate).is_some_and(|stored| stored.dims.len() == 1);
    let shape = if is_vector { vec![config.hidden_size] } else { vec![1, config.hidden_size] };
    let shared = SharedExpert {
        mlp: llama::named_mlp(config, layer, SHARED_EXPERT, shared_size, false),
        output_norm: None,
        gate: Some(Projection::whole(gate, None, &shape)),
    };
    let networks = experts.networks(config, layer, "mlp.experts");
    Ok(MixtureOfExperts {
        shared: Some(shared),
        ..experts.mixture(config, layer, ROUTER, networks)
    })
}
