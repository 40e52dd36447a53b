//! OpenAI's gpt-oss: attention with sinks, a window in every other layer, and experts with biases
//! and a clamped gate.

use despina_tensor::Result;
use serde_json::json;

use super::{
    blocks::experts::{self, ExpertsConfig},
    family::Family,
    llama::{self, Biases, LLAMA, POST_ATTENTION_NORM},
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig, RopeConfig, WeightName},
    limits::positive,
    spec::{Activation, GatedMlp, LayerSpec, ModelSpec, Projection},
};

pub const GPT_OSS: Family = Family {
    model_type: "gpt_oss",
    class: "GptOssForCausalLM",
    gguf_architecture: "gpt-oss",
    upstreamed_module: None,
    defaults: Defaults {
        num_key_value_heads: Some(8),
        head_dim: Some(64),
        max_position_embeddings: 131_072,
        rms_norm_eps: 1e-5,
        rope_theta: 150_000.0,
        rope_parameters: || {
            json!({
                "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096,
                "truncate": false,
            })
        },
        aliases: &[("num_local_experts", "num_experts")],
        ..LLAMA.defaults
    },
    from_config,
    from_gguf,
};

const SINKS: WeightName = ["self_attn.sinks", "attn_sinks.weight"];
const ROUTER: WeightName = ["mlp.router", "ffn_gate_inp"];

/// The activation's defaults. A GGUF file has no place for other values.
const SWIGLU_ALPHA: f32 = 1.702;
const SWIGLU_LIMIT: f32 = 7.0;

struct GptOssConfig {
    experts: ExpertsConfig,
    activation: Activation,
    biases: Biases,
    windows: Vec<Option<usize>>,
    /// The RoPE base of the layers that have a window.
    window_theta: f32,
}

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    experts::ignore_training_keys(json);
    // The published configs repeat two settings under the names of OpenAI's own code.
    json.ignore(&["experts_per_token", "initial_context_length"]);
    let count = json.or("num_local_experts", 128)?;
    let top_k = json.or("num_experts_per_tok", 4)?;
    let window = json.nullable("sliding_window", Some(128))?;
    let gpt_oss = GptOssConfig {
        experts: ExpertsConfig::new(config, count, top_k, config.intermediate_size)?,
        activation: Activation::ClampedSwiGlu {
            alpha: json.or("swiglu_alpha", SWIGLU_ALPHA)?,
            limit: positive("swiglu_limit", json.or("swiglu_limit", SWIGLU_LIMIT)?)?,
        },
        biases: Biases::of_attention(json.or("attention_bias", true)?),
        windows: json.sliding_windows(config.num_hidden_layers, window, |layer| layer % 2 == 0)?,
        window_theta: config.rope.theta,
    };
    build(config, &gpt_oss)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    let window: usize = gguf.require("attention.sliding_window")?;
    let sliding_layers = gguf.sliding_layers(config, 2)?;
    let gpt_oss = GptOssConfig {
        experts: ExpertsConfig::from_gguf(config, gguf)?,
        activation: Activation::ClampedSwiGlu { alpha: SWIGLU_ALPHA, limit: SWIGLU_LIMIT },
        biases: Biases::NONE,
        windows: sliding_layers.into_iter().map(|slides| slides.then_some(window)).collect(),
        window_theta: gguf.get("rope.freq_base_swa")?.unwrap_or(config.rope.theta),
    };
    build(&gguf.with_yarn_ramp(config)?, &gpt_oss)
}

fn build(config: &DecoderConfig, gpt_oss: &GptOssConfig) -> Result<ModelSpec> {
    let config = &DecoderConfig { activation: gpt_oss.activation, ..config.clone() };
    let window_rope = RopeConfig { theta: gpt_oss.window_theta, ..config.rope.clone() }.full()?;
    let experts = &gpt_oss.experts;
    llama::model(config, |layer| {
        let mut attention = llama::attention(config, layer, gpt_oss.biases)?;
        attention.sinks = Some(config.vector(layer, SINKS, config.heads.query_heads));
        attention.sliding_window = gpt_oss.windows[layer];
        if attention.sliding_window.is_some() {
            attention.rope = Some(window_rope.clone());
        }
        let mut mixture = experts.mixture(config, layer, ROUTER, networks(config, layer, experts));
        mixture.router.proj = config.linear(layer, ROUTER, config.hidden_size, experts.count, true);
        Ok(LayerSpec {
            feed_forward_norm: config.hidden_norm(layer, POST_ATTENTION_NORM),
            ..llama::decoder_layer(config, layer, attention, mixture)
        })
    })
}

/// In a folder, an expert's gate and up outputs take turns. Floats are stored with a row for each
/// input, and MXFP4 with a row for each output.
fn networks(config: &DecoderConfig, layer: usize, experts: &ExpertsConfig) -> Vec<GatedMlp> {
    if config.is_gguf() {
        return experts.networks(config, layer, "mlp.experts");
    }
    let &ExpertsConfig { count, intermediate_size, .. } = experts;
    let matrices = |name, inputs, outputs| -> Vec<Projection> {
        let weight = config.layout.name_in(layer, [name, ""]);
        let bias = Some(format!("{weight}_bias"));
        let stored = config.layout.find(&weight);
        if stored.is_some_and(|stored| !stored.format.is_float()) {
            return Projection::whole(weight, bias, &[count, outputs, inputs])
                .chunks(count)
                .collect();
        }
        let stack = Projection::whole(weight, bias, &[count, inputs, outputs]);
        stack.chunks(count).map(Projection::transposed).collect()
    };
    let gates_and_ups =
        matrices("mlp.experts.gate_up_proj", config.hidden_size, 2 * intermediate_size);
    let downs = matrices("mlp.experts.down_proj", intermediate_size, config.hidden_size);
    let pairs = gates_and_ups.into_iter().map(|pair| pair.split_groups(intermediate_size, [1, 1]));
    experts::assemble(config, pairs, downs.into_iter())
}
