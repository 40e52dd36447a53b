//! Text to tokens, and each token's bytes.

mod gguf;
mod pieces;

use std::panic::{AssertUnwindSafe, catch_unwind};

use despina_tensor::{Error, Result};

pub use self::gguf::GgufVocabulary;
use self::pieces::Pieces;
use crate::Token;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pieces: Pieces,
}

impl Tokenizer {
    /// From the content of a tokenizer.json.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let mut inner = contain(|| tokenizers::Tokenizer::from_bytes(json))?;
        contain(|| inner.with_padding(None).with_truncation(None).map(drop))?;
        Ok(Self { pieces: Pieces::of(&inner)?, inner })
    }

    pub fn from_gguf(vocabulary: &GgufVocabulary) -> Result<Self> {
        Self::from_json(&vocabulary.to_json()?)
    }

    /// A text that already begins as the tokenizer would begin it does not get that token twice.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        let encoding = contain(|| self.inner.encode_fast(text, add_special_tokens))?;
        let is_doubled = matches!(
            (encoding.get_ids(), encoding.get_special_tokens_mask()),
            ([first, second, ..], [1, 0, ..]) if first == second
        );
        Ok(encoding.get_ids()[usize::from(is_doubled)..].to_vec())
    }

    pub fn decode(&self, tokens: &[Token], skip_special_tokens: bool) -> Result<String> {
        contain(|| self.inner.decode(tokens, skip_special_tokens))
    }

    /// What a token adds to a text that has begun. It may be a part of a character.
    pub fn piece(&self, token: Token) -> &[u8] {
        self.pieces.get(token)
    }

    pub fn is_special(&self, token: Token) -> bool {
        self.pieces.is_special(token)
    }

    pub fn find(&self, token: &str) -> Option<Token> {
        self.inner.token_to_id(token)
    }

    /// One more than the highest id.
    pub fn size(&self) -> usize {
        self.pieces.count()
    }

    /// In bytes, and at least 1.
    pub fn longest_piece(&self) -> usize {
        self.pieces.longest
    }
}

/// The library panics on some files that it should refuse.
fn contain<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|error| Error::invalid(format!("tokenizer: {error}"))),
        Err(_) => Err(Error::invalid("the tokenizer panicked; the log has the details")),
    }
}
