//! Checks a request's messages, and puts them in the form that templates are written for.

use despina_tensor::{Error, Quoted, Result};
use despina_text::json::Budget;
use despina_text::mismatch;
use serde_json::{Map, Value, json};

use super::parts::Parts;

/// Some templates insist on nine letters and digits.
const FUNCTION_CALL_ID: &str = "function0";
pub const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

/// `budget` is for the arguments of all the request's calls, which are JSON inside its strings.
pub fn normalize(
    path: &str,
    message: Value,
    knows_developer: bool,
    given: &mut Parts,
    budget: &Budget,
) -> Result<Value> {
    let Value::Object(mut message) = message else {
        return Err(mismatch(path, "an object", &message));
    };
    // Templates ask whether a key is there, and clients send every key, if only as null.
    message.retain(|key, value| {
        key == "content" || !(value.is_null() || (key == "tool_calls" && *value == json!([])))
    });
    let mut message = Value::Object(message);
    let role = ROLES.into_iter().find(|role| message["role"] == *role).ok_or_else(|| {
        mismatch(
            &format!("{path}.role"),
            format_args!("one of {}", ROLES.join(", ")),
            &message["role"],
        )
    })?;
    if role == "developer" && !knows_developer {
        message["role"] = "system".into();
    }
    let content = format!("{path}.content");
    match message.get_mut("content") {
        Some(Value::String(_)) => {}
        Some(Value::Array(parts)) => {
            let texts = texts(&content, parts)?;
            message["content"] = texts.join("\n").into();
            given.remember(texts);
        }
        None | Some(Value::Null) if role == "assistant" || role == "function" => {}
        other => {
            let given = other.map_or(&Value::Null, |other| other);
            return Err(mismatch(&content, "a string or an array of parts", given));
        }
    }
    match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) => {
            for (at, call) in calls.iter_mut().enumerate() {
                read_call(&format!("{path}.tool_calls[{at}]"), call, budget)?;
            }
        }
        Some(other) => {
            return Err(mismatch(&format!("{path}.tool_calls"), "an array", other));
        }
        None => {}
    }
    let mut take = |key: &str| message.as_object_mut().and_then(|it| it.shift_remove(key));
    let [function, refusal, audio] = ["function_call", "refusal", "audio"].map(&mut take);
    if audio.is_some() {
        return Err(Error::invalid_field(
            &format!("{path}.audio"),
            "is not supported; send its text",
        ));
    }
    if let Some(function) = function {
        let mut call = json!({"id": FUNCTION_CALL_ID, "type": "function", "function": function});
        read_call(&format!("{path}.function_call"), &mut call, budget)?;
        match &mut message["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }
    match refusal {
        Some(Value::String(text)) if text.is_empty() => {}
        Some(Value::String(text)) => super::general::append(&mut message, &text),
        Some(other) => return Err(mismatch(&format!("{path}.refusal"), "a string", &other)),
        None => {}
    }
    match message.get("name").filter(|name| !name.is_string()) {
        Some(other) => Err(mismatch(&format!("{path}.name"), "a string", other)),
        None => Ok(message),
    }
}

fn texts(path: &str, parts: &[Value]) -> Result<Vec<String>> {
    let mut texts = Vec::new();
    for (at, part) in parts.iter().enumerate() {
        let path = format!("{path}[{at}]");
        texts.push(match part["type"].as_str() {
            Some(kind @ ("text" | "refusal")) => part[kind]
                .as_str()
                .ok_or_else(|| mismatch(&format!("{path}.{kind}"), "a string", &part[kind]))?,
            Some(kind) => {
                let problem = format_args!(
                    "has type {}, but this model takes only 'text' parts",
                    Quoted(kind)
                );
                return Err(Error::invalid_field(&path, problem));
            }
            None => {
                part.as_str().ok_or_else(|| mismatch(&path, "an object with a 'type'", part))?
            }
        });
    }
    Ok(texts.into_iter().map(str::to_owned).collect())
}

/// Arguments that are not JSON stay a string, so that one bad turn does not end a conversation.
fn read_call(path: &str, call: &mut Value, budget: &Budget) -> Result<()> {
    if !call.is_object() {
        return Err(mismatch(path, "an object", call));
    }
    // Templates know only functions.
    if let Some(custom) = call.get("custom").filter(|custom| custom.is_object()) {
        let function = json!({"name": custom["name"], "arguments": {"input": custom["input"]}});
        *call = json!({"id": call["id"], "type": "function", "function": function});
    }
    if !call["function"]["name"].is_string() && !call["name"].is_string() {
        return Err(Error::invalid_field(path, "needs the 'name' of the function that was called"));
    }
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(text) = arguments.as_str()
        && let Some(parsed @ Value::Object(_)) = budget.parse(
            "the text of the calls' arguments",
            if text.trim().is_empty() { "{}" } else { text },
        )?
    {
        *arguments = parsed;
    }
    Ok(())
}

/// Replaces what the API allows and many templates fail on. Gives whether there was any.
pub fn simplify(variables: &mut Map<String, Value>, shows_calls: bool) -> bool {
    let mut changed = false;
    for message in variables["messages"].as_array_mut().into_iter().flatten() {
        if message["content"].is_null() {
            // A model that sees an empty turn of its own goes on to give another.
            let calls =
                message["tool_calls"].as_array().filter(|_| !shows_calls).into_iter().flatten();
            let text = Vec::from_iter(calls.map(|call| call["function"].to_string())).join("\n");
            (message["content"], changed) = (text.into(), true);
        }
        let calls =
            message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
        for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")) {
            if !arguments.is_object() {
                (*arguments, changed) = (json!({"arguments": arguments.take()}), true);
            }
        }
    }
    changed
}
