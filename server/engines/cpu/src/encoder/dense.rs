//! A small linear layer that runs once for each text, after the encoder.

use despina_models::encoder::DenseWeights;

use crate::simd::LANES;

/// Returns the layer's outputs for one input vector.
pub fn apply_dense(layer: &DenseWeights, input: &[f32]) -> Vec<f32> {
    let rows = layer.weights.chunks(input.len());
    rows.zip(&layer.biases).map(|(row, bias)| dot(row, input) + bias).collect()
}

/// Keeps a sum for each lane, so that the compiler can vectorise the loop without reordering it.
fn dot(weights: &[f32], values: &[f32]) -> f32 {
    let mut sums = [0.0; LANES];
    for (weights, values) in weights.chunks(LANES).zip(values.chunks(LANES)) {
        for ((sum, weight), value) in sums.iter_mut().zip(weights).zip(values) {
            *sum += weight * value;
        }
    }
    sums.iter().sum()
}
