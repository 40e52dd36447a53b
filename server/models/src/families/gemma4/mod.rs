//! Gemma 4: Gemma 3's layers, where those without a window have larger heads. A model may also have
//! embeddings for each layer, last layers that share earlier keys and values, one projection for
//! both keys and values, and experts beside the dense network.

mod settings;

use despina_tensor::{Error, Result};
use serde_json::json;

use self::settings::{Gemma4Config, LayerConfig, PerLayerSizes};
use super::{
    blocks::experts::ExpertsConfig,
    family::Family,
    gemma3::{self, GEMMA3, GEMMA3_TEXT},
    llama::{self, Biases, K_PROJ, V_PROJ},
    qwen3::{QK_NORMS, add_qk_norms},
    wrapper::Wrapper,
};
use crate::{
    config::{DecoderConfig, Defaults, WeightName},
    limits::{MAX_SIZE, within},
    spec::{
        Attention, FeedForward, KvSource, LayerSpec, MixtureOfExperts, ModelSpec,
        PerLayerEmbeddings, PerLayerInput, Projection, RmsNorm, SharedExpert, Transform,
    },
};

pub const GEMMA4_TEXT: Family = Family {
    model_type: "gemma4_text",
    class: "Gemma4ForCausalLM",
    gguf_architecture: "gemma4",
    upstreamed_module: None,
    defaults: Defaults {
        vocab_size: Some(262_144),
        num_hidden_layers: Some(30),
        rope_parameters: || {
            json!({
                "sliding_attention": {"rope_theta": 1e4},
                "full_attention": {
                    "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
                },
            })
        },
        ..GEMMA3_TEXT.defaults
    },
    from_config: |config, json| build(config, &Gemma4Config::from_config(config, json)?),
    from_gguf: |config, gguf| build(config, &Gemma4Config::from_gguf(config, gguf)?),
};

pub const GEMMA4: Wrapper = Wrapper {
    model_type: "gemma4",
    class: "Gemma4ForConditionalGeneration",
    text_family: &GEMMA4_TEXT,
    caps_logits: true,
    towers: &["vision_tower", "audio_tower", "embed_vision", "embed_audio"],
    tower_keys: &["vision_soft_tokens_per_image"],
    ..GEMMA3
};

const PER_LAYER_TABLE: WeightName = ["embed_tokens_per_layer", "per_layer_token_embd"];
const PER_LAYER_PROJECTION: WeightName = ["per_layer_model_projection", "per_layer_model_proj"];
const PER_LAYER_NORM: WeightName = ["per_layer_projection_norm", "per_layer_proj_norm"];
const INPUT_GATE: WeightName = ["per_layer_input_gate", "inp_gate"];
const INPUT_PROJECTION: WeightName = ["per_layer_projection", "proj"];
const INPUT_NORM: WeightName = ["post_per_layer_input_norm", "post_norm"];
const LAYER_SCALAR: WeightName = ["layer_scalar", "layer_output_scale.weight"];
const ROUTER: WeightName = ["router.proj", "ffn_gate_inp"];
const ROUTER_SCALE: WeightName = ["router.scale", "ffn_gate_inp.scale"];
const EXPERT_SCALES: WeightName = ["router.per_expert_scale", "ffn_down_exps.scale"];
const PRE_EXPERTS_NORM: WeightName = ["pre_feedforward_layernorm_2", "pre_ffw_norm_2"];
const POST_EXPERTS_NORM: WeightName = ["post_feedforward_layernorm_2", "post_ffw_norm_2"];
const POST_DENSE_NORM: WeightName = ["post_feedforward_layernorm_1", "post_ffw_norm_1"];

fn build(config: &DecoderConfig, gemma: &Gemma4Config) -> Result<ModelSpec> {
    let per_layer_embeddings =
        gemma.per_layer.map(|sizes| per_layer_embeddings(config, sizes)).transpose()?;
    let model = llama::model(config, |layer| {
        let LayerConfig { config, experts, .. } = &gemma.layers[layer];
        let feed_forward: FeedForward = match experts {
            Some(experts) => mixture(config, layer, experts).into(),
            None => llama::mlp(config, layer, Biases::NONE).into(),
        };
        let scalar = config.vector(layer, LAYER_SCALAR, 1);
        Ok(LayerSpec {
            per_layer_input: gemma
                .per_layer
                .map(|sizes| per_layer_input(config, layer, sizes.size)),
            output_scale: config.layout.has(&scalar.name).then_some(scalar),
            ..gemma3::decoder_layer(config, layer, attention(gemma, layer)?, feed_forward)
        })
    })?;
    Ok(ModelSpec {
        embedding_scale: (config.hidden_size as f32).sqrt(),
        per_layer_embeddings,
        logits_cap: gemma.logits_cap,
        ..model
    })
}

