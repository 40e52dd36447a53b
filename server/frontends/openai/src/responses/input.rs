//! Reads the `instructions` and the `input` of a request into chat messages.
//!
//! The reasoning, the text and each call of an assistant's turn are separate items here, and become
//! one message.

use despina_chat::{ChatMessage, ContentPart, MessageRole, ToolCall};
use despina_tensor::{Error, ErrorCode, Quoted, Result};
use despina_text::{Fields, mismatch};
use serde_json::Value;

use super::STATELESS;

pub fn read(fields: &mut Fields) -> Result<Vec<ChatMessage>> {
    let mut messages = Vec::new();
    if let Some(instructions) = fields.text("instructions")? {
        messages.push(ChatMessage::with_text(MessageRole::System, instructions));
    }
    match fields.take("input").unwrap_or_default() {
        Value::String(text) => messages.push(ChatMessage::with_text(MessageRole::User, text)),
        Value::Array(items) if !items.is_empty() => {
            for (index, value) in items.iter().enumerate() {
                InputItem { path: format!("input[{index}]"), value }.add_to(&mut messages)?;
            }
        }
        other => {
            return Err(mismatch("input", "a string, or an array of one item or more", &other));
        }
    }
    Ok(messages)
}

/// One item of `input`, with its path for errors.
struct InputItem<'a> {
    path: String,
    value: &'a Value,
}

impl InputItem<'_> {
    fn add_to(&self, messages: &mut Vec<ChatMessage>) -> Result<()> {
        let item = self.value;
        if !item.is_object() {
            return Err(mismatch(&self.path, "an object", item));
        }
        match self.kind() {
            "message" if item["role"] == "assistant" => {
                let text = self.text("content")?;
                let turn = assistant_turn(messages, |turn| turn.content.is_none());
                turn.content = Some(vec![ContentPart::Text(text)]);
            }
            "message" => messages.push(ChatMessage::with_text(self.role()?, self.text("content")?)),
            "function_call" => {
                let name = self.string("name")?;
                let arguments = self.string("arguments")?;
                let call =
                    ToolCall::new(self.string("call_id")?.into(), name.into(), arguments.into());
                let turn = assistant_turn(messages, |_| true);
                turn.place_key("tool_calls");
                turn.tool_calls.push(call);
            }
            "function_call_output" => {
                let tool_call_id = Some(self.string("call_id")?.to_owned());
                let result = ChatMessage::with_text(MessageRole::Tool, self.text("output")?);
                messages.push(ChatMessage { tool_call_id, ..result });
            }
            // Another server's reasoning may be encrypted, or only a summary.
            "reasoning" if item["content"].as_array().is_none_or(Vec::is_empty) => {}
            "reasoning" => {
                let text = self.text("content")?;
                let has_room =
                    |turn: &ChatMessage| turn.reasoning.is_none() && turn.content.is_none();
                let turn = assistant_turn(messages, has_room);
                turn.place_key("reasoning_content");
                turn.reasoning = Some(text);
            }
            kind => {
                let advice = match kind {
                    "item_reference" => STATELESS,
                    _ => "messages, reasoning and function calls are",
                };
                let problem = format!("has type {}, which is not supported", Quoted(kind));
                let error = Error::invalid_field(&self.path, problem).with_advice(advice);
                return Err(error.with_code(ErrorCode::UnsupportedParameter));
            }
        }
        Ok(())
    }

    /// Returns the item's type. A message may leave that out, and so may a reference, which has only
    /// an id.
    fn kind(&self) -> &str {
        let item = self.value;
        let is_reference = !item["id"].is_null() && item["role"].is_null();
        item["type"].as_str().unwrap_or(if is_reference { "item_reference" } else { "message" })
    }

    /// Returns the role of a message that is not the assistant's.
    fn role(&self) -> Result<MessageRole> {
        let given = &self.value["role"];
        let roles = [MessageRole::User, MessageRole::System, MessageRole::Developer];
        roles.into_iter().find(|role| given == role.name()).ok_or_else(|| {
            mismatch(&format!("{}.role", self.path), "user, assistant, system or developer", given)
        })
    }

    fn string(&self, key: &str) -> Result<&str> {
        let given = &self.value[key];
        given.as_str().ok_or_else(|| mismatch(&format!("{}.{key}", self.path), "a string", given))
    }

    /// Returns the text under `key`, which is a string, or parts that are joined with newlines.
    fn text(&self, key: &str) -> Result<String> {
        let path = format!("{}.{key}", self.path);
        match &self.value[key] {
            Value::String(text) => Ok(text.clone()),
            Value::Array(parts) => {
                let texts =
                    parts.iter().enumerate().map(|(index, part)| part_text(&path, index, part));
                Ok(texts.collect::<Result<Vec<_>>>()?.join("\n"))
            }
            other => Err(mismatch(&path, "a string or an array of parts", other)),
        }
    }
}

/// Returns the text of the part at `index` in the array at `path`.
fn part_text<'a>(path: &str, index: usize, part: &'a Value) -> Result<&'a str> {
    let text = match part["type"].as_str() {
        Some("input_text" | "output_text" | "reasoning_text" | "text") => part["text"].as_str(),
        Some("refusal") => part["refusal"].as_str(),
        Some(kind) => {
            let problem = format!("has type {}, but this model takes only text", Quoted(kind));
            return Err(Error::invalid_field(&format!("{path}[{index}]"), problem));
        }
        None => None,
    };
    let expected = "an object with a 'type' and a 'text'";
    text.ok_or_else(|| mismatch(&format!("{path}[{index}]"), expected, part))
}

/// Returns the assistant's turn that the next item belongs to. That is the last message if it is the
/// assistant's and `has_room`, and otherwise a new one.
fn assistant_turn(
    messages: &mut Vec<ChatMessage>,
    has_room: impl Fn(&ChatMessage) -> bool,
) -> &mut ChatMessage {
    if !messages.last().is_some_and(|last| last.role == MessageRole::Assistant && has_room(last)) {
        let mut turn = ChatMessage::new(MessageRole::Assistant);
        // Templates see a null content in a turn that has only reasoning or calls.
        turn.place_key("role");
        turn.place_key("content");
        messages.push(turn);
    }
    messages.last_mut().expect("there is a turn by now")
}
