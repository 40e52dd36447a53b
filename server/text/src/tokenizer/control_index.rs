//! An index of the added tokens that could be control tokens, to find their spellings in a text.
//!
//! Whether such a token is a control token also depends on the chat template, so `escape.rs`
//! decides that for each request.

use super::{implementation::TokenizerImpl, pieces::Pieces};
use crate::Token;

/// The longest suffix that is indexed, since the index grows with the square of this. Real control
/// tokens have a few dozen bytes.
const MAX_SUFFIX_BYTES: usize = 128;

/// The spellings of one tokenizer's possible control tokens.
pub struct ControlTokenIndex {
    /// The special tokens, and the other added tokens that are written in brackets.
    pub whole: Spellings,
    /// What is left of each of those tokens without one or more of its first characters.
    pub suffixes: Spellings,
    /// Whether the tokenizer's normalizer also finds some tokens in other spellings, as in capitals.
    pub has_normalized_tokens: bool,
}

/// A set of spellings, each with its token, that is searched by prefix.
pub struct Spellings {
    sorted: Vec<(String, Token)>,
    /// Whether any spelling begins with each byte. This rules out most of a text at once.
    first_bytes: [bool; 256],
}

impl ControlTokenIndex {
    pub fn new(tokenizer: &TokenizerImpl, pieces: &Pieces) -> Self {
        let mut whole = Vec::new();
        let mut has_normalized_tokens = false;
        match tokenizer {
            TokenizerImpl::HuggingFace(inner) => {
                for (id, token) in inner.get_added_tokens_decoder() {
                    if token.special || is_bracketed(&token.content) {
                        has_normalized_tokens |=
                            token.normalized && inner.get_normalizer().is_some();
                        whole.push((token.content, id));
                    }
                }
            }
            TokenizerImpl::External(_) => {
                for id in 0..pieces.count() as Token {
                    let spelling = String::from_utf8_lossy(pieces.get(id));
                    if pieces.is_special(id) || is_bracketed(&spelling) {
                        whole.push((spelling.into_owned(), id));
                    }
                }
            }
        }
        // A spelling is hidden by a mark between two of its characters, so it must have two.
        whole.retain(|(spelling, _)| spelling.chars().count() > 1);

        let mut suffixes = Vec::new();
        for (spelling, id) in &whole {
            for (offset, _) in spelling.char_indices().skip(1) {
                let suffix = &spelling[offset..];
                if suffix.len() <= MAX_SUFFIX_BYTES {
                    suffixes.push((suffix.to_owned(), *id));
                }
            }
        }
        Self {
            whole: Spellings::new(whole),
            suffixes: Spellings::new(suffixes),
            has_normalized_tokens,
        }
    }
}

impl Spellings {
    fn new(mut spellings: Vec<(String, Token)>) -> Self {
        spellings.sort_unstable();
        spellings.dedup_by(|(later, _), (earlier, _)| later == earlier);
        let mut first_bytes = [false; 256];
        for (spelling, _) in &spellings {
            first_bytes[usize::from(spelling.as_bytes()[0])] = true;
        }
        Self { sorted: spellings, first_bytes }
    }

    /// Calls `on_match` with each spelling that `text` begins with. Returns whether `text` is itself
    /// the beginning of a longer spelling.
    pub fn match_start(&self, text: &str, mut on_match: impl FnMut(&str, Token)) -> bool {
        if text.bytes().next().is_none_or(|first| !self.first_bytes[usize::from(first)]) {
            return false;
        }
        // The candidates are the spellings that begin with the bytes read so far, and are longer.
        let mut candidates = &self.sorted[..];
        for (offset, byte) in text.bytes().enumerate() {
            let byte_of = |(spelling, _): &(String, Token)| spelling.as_bytes()[offset];
            let start = candidates.partition_point(|candidate| byte_of(candidate) < byte);
            let end = candidates.partition_point(|candidate| byte_of(candidate) <= byte);
            candidates = &candidates[start..end];
            if let [(spelling, token), longer @ ..] = candidates
                && spelling.len() == offset + 1
            {
                on_match(spelling, *token);
                candidates = longer;
            }
            if candidates.is_empty() {
                return false;
            }
        }
        true
    }

    /// Returns whether `text` is the beginning of a longer spelling.
    pub fn could_continue(&self, text: &str) -> bool {
        self.match_start(text, |_, _| ())
    }

    /// Returns whether `text` begins with a whole spelling.
    pub fn is_at_start_of(&self, text: &str) -> bool {
        let mut is_found = false;
        self.match_start(text, |_, _| is_found = true);
        is_found
    }

    pub fn spelling_of(&self, token: Token) -> Option<&str> {
        self.sorted.iter().find(|(_, id)| *id == token).map(|(spelling, _)| spelling.as_str())
    }
}

fn is_bracketed(spelling: &str) -> bool {
    spelling.len() > 2 && spelling.starts_with(['<', '[']) && spelling.ends_with(['>', ']'])
}
