//! A vocabulary whose rules are in another library.

use despina_tensor::Result;

use crate::Token;

pub trait Lexicon: Send + Sync {
    /// Recognises special tokens in the text, and adds none.
    fn encode(&self, text: &str) -> Result<Vec<Token>>;

    /// Each token's bytes, and whether it is special.
    fn pieces(&self) -> Vec<(Vec<u8>, bool)>;

    /// The tokens that go before and after a text.
    fn frame(&self) -> [Option<Token>; 2];

    /// Those that end an answer.
    fn end_tokens(&self) -> Vec<Token>;
}

/// A text that already has the opening token does not get it twice.
pub fn framed(lexicon: &dyn Lexicon, tokens: Vec<Token>) -> Vec<Token> {
    let [opening, closing] = lexicon.frame();
    let opening = opening.filter(|opening| tokens.first() != Some(opening));
    opening.into_iter().chain(tokens).chain(closing).collect()
}
