//! An encoder's weights, loaded for the CPU.

use despina_models::{
    Quantization,
    encoder::{EncoderCheckpoint, LayerNormWeights, LookupTable},
};
use despina_tensor::Result;

use crate::{
    threads::ThreadPool,
    weights::{MatrixLoader, PackedMatrix, WeightArena},
};

pub struct PackedEncoder {
    pub arena: WeightArena,
    pub word_embeddings: LookupTable,
    pub position_embeddings: LookupTable,
    pub token_type_embeddings: Option<LookupTable>,
    pub embedding_norm: LayerNormWeights,
    pub layers: Vec<PackedLayer>,
    /// See [`EncoderWeights::distance_biases`](despina_models::encoder::EncoderWeights::distance_biases).
    pub distance_biases: Option<Vec<Vec<f32>>>,
}

/// The weights of [`despina_models::encoder::EncoderLayerWeights`], with the first three fused.
pub struct PackedLayer {
    pub qkv: PackedMatrix,
    pub attention_output: PackedMatrix,
    pub attention_norm: LayerNormWeights,
    pub intermediate: PackedMatrix,
    pub output: PackedMatrix,
    pub output_norm: LayerNormWeights,
}

impl PackedEncoder {
    pub fn load(
        checkpoint: &EncoderCheckpoint,
        quantization: Option<Quantization>,
        threads: &mut ThreadPool,
    ) -> Result<Self> {
        let stored = checkpoint.weights()?;
        let distance_biases = stored.distance_biases(&checkpoint.spec)?;
        let mut loader = MatrixLoader::new(&checkpoint.tensors);
        let mut layers = Vec::new();
        for layer in stored.layers {
            layers.push(PackedLayer {
                qkv: loader
                    .add_concatenated(&[&layer.query, &layer.key, &layer.value], quantization)?,
                attention_output: loader
                    .add_concatenated(&[&layer.attention_output], quantization)?,
                attention_norm: layer.attention_norm,
                intermediate: loader.add_concatenated(&[&layer.intermediate], quantization)?,
                output: loader.add_concatenated(&[&layer.output], quantization)?,
                output_norm: layer.output_norm,
            });
        }
        // The arena comes first, since it reserves memory for the word embeddings too.
        let arena = loader.load(threads, stored.word_embeddings.byte_size())?;
        Ok(Self {
            arena,
            word_embeddings: LookupTable::read(stored.word_embeddings)?,
            position_embeddings: LookupTable::read(stored.position_embeddings)?,
            token_type_embeddings: stored
                .token_type_embeddings
                .map(LookupTable::read)
                .transpose()?,
            embedding_norm: stored.embedding_norm,
            layers,
            distance_biases,
        })
    }
}
