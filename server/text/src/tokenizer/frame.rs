//! The special tokens that a tokenizer puts around a text or a pair, so that a text can be tokenised
//! once and then used in many pairs.

use despina_tensor::{Error, Result};
use tokenizers::{Encoding, Token as Word};

use super::{Rules, Tokenizer, contain};
use crate::Token;

/// No vocabulary has ids this high. They stand for the first text and the second.
const STAND_INS: [Token; 2] = [Token::MAX, Token::MAX - 1];

/// Each token with its segment.
pub struct Frame(Vec<(Token, u8)>);

impl Tokenizer {
    pub(crate) fn frame(&self, is_pair: bool) -> Result<Frame> {
        let Rules::Json(inner) = &*self.rules else {
            return Err(Error::unsupported("an encoder needs a tokenizer.json"));
        };
        let text = |at: usize| {
            Encoding::from_tokens(vec![Word::new(STAND_INS[at], String::new(), (0, 0))], at as u32)
        };
        let framed = contain(|| inner.post_process(text(0), is_pair.then(|| text(1)), true))?;
        let types = framed.get_type_ids().iter().map(|&kind| kind as u8);
        Ok(Frame(framed.get_ids().iter().copied().zip(types).collect()))
    }
}

impl Frame {
    pub fn added(&self) -> usize {
        self.0.iter().filter(|(token, _)| !STAND_INS.contains(token)).count()
    }

    /// Puts every token in the first segment.
    pub fn without_segments(self) -> Self {
        Self(self.0.into_iter().map(|(token, _)| (token, 0)).collect())
    }

    /// The special tokens before the first text, and those after the last.
    pub fn ends(&self) -> [Vec<Token>; 2] {
        let tokens = Vec::from_iter(self.0.iter().map(|(token, _)| *token));
        let mut runs = tokens.split(|token| STAND_INS.contains(token));
        [runs.next(), runs.next_back()].map(|run| run.unwrap_or_default().to_vec())
    }

    pub fn around<'a>(&'a self, texts: &'a [&[Token]]) -> impl Iterator<Item = (Token, u8)> {
        self.0.iter().flat_map(move |(token, kind)| {
            let text = STAND_INS.iter().zip(texts).find(|(stand_in, _)| *stand_in == token);
            text.map_or(std::slice::from_ref(token), |(_, text)| text)
                .iter()
                .map(|&token| (token, *kind))
        })
    }
}
