//! Finds the tokens that end an answer of a model in a Hugging Face folder.

use serde_json::{Map, Value};

use super::LanguageParts;
use crate::{Token, Tokenizer};

/// The tokens with which a family ends its turn, besides its EOS token. Only generation_config.json
/// lists them all, and many copies of a model lack that file or have an early version of it. A
/// vocabulary is taken to be a family's if all of that family's tokens are special in it.
const TURN_END_TOKENS: [&[&str]; 4] = [
    // Gemma 2 and 3.
    &["<end_of_turn>"],
    // Gemma 4.
    &["<turn|>", "<|tool_response>"],
    // gpt-oss. Its `<|end|>` closes only a part of an answer.
    &["<|return|>", "<|call|>"],
    // GLM ends its turn by beginning the user's or a tool's.
    &["<|user|>", "<|observation|>"],
];

/// Returns the tokens that any of the `configs` lists under `eos_token_id`, the tokenizer's own
/// `eos_token`, and the tokens that end a turn in the tokenizer's family.
pub fn find_end_tokens(
    configs: &[&Map<String, Value>],
    tokenizer: &Tokenizer,
    eos_token: Option<&str>,
) -> Vec<Token> {
    let mut end_tokens = Vec::new();
    for ids in configs.iter().filter_map(|config| config.get("eos_token_id")) {
        end_tokens.extend(LanguageParts::listed_tokens(ids));
    }
    end_tokens.extend(eos_token.and_then(|spelling| tokenizer.find(spelling)));

    let find_special =
        |spelling: &&str| tokenizer.find(spelling).filter(|&token| tokenizer.is_special(token));
    for spellings in TURN_END_TOKENS {
        let tokens: Option<Vec<Token>> = spellings.iter().map(find_special).collect();
        end_tokens.extend(tokens.unwrap_or_default());
    }
    end_tokens
}
