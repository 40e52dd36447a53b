//! The special tokens that a tokenizer puts around a text or a pair, such as `[CLS] A [SEP] B [SEP]`.
//!
//! With the layout known, a reranker's query is tokenised once and then used in many pairs.

use despina_tensor::Result;
use tokenizers::Encoding;

use super::implementation::catch_panic;
use crate::Token;

/// The ids that stand for the first text and the second. No vocabulary has ids this high.
const PLACEHOLDERS: [Token; 2] = [Token::MAX, Token::MAX - 1];

/// How many texts an input of an encoder has.
#[derive(Clone, Copy)]
pub enum InputShape {
    Single,
    Pair,
}

/// The special tokens and placeholders of an input in order, each with its segment (token type id).
pub struct SpecialTokenLayout(Vec<(Token, u8)>);

impl SpecialTokenLayout {
    /// Learns the layout by running the tokenizer's post-processor on placeholders.
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer, shape: InputShape) -> Result<Self> {
        let placeholder = |index: usize| {
            let token = tokenizers::Token::new(PLACEHOLDERS[index], String::new(), (0, 0));
            Encoding::from_tokens(vec![token], index as u32)
        };
        let second = match shape {
            InputShape::Single => None,
            InputShape::Pair => Some(placeholder(1)),
        };
        let add_special_tokens = true;
        let processed =
            catch_panic(|| tokenizer.post_process(placeholder(0), second, add_special_tokens))?;
        let segments = processed.get_type_ids().iter().map(|&segment| segment as u8);
        Ok(Self(processed.get_ids().iter().copied().zip(segments).collect()))
    }

    pub fn special_token_count(&self) -> usize {
        self.0.iter().filter(|(token, _)| !PLACEHOLDERS.contains(token)).count()
    }

    /// Puts every token in the first segment.
    pub fn without_segments(self) -> Self {
        Self(self.0.into_iter().map(|(token, _)| (token, 0)).collect())
    }

    /// Returns the special tokens before the first text, and those after the last text.
    pub fn prefix_and_suffix(&self) -> [Vec<Token>; 2] {
        let tokens: Vec<Token> = self.0.iter().map(|(token, _)| *token).collect();
        let mut runs = tokens.split(|token| PLACEHOLDERS.contains(token));
        [runs.next(), runs.next_back()].map(|run| run.unwrap_or_default().to_vec())
    }

    /// Puts the tokens of `texts` in place of the placeholders, and returns each token of the whole
    /// input with its segment.
    pub fn fill<'a>(&'a self, texts: &'a [&[Token]]) -> impl Iterator<Item = (Token, u8)> {
        self.0.iter().flat_map(move |(token, segment)| {
            let text =
                PLACEHOLDERS.iter().zip(texts).find(|(placeholder, _)| *placeholder == token);
            let tokens = text.map_or(std::slice::from_ref(token), |(_, text)| text);
            tokens.iter().map(|&token| (token, *segment))
        })
    }
}
