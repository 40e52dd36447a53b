//! The routes that show what a model would be given, without running it.

use despina_text::{Fault, Fields, Language, Token};
use serde_json::{Value, json};

use crate::{Shared, messages::Conversation, models};

/// Tokenising takes about two hundred times the text's size in memory.
const MAX_TEXT_BYTES: usize = 2 << 20;

/// It takes a whole chat request, so the fields that are about sampling go unremarked.
pub fn apply_template(shared: &Shared, fields: &mut Fields) -> Result<Value, Fault> {
    let speaker = models::named_or_only(shared, fields)?;
    Ok(json!({"prompt": Conversation::read(shared, &speaker, fields)?.apply_template()?}))
}

/// Takes vLLM's names, and llama-server's.
pub fn tokenize(shared: &Shared, fields: &mut Fields) -> Result<Value, Fault> {
    let speaker = models::named_or_only(shared, fields)?;
    let Language { tokenizer, context, .. } = &*speaker.language;
    fields.alias("content", "prompt");
    fields.alias("add_special", "add_special_tokens");
    let is_chat = fields.peek("messages").is_some();
    let field = if is_chat { "messages" } else { "prompt" };
    let check_size = |text: &str| match text.len() {
        ..=MAX_TEXT_BYTES => Ok(()),
        size => Err(Fault::new(
            field,
            format_args!("has {size} bytes, over the limit of {MAX_TEXT_BYTES}; send it in parts"),
        )),
    };
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(!is_chat);
    let tokens = if is_chat {
        let conversation = Conversation::read(shared, &speaker, fields)?;
        conversation.into_prompt(add_special_tokens, check_size)?.tokens
    } else {
        let missing = || Fault::new("prompt", "is required, or 'messages' in its place");
        let text = fields.text("prompt")?.ok_or_else(missing)?;
        check_size(&text)?;
        tokenizer.encode(&text, add_special_tokens)?
    };
    let mut answer = json!({"count": tokens.len(), "max_model_len": context, "tokens": tokens});
    if fields.flag("return_token_strs")? == Some(true) {
        let spell = |&token: &Token| crate::logprobs::spell(tokenizer.piece(token), "");
        answer["token_strs"] = tokens.iter().map(spell).collect();
    }
    shared.unknown.report(fields);
    Ok(answer)
}

pub fn detokenize(shared: &Shared, fields: &mut Fields) -> Result<Value, Fault> {
    let speaker = models::named_or_only(shared, fields)?;
    let Language { tokenizer, vocabulary, .. } = &*speaker.language;
    let tokens = fields.tokens("tokens", tokenizer.size().max(*vocabulary))?;
    let tokens =
        tokens.ok_or_else(|| Fault::new("tokens", "is required: an array of token ids"))?;
    if tokens.len() > MAX_TEXT_BYTES {
        let problem = format!(
            "has {} ids, over the limit of {MAX_TEXT_BYTES}; send them in parts",
            tokens.len()
        );
        return Err(Fault::new("tokens", problem));
    }
    let text = tokenizer.decode(&tokens, fields.flag("skip_special_tokens")?.unwrap_or(false))?;
    shared.unknown.report(fields);
    Ok(json!({"prompt": text, "content": text}))
}
