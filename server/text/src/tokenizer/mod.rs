//! Turns text into tokens and tokens into bytes, and keeps a caller's text from becoming control
//! tokens.
//!
//! A chat template renders a conversation as one string, in which the template's `<|im_end|>` looks
//! the same as one that a user typed. If that string were tokenised as it stands, the user could end
//! their own turn and begin the system's. [`Escaper`] prevents this, and leaves all other text with
//! the tokens that `transformers` gives it.
//!
//! | File | Job |
//! |---|---|
//! | `implementation.rs` | The two libraries that can tokenise, and the guards around calls to them |
//! | `external.rs` | The trait through which llama.cpp lends its own tokenizer |
//! | `gguf.rs` | Rebuilds a tokenizer.json from a GGUF file's vocabulary |
//! | `bpe_tables.rs` | Builds a large BPE model without parsing it from text |
//! | `pre_tokenizer.rs` | The rules for splitting text into words that a GGUF file can name |
//! | `pieces.rs` | Each token's bytes, for decoding a stream |
//! | `special_token_layout.rs` | The special tokens around an encoder's text or pair |
//! | `control_index.rs` | Finds the spellings of control tokens in a text |
//! | `escape.rs` | Hides those spellings from the tokenizer |

mod bpe_tables;
mod control_index;
mod escape;
mod external;
mod gguf;
mod implementation;
mod pieces;
mod pre_tokenizer;
mod special_token_layout;

use std::sync::{Arc, OnceLock};

use despina_tensor::{Error, Result};
use serde_json::Value;

use self::{
    bpe_tables::BpeTables,
    control_index::ControlTokenIndex,
    implementation::{TokenizerImpl, catch_panic, ids_with_single_bos, lock_if_long},
    pieces::Pieces,
};
pub use self::{
    escape::Escaper,
    external::ExternalTokenizer,
    gguf::{GgufVocabulary, TokenType},
};
pub(crate) use self::{
    pieces::byte_level_alphabet,
    pre_tokenizer::PreTokenizer,
    special_token_layout::{InputShape, SpecialTokenLayout},
};
use crate::Token;

/// A model's tokenizer. Clones are cheap, since they share all of its tables.
#[derive(Clone)]
pub struct Tokenizer {
    implementation: Arc<TokenizerImpl>,
    pieces: Arc<Pieces>,
    /// Only chat needs this index, so the first chat request builds it.
    control_index: Arc<OnceLock<ControlTokenIndex>>,
}

impl Tokenizer {
    /// Parses the content of a tokenizer.json, and turns off its padding and truncation.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        // `from_bytes` is generic, and would compile the whole parser again in this crate.
        Self::from_hugging_face(catch_panic(|| str::from_utf8(json)?.parse())?)
    }

    /// Works like [`Self::from_json`], for content that has been parsed as JSON already.
    pub(crate) fn from_value(tokenizer_json: Value) -> Result<Self> {
        match BpeTables::from_model(&tokenizer_json["model"]) {
            Some(tables) => Self::from_hugging_face(catch_panic(|| tables.build(tokenizer_json))?),
            None => Self::from_json(tokenizer_json.to_string().as_bytes()),
        }
    }

    pub fn from_gguf(vocabulary: &GgufVocabulary) -> Result<Self> {
        let (rules, tables) = vocabulary.rules_and_tables()?;
        Self::from_hugging_face(catch_panic(|| tables.build(rules))?)
    }

    fn from_hugging_face(mut inner: tokenizers::Tokenizer) -> Result<Self> {
        catch_panic(|| inner.with_padding(None).with_truncation(None).map(drop))?;
        Ok(Self {
            pieces: Pieces::from_tokenizer(&inner)?.into(),
            implementation: TokenizerImpl::HuggingFace(Box::new(inner)).into(),
            control_index: Arc::default(),
        })
    }

    /// Wraps a tokenizer that another library implements.
    pub fn from_external(external: Box<dyn ExternalTokenizer>) -> Self {
        Self {
            pieces: Pieces::from_list(external.pieces()).into(),
            implementation: TokenizerImpl::External(external).into(),
            control_index: Arc::default(),
        }
    }

    /// Returns the tokenizer as a tokenizer.json. An external tokenizer has no such form.
    pub fn to_json(&self) -> Result<Vec<u8>> {
        match &*self.implementation {
            TokenizerImpl::HuggingFace(inner) => catch_panic(|| Ok(serde_json::to_vec(inner)?)),
            TokenizerImpl::External(_) => Err(Error::unsupported(
                "only llama.cpp has its tokenizer's rules; put a tokenizer.json beside the file",
            )),
        }
    }

    /// Tokenises a text. A text that already begins with the BOS token does not get a second.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        match &*self.implementation {
            TokenizerImpl::HuggingFace(inner) => {
                let _guard = lock_if_long(text);
                let encoding = catch_panic(|| inner.encode_fast(text, add_special_tokens))?;
                Ok(ids_with_single_bos(&encoding))
            }
            TokenizerImpl::External(external) if add_special_tokens => {
                Ok(external::with_bos_and_eos(&**external, external.encode(text)?))
            }
            TokenizerImpl::External(external) => external.encode(text),
        }
    }

    pub fn decode(&self, tokens: &[Token], skip_special_tokens: bool) -> Result<String> {
        if let TokenizerImpl::HuggingFace(inner) = &*self.implementation {
            return catch_panic(|| inner.decode(tokens, skip_special_tokens));
        }
        let shown =
            tokens.iter().filter(|&&token| !(skip_special_tokens && self.is_special(token)));
        let bytes: Vec<u8> = shown.flat_map(|&token| self.piece(token)).copied().collect();
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Returns the bytes that a token adds in the middle of a text. They may be only a part of a
    /// UTF-8 character.
    pub fn piece(&self, token: Token) -> &[u8] {
        self.pieces.get(token)
    }

    pub fn is_special(&self, token: Token) -> bool {
        self.pieces.is_special(token)
    }

    /// Returns the id of the token with this spelling.
    pub fn find(&self, token: &str) -> Option<Token> {
        match &*self.implementation {
            TokenizerImpl::HuggingFace(inner) => inner.token_to_id(token),
            TokenizerImpl::External(_) => {
                (0..self.size() as Token).find(|&id| self.piece(id) == token.as_bytes())
            }
        }
    }

    /// Returns whether a text is a single token. The answer is always false for an external
    /// tokenizer, whose whole vocabulary would have to be searched.
    pub fn is_single_token(&self, token: &str) -> bool {
        match &*self.implementation {
            TokenizerImpl::HuggingFace(inner) => inner.token_to_id(token).is_some(),
            TokenizerImpl::External(_) => false,
        }
    }

    /// Returns the size of the vocabulary, which is one more than the highest id.
    pub fn size(&self) -> usize {
        self.pieces.count()
    }

    /// Returns the number of bytes in the longest token, which is at least 1.
    pub fn longest_piece(&self) -> usize {
        self.pieces.longest
    }

    /// Returns the special tokens that this tokenizer puts around an input of an encoder.
    pub(crate) fn special_token_layout(&self, shape: InputShape) -> Result<SpecialTokenLayout> {
        match &*self.implementation {
            TokenizerImpl::HuggingFace(inner) => SpecialTokenLayout::new(inner, shape),
            TokenizerImpl::External(_) => {
                Err(Error::unsupported("an encoder needs a tokenizer.json"))
            }
        }
    }

    fn control_index(&self) -> &ControlTokenIndex {
        self.control_index
            .get_or_init(|| ControlTokenIndex::new(&self.implementation, &self.pieces))
    }
}
