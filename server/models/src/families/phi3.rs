//! Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, one sliding window for all layers, and a
//! RoPE that may cover only a part of each head and may be LongRoPE.

use despina_tensor::{Error, Quoted, Result};

use super::{
    family::Family,
    llama::{self, Biases, DOWN_PROJ, LLAMA, QKV_PROJ},
};
use crate::{
    config::{DecoderConfig, Defaults, GgufConfig, JsonConfig, RopeConfig, WeightName},
    spec::{Attention, GatedMlp, ModelSpec, Rope},
};

pub const PHI3: Family = Family {
    model_type: "phi3",
    class: "Phi3ForCausalLM",
    gguf_architecture: "phi3",
    upstreamed_module: Some("modeling_phi3"),
    defaults: Defaults { max_position_embeddings: 4096, rms_norm_eps: 1e-5, ..LLAMA.defaults },
    from_config,
    from_gguf,
};

const GATE_UP_PROJ: WeightName = ["mlp.gate_up_proj", "ffn_up"];

fn from_config(config: &DecoderConfig, json: &JsonConfig) -> Result<ModelSpec> {
    json.keys.ignore(|key| key.ends_with("_pdrop"));
    let rope = match config.rope.scaling.rope_type.as_deref() {
        None | Some("default") => config.rope.partial()?,
        // Early checkpoints have the other two names for LongRoPE.
        Some("longrope" | "su" | "yarn") => longrope(&config.rope, json)?,
        Some(other) => {
            let problem = format!("RoPE scaling {} is not supported; longrope is", Quoted(other));
            return Err(Error::unsupported(problem));
        }
    };
    build(config, &rope, json.get("sliding_window")?)
}

fn longrope(rope: &RopeConfig, json: &JsonConfig) -> Result<Rope> {
    let parameters = &json.rope_parameters;
    let short_factor: Vec<f32> = parameters.require("short_factor")?;
    let long_factor: Vec<f32> = parameters.require("long_factor")?;
    let original: usize = json.get("original_max_position_embeddings")?.unwrap_or(4096);
    let stretch = rope.max_position_embeddings as f32 / original as f32;
    let factor = rope.scaling.factor.unwrap_or(stretch).max(1.0);
    let derived_factor = (1.0 + factor.ln() / (original as f32).ln()).sqrt();
    let attention_factor = parameters.get("attention_factor")?.unwrap_or(derived_factor);
    rope.longrope(&short_factor, &long_factor, original, attention_factor)
}

fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<ModelSpec> {
    let stated = &config.rope;
    let short_factor = gguf.vector("rope_factors_short.weight", stated.rotary_dim / 2)?;
    let long_factor = gguf.vector("rope_factors_long.weight", stated.rotary_dim / 2)?;
    let rope = match (short_factor, long_factor) {
        (None, None) => stated.partial()?,
        (short, long) => stated.longrope(
            &short.unwrap_or_default(),
            &long.unwrap_or_default(),
            stated.scaling.original_context.unwrap_or(stated.max_position_embeddings),
            stated.gguf_attention_factor,
        )?,
    };
    // llama.cpp's converter writes the window, though llama.cpp itself does not apply it.
    build(config, &rope, gguf.nonzero("attention.sliding_window")?)
}

fn build(config: &DecoderConfig, rope: &Rope, sliding_window: Option<usize>) -> Result<ModelSpec> {
    let &DecoderConfig { hidden_size, intermediate_size, heads, .. } = config;
    llama::model(config, |layer| {
        let linear = |name, inputs, outputs| config.linear(layer, name, inputs, outputs, false);
        let qkv_sizes = [heads.query_size(), heads.kv_size(), heads.kv_size()];
        let qkv = linear(QKV_PROJ, hidden_size, qkv_sizes.iter().sum()).split(qkv_sizes);
        let attention = llama::attention_from(config, layer, qkv, Biases::NONE, rope.clone());
        let attention = Attention { sliding_window, ..attention };
        let gate_up_proj = linear(GATE_UP_PROJ, hidden_size, 2 * intermediate_size);
        let [gate_proj, up_proj] = gate_up_proj.split([intermediate_size; 2]);
        let down_proj = linear(DOWN_PROJ, intermediate_size, hidden_size);
        let mlp = GatedMlp { gate_proj, up_proj, down_proj, activation: config.activation };
        Ok(llama::decoder_layer(config, layer, attention, mlp))
    })
}
