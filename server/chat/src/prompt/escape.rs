//! Marks the caller's text among a template's variables, so that none of it becomes a control token.

use despina_tensor::Result;
use despina_text::{Escaper, Language};
use serde_json::Value;

use super::variables::{Variables, role};
use crate::reasoning::{ReasoningFormat, THINK};

/// Marks each string and each key that came from the caller. `field` is the caller's name for the
/// messages, which errors use.
pub fn mark_variables(
    escaper: &Escaper<'_>,
    language: &Language,
    reasoning: Option<ReasoningFormat>,
    field: &str,
    variables: &mut Variables,
) -> Result<()> {
    let mark = |text: &mut String, allowed: &[&str]| {
        // The prompt's size has been checked, but a template need not show each text.
        language.check_bytes(field, text)?;
        escaper.escape(text, allowed)
    };
    let block = match reasoning {
        Some(ReasoningFormat::Block(block)) => block,
        _ => &THINK,
    };
    let block_markers = [block.opener(), block.close];
    for (name, value) in variables {
        // A request may choose another token as `bos_token` or the like, but only a single one.
        let is_single_token = name.ends_with("_token")
            && value.as_str().is_some_and(|text| language.tokenizer.is_single_token(text));
        if is_single_token || language.templates.special_tokens.get(name) == Some(value) {
            continue;
        }
        let Some(messages) = value.as_array_mut().filter(|_| name == "messages") else {
            for_each_string(value, &|text| mark(text, &[]))?;
            continue;
        };
        for message in messages {
            // Templates look for the reasoning block in the model's own turns.
            let allowed = if role(message) == "assistant" { &block_markers[..] } else { &[] };
            for_each_string(message, &|text| mark(text, allowed))?;
        }
    }
    Ok(())
}

/// Calls `edit` on each string and each key in `value`.
fn for_each_string(value: &mut Value, edit: &impl Fn(&mut String) -> Result<()>) -> Result<()> {
    match value {
        Value::String(text) => edit(text)?,
        Value::Array(items) => {
            for item in items {
                for_each_string(item, edit)?;
            }
        }
        Value::Object(members) => {
            for (mut key, mut member) in std::mem::take(members) {
                edit(&mut key)?;
                for_each_string(&mut member, edit)?;
                members.insert(key, member);
            }
        }
        _ => {}
    }
    Ok(())
}
