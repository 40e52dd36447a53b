//! The keys under which a GGUF file describes its tokenizer.

use despina_models::Metadata;
use despina_tensor::Result;
use despina_text::Token;

pub fn tokenizer_key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

/// Returns the id of the token with a role such as `bos`. A SentencePiece vocabulary has default
/// ids for three roles, which apply unless the file names others.
pub fn token_id(metadata: &Metadata, role: &str) -> Result<Option<Token>> {
    let is_sentence_piece = metadata.require::<String>(&tokenizer_key("model"))? == "llama";
    let default_id = match role {
        "unknown" if is_sentence_piece => Some(0),
        "bos" if is_sentence_piece => Some(1),
        "eos" if is_sentence_piece => Some(2),
        _ => None,
    };
    Ok(metadata.get(&tokenizer_key(&format!("{role}_token_id")))?.or(default_id))
}
