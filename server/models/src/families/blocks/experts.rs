//! A mixture of experts: its settings, and the layouts in which files store the experts.

use despina_tensor::{Error, Result};

use crate::{
    config::{DecoderConfig, GgufConfig, JsonConfig, WeightName},
    families::llama::GATE_PROJ,
    limits::{MAX_EXPERTS, MAX_PARTS, MAX_SIZE, within},
    spec::{ExpertGroups, GatedMlp, MixtureOfExperts, Projection, Router, RouterScoring},
};

/// The usual name of the router.
pub const ROUTER: WeightName = ["mlp.gate", "ffn_gate_inp"];

/// The settings that all of a model's layers of experts share.
#[derive(Clone, Copy)]
pub struct ExpertsConfig {
    pub count: usize,
    pub top_k: usize,
    /// The inner size of each expert.
    pub intermediate_size: usize,
    pub scoring: RouterScoring,
    pub normalizes: bool,
    pub scale: f32,
    pub groups: Option<ExpertGroups>,
}

impl ExpertsConfig {
    /// Checks the sizes. The router is Mixtral's, which takes a softmax over the chosen experts.
    pub fn new(
        config: &DecoderConfig,
        count: usize,
        top_k: usize,
        intermediate_size: usize,
    ) -> Result<Self> {
        within("the number of experts in a layer", count, MAX_EXPERTS)?;
        within("the number of experts in all layers", count * config.num_hidden_layers, MAX_PARTS)?;
        Ok(Self {
            count,
            top_k: within("the number of experts for a token (num_experts_per_tok)", top_k, count)?,
            intermediate_size: within("moe_intermediate_size", intermediate_size, MAX_SIZE)?,
            scoring: RouterScoring::Softmax,
            normalizes: true,
            scale: 1.0,
            groups: None,
        })
    }

