//! What an encoder and its frontends share: a description of the model, and how a text or a pair of
//! texts becomes its input.

mod reader;
mod similarity;

use despina_tensor::{Error, Result};
use serde::{Deserialize, Serialize};

pub use self::{
    reader::{EncoderInput, InputBuilder, TokenizedText, truncation},
    similarity::{Similarity, normalize},
};
use crate::{Tokenizer, identity::ModelIdentity};

/// What a frontend needs in order to call an encoder, which returns one vector for each input.
pub struct Encoding {
    pub tokenizer: Tokenizer,
    pub purpose: EncoderPurpose,
    /// The number of values in a vector.
    pub dimensions: usize,
    /// Whether each vector has a length (L2 norm) of 1.
    pub is_normalized: bool,
    pub similarity: Similarity,
    /// The most tokens in an input, special tokens included.
    pub context: usize,
    /// The number of token ids that the model takes.
    pub vocabulary: usize,
    /// Whether a text that is too long loses its beginning, and not its end.
    pub truncates_left: bool,
    /// Whether the model takes `token_type_ids`, which say which text of a pair a token is from.
    pub has_segments: bool,
    /// The text that goes before each input, such as `query: `.
    pub prompt: String,
    /// Other names for the model, such as its hub id.
    pub aliases: Vec<String>,
    /// The hash of the model's engine and weights. Only a cluster's workers compute it.
    pub identity: Option<ModelIdentity>,
}

/// What an encoder's output vector is.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum EncoderPurpose {
    /// The vector is an embedding.
    Embeds,
    /// The vector holds the scores of a cross-encoder, or of any other classifier.
    Scores,
}

impl Encoding {
    /// The most texts in one request.
    pub const MAX_TEXTS: usize = 2048;

    /// Checks the number of texts in a request's `field`.
    pub fn check_count(field: &str, count: usize) -> Result<()> {
        if (1..=Self::MAX_TEXTS).contains(&count) {
            return Ok(());
        }
        Err(Error::invalid_field(
            field,
            format_args!("has {count} texts, but must have 1 to {}", Self::MAX_TEXTS),
        ))
    }
}
