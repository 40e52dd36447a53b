//! Builds a tokenizer.json for a folder that has a vocabulary in tiktoken's form instead: Kimi's
//! tiktoken.model or Mistral's tekken.json.
//!
//! Both files list each token's bytes in Base64, in the order in which BPE merges them.

use std::{collections::HashMap, path::Path};

use base64::{Engine, engine::general_purpose::STANDARD};
use despina_base::text_file;
use despina_tensor::{Error, Quoted, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::added_tokens::token_text;
use crate::{
    GgufVocabulary, Token, TokenType,
    tokenizer::{PreTokenizer, byte_level_alphabet},
};

pub const KIMI_FILE: &str = "tiktoken.model";
pub const TEKKEN_FILE: &str = "tekken.json";

const ADVICE: &str = "set 'tokenizer' to a folder or hub id that has the model's tokenizer.json";
/// Kimi's code keeps this many ids after the vocabulary for special tokens.
const KIMI_SPECIAL_TOKENS: usize = 256;
/// Mistral's own files keep 1000 ids for special tokens.
const MAX_TEKKEN_SPECIAL_TOKENS: usize = 1 << 16;

#[derive(Deserialize)]
struct Tekken {
    config: TekkenConfig,
    vocab: Vec<TekkenToken>,
    /// The oldest files leave these tokens to Mistral's code.
    special_tokens: Option<Vec<TekkenSpecialToken>>,
}

#[derive(Deserialize)]
struct TekkenConfig {
    pattern: String,
    /// The number of ids that the model has. The file lists more tokens than that.
    default_vocab_size: usize,
    /// The number of ids before the first ordinary token.
    default_num_special_tokens: usize,
}

#[derive(Deserialize)]
struct TekkenToken {
    token_bytes: String,
}

#[derive(Deserialize)]
struct TekkenSpecialToken {
    rank: usize,
    token_str: String,
}

/// Reads Kimi's vocabulary. The rules for words are in Python code that `config`, the content of
/// tokenizer_config.json, names under `auto_map`. That key is taken out, since we have those rules.
pub fn read_kimi(file: &Path, config: &mut Map<String, Value>) -> Result<Value> {
    let auto_map = config.shift_remove("auto_map").unwrap_or_default();
    if !auto_map.to_string().contains("tokenization_kimi.TikTokenTokenizer") {
        let problem = "its rules for words are in the model's own code, and only Kimi's are known";
        return Err(Error::unsupported(problem).with_advice(ADVICE));
    }
    let content = text_file::read(file)?;
    let content = String::from_utf8_lossy(&content);
    let mut encoded = Vec::new();
    for (rank, line) in content.lines().filter(|line| !line.is_empty()).enumerate() {
        let Some(token) = line.strip_suffix(&format!(" {rank}")) else {
            return Err(damaged(format!("{} is not the token of rank {rank}", Quoted(line))));
        };
        encoded.push(token);
    }
    let mut vocabulary = ranked_vocabulary("kimi-k2", spell_tokens(encoded)?);
    let listed = config.get("added_tokens_decoder").unwrap_or(&Value::Null);
    let first_special = vocabulary.tokens.len();
    for id in first_special..first_special + KIMI_SPECIAL_TOKENS {
        let name = token_text(&listed[id.to_string()]).map(str::to_owned);
        vocabulary.tokens.push(name.unwrap_or_else(|| format!("<|reserved_token_{id}|>")));
        vocabulary.set_type(id as Token, TokenType::Control);
    }
    vocabulary.to_json()
}

/// Reads Mistral's vocabulary, and names its BOS and EOS tokens in `config`. As in `mistral-common`,
/// a text begins with the BOS token.
pub fn read_tekken(file: &Path, config: &mut Map<String, Value>) -> Result<Value> {
    let tekken: Tekken = serde_json::from_slice(&text_file::read(file)?).map_err(damaged)?;
    if PreTokenizer::Tekken.patterns() != [tekken.config.pattern.as_str()] {
        return Err(Error::unsupported("its 'pattern' is not supported").with_advice(ADVICE));
    }
    let mut tokens = tekken.special_token_names()?;
    let special_count = tokens.len();
    let ordinary_count = tekken.config.default_vocab_size.saturating_sub(special_count);
    let ordinary = tekken.vocab.iter().take(ordinary_count);
    tokens.extend(spell_tokens(ordinary.map(|token| token.token_bytes.as_str()))?);

    let mut vocabulary = ranked_vocabulary("tekken", tokens);
    for id in 0..special_count {
        vocabulary.set_type(id as Token, TokenType::Control);
    }
    vocabulary.bos = vocabulary.find("<s>");
    config.entry("bos_token").or_insert_with(|| "<s>".into());
    config.entry("eos_token").or_insert_with(|| "</s>".into());
    vocabulary.to_json()
}

impl Tekken {
    /// Returns the name of each id that is kept for a special token, whether or not it is in use.
    fn special_token_names(&self) -> Result<Vec<String>> {
        let Some(listed) = &self.special_tokens else {
            return Err(Error::unsupported("it lists no 'special_tokens'").with_advice(ADVICE));
        };
        let count = self.config.default_num_special_tokens;
        if count > MAX_TEKKEN_SPECIAL_TOKENS {
            return Err(damaged(format!("it has {count} special tokens")));
        }
        let mut names: Vec<_> = (0..count).map(|id| format!("<SPECIAL_{id}>")).collect();
        for TekkenSpecialToken { rank, token_str } in listed {
            let Some(name) = names.get_mut(*rank) else {
                return Err(damaged(format!("special token {rank} is not among its {count}")));
            };
            name.clone_from(token_str);
        }
        Ok(names)
    }
}

/// Returns a byte-level vocabulary without merges, so that its tokens merge in their own order.
fn ranked_vocabulary(pre: &str, tokens: Vec<String>) -> GgufVocabulary {
    let model = "gpt2".to_owned();
    GgufVocabulary { model, pre: pre.to_owned(), tokens, ..GgufVocabulary::default() }
}

/// Decodes tokens from Base64, and spells each in the alphabet of byte-level BPE.
fn spell_tokens<'a>(encoded: impl IntoIterator<Item = &'a str>) -> Result<Vec<String>> {
    let letters: HashMap<u8, char> =
        byte_level_alphabet().into_iter().map(|(letter, byte)| (byte, letter)).collect();
    let mut tokens = Vec::new();
    for token in encoded {
        let Ok(bytes) = STANDARD.decode(token) else {
            return Err(damaged(format!("{} is not Base64", Quoted(token))));
        };
        tokens.push(bytes.iter().map(|byte| letters[byte]).collect());
    }
    Ok(tokens)
}

fn damaged(finding: impl ToString) -> Error {
    Error::invalid(finding.to_string()).with_advice("the file is damaged, so download it again")
}
