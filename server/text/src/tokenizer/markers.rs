//! An index of the added tokens that could be control tokens, to find their spellings in a text.

use super::{Rules, Tokenizer};
use crate::Token;

/// Real ones have a few dozen. The index of suffixes grows with the square of this.
const MAX_SUFFIX_BYTES: usize = 128;

pub struct Markers {
    /// Special tokens, and other added tokens that are written in brackets.
    pub whole: Spellings,
    /// What is left of each without its first characters.
    pub suffixes: Spellings,
    /// Whether the tokenizer also finds some of them in other spellings, such as capitals.
    pub are_normalized: bool,
}

/// Sorted by their text.
pub struct Spellings {
    sorted: Vec<(String, Token)>,
    first_bytes: [bool; 256],
}

impl Markers {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        let mut whole = Vec::new();
        let mut are_normalized = false;
        match &*tokenizer.rules {
            Rules::Json(inner) => {
                for (id, token) in inner.get_added_tokens_decoder() {
                    if token.special || is_bracketed(&token.content) {
                        are_normalized |= token.normalized && inner.get_normalizer().is_some();
                        whole.push((token.content, id));
                    }
                }
            }
            Rules::Lexicon(_) => {
                for id in 0..tokenizer.size() as Token {
                    let spelling = String::from_utf8_lossy(tokenizer.piece(id));
                    if tokenizer.is_special(id) || is_bracketed(&spelling) {
                        whole.push((spelling.into_owned(), id));
                    }
                }
            }
        }
        whole.retain(|(spelling, _)| spelling.chars().count() > 1);
        let suffixes = whole.iter().flat_map(|(spelling, id)| {
            let suffixes = spelling.char_indices().skip(1).map(|(at, _)| &spelling[at..]);
            suffixes
                .filter(|suffix| suffix.len() <= MAX_SUFFIX_BYTES)
                .map(|it| (it.to_owned(), *id))
        });
        let suffixes = Spellings::new(suffixes.collect());
        Self { whole: Spellings::new(whole), suffixes, are_normalized }
    }
}

impl Spellings {
    fn new(mut sorted: Vec<(String, Token)>) -> Self {
        sorted.sort_unstable();
        sorted.dedup_by(|a, b| a.0 == b.0);
        let mut first_bytes = [false; 256];
        for (spelling, _) in &sorted {
            first_bytes[usize::from(spelling.as_bytes()[0])] = true;
        }
        Self { sorted, first_bytes }
    }

    /// Calls `found` with each spelling that `text` begins with. Gives whether `text` is itself the
    /// beginning of a longer one.
    pub fn match_start(&self, text: &str, mut found: impl FnMut(&str, Token)) -> bool {
        if text.bytes().next().is_none_or(|first| !self.first_bytes[usize::from(first)]) {
            return false;
        }
        let mut candidates = &self.sorted[..];
        for (at, byte) in text.bytes().enumerate() {
            let start = candidates.partition_point(|(spelling, _)| spelling.as_bytes()[at] < byte);
            let end = candidates.partition_point(|(spelling, _)| spelling.as_bytes()[at] <= byte);
            candidates = &candidates[start..end];
            if let [(spelling, token), longer @ ..] = candidates
                && spelling.len() == at + 1
            {
                found(spelling, *token);
                candidates = longer;
            }
            if candidates.is_empty() {
                return false;
            }
        }
        true
    }

    pub fn spelling_of(&self, token: Token) -> Option<&str> {
        self.sorted.iter().find(|(_, id)| *id == token).map(|(spelling, _)| spelling.as_str())
    }
}

fn is_bracketed(spelling: &str) -> bool {
    spelling.len() > 2 && spelling.starts_with(['<', '[']) && spelling.ends_with(['>', ']'])
}
