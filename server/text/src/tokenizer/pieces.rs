//! The bytes of each token, so that a stream is decoded by appending.

use std::collections::HashMap;

use despina_tensor::{Error, Result};
use tokenizers::{DecoderWrapper, Tokenizer};

use crate::Token;

const MAX_TOKENS: usize = 1 << 24;

pub struct Pieces {
    bytes: Vec<u8>,
    /// Where each token's bytes begin, and where the last one's end.
    starts: Vec<usize>,
    special: Vec<bool>,
    pub longest: usize,
}

impl Pieces {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let count = tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        if !(1..=MAX_TOKENS).contains(&count) {
            return Err(Error::invalid(format!("it has {count} tokens; 1 to {MAX_TOKENS} work")));
        }
        let steps = match tokenizer.get_decoder() {
            Some(DecoderWrapper::Sequence(steps)) => steps.get_decoders(),
            other => other.map(std::slice::from_ref).unwrap_or_default(),
        };
        let is_byte_level = steps.iter().any(|step| matches!(step, DecoderWrapper::ByteLevel(_)));
        let has_fallback = steps.iter().any(|step| matches!(step, DecoderWrapper::ByteFallback(_)));
        let (added, alphabet) = (tokenizer.get_added_tokens_decoder(), alphabet());
        let mut pieces = Vec::with_capacity(count);
        for id in 0..count as Token {
            let name = tokenizer.id_to_token(id).unwrap_or_default();
            let is_special = added.get(&id).is_some_and(|token| token.special);
            let piece =
                if is_special || name.is_empty() || (is_byte_level && added.contains_key(&id)) {
                    None
                } else if is_byte_level {
                    name.chars().map(|letter| alphabet.get(&letter).copied()).collect()
                } else if let Some(byte) = fallback_byte(&name).filter(|_| has_fallback) {
                    Some(vec![byte])
                } else {
                    as_follower(tokenizer, id)
                };
            pieces.push((piece.unwrap_or_else(|| name.into_bytes()), is_special));
        }
        Ok(Self::listed(pieces))
    }

    /// From each token's bytes, and whether it is special.
    pub fn listed(list: Vec<(Vec<u8>, bool)>) -> Self {
        let mut pieces = Self { bytes: vec![], starts: vec![0], special: vec![], longest: 1 };
        for (piece, is_special) in list {
            pieces.longest = pieces.longest.max(piece.len());
            pieces.bytes.extend(piece);
            pieces.starts.push(pieces.bytes.len());
            pieces.special.push(is_special);
        }
        pieces
    }

    pub fn count(&self) -> usize {
        self.special.len()
    }

    pub fn get(&self, token: Token) -> &[u8] {
        match self.starts.get(token as usize..token as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub fn is_special(&self, token: Token) -> bool {
        self.special.get(token as usize) == Some(&true)
    }
}

/// A decoder treats a text's first token differently, as by dropping its space.
fn as_follower(tokenizer: &Tokenizer, id: Token) -> Option<Vec<u8>> {
    let (once, twice) =
        (tokenizer.decode(&[id], false).ok()?, tokenizer.decode(&[id; 2], false).ok()?);
    twice.strip_prefix(&once).map(|piece| piece.as_bytes().to_vec())
}

fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 on.
fn alphabet() -> HashMap<char, u8> {
    let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    let (visible, others): (Vec<u8>, Vec<u8>) = (0..=255).partition(is_visible);
    visible
        .into_iter()
        .map(|byte| (char::from(byte), byte))
        .chain(('\u{100}'..).zip(others))
        .collect()
}