fn attention(gemma: &Gemma4Config, layer: usize) -> Result<Attention> {
    let &LayerConfig { ref config, window, keys_are_values, .. } = &gemma.layers[layer];
    let mut attention = llama::attention(config, layer, gemma.biases)?;
    add_qk_norms(config, layer, QK_NORMS, &mut attention);
    if layer >= gemma.first_sharing_layer {
        attention.kv = KvSource::Layer(kv_source(gemma, layer)?);
        // The published checkpoints hold these weights all the same.
        for unused in [K_PROJ, V_PROJ, QK_NORMS[1]] {
            config.layout.discard(&config.layout.name_in(layer, unused));
        }
    }
    if let KvSource::Own(kv) = &mut attention.kv {
        let size = config.heads.head_dim;
        kv.v_norm = Some(RmsNorm { weight: None, size, epsilon: config.rms_norm_eps });
        if keys_are_values {
            kv.v_proj = kv.k_proj.clone();
        }
    }
    Ok(Attention { scale: 1.0, sliding_window: window, ..attention })
}

/// Returns the last layer of the same type as `layer` that has keys and values of its own.
fn kv_source(gemma: &Gemma4Config, layer: usize) -> Result<usize> {
    let reader = &gemma.layers[layer];
    let owners = &gemma.layers[..gemma.first_sharing_layer];
    let source = owners.iter().rposition(|owner| owner.window == reader.window);
    source.filter(|&source| owners[source].config.heads == reader.config.heads).ok_or_else(|| {
        Error::invalid(format!(
            "num_kv_shared_layers makes layer {layer} share its keys and values, but no layer \
             before the sharing ones has its type and its heads"
        ))
    })
}

/// The layer's dense network serves as the shared expert.
fn mixture(config: &DecoderConfig, layer: usize, experts: &ExpertsConfig) -> MixtureOfExperts {
    let size = config.hidden_size;
    let norm = |name| Some(config.hidden_norm(layer, name));
    let mut mixture =
        experts.mixture(config, layer, ROUTER, experts.networks(config, layer, "experts"));
    let factor = Transform::Times((size as f32).sqrt().recip());
    let weight = Some(config.vector(layer, ROUTER_SCALE, size).transformed(factor));
    mixture.router.input_norm = Some(RmsNorm { weight, size, epsilon: config.rms_norm_eps });
    mixture.router.expert_scales = Some(config.vector(layer, EXPERT_SCALES, experts.count));
    let mlp = llama::mlp(config, layer, Biases::NONE);
    MixtureOfExperts {
        input_norm: norm(PRE_EXPERTS_NORM),
        output_norm: norm(POST_EXPERTS_NORM),
        shared: Some(SharedExpert { mlp, output_norm: norm(POST_DENSE_NORM), gate: None }),
        ..mixture
    }
}

fn per_layer_embeddings(
    config: &DecoderConfig,
    sizes: PerLayerSizes,
) -> Result<PerLayerEmbeddings> {
    let &DecoderConfig { vocab_size, hidden_size, num_hidden_layers, layout, .. } = config;
    let PerLayerSizes { size, rows } = sizes;
    within("hidden_size_per_layer_input", size, MAX_SIZE / num_hidden_layers)?;
    if !(vocab_size..=MAX_SIZE).contains(&rows) {
        return Err(Error::invalid(format!(
            "vocab_size_per_layer_input is {rows}, but must be from vocab_size ({vocab_size}) to \
             {MAX_SIZE}"
        )));
    }
    let width = size * num_hidden_layers;
    Ok(PerLayerEmbeddings {
        table: Projection::new(layout.name(PER_LAYER_TABLE), width, rows, false),
        table_scale: (size as f32).sqrt(),
        projection: Projection::new(layout.name(PER_LAYER_PROJECTION), hidden_size, width, false),
        projection_scale: (hidden_size as f32).sqrt().recip(),
        norm: config.rms_norm(&layout.name(PER_LAYER_NORM), size),
    })
}

fn per_layer_input(config: &DecoderConfig, layer: usize, size: usize) -> PerLayerInput {
    PerLayerInput {
        gate: config.linear(layer, INPUT_GATE, config.hidden_size, size, false),
        activation: config.activation,
        projection: config.linear(layer, INPUT_PROJECTION, size, config.hidden_size, false),
        norm: config.hidden_norm(layer, INPUT_NORM),
    }
}
