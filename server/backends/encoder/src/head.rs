//! The part of a model after its transformer, which turns hidden states into an embedding or
//! scores.

use despina_cpu::apply_dense;
use despina_models::encoder::DenseWeights;
use despina_text::{ModelIdentity, encoding::normalize};

use crate::{activation::HeadActivation, pooling::Pooling};

/// Pools the hidden states of one input into a vector, and passes that vector through some layers.
pub struct EncoderHead {
    /// The pooling modes, whose results are concatenated in this order.
    pub poolings: Vec<Pooling>,
    pub layers: Vec<HeadLayer>,
}

/// One operation on a pooled vector.
pub enum HeadLayer {
    Dense(DenseWeights),
    Activation(HeadActivation),
    /// Scales the vector to a length (L2 norm) of 1.
    Normalize,
    /// Keeps at most this many dimensions, as `truncate_dim` of sentence-transformers does.
    Truncate(usize),
}

impl EncoderHead {
    /// Returns whether the head reads no state but the first token's, so that the transformer need
    /// not return the others.
    pub fn reads_only_first_token(&self) -> bool {
        self.poolings == [Pooling::Cls]
    }

    /// Returns the number of values in the head's vector, for states of `state_size` values each.
    pub fn dimensions(&self, state_size: usize) -> usize {
        let pooled_size = state_size * self.poolings.len();
        self.layers.iter().fold(pooled_size, |size, layer| match layer {
            HeadLayer::Dense(dense) => dense.outputs(),
            HeadLayer::Truncate(max_dimensions) => size.min(*max_dimensions),
            HeadLayer::Activation(_) | HeadLayer::Normalize => size,
        })
    }

    /// Returns the vector for one input, given the hidden state of each of its tokens.
    pub fn apply(&self, states: &[&[f32]]) -> Vec<f32> {
        let mut vector: Vec<f32> =
            self.poolings.iter().flat_map(|pooling| pooling.apply(states)).collect();
        for layer in &self.layers {
            match layer {
                HeadLayer::Dense(dense) => vector = apply_dense(dense, &vector),
                HeadLayer::Activation(activation) => {
                    for value in &mut vector {
                        *value = activation.apply(*value);
                    }
                }
                HeadLayer::Normalize => normalize(&mut vector),
                HeadLayer::Truncate(max_dimensions) => vector.truncate(*max_dimensions),
            }
        }
        vector
    }

    /// Hashes everything that the head computes into the identity of the transformer under it.
    pub fn extend_identity(&self, transformer: ModelIdentity) -> ModelIdentity {
        let poolings: Vec<u8> = self.poolings.iter().map(|&pooling| pooling as u8).collect();
        self.layers.iter().fold(transformer.with(&poolings), |identity, layer| match layer {
            HeadLayer::Dense(dense) => {
                let values = dense.weights.iter().chain(&dense.biases);
                let bytes: Vec<u8> = values.flat_map(|value| value.to_le_bytes()).collect();
                identity.with(b"dense").with(&bytes)
            }
            HeadLayer::Activation(activation) => {
                identity.with(b"activate").with(&[*activation as u8])
            }
            HeadLayer::Normalize => identity.with(b"normalize"),
            HeadLayer::Truncate(max_dimensions) => {
                identity.with(b"truncate").with(&(*max_dimensions as u64).to_le_bytes())
            }
        })
    }
}
