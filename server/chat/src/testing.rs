//! A tiny language for the unit tests, which needs no model and no files.

use despina_tensor::Result;
use despina_text::{ExternalTokenizer, Language, Token, Tokenizer};

/// The text of the only special token.
pub const END: &str = "<end>";
pub const END_TOKEN: Token = 256;

/// A vocabulary in which each byte's id is its value, followed by [`END`].
struct ByteLexicon;

impl ExternalTokenizer for ByteLexicon {
    fn encode(&self, text: &str) -> Result<Vec<Token>> {
        let runs: Vec<Vec<Token>> =
            text.split(END).map(|run| run.bytes().map(Token::from).collect()).collect();
        Ok(runs.join(&END_TOKEN))
    }

    fn pieces(&self) -> Vec<(Vec<u8>, bool)> {
        (0..=u8::MAX).map(|byte| (vec![byte], false)).chain([(END.into(), true)]).collect()
    }

    fn bos_and_eos(&self) -> [Option<Token>; 2] {
        [None, None]
    }

    fn end_tokens(&self) -> Vec<Token> {
        vec![END_TOKEN]
    }
}

pub fn language() -> Language {
    Language {
        tokenizer: Tokenizer::from_external(Box::new(ByteLexicon)),
        templates: Default::default(),
        context: 512,
        vocabulary: END_TOKEN as usize + 1,
        end_tokens: vec![END_TOKEN],
        defaults: Default::default(),
        default_max_tokens: None,
        aliases: Vec::new(),
        grammars: Default::default(),
        takes_token_ids: true,
        long_rope_after: None,
        identity: None,
    }
}
