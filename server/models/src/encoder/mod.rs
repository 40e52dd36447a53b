//! Text encoders as data: BERT and its relatives, in which every token of a text sees every other.
//!
//! An [`EncoderSpec`] has the sizes from config.json. An [`EncoderCheckpoint`] adds the folder's
//! tensors, and the names that the encoder's weights have there.

mod checkpoint;
mod dense;
mod families;
mod spec;
mod weights;

pub use self::{
    checkpoint::EncoderCheckpoint,
    dense::DenseWeights,
    families::RelativeBias,
    spec::{EncoderActivation, EncoderSpec},
    weights::{EncoderLayerWeights, EncoderWeights, LayerNormWeights, LookupTable},
};
