//! The routes that show what a model would be given, without running it.

use despina_tensor::{Error, Result};
use despina_text::{Fields, Language, MAX_TEXT_BYTES, Token, json::Inputs};
use serde_json::json;

use crate::{Shared, chunks::write_array, messages::Conversation, models};

/// Of the text that `/detokenize` gives.
const MAX_DECODED_BYTES: usize = 16 << 20;
const TOKEN_FORMS: &str = "an array of token ids";

/// It takes a whole chat request, so the fields that are about sampling go unremarked.
pub fn apply_template(shared: &Shared, fields: &mut Fields) -> Result<String> {
    let speaker = models::named_or_only(shared, fields)?;
    Ok(json!({"prompt": Conversation::read(shared, &speaker, fields)?.apply_template()?})
        .to_string())
}

/// Takes vLLM's names, and llama-server's.
pub fn tokenize(shared: &Shared, fields: &mut Fields) -> Result<String> {
    let speaker = models::named_or_only(shared, fields)?;
    let Language { tokenizer, context, .. } = &*speaker.language;
    fields.alias("content", "prompt");
    fields.alias("add_special", "add_special_tokens");
    let is_chat = fields.peek("messages").is_some();
    let field = if is_chat { "messages" } else { "prompt" };
    let check_size = |text: &str| match text.len() {
        ..=MAX_TEXT_BYTES => Ok(()),
        size => Err(Error::invalid_field(
            field,
            format_args!("has {size} bytes, over the limit of {MAX_TEXT_BYTES}; send it in parts"),
        )),
    };
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(!is_chat);
    let tokens = if is_chat {
        let conversation = Conversation::read(shared, &speaker, fields)?;
        conversation.into_prompt(add_special_tokens, check_size)?.tokens
    } else {
        let missing = || Error::invalid_field("prompt", "is required, or 'messages' in its place");
        let text = fields.text("prompt")?.ok_or_else(missing)?;
        check_size(&text)?;
        tokenizer.encode(&text, add_special_tokens)?
    };
    let mut answer = format!(r#"{{"count":{},"max_model_len":{context},"tokens":"#, tokens.len());
    write_array(&mut answer, &tokens);
    if fields.flag("return_token_strs")? == Some(true) {
        let spell = |&token: &Token| json!(crate::logprobs::spell(tokenizer.piece(token), ""));
        answer += r#","token_strs":"#;
        write_array(&mut answer, tokens.iter().map(spell));
    }
    shared.unknown.report(fields);
    Ok(answer + "}")
}

pub fn detokenize(shared: &Shared, fields: &mut Fields) -> Result<String> {
    let speaker = models::named_or_only(shared, fields)?;
    let Language { tokenizer, vocabulary, .. } = &*speaker.language;
    let tokens = match fields.inputs("tokens") {
        Some(Inputs::One(ids)) => {
            ids.into_tokens("tokens", TOKEN_FORMS, tokenizer.size().max(*vocabulary))?
        }
        Some(Inputs::List(items)) if items.is_empty() => Vec::new(),
        Some(Inputs::List(_)) => {
            return Err(Error::invalid_field("tokens", format_args!("must be {TOKEN_FORMS}")));
        }
        None => {
            return Err(Error::invalid_field("tokens", format_args!("is required: {TOKEN_FORMS}")));
        }
    };
    if tokens.len() > MAX_TEXT_BYTES {
        let problem = format!(
            "has {} ids, over the limit of {MAX_TEXT_BYTES}; send them in parts",
            tokens.len()
        );
        return Err(Error::invalid_field("tokens", problem));
    }
    let byte_size: usize = tokens.iter().map(|&token| tokenizer.piece(token).len()).sum();
    if byte_size > MAX_DECODED_BYTES {
        let problem = format!(
            "spells {byte_size} bytes, over the limit of {MAX_DECODED_BYTES}; send them in parts"
        );
        return Err(Error::invalid_field("tokens", problem));
    }
    let text = tokenizer.decode(&tokens, fields.flag("skip_special_tokens")?.unwrap_or(false))?;
    shared.unknown.report(fields);
    let text = json!(text);
    Ok(format!(r#"{{"prompt":{text},"content":{text}}}"#))
}
