//! What any device's text encoder is given.

use despina_models::encoder::EncoderSpec;

use crate::Token;

/// One text. It must have 1 to `max_context` tokens, all of them in the vocabulary.
pub struct EncoderTokens<'a> {
    pub tokens: &'a [Token],
    /// Each token's segment. If this is empty, all are in the first.
    pub token_types: &'a [u8],
}

/// Which of a text's last states are wanted.
#[derive(Clone, Copy, PartialEq)]
pub enum EncoderOutput {
    EveryToken,
    /// Only the first token's, which lets the last layer skip the others.
    FirstToken,
}

/// The row that one token takes from each table of embeddings.
#[derive(Clone, Copy)]
pub struct EmbeddingIds {
    pub word: usize,
    pub position: usize,
    pub token_type: usize,
}

impl EncoderTokens<'_> {
    /// Returns the rows of the embedding tables for each token.
    #[inline]
    pub fn embedding_ids(&self, spec: &EncoderSpec) -> impl Iterator<Item = EmbeddingIds> {
        let token_types = if spec.type_vocab_size > 1 { self.token_types } else { &[] };
        spec.position_ids(self.tokens).enumerate().map(move |(index, position)| EmbeddingIds {
            word: self.tokens[index] as usize,
            position,
            token_type: token_types.get(index).map_or(0, |&token_type| token_type.into()),
        })
    }
}
