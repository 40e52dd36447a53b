//! The feed-forward part of a layer: one gated network, or a mixture of many.

use serde::Serialize;

use super::{Parameter, Projection, RmsNorm};

/// The part of a layer that works on each token alone.
#[derive(Clone, Serialize)]
pub enum FeedForward {
    Dense(Box<GatedMlp>),
    Experts(Box<MixtureOfExperts>),
}

/// A gated feed-forward network: `down_proj(activation(gate_proj(x)) * up_proj(x))`.
#[derive(Clone, Serialize)]
pub struct GatedMlp {
    pub gate_proj: Projection,
    pub up_proj: Projection,
    pub down_proj: Projection,
    pub activation: Activation,
}

/// What is applied to a gate before it multiplies its other input, `up`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Activation {
    Silu,
    Gelu,
    /// GELU's approximation with a tanh.
    TanhGelu,
    /// gpt-oss's `gate * sigmoid(alpha * gate) * (up + 1)`. First the gate is cut off above `limit`,
    /// and `up` is cut off beyond `limit` on both sides.
    ClampedSwiGlu {
        alpha: f32,
        limit: f32,
    },
}

/// A router chooses a few experts for each token. The result is the weighted sum of their outputs,
/// plus the output of the shared expert.
#[derive(Clone, Serialize)]
pub struct MixtureOfExperts {
    pub router: Router,
    /// The routed experts, which all have the same shape and activation.
    pub experts: Vec<GatedMlp>,
    /// The norm on the routed experts' input, if it is not the layer's `feed_forward_norm`.
    pub input_norm: Option<RmsNorm>,
    /// A norm on the weighted sum of the routed experts.
    pub output_norm: Option<RmsNorm>,
    pub shared: Option<SharedExpert>,
}

/// Scores the experts for a token, and chooses and weights the best, in the order of the fields.
#[derive(Clone, Serialize)]
pub struct Router {
    /// The norm on the router's input, if it is not the layer's `feed_forward_norm`.
    pub input_norm: Option<RmsNorm>,
    /// Makes a logit for each expert.
    pub proj: Projection,
    pub scoring: RouterScoring,
    /// A value for each expert, which is added to its score for the choice and not for the weight.
    pub selection_bias: Option<Parameter>,
    pub groups: Option<ExpertGroups>,
    /// The number of experts that a token gets. There are at least so many to choose from.
    pub top_k: usize,
    /// Whether the chosen scores are divided by their sum.
    pub normalizes: bool,
    /// The factor on every weight.
    pub scale: f32,
    /// A further factor for each expert.
    pub expert_scales: Option<Parameter>,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum RouterScoring {
    /// A softmax over all experts. Once normalised, it equals a softmax over the chosen ones.
    Softmax,
    Sigmoid,
}

/// Limits the choice to the best groups of consecutive experts. A group's score is the sum of its
/// two best.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ExpertGroups {
    /// The number of groups, which divides the number of experts.
    pub count: usize,
    pub kept: usize,
}

/// A network that every token goes through, beside its routed experts.
#[derive(Clone, Serialize)]
pub struct SharedExpert {
    pub mlp: GatedMlp,
    pub output_norm: Option<RmsNorm>,
    /// A projection of the router's input to one value, whose sigmoid multiplies the output.
    pub gate: Option<Projection>,
}
