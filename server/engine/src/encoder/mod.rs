//! BERT and its relatives: every token of a text sees every other, and nothing is kept.
//!
//! A step's texts lie end to end with no padding. A text's states do not depend on the others, bit
//! for bit, for the same reasons as a decoder's logits.

mod attention;
mod dense;
mod forward;
mod shape;
mod weights;

use std::path::Path;

use despina_tensor::Result;

pub use self::{dense::Dense, forward::Encoder, shape::EncoderShape};
use crate::{
    Token,
    files::{self, Tensors},
};

pub struct Text<'a> {
    pub tokens: &'a [Token],
    /// Each token's segment. Empty means that all are in the first.
    pub types: &'a [u8],
}

/// A folder whose headers have been read and checked.
pub struct EncoderCheckpoint {
    pub shape: EncoderShape,
    tensors: Tensors,
    /// What the names of the encoder's own weights begin with.
    prefix: String,
}

impl EncoderCheckpoint {
    pub fn open(folder: &Path, shape: EncoderShape) -> Result<Self> {
        let tensors = files::safetensors::open(folder)?;
        let mut names = tensors.0.keys();
        let prefix = names.find_map(|name| name.strip_suffix("embeddings.word_embeddings.weight"));
        Ok(Self { shape, prefix: prefix.unwrap_or_default().to_owned(), tensors })
    }

    /// About what its weights take once they are loaded.
    pub fn likely_bytes(&self, quantize: bool) -> usize {
        self.tensors.byte_size(if quantize { 8 } else { usize::MAX })
    }

    /// The layers from the first token's state to a classifier's logits.
    pub fn classifier(&self) -> Result<Vec<Dense>> {
        let (inner, outer) = match self.tensors.0.contains_key("classifier.out_proj.weight") {
            true => ("classifier.dense".to_owned(), "classifier.out_proj"),
            false => (format!("{}pooler.dense", self.prefix), "classifier"),
        };
        let inner = Dense::read(&self.tensors, &inner, self.shape.hidden, f32::tanh)?;
        let outer = Dense::read(&self.tensors, outer, inner.outputs(), |value| value)?;
        Ok(vec![inner, outer])
    }
}
