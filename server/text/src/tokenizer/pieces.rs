//! A table of each token's bytes, so that a stream is decoded by appending one piece for each token.

use std::collections::HashMap;

use despina_tensor::{Error, Result};
use tokenizers::{DecoderWrapper, Tokenizer};

use crate::Token;

const MAX_TOKENS: usize = 1 << 24;

/// The bytes of all the tokens of a vocabulary, end to end.
pub struct Pieces {
    bytes: Vec<u8>,
    /// Where each token begins in `bytes`, and then where the last token ends.
    starts: Vec<usize>,
    is_special: Vec<bool>,
    /// The number of bytes in the longest token, which is at least 1.
    pub longest: usize,
}

impl Pieces {
    /// Works out each token's bytes from its name in the vocabulary and the tokenizer's decoder.
    pub fn from_tokenizer(tokenizer: &Tokenizer) -> Result<Self> {
        let highest_id = tokenizer.get_vocab(true).into_values().max();
        let count = highest_id.map_or(0, |id| id as usize + 1);
        if !(1..=MAX_TOKENS).contains(&count) {
            return Err(Error::invalid(format!("it has {count} tokens; 1 to {MAX_TOKENS} work")));
        }
        let decoders = match tokenizer.get_decoder() {
            Some(DecoderWrapper::Sequence(sequence)) => sequence.get_decoders(),
            other => other.map(std::slice::from_ref).unwrap_or_default(),
        };
        let is_byte_level =
            decoders.iter().any(|decoder| matches!(decoder, DecoderWrapper::ByteLevel(_)));
        let has_byte_fallback =
            decoders.iter().any(|decoder| matches!(decoder, DecoderWrapper::ByteFallback(_)));
        let added_tokens = tokenizer.get_added_tokens_decoder();
        let alphabet = byte_level_alphabet();

        let mut pieces = Vec::with_capacity(count);
        for id in 0..count as Token {
            let name = tokenizer.id_to_token(id).unwrap_or_default();
            let is_special = added_tokens.get(&id).is_some_and(|token| token.special);
            let is_verbatim =
                is_special || name.is_empty() || (is_byte_level && added_tokens.contains_key(&id));
            let decoded = if is_verbatim {
                None
            } else if is_byte_level {
                name.chars().map(|letter| alphabet.get(&letter).copied()).collect()
            } else if has_byte_fallback && let Some(byte) = fallback_byte(&name) {
                Some(vec![byte])
            } else {
                decode_mid_text(tokenizer, id)
            };
            pieces.push((decoded.unwrap_or_else(|| name.into_bytes()), is_special));
        }
        Ok(Self::from_list(pieces))
    }

    /// Builds the table from each token's bytes, and whether the token is special.
    pub fn from_list(list: Vec<(Vec<u8>, bool)>) -> Self {
        let mut pieces = Self { bytes: vec![], starts: vec![0], is_special: vec![], longest: 1 };
        for (piece, is_special) in list {
            pieces.longest = pieces.longest.max(piece.len());
            pieces.bytes.extend(piece);
            pieces.starts.push(pieces.bytes.len());
            pieces.is_special.push(is_special);
        }
        pieces
    }

    pub fn count(&self) -> usize {
        self.is_special.len()
    }

    /// Returns a token's bytes. A model may have more ids than its tokenizer, and those are empty.
    pub fn get(&self, token: Token) -> &[u8] {
        match self.starts.get(token as usize..token as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub fn is_special(&self, token: Token) -> bool {
        self.is_special.get(token as usize) == Some(&true)
    }
}

/// Returns the bytes that a token adds after another. A decoder treats a text's first token
/// differently, as by dropping its space, so this decodes the token twice and keeps the second.
fn decode_mid_text(tokenizer: &Tokenizer, id: Token) -> Option<Vec<u8>> {
    let skip_special_tokens = false;
    let once = tokenizer.decode(&[id], skip_special_tokens).ok()?;
    let twice = tokenizer.decode(&[id; 2], skip_special_tokens).ok()?;
    twice.strip_prefix(&once).map(|piece| piece.as_bytes().to_vec())
}

/// Returns the byte that a SentencePiece token such as `<0x0A>` stands for.
fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Returns the byte that each character of a byte-level vocabulary stands for. A visible Latin-1
/// byte is spelt as itself, and the others are spelt with the characters from U+0100 on.
pub fn byte_level_alphabet() -> HashMap<char, u8> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    let (visible, others): (Vec<u8>, Vec<u8>) = (0..=255).partition(is_visible);
    let as_themselves = visible.into_iter().map(|byte| (char::from(byte), byte));
    as_themselves.chain(('\u{100}'..).zip(others)).collect()
}
