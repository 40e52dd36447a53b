//! The codecs of `/apply-template`, `/tokenize` and `/detokenize`, which show what a model would be
//! given, without running it.

use despina_chat::{ChatModel, Conversation};
use despina_tensor::{Error, Result};
use despina_text::{Fields, Language, MAX_TEXT_BYTES, Token, json::RawInputs};
use serde_json::json;

use crate::{
    chat,
    context::DecodeContext,
    conversation,
    json_text::{token_text, write_array},
};

/// The most token ids that `/detokenize` takes.
const MAX_TOKENS: usize = MAX_TEXT_BYTES;
/// The longest text that `/detokenize` returns.
const MAX_DECODED_BYTES: usize = 16 << 20;
const TOKEN_FORMS: &str = "an array of token ids";

/// Returns the text of a chat's prompt. The body may be a whole chat request, so the fields that this
/// endpoint has no use for get no warning.
pub fn apply_template(context: &DecodeContext, fields: &mut Fields) -> Result<String> {
    let model = context.chat_model_or_default(fields)?;
    let prompt = read_conversation(context, &model, fields)?.apply_template(&model, "messages")?;
    Ok(json!({"prompt": prompt}).to_string())
}

/// Returns the tokens of a text or of a chat. The fields may have vLLM's names or llama-server's.
pub fn tokenize(context: &DecodeContext, fields: &mut Fields) -> Result<String> {
    let model = context.chat_model_or_default(fields)?;
    let Language { tokenizer, context: max_model_len, .. } = &*model.language;
    fields.alias("content", "prompt");
    fields.alias("add_special", "add_special_tokens");
    let is_chat = fields.peek("messages").is_some();
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(!is_chat);
    let tokens = if is_chat {
        let conversation = read_conversation(context, &model, fields)?;
        let check_size = |text: &str| check_text_size("messages", text);
        conversation.tokenize(&model, "messages", add_special_tokens, check_size)?
    } else {
        let Some(text) = fields.text("prompt")? else {
            return Err(Error::invalid_field("prompt", "is required, or 'messages' in its place"));
        };
        check_text_size("prompt", &text)?;
        tokenizer.encode(&text, add_special_tokens)?
    };
    let count = tokens.len();
    let mut answer = format!(r#"{{"count":{count},"max_model_len":{max_model_len},"tokens":"#);
    write_array(&mut answer, &tokens);
    if fields.flag("return_token_strs")? == Some(true) {
        let text_of = |&token: &Token| json!(token_text(tokenizer.piece(token), ""));
        answer += r#","token_strs":"#;
        write_array(&mut answer, tokens.iter().map(text_of));
    }
    context.warn_of_unknown(fields);
    Ok(answer + "}")
}

/// Returns the text of some tokens, under both vLLM's name and llama-server's.
pub fn detokenize(context: &DecodeContext, fields: &mut Fields) -> Result<String> {
    let model = context.chat_model_or_default(fields)?;
    let Language { tokenizer, vocabulary, .. } = &*model.language;
    let tokens = read_tokens(fields, tokenizer.size().max(*vocabulary))?;
    let too_large = |problem: String| {
        Err(Error::invalid_field("tokens", problem).with_advice("send them in parts"))
    };
    if tokens.len() > MAX_TOKENS {
        return too_large(format!("has {} ids, over the limit of {MAX_TOKENS}", tokens.len()));
    }
    let byte_size: usize = tokens.iter().map(|&token| tokenizer.piece(token).len()).sum();
    if byte_size > MAX_DECODED_BYTES {
        return too_large(format!(
            "spells {byte_size} bytes, over the limit of {MAX_DECODED_BYTES}"
        ));
    }
    let skip_special_tokens = fields.flag("skip_special_tokens")?.unwrap_or(false);
    let text = tokenizer.decode(&tokens, skip_special_tokens)?;
    context.warn_of_unknown(fields);
    let text = json!(text);
    Ok(format!(r#"{{"prompt":{text},"content":{text}}}"#))
}

/// Reads a chat's conversation. Its tools are never called, so they may be any objects.
fn read_conversation(
    context: &DecodeContext,
    model: &ChatModel,
    fields: &mut Fields,
) -> Result<Conversation> {
    let tool_definitions = conversation::read_objects(fields, "tools")?.unwrap_or_default();
    chat::read_conversation(context, model, fields, tool_definitions)
}

fn check_text_size(field: &str, text: &str) -> Result<()> {
    if text.len() <= MAX_TEXT_BYTES {
        return Ok(());
    }
    let problem = format!("has {} bytes, over the limit of {MAX_TEXT_BYTES}", text.len());
    Err(Error::invalid_field(field, problem).with_advice("send it in parts"))
}

fn read_tokens(fields: &mut Fields, vocabulary: usize) -> Result<Vec<Token>> {
    match fields.inputs("tokens") {
        Some(RawInputs::One(ids)) => ids.into_tokens("tokens", TOKEN_FORMS, vocabulary),
        Some(RawInputs::List(items)) if items.is_empty() => Ok(Vec::new()),
        Some(RawInputs::List(_)) => {
            Err(Error::invalid_field("tokens", format_args!("must be {TOKEN_FORMS}")))
        }
        None => Err(Error::invalid_field("tokens", format_args!("is required: {TOKEN_FORMS}"))),
    }
}
