//! The interface to a tokenizer that another library implements.

use despina_tensor::Result;

use crate::Token;

/// An external tokenizer. llama.cpp lends its own through this trait when a GGUF file's vocabulary
/// cannot be rebuilt as a tokenizer.json.
pub trait ExternalTokenizer: Send + Sync {
    /// Tokenises a text. Special tokens in the text are recognised, and none is added.
    fn encode(&self, text: &str) -> Result<Vec<Token>>;

    /// Returns each token's bytes, and whether the token is special, in the order of the ids.
    fn pieces(&self) -> Vec<(Vec<u8>, bool)>;

    /// Returns the BOS and the EOS token, each only if the tokenizer adds it to every text.
    fn bos_and_eos(&self) -> [Option<Token>; 2];

    /// Returns the tokens that end an answer.
    fn end_tokens(&self) -> Vec<Token>;
}

/// Adds the tokenizer's BOS and EOS tokens. A text that begins with BOS does not get a second.
pub fn with_bos_and_eos(tokenizer: &dyn ExternalTokenizer, tokens: Vec<Token>) -> Vec<Token> {
    let [bos, eos] = tokenizer.bos_and_eos();
    let bos = bos.filter(|bos| tokens.first() != Some(bos));
    bos.into_iter().chain(tokens).chain(eos).collect()
}
