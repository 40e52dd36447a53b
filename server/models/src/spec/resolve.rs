//! Checks each weight that a layer names against the model's files.

use despina_tensor::Result;

use super::{
    Attention, CausalConv, FeedForward, GatedDeltaRule, GatedMlp, KvProjections, KvSource,
    LatentAttention, LayerSpec, Mixer, MixtureOfExperts, Parameter, PerLayerEmbeddings,
    PerLayerInput, Projection, QueryCompression, RmsNorm, Router, SharedExpert, ShortConv,
};
use crate::files::Tensors;

/// A part of a spec that names weights.
pub(crate) trait Resolve {
    /// Checks that the files hold each weight in its shape, marks it as used, and notes which of the
    /// optional biases they hold.
    fn resolve(&mut self, tensors: &Tensors) -> Result<()>;
}

/// Implements [`Resolve`] for structs, from the list of their fields that name weights.
macro_rules! resolve_fields {
    ($($type:ty { $($field:ident),* })*) => {$(
        impl Resolve for $type {
            fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
                $(self.$field.resolve(tensors)?;)*
                Ok(())
            }
        }
    )*};
}

resolve_fields! {
    LayerSpec {
        mixer, feed_forward, mixer_norm, post_mixer_norm, feed_forward_norm,
        post_feed_forward_norm, per_layer_input, output_scale
    }
    PerLayerEmbeddings { table, projection, norm }
    PerLayerInput { gate, projection, norm }
    Attention { q_proj, kv, o_proj, q_norm, sinks, output_gate }
    KvProjections { k_proj, v_proj, k_norm, v_norm }
    LatentAttention {
        query_compression, q_nope_proj, q_rope_proj, latent_proj, latent_norm, k_rope_proj,
        k_up_projs, v_up_projs, o_proj
    }
    QueryCompression { proj, norm }
    GatedDeltaRule {
        q_proj, k_proj, v_proj, z_proj, b_proj, a_proj, conv, decay_rate, dt_bias, norm, out_proj
    }
    ShortConv { b_proj, c_proj, x_proj, conv, out_proj }
    CausalConv { weight, bias }
    GatedMlp { gate_proj, up_proj, down_proj }
    MixtureOfExperts { router, experts, input_norm, output_norm, shared }
    Router { input_norm, proj, selection_bias, expert_scales }
    SharedExpert { mlp, output_norm, gate }
    RmsNorm { weight }
}

impl Resolve for Mixer {
    fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        match self {
            Self::Attention(attention) => attention.resolve(tensors),
            Self::LatentAttention(attention) => attention.resolve(tensors),
            Self::GatedDeltaRule(rule) => rule.resolve(tensors),
            Self::ShortConv(conv) => conv.resolve(tensors),
        }
    }
}

impl Resolve for KvSource {
    fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        match self {
            Self::Own(projections) => projections.resolve(tensors),
            Self::Layer(_) => Ok(()),
        }
    }
}

impl Resolve for FeedForward {
    fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        match self {
            Self::Dense(mlp) => mlp.resolve(tensors),
            Self::Experts(mixture) => mixture.resolve(tensors),
        }
    }
}

impl Resolve for Projection {
    fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        Projection::resolve(self, tensors)
    }
}

impl Resolve for Parameter {
    fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        self.find(tensors).map(drop)
    }
}

impl<T: Resolve> Resolve for Option<T> {
    fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        self.iter_mut().try_for_each(|part| part.resolve(tensors))
    }
}

impl<T: Resolve> Resolve for Vec<T> {
    fn resolve(&mut self, tensors: &Tensors) -> Result<()> {
        self.iter_mut().try_for_each(|part| part.resolve(tensors))
    }
}
