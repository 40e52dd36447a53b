//! Writes the choices of a chat completion, whole or as chunks.

use std::fmt::Write;

use despina_chat::{ChatEvent, ChatStream, ContentDelta};
use despina_text::{Token, TokenLogprobs, Tokenizer};
use serde_json::{Value, json};

use crate::{
    choices::ChoiceFormat,
    json_text::{token_text, write_array},
};

/// The form of a chat's choice, which holds a `message`, or in a stream a `delta`.
pub struct ChatFormat;

impl ChoiceFormat for ChatFormat {
    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";
    // OpenAI ends a chat with a chunk that has no text, and some clients rely on that.
    const FINISHES_IN_OWN_CHUNK: bool = true;

    fn opening_choice(index: usize) -> Option<Value> {
        let delta = json!({"role": "assistant", "content": ""});
        Some(json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null}))
    }

    fn write_members(&mut self, out: &mut String, stream: &ChatStream, event: &ChatEvent) {
        let is_streamed = stream.is_streamed();
        let _ = if is_streamed {
            write!(out, r#""delta":{}"#, delta(event))
        } else {
            write!(out, r#""message":{}"#, message(event))
        };
        *out += r#","logprobs":"#;
        let logprobs = &event.logprobs.tokens;
        if !stream.has_logprobs() || (is_streamed && logprobs.is_empty()) {
            *out += "null";
        } else {
            write_logprobs(out, stream.tokenizer(), logprobs);
        }
    }
}

/// Returns the whole message of a choice. Its content is null only beside calls.
fn message(event: &ChatEvent) -> Value {
    let mut message = json!({"role": "assistant", "content": null, "refusal": null});
    add_content(&mut message, &event.content, CallIndex::Omitted);
    if message["content"].is_null() && message["tool_calls"].is_null() {
        message["content"] = "".into();
    }
    message
}

/// Returns what is new of a message. Only the delta that finishes a choice is an empty object.
fn delta(event: &ChatEvent) -> Value {
    let mut delta = json!({});
    add_content(&mut delta, &event.content, CallIndex::Included);
    if event.content.is_empty() && event.finish_reason.is_none() {
        delta["content"] = "".into();
    }
    delta
}

/// Whether a call's object has its index, by which a client joins the chunks of a stream.
#[derive(PartialEq)]
enum CallIndex {
    Included,
    Omitted,
}

fn add_content(message: &mut Value, content: &[ContentDelta], call_index: CallIndex) {
    let mut calls: Vec<Value> = Vec::new();
    for delta in content {
        match delta {
            ContentDelta::Text(text) => append(&mut message["content"], text),
            ContentDelta::Reasoning(text) => append(&mut message["reasoning_content"], text),
            ContentDelta::ToolCallStart { index, id, name } => {
                let function = json!({"name": name, "arguments": ""});
                let mut call = json!({"id": id, "type": "function", "function": function});
                if call_index == CallIndex::Included {
                    call["index"] = (*index).into();
                }
                calls.push(call);
            }
            ContentDelta::ToolCallArguments { index, text } => match calls.last_mut() {
                Some(call) => append(&mut call["function"]["arguments"], text),
                // The call began in an earlier chunk.
                None => calls.push(json!({"index": index, "function": {"arguments": text}})),
            },
        }
    }
    if !calls.is_empty() {
        message["tool_calls"] = calls.into();
    }
}

/// Adds text to a member that is a string, or is still null.
fn append(member: &mut Value, text: &str) {
    match member {
        Value::String(joined) => joined.push_str(text),
        null => *null = text.into(),
    }
}

fn write_logprobs(out: &mut String, tokenizer: &Tokenizer, positions: &[TokenLogprobs]) {
    let entry = |(token, logprob): (Token, f32)| {
        let bytes = tokenizer.piece(token);
        json!({"token": token_text(bytes, ""), "logprob": logprob, "bytes": bytes})
    };
    let position = |position: &TokenLogprobs| {
        let mut chosen = entry((position.token, position.logprob));
        chosen["top_logprobs"] = position.top.iter().copied().map(entry).collect();
        chosen
    };
    *out += r#"{"content":"#;
    write_array(out, positions.iter().map(position));
    *out += r#","refusal":null}"#;
}
