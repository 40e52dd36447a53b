//! Compares embeddings, as `similarity_fn_name` of sentence-transformers asks.

use serde::{Deserialize, Serialize};

/// How two embeddings are compared. Distances are negated, so that a higher score is a closer pair.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Similarity {
    #[default]
    Cosine,
    #[serde(alias = "dot_product")]
    Dot,
    Euclidean,
    Manhattan,
}

impl Similarity {
    /// Returns the score of two embeddings. The cosine normalizes both vectors in place.
    pub fn between(self, first: &mut [f32], second: &mut [f32]) -> f32 {
        if matches!(self, Self::Cosine) {
            normalize(first);
            normalize(second);
        }
        let pairs = first.iter().zip(&*second);
        match self {
            Self::Cosine | Self::Dot => pairs.map(|(a, b)| a * b).sum(),
            Self::Euclidean => -pairs.map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt(),
            Self::Manhattan => -pairs.map(|(a, b)| (a - b).abs()).sum::<f32>(),
        }
    }
}

/// Scales a vector to a length (L2 norm) of 1. A vector of zeros stays as it is.
pub fn normalize(vector: &mut [f32]) {
    let sum_of_squares: f64 = vector.iter().map(|&value| f64::from(value).powi(2)).sum();
    let length = sum_of_squares.sqrt().max(1e-12) as f32;
    for value in vector {
        *value /= length;
    }
}