    pub fn from_gguf(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<Self> {
        let size = gguf.largest("expert_feed_forward_length", config.num_hidden_layers)?;
        let count = gguf.require("expert_count")?;
        let top_k = gguf.require("expert_used_count")?;
        let experts = Self::new(config, count, top_k, size.unwrap_or(config.intermediate_size))?;
        let groups = gguf.nonzero("expert_group_count")?.unwrap_or(1);
        experts.in_groups(groups, gguf.nonzero("expert_group_used_count")?.unwrap_or(1))
    }

    /// Reads the settings in an architecture whose models may also be dense.
    pub fn from_gguf_if_any(config: &DecoderConfig, gguf: &GgufConfig<'_>) -> Result<Option<Self>> {
        let count: Option<usize> = gguf.nonzero("expert_count")?;
        count.map(|_| Self::from_gguf(config, gguf)).transpose()
    }

    /// Limits the router's choice to the best `kept` of `count` groups.
    pub fn in_groups(self, count: usize, kept: usize) -> Result<Self> {
        within("n_group", count, self.count)?;
        within("topk_group", kept, count)?;
        if kept == count {
            return Ok(self);
        }
        let group_size = self.count / count;
        if !self.count.is_multiple_of(count) || group_size < 2 || kept * group_size < self.top_k {
            return Err(Error::invalid(format!(
                "n_group ({count}) must divide the {} experts into groups of at least 2, and \
                 topk_group ({kept}) of those must hold num_experts_per_tok ({})",
                self.count, self.top_k
            )));
        }
        Ok(Self { groups: Some(ExpertGroups { count, kept }), ..self })
    }

    /// Describes a layer's `experts` behind the router that is named `router`.
    pub fn mixture(
        &self,
        config: &DecoderConfig,
        layer: usize,
        router: WeightName,
        experts: Vec<GatedMlp>,
    ) -> MixtureOfExperts {
        let router = Router {
            input_norm: None,
            proj: config.linear(layer, router, config.hidden_size, self.count, false),
            scoring: self.scoring,
            selection_bias: None,
            groups: self.groups,
            top_k: self.top_k,
            normalizes: self.normalizes,
            scale: self.scale,
            expert_scales: None,
        };
        MixtureOfExperts { router, experts, input_norm: None, output_norm: None, shared: None }
    }

    /// Describes a layer's routed experts, in whichever layout the files have them. A folder has
    /// them under `module`.
    pub fn networks(
        &self,
        config: &DecoderConfig,
        layer: usize,
        module: &'static str,
    ) -> Vec<GatedMlp> {
        if config.is_gguf() {
            return self.gguf_networks(config, layer);
        }
        let layout = config.layout;
        let module = layout.name_in(layer, [module, ""]);
        for suffix in ["", ".weight"] {
            let gate_up = format!("{module}.gate_up_proj{suffix}");
            if layout.has(&gate_up) {
                return self.fused_networks(config, gate_up, format!("{module}.down_proj{suffix}"));
            }
        }
        let has_mixtrals_names = layout.has(&format!("{module}.0.w1.weight"));
        let names = if has_mixtrals_names {
            ["w1", "w3", "w2"]
        } else {
            ["gate_proj", "up_proj", "down_proj"]
        };
        self.separate_networks(config, |expert| {
            names.map(|name| format!("{module}.{expert}.{name}"))
        })
    }

    /// Describes experts that are stacked in two tensors. In `gate_up`, each expert has the rows of
    /// its gate and then those of its other input.
    pub fn fused_networks(
        &self,
        config: &DecoderConfig,
        gate_up: String,
        down: String,
    ) -> Vec<GatedMlp> {
        let size = self.intermediate_size;
        let gate_up = Projection::whole(gate_up, None, &[self.count, 2 * size, config.hidden_size]);
        let down = Projection::whole(down, None, &[self.count, config.hidden_size, size]);
        let pairs = gate_up.chunks(self.count).map(|pair| pair.split([size; 2]));
        assemble(config, pairs, down.chunks(self.count))
    }

    fn gguf_networks(&self, config: &DecoderConfig, layer: usize) -> Vec<GatedMlp> {
        let layout = config.layout;
        let name = |part| layout.name_in(layer, ["", part]);
        if layout.has(&name("ffn_gate_up_exps.weight")) {
            let gate_up = name("ffn_gate_up_exps.weight");
            return self.fused_networks(config, gate_up, name("ffn_down_exps.weight"));
        }
        // The first files of Mixtral have a tensor for each expert.
        if layout.has(&name("ffn_gate.0.weight")) {
            let names = ["ffn_gate", "ffn_up", "ffn_down"].map(name);
            let of_expert = |expert| names.each_ref().map(|name| format!("{name}.{expert}"));
            return self.separate_networks(config, of_expert);
        }
        let stack = |part, outputs, inputs| {
            let name = name(part);
            let bias = Some(format!("{name}.bias"));
            Projection::whole(format!("{name}.weight"), bias, &[self.count, outputs, inputs])
        };
        let gates = stack("ffn_gate_exps", self.intermediate_size, config.hidden_size);
        let ups = stack("ffn_up_exps", self.intermediate_size, config.hidden_size);
        let downs = stack("ffn_down_exps", config.hidden_size, self.intermediate_size);
        let pairs = gates.chunks(self.count).zip(ups.chunks(self.count)).map(Into::into);
        assemble(config, pairs, downs.chunks(self.count))
    }

    /// Describes experts that each have three matrices of their own, which `names` returns.
    fn separate_networks(
        &self,
        config: &DecoderConfig,
        names: impl Fn(usize) -> [String; 3],
    ) -> Vec<GatedMlp> {
        let &DecoderConfig { hidden_size, activation, .. } = config;
        let network = |[gate, up, down]: [String; 3]| GatedMlp {
            gate_proj: Projection::new(gate, hidden_size, self.intermediate_size, false),
            up_proj: Projection::new(up, hidden_size, self.intermediate_size, false),
            down_proj: Projection::new(down, self.intermediate_size, hidden_size, false),
            activation,
        };
        (0..self.count).map(names).map(network).collect()
    }
}

/// Makes each expert from its gate and up projections, and from its down projection.
pub fn assemble(
    config: &DecoderConfig,
    gates_and_ups: impl Iterator<Item = [Projection; 2]>,
    downs: impl Iterator<Item = Projection>,
) -> Vec<GatedMlp> {
    let activation = config.activation;
    let network = |([gate_proj, up_proj], down_proj): ([Projection; 2], Projection)| GatedMlp {
        gate_proj,
        up_proj,
        down_proj,
        activation,
    };
    gates_and_ups.zip(downs).map(network).collect()
}

/// Returns whether each layer of a GGUF file has experts, and not one dense network.
pub fn sparse_layers_in_gguf(config: &DecoderConfig) -> Vec<bool> {
    let is_sparse = |layer| !config.layout.has_module(layer, GATE_PROJ);
    (0..config.num_hidden_layers).map(is_sparse).collect()
}

/// Marks as read the keys that say how a router is trained, or how PyTorch runs the experts.
pub fn ignore_training_keys(json: &JsonConfig) {
    json.ignore(&[
        "aux_loss_alpha",
        "ep_size",
        "experts_implementation",
        "output_router_logits",
        "router_aux_loss_coef",
        "router_jitter_noise",
        "seq_aux",
    ]);
}
