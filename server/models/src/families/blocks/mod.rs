//! The blocks that several families have and Llama lacks, each with its settings and their checks.

pub mod delta_rule;
pub mod experts;
pub mod latent_attention;
pub mod sigmoid_experts;

use crate::spec::{
    Attention, FeedForward, GatedDeltaRule, GatedMlp, LatentAttention, Mixer, MixtureOfExperts,
    ShortConv,
};

/// Lets a family hand any block to `llama::decoder_layer` as it is.
macro_rules! boxed_variants {
    ($($block:ty => $part:ident::$variant:ident,)*) => {$(
        impl From<$block> for $part {
            fn from(block: $block) -> Self {
                Self::$variant(Box::new(block))
            }
        }
    )*};
}

boxed_variants! {
    Attention => Mixer::Attention,
    LatentAttention => Mixer::LatentAttention,
    GatedDeltaRule => Mixer::GatedDeltaRule,
    ShortConv => Mixer::ShortConv,
    GatedMlp => FeedForward::Dense,
    MixtureOfExperts => FeedForward::Experts,
}
