//! DeepSeek V3's mixture of experts, which GLM has too. Its router has sigmoid scores, a bias on the
//! choice and groups, and its shared experts are stored as one wide network.

use despina_tensor::{Error, Result};

use super::experts::{self, ExpertsConfig, ROUTER};
use crate::{
    config::{DecoderConfig, GgufConfig, JsonConfig, WeightName},
    families::llama::{self, Biases},
    limits::{MAX_LAYERS, MAX_SIZE, within},
    spec::{FeedForward, RouterScoring, SharedExpert},
};

const SELECTION_BIAS: WeightName = ["mlp.gate.e_score_correction_bias", "exp_probs_b.bias"];
const SHARED_EXPERTS: [WeightName; 3] = [
    ["mlp.shared_experts.gate_proj", "ffn_gate_shexp"],
    ["mlp.shared_experts.up_proj", "ffn_up_shexp"],
    ["mlp.shared_experts.down_proj", "ffn_down_shexp"],
];
/// A module that only a multi-token head has.
const PREDICTION_INPUT: WeightName = ["eh_proj", "nextn.eh_proj"];

/// The defaults of the keys in which the families differ.
pub struct SigmoidDefaults {
    pub n_routed_experts: usize,
    pub num_experts_per_tok: usize,
    pub moe_intermediate_size: usize,
    pub routed_scaling_factor: f32,
    pub n_group: usize,
    pub topk_group: usize,
}

/// The feed-forward parts of all of a model's layers.
pub struct SigmoidExperts {
    routed: ExpertsConfig,
    /// The inner size of all shared experts together, if there are any.
    shared_size: Option<usize>,
    /// Whether each layer has experts, and not one dense network.
    is_sparse: Vec<bool>,
    has_selection_bias: bool,
}

impl SigmoidExperts {
    pub fn from_config(
        config: &DecoderConfig,
        json: &JsonConfig,
        defaults: &SigmoidDefaults,
        is_sparse: Vec<bool>,
    ) -> Result<Self> {
        experts::ignore_training_keys(json);
        // DeepSeek's own code reads these keys, and `transformers` has their values built in.
        json.refuse_other_than("scoring_func", "sigmoid")?;
        json.refuse_other_than("topk_method", "noaux_tc")?;
        json.refuse_other_than("moe_layer_freq", 1)?;
        discard_prediction_layers(config, json)?;

        let sizes = ExpertsConfig::new(
            config,
            json.or("n_routed_experts", defaults.n_routed_experts)?,
            json.or("num_experts_per_tok", defaults.num_experts_per_tok)?,
            json.or("moe_intermediate_size", defaults.moe_intermediate_size)?,
        )?;
        let groups = json.or("n_group", defaults.n_group)?;
        let routed = ExpertsConfig {
            scoring: RouterScoring::Sigmoid,
            normalizes: json.nullable("norm_topk_prob", Some(true))?.unwrap_or(false),
            scale: json.or("routed_scaling_factor", defaults.routed_scaling_factor)?,
            ..sizes.in_groups(groups, json.or("topk_group", defaults.topk_group)?)?
        };
        let shared_size = shared_size(&routed, json.or("n_shared_experts", 1)?)?;
        Ok(Self { routed, shared_size, is_sparse, has_selection_bias: true })
    }

    pub fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<Self> {
        // The tensors say which layers are dense, also where those are not the first.
        gguf.ignore(&["leading_dense_block_count"]);
        let layout = config.layout;
        let has_bias = |layer| layout.has(&layout.name_in(layer, SELECTION_BIAS));
        let has_selection_bias = (0..config.num_hidden_layers).any(has_bias);
        let scoring = match gguf.nonzero::<u32>("expert_gating_func")? {
            Some(1) => RouterScoring::Softmax,
            Some(2) => RouterScoring::Sigmoid,
            // The converter omits the key if config.json does. DeepSeek V2 takes a softmax, and only
            // the later models, which take a sigmoid, have the bias.
            None if has_selection_bias => RouterScoring::Sigmoid,
            None => RouterScoring::Softmax,
            Some(other) => {
                return Err(Error::unsupported(format!(
                    "'expert_gating_func' {other} is not supported; 1 (softmax) and 2 (sigmoid) are"
                )));
            }
        };
        let routed = ExpertsConfig {
            scoring,
            normalizes: gguf.get("expert_weights_norm")?.unwrap_or(false),
            scale: gguf.nonzero("expert_weights_scale")?.unwrap_or(1.0),
            ..ExpertsConfig::from_gguf(config, gguf)?
        };
        let shared_size = shared_size(&routed, gguf.require("expert_shared_count")?)?;
        let is_sparse = experts::sparse_layers_in_gguf(config);
        Ok(Self { routed, shared_size, is_sparse, has_selection_bias })
    }

    pub fn feed_forward(&self, config: &DecoderConfig, layer: usize) -> FeedForward {
        if !self.is_sparse[layer] {
            return llama::mlp(config, layer, Biases::NONE).into();
        }
        let networks = self.routed.networks(config, layer, "mlp.experts");
        let mut mixture = self.routed.mixture(config, layer, ROUTER, networks);
        mixture.router.selection_bias = self
            .has_selection_bias
            .then(|| config.vector(layer, SELECTION_BIAS, self.routed.count));
        mixture.shared = self.shared_size.map(|size| SharedExpert {
            mlp: llama::named_mlp(config, layer, SHARED_EXPERTS, size, false),
            output_norm: None,
            gate: None,
        });
        mixture.into()
    }
}

fn shared_size(routed: &ExpertsConfig, count: usize) -> Result<Option<usize>> {
    if count == 0 {
        return Ok(None);
    }
    let size = count.saturating_mul(routed.intermediate_size);
    within("n_shared_experts times moe_intermediate_size", size, MAX_SIZE).map(Some)
}

/// These models store their multi-token heads as further layers, which not every config counts.
fn discard_prediction_layers(config: &DecoderConfig, json: &JsonConfig) -> Result<()> {
    let stated = json.or("num_nextn_predict_layers", 0)?.max(json.or("num_mtp_layers", 0)?);
    for offset in 0..MAX_LAYERS {
        let layer = config.num_hidden_layers + offset;
        if offset >= stated && !config.layout.has_module(layer, PREDICTION_INPUT) {
            break;
        }
        config.layout.discard_layer(layer);
    }
    Ok(())
}
