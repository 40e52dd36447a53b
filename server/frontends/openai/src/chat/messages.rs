//! Reads a chat's `messages`.

use despina_chat::{ChatMessage, ContentPart, MessageRole, ToolCall};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{Fields, mismatch};
use serde_json::{Map, Value, json};

use crate::conversation;

/// The id that a legacy `function_call` is given. Some templates insist on nine letters and digits.
const FUNCTION_CALL_ID: &str = "function0";

pub fn read(fields: &mut Fields) -> Result<Vec<ChatMessage>> {
    let given = fields.array("messages")?.unwrap_or_default();
    if given.is_empty() {
        return Err(conversation::no_messages("messages"));
    }
    let mut messages = Vec::with_capacity(given.len());
    for (index, message) in given.into_iter().enumerate() {
        messages.push(read_message(&format!("messages[{index}]"), message)?);
    }
    Ok(messages)
}

/// Takes the typed members out of a message's object. Each leaves a null in its place, so that what
/// remains has the order of all keys, and any keys that we do not know, for the template.
fn read_message(path: &str, message: Value) -> Result<ChatMessage> {
    let Value::Object(mut object) = message else {
        return Err(mismatch(path, "an object", &message));
    };
    // Templates ask whether a key is there, and clients send every key, if only as null.
    object.retain(|key, value| {
        let is_unset = value.is_null() || (key == "tool_calls" && *value == json!([]));
        key == "content" || !is_unset
    });
    let role = read_role(path, &take(&mut object, "role"))?;
    let content = read_content(path, role, take(&mut object, "content"))?;
    let mut tool_calls = read_tool_calls(path, take(&mut object, "tool_calls"))?;
    if object.contains_key("audio") {
        let error = Error::invalid_field(&format!("{path}.audio"), "is not supported");
        return Err(error.with_advice("send its text"));
    }
    if let Some(function) = object.shift_remove("function_call") {
        let call = json!({"id": FUNCTION_CALL_ID, "type": "function", "function": function});
        tool_calls.push(read_tool_call(&format!("{path}.function_call"), call)?);
    }
    let refusal = optional_string(path, "refusal", object.shift_remove("refusal").into())?;
    let name = optional_string(path, "name", take(&mut object, "name"))?;
    Ok(ChatMessage {
        role,
        content,
        refusal,
        reasoning: take_if_string(&mut object, "reasoning_content"),
        tool_calls,
        tool_call_id: take_if_string(&mut object, "tool_call_id"),
        name,
        template_keys: object,
    })
}

fn read_role(path: &str, given: &Value) -> Result<MessageRole> {
    MessageRole::ALL.into_iter().find(|role| given == role.name()).ok_or_else(|| {
        let names = MessageRole::ALL.map(MessageRole::name).join(", ");
        mismatch(&format!("{path}.role"), format_args!("one of {names}"), given)
    })
}

fn read_content(path: &str, role: MessageRole, given: Value) -> Result<Option<Vec<ContentPart>>> {
    match given {
        Value::String(text) => Ok(Some(vec![ContentPart::Text(text)])),
        Value::Array(given_parts) => {
            let mut parts = Vec::with_capacity(given_parts.len());
            for (index, part) in given_parts.into_iter().enumerate() {
                parts.push(read_part(&format!("{path}.content[{index}]"), part)?);
            }
            Ok(Some(parts))
        }
        Value::Null if matches!(role, MessageRole::Assistant | MessageRole::Function) => Ok(None),
        other => Err(mismatch(&format!("{path}.content"), "a string or an array of parts", &other)),
    }
}

fn read_part(path: &str, mut part: Value) -> Result<ContentPart> {
    if let Value::String(text) = part {
        return Ok(ContentPart::Text(text));
    }
    let key = match part["type"].as_str() {
        Some("text") => "text",
        Some("refusal") => "refusal",
        Some("thinking") => return read_thinking(path, &part["thinking"]),
        Some(kind) => {
            let problem =
                format!("has type {}, but this model takes only 'text' parts", Quoted(kind));
            return Err(Error::invalid_field(path, problem));
        }
        None => return Err(mismatch(path, "an object with a 'type'", &part)),
    };
    match part[key].take() {
        Value::String(text) => Ok(ContentPart::Text(text)),
        other => Err(mismatch(&format!("{path}.{key}"), "a string", &other)),
    }
}

/// Reads a part that holds reasoning, which Mistral's API has as a string or as parts of text.
fn read_thinking(path: &str, given: &Value) -> Result<ContentPart> {
    let text = match given {
        Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        other => other.as_str().map(str::to_owned),
    };
    let expected = "a string or an array of text parts";
    text.map(ContentPart::Thinking)
        .ok_or_else(|| mismatch(&format!("{path}.thinking"), expected, given))
}

fn read_tool_calls(path: &str, given: Value) -> Result<Vec<ToolCall>> {
    match given {
        Value::Null => Ok(Vec::new()),
        Value::Array(calls) => {
            let read = |(index, call)| read_tool_call(&format!("{path}.tool_calls[{index}]"), call);
            calls.into_iter().enumerate().map(read).collect()
        }
        other => Err(mismatch(&format!("{path}.tool_calls"), "an array", &other)),
    }
}

fn read_tool_call(path: &str, given: Value) -> Result<ToolCall> {
    if !given.is_object() {
        return Err(mismatch(path, "an object", &given));
    }
    let custom = &given["custom"];
    let call = if custom.is_object() {
        // Templates know only functions, so a custom tool's input becomes a function's one argument.
        let arguments = json!({"input": custom["input"]});
        ToolCall::new(given["id"].clone(), custom["name"].clone(), arguments)
    } else {
        ToolCall::verbatim(given)
    };
    if call.name().is_none() {
        return Err(Error::invalid_field(path, "needs the 'name' of the function that was called"));
    }
    Ok(call)
}

fn optional_string(path: &str, key: &str, given: Value) -> Result<Option<String>> {
    match given {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text)),
        other => Err(mismatch(&format!("{path}.{key}"), "a string", &other)),
    }
}

/// Takes the value of `key`, which is null if the key is absent, and leaves the key in its place.
fn take(object: &mut Map<String, Value>, key: &str) -> Value {
    object.get_mut(key).map(Value::take).unwrap_or_default()
}

/// Takes the value of `key` if that is a string. The template gets any other value as it is.
fn take_if_string(object: &mut Map<String, Value>, key: &str) -> Option<String> {
    match object.get_mut(key).filter(|value| value.is_string())?.take() {
        Value::String(text) => Some(text),
        _ => None,
    }
}
