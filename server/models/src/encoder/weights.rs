//! An encoder's weights, once they have been found in its files.

use despina_tensor::Result;

use super::EncoderSpec;
use crate::{
    files::{StoredTensor, WeightFormat, dequantize_row},
    spec::Projection,
};

/// All of an encoder's weights. The norms have been read; an engine reads the rest.
pub struct EncoderWeights<'a> {
    pub word_embeddings: &'a StoredTensor,
    pub position_embeddings: &'a StoredTensor,
    pub token_type_embeddings: Option<&'a StoredTensor>,
    pub embedding_norm: LayerNormWeights,
    pub layers: Vec<EncoderLayerWeights>,
    /// The table of the spec's [`RelativeBias`](super::RelativeBias), if it has one.
    pub relative_bias: Option<&'a StoredTensor>,
}

/// One post-norm layer, which updates the states `x` twice:
///
/// ```text
/// x = attention_norm(x + attention_output(attention(query(x), key(x), value(x))))
/// x = output_norm(x + output(activation(intermediate(x))))
/// ```
pub struct EncoderLayerWeights {
    pub query: Projection,
    pub key: Projection,
    pub value: Projection,
    pub attention_output: Projection,
    pub attention_norm: LayerNormWeights,
    pub intermediate: Projection,
    pub output: Projection,
    pub output_norm: LayerNormWeights,
}

/// The learned scale and shift of a layer normalisation.
pub struct LayerNormWeights {
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
}

/// A matrix whose rows are looked up one at a time. It stays in the format of its file.
pub struct LookupTable {
    bytes: Vec<u8>,
    row_bytes: usize,
    format: WeightFormat,
}

impl EncoderWeights<'_> {
    /// Returns each head's bias for each distance from a query to a key, from `1 - max_context` on,
    /// if the model has a relative bias. The stored table has them by bucket.
    pub fn distance_biases(&self, spec: &EncoderSpec) -> Result<Option<Vec<Vec<f32>>>> {
        let Some((rule, table)) = spec.relative_bias().zip(self.relative_bias) else {
            return Ok(None);
        };
        let table = LookupTable::read(table)?;
        let mut heads = vec![Vec::new(); spec.num_attention_heads];
        let mut biases = vec![0.0; spec.num_attention_heads];
        let context = spec.max_context as isize;
        for distance in 1 - context..context {
            table.copy_row(rule.bucket(distance), &mut biases);
            for (head, &bias) in heads.iter_mut().zip(&biases) {
                head.push(bias);
            }
        }
        Ok(Some(heads))
    }
}

impl LookupTable {
    pub fn read(tensor: &StoredTensor) -> Result<Self> {
        let mut bytes = vec![0; tensor.byte_size()];
        tensor.read_rows(0, &mut bytes)?;
        Ok(Self { bytes, row_bytes: tensor.row_bytes(), format: tensor.format })
    }

    pub fn byte_size(&self) -> usize {
        self.bytes.len()
    }

    /// Decodes one row into the start of `values`.
    #[inline]
    pub fn copy_row(&self, row: usize, values: &mut [f32]) {
        dequantize_row(self.format, &self.bytes[row * self.row_bytes..][..self.row_bytes], values);
    }
}
