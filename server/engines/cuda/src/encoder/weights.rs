//! An encoder's weights, and their places on the GPU.

use despina_models::{
    Quantization,
    encoder::{EncoderCheckpoint, LayerNormWeights},
};
use despina_tensor::Result;

use crate::{
    kernels::Norm,
    memory::{Address, Partition},
    weights::WeightPlan,
};

/// Each matrix is named by its number among the loaded ones.
pub struct EncoderPlaces {
    pub word_embeddings: usize,
    pub position_embeddings: usize,
    pub token_type_embeddings: Option<usize>,
    pub embedding_norm: LayerNorm,
    pub layers: Vec<LayerPlaces>,
    /// The biases of one head after another, or null.
    pub distance_biases: Address,
}

/// The weights of [`despina_models::encoder::EncoderLayerWeights`], with the first three fused.
pub struct LayerPlaces {
    pub qkv: usize,
    pub attention_output: usize,
    pub attention_norm: LayerNorm,
    pub intermediate: usize,
    pub output: usize,
    pub output_norm: LayerNorm,
}

#[derive(Clone, Copy)]
pub struct LayerNorm {
    pub norm: Norm,
    pub bias: Address,
}

impl EncoderPlaces {
    /// Adds every weight to a plan. `quantization` applies to the layers' matrices.
    pub fn add<'a>(
        checkpoint: &'a EncoderCheckpoint,
        quantization: Option<Quantization>,
        plan: &mut WeightPlan<'a>,
        partition: &mut Partition,
    ) -> Result<Self> {
        let spec = &checkpoint.spec;
        let stored = checkpoint.weights()?;
        let add_values =
            |plan: &mut WeightPlan<'a>, partition: &mut Partition, values: Vec<f32>| {
                plan.add_constant(partition, values.len(), move || Ok(values.clone()))
            };
        let add_norm = |plan: &mut WeightPlan<'a>,
                        partition: &mut Partition,
                        weights: LayerNormWeights| LayerNorm {
            norm: Norm {
                weight: add_values(plan, partition, weights.weight),
                epsilon: spec.layer_norm_eps,
                size: spec.hidden_size as u32,
            },
            bias: add_values(plan, partition, weights.bias),
        };
        let distance_biases = stored.distance_biases(spec)?;
        let mut layers = Vec::new();
        for layer in stored.layers {
            layers.push(LayerPlaces {
                qkv: plan.add_concatenated(
                    partition,
                    [&layer.query, &layer.key, &layer.value],
                    quantization,
                )?,
                attention_output: plan.add_concatenated(
                    partition,
                    [&layer.attention_output],
                    quantization,
                )?,
                attention_norm: add_norm(plan, partition, layer.attention_norm),
                intermediate: plan.add_stack(
                    partition,
                    [[&layer.intermediate]],
                    true,
                    quantization,
                )?,
                output: plan.add_concatenated(partition, [&layer.output], quantization)?,
                output_norm: add_norm(plan, partition, layer.output_norm),
            });
        }
        let token_types =
            stored.token_type_embeddings.map(|table| plan.add_table(partition, table));
        Ok(Self {
            word_embeddings: plan.add_table(partition, stored.word_embeddings)?,
            position_embeddings: plan.add_table(partition, stored.position_embeddings)?,
            token_type_embeddings: token_types.transpose()?,
            embedding_norm: add_norm(plan, partition, stored.embedding_norm),
            layers,
            distance_biases: distance_biases
                .map_or(Address::NULL, |heads| add_values(plan, partition, heads.concat())),
        })
    }
}
