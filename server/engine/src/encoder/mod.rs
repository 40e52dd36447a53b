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

use despina_tensor::{Error, Quoted, Result};
use serde_json::json;

pub use self::{dense::Dense, forward::Encoder, shape::EncoderShape};
use crate::{
    Token,
    files::{self, ReadText, Tensors},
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
    /// Whether a task's head is there only because the model was trained with one.
    has_spare_head: bool,
}

impl EncoderCheckpoint {
    pub fn open(folder: &Path, shape: EncoderShape, read_text: ReadText) -> Result<Self> {
        let tensors = files::safetensors::open(folder, read_text)?;
        let mut names = tensors.0.keys();
        let prefix = names.find_map(|name| name.strip_suffix("embeddings.word_embeddings.weight"));
        Ok(Self {
            shape,
            prefix: prefix.unwrap_or_default().to_owned(),
            tensors,
            has_spare_head: false,
        })
    }

    /// For a model whose files or settings say that its states are to be pooled.
    pub fn leave_out_head(&mut self) {
        self.has_spare_head = true;
    }

    /// A hash of all that decides the states, but for the kernels. It reads every weight.
    pub fn fingerprint(&self, quantize: bool) -> Result<[u8; 32]> {
        self.tensors.digest(&json!([quantize, self.shape.arithmetic()]))
    }

    /// About what its weights take once they are loaded.
    pub fn likely_bytes(&self, quantize: bool) -> usize {
        self.tensors.byte_size(if quantize { 8 } else { usize::MAX })
    }

    /// The layers from the first token's state to a classifier's logits. A tanh goes between them.
    pub fn classifier(&self) -> Result<[Dense; 2]> {
        let (inner, outer) = match self.tensors.0.contains_key("classifier.out_proj.weight") {
            true => ("classifier.dense".to_owned(), "classifier.out_proj"),
            false => (format!("{}pooler.dense", self.prefix), "classifier"),
        };
        let inner = Dense::read(&self.tensors, &inner, self.shape.hidden)?;
        let outer = Dense::read(&self.tensors, outer, inner.outputs())?;
        Ok([inner, outer])
    }

    /// A weight that we would leave out means a model that we would get wrong.
    fn refuse_unused(&self) -> Result<()> {
        /// What pre-training leaves behind, and sentence-transformers never runs.
        const PRETRAINING: [&str; 3] = ["pooler.", "cls.", "lm_head."];
        const TASKS: [&str; 2] = ["classifier.", "qa_outputs."];
        let is_spare = |name: &str| {
            let own = name.strip_prefix(&self.prefix);
            let begins =
                |heads: &[&str]| heads.iter().any(|head| own.unwrap_or(name).starts_with(head));
            begins(&PRETRAINING) || (self.has_spare_head && (own.is_none() || begins(&TASKS)))
        };
        let Some(name) = self.tensors.unused().find(|name| !is_spare(name)) else { return Ok(()) };
        Err(Error::invalid(format!(
            "the weights hold {}, which has no place in a {} encoder; if it belongs to a head \
             that embeddings do not need, set 'pooling'",
            Quoted(name),
            self.shape.name
        )))
    }
}
