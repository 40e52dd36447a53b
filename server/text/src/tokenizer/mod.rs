//! Text to tokens, and each token's bytes.

mod escape;
mod frame;
mod gguf;
mod lexicon;
mod markers;
mod pieces;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, OnceLock},
};

use despina_tensor::{Error, Result};
use parking_lot::{Mutex, MutexGuard};

pub(crate) use self::frame::Frame;
pub use self::{escape::Escaper, gguf::GgufVocabulary, lexicon::Lexicon};
use self::{markers::Markers, pieces::Pieces};
use crate::Token;

#[derive(Clone)]
pub struct Tokenizer {
    rules: Arc<Rules>,
    pieces: Arc<Pieces>,
    /// Made for the first chat.
    markers: Arc<OnceLock<Markers>>,
}

enum Rules {
    Json(Box<tokenizers::Tokenizer>),
    Lexicon(Box<dyn Lexicon>),
}

impl Tokenizer {
    /// From the content of a tokenizer.json.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let mut inner = contain(|| tokenizers::Tokenizer::from_bytes(json))?;
        contain(|| inner.with_padding(None).with_truncation(None).map(drop))?;
        Ok(Self {
            pieces: Pieces::of(&inner)?.into(),
            rules: Rules::Json(Box::new(inner)).into(),
            markers: Arc::default(),
        })
    }

    pub fn from_gguf(vocabulary: &GgufVocabulary) -> Result<Self> {
        Self::from_json(&vocabulary.to_json()?)
    }

    pub fn from_lexicon(lexicon: Box<dyn Lexicon>) -> Self {
        Self {
            pieces: Pieces::listed(lexicon.pieces()).into(),
            rules: Rules::Lexicon(lexicon).into(),
            markers: Arc::default(),
        }
    }

    pub fn to_json(&self) -> Result<Vec<u8>> {
        match &*self.rules {
            Rules::Json(inner) => contain(|| inner.to_string(false)).map(String::into_bytes),
            Rules::Lexicon(_) => Err(Error::unsupported(
                "only llama.cpp has its tokenizer's rules; put a tokenizer.json beside the file",
            )),
        }
    }

    /// A text that already begins as the tokenizer would begin it does not get that token twice.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        let inner = match &*self.rules {
            Rules::Json(inner) => inner,
            Rules::Lexicon(rules) if add_special_tokens => {
                return Ok(lexicon::framed(&**rules, rules.encode(text)?));
            }
            Rules::Lexicon(rules) => return rules.encode(text),
        };
        let _turn = turn_for(text);
        let encoding = contain(|| inner.encode_fast(text, add_special_tokens))?;
        Ok(without_doubled_opening(&encoding))
    }

    pub fn decode(&self, tokens: &[Token], skip_special_tokens: bool) -> Result<String> {
        if let Rules::Json(inner) = &*self.rules {
            return contain(|| inner.decode(tokens, skip_special_tokens));
        }
        let shown =
            tokens.iter().filter(|&&token| !(skip_special_tokens && self.is_special(token)));
        let bytes = Vec::from_iter(shown.flat_map(|&token| self.piece(token)).copied());
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// What a token adds to a text that has begun. It may be a part of a character.
    pub fn piece(&self, token: Token) -> &[u8] {
        self.pieces.get(token)
    }

    pub fn is_special(&self, token: Token) -> bool {
        self.pieces.is_special(token)
    }

    pub fn find(&self, token: &str) -> Option<Token> {
        match &*self.rules {
            Rules::Json(inner) => inner.token_to_id(token),
            Rules::Lexicon(_) => {
                (0..self.size() as Token).find(|&id| self.piece(id) == token.as_bytes())
            }
        }
    }

    /// Whether a text is a token of its own, as far as that is quick to tell.
    pub fn has_added(&self, token: &str) -> bool {
        matches!(&*self.rules, Rules::Json(inner) if inner.token_to_id(token).is_some())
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

/// A long text takes hundreds of megabytes to tokenise, so the process has only one at a time.
fn turn_for(text: &str) -> Option<MutexGuard<'static, ()>> {
    const LONG_TEXT_BYTES: usize = 512 << 10;
    static TURN: Mutex<()> = Mutex::new(());
    (text.len() > LONG_TEXT_BYTES).then(|| TURN.lock())
}

fn without_doubled_opening(encoding: &tokenizers::Encoding) -> Vec<Token> {
    let is_doubled = matches!(
        (encoding.get_ids(), encoding.get_special_tokens_mask()),
        ([first, second, ..], [1, 0, ..]) if first == second
    );
    encoding.get_ids()[usize::from(is_doubled)..].to_vec()
}

/// The library panics on some files that it should refuse.
fn contain<T>(work: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(work)) {
        Ok(outcome) => outcome.map_err(|error| Error::invalid(format!("tokenizer: {error}"))),
        Err(_) => Err(Error::invalid("the tokenizer panicked; the log has the details")),
    }
}
