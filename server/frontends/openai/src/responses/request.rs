//! Rewrites a request as a chat's.

use despina_tensor::{Error, ErrorCode, Quoted, Result};
use despina_text::Fields;
use despina_text::mismatch;
use serde_json::{Map, Value, json};

use crate::{
    Shared,
    request::{self, Asked, Kind},
};

const STATELESS: &str = "nothing is stored, so send the whole conversation as 'input'";
/// A chat's names for fields, and ours.
const RENAMED: [(&str, &str); 2] = [("messages", "input"), ("response_format", "text.format")];

/// Also gives the settings that each response repeats. They are JSON text, since a tree would take
/// many times the memory for as long as the answer runs.
pub fn read(shared: &Shared, fields: &mut Fields) -> Result<(Asked, String)> {
    refuse_what_we_lack(fields)?;
    let defaults = json!({
        "instructions": null, "max_output_tokens": null, "metadata": {}, "parallel_tool_calls": true,
        "text": {"format": {"type": "text"}}, "tool_choice": "auto", "tools": [], "reasoning": null,
        "previous_response_id": null, "store": false, "truncation": "disabled",
    });
    let given =
        |(key, usual): (&String, &Value)| (key.clone(), fields.peek(key).unwrap_or(usual).clone());
    let mut settings: Map<_, _> = defaults.as_object().into_iter().flatten().map(given).collect();

    let instructions =
        fields.text("instructions")?.map(|text| json!({"role": "system", "content": text}));
    let mut messages = Vec::from_iter(instructions);
    match fields.take("input") {
        Some(Value::String(text)) => messages.push(json!({"role": "user", "content": text})),
        Some(Value::Array(items)) if !items.is_empty() => {
            (items.iter().enumerate())
                .try_for_each(|(at, item)| add(&mut messages, &format!("input[{at}]"), item))?;
        }
        other => {
            return Err(mismatch(
                "input",
                "a string, or an array of one item or more",
                &other.into(),
            ));
        }
    }
    fields.set("messages", messages.into());
    let tools = fields.array("tools")?.map(|tools| Vec::from_iter(tools.into_iter().map(nest)));
    fields.set("tools", tools.into());
    let max_tokens = fields.count("max_output_tokens", 1..=usize::MAX)?;
    fields.set("max_completion_tokens", max_tokens.into());
    for (name, key, chat_name) in
        [("text", "format", "response_format"), ("reasoning", "effort", "reasoning_effort")]
    {
        let mut members = Fields::new(fields.object(name)?.unwrap_or_default(), false);
        let mut value = members.take(key).unwrap_or_default();
        if value["type"] == "json_schema" {
            value = json!({"type": "json_schema", "json_schema": value});
        }
        fields.set(chat_name, value);
        shared.unknown.report(&members);
    }

    let asked = request::read(shared, Kind::Chat, fields).map_err(rename)?;
    let constrained_by = asked.constrained_by.as_ref().map(|field| own_name(field));
    // By way of the text, so that 0.7 stays 0.7.
    let number =
        |value: f32| value.to_string().parse().map_or(Value::Null, |value: f64| value.into());
    settings.insert("temperature".to_owned(), number(asked.sampling.temperature));
    settings.insert("top_p".to_owned(), number(asked.sampling.top_p));
    Ok((Asked { constrained_by, ..asked }, Value::from(settings).to_string()))
}

fn refuse_what_we_lack(fields: &mut Fields) -> Result<()> {
    for name in [
        "previous_response_id",
        "conversation",
        "prompt",
        "background",
        "store",
        "context_management",
    ] {
        fields.refuse_unless(name, |value| value == false, STATELESS)?;
    }
    fields.refuse_unless("truncation", |mode| mode == "disabled", "shorten the input yourself")?;
    let is_harmless = |all: &Value| {
        all.as_array().is_some_and(|all| !all.contains(&"message.output_text.logprobs".into()))
    };
    let chat = "use /v1/chat/completions";
    fields.refuse_unless(
        "include",
        is_harmless,
        "for log-probabilities, use /v1/chat/completions",
    )?;
    fields.refuse_unless("top_logprobs", |count| count == 0, chat)?;
    fields.refuse_unless("logprobs", |on| on == false, chat)?;
    fields.refuse_unless("n", |count| count == 1, chat)?;
    fields.refuse_unless("messages", |_| false, "send 'input'")?;
    fields.refuse_unless("response_format", |_| false, "send 'text.format'")
}

/// Chat templates expect a function one level down.
fn nest(mut tool: Value) -> Value {
    match tool.as_object_mut() {
        Some(members)
            if members.get("type") == Some(&"function".into())
                && !members.contains_key("function") =>
        {
            members.retain(|key, value| key != "type" && !value.is_null());
            json!({"type": "function", "function": tool})
        }
        _ => tool,
    }
}

/// A turn's reasoning, text and calls are items of their own here, and one message in a chat.
fn add(messages: &mut Vec<Value>, path: &str, item: &Value) -> Result<()> {
    let string = |key: &str| {
        item[key].as_str().ok_or_else(|| mismatch(&format!("{path}.{key}"), "a string", &item[key]))
    };
    let text = |key: &str| join(&format!("{path}.{key}"), &item[key]);
    let mut turn = |key: &str| {
        let is_open = |last: &Value| {
            last["role"] == "assistant"
                && (key == "tool_calls" || (last[key].is_null() && last["content"].is_null()))
        };
        if !messages.last().is_some_and(is_open) {
            messages.push(json!({"role": "assistant", "content": null}));
        }
        messages.len() - 1
    };
    match item["type"].as_str() {
        _ if !item.is_object() => return Err(mismatch(path, "an object", item)),
        Some("message") | None if item["role"] == "assistant" => {
            let at = turn("content");
            messages[at]["content"] = text("content")?.into();
        }
        Some("message") | None
            if item["type"].is_string() || item["id"].is_null() || !item["role"].is_null() =>
        {
            let role =
                ["user", "system", "developer"].into_iter().find(|role| item["role"] == *role);
            let mismatch = || {
                mismatch(
                    &format!("{path}.role"),
                    "user, assistant, system or developer",
                    &item["role"],
                )
            };
            messages.push(json!({"role": role.ok_or_else(mismatch)?, "content": text("content")?}));
        }
        Some("function_call") => {
            let function = json!({"name": string("name")?, "arguments": string("arguments")?});
            let (call, at) = (
                json!({"id": string("call_id")?, "type": "function", "function": function}),
                turn("tool_calls"),
            );
            match &mut messages[at]["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        Some("function_call_output") => {
            messages.push(json!({"role": "tool", "tool_call_id": string("call_id")?, "content": text("output")?}));
        }
        // Another server's may be encrypted, or only a summary.
        Some("reasoning") if item["content"].as_array().is_none_or(Vec::is_empty) => {}
        Some("reasoning") => {
            let at = turn("reasoning_content");
            messages[at]["reasoning_content"] = text("content")?.into();
        }
        kind => {
            let kind = kind.unwrap_or("item_reference");
            let advice = if kind == "item_reference" {
                STATELESS
            } else {
                "messages, reasoning and function calls are"
            };
            let error = Error::invalid_field(
                path,
                format_args!("has type {}, which is not supported; {advice}", Quoted(kind)),
            );
            return Err(error.with_code(ErrorCode::UnsupportedParameter));
        }
    }
    Ok(())
}

fn join(path: &str, content: &Value) -> Result<String> {
    let text = |(at, part): (usize, &Value)| {
        let text = match part["type"].as_str() {
            Some("input_text" | "output_text" | "reasoning_text" | "text") => &part["text"],
            Some("refusal") => &part["refusal"],
            Some(kind) => {
                let problem =
                    format_args!("has type {}, but this model takes only text", Quoted(kind));
                return Err(Error::invalid_field(&format!("{path}[{at}]"), problem));
            }
            None => &Value::Null,
        };
        text.as_str().map(str::to_owned).ok_or_else(|| {
            mismatch(&format!("{path}[{at}]"), "an object with a 'type' and a 'text'", part)
        })
    };
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            Ok(parts.iter().enumerate().map(text).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        other => Err(mismatch(path, "a string or an array of parts", other)),
    }
}

fn own_name(field: &str) -> String {
    let field = field.replace(".json_schema", "").replace(".function", "");
    RENAMED.iter().fold(field, |field, (chat, own)| field.replacen(chat, own, 1))
}

fn rename(error: Error) -> Error {
    let Some(field) = error.field() else { return error };
    let own = own_name(field);
    let message = error.message().replacen(&format!("'{field}'"), &format!("'{own}'"), 1);
    let message = message.replace("max_tokens", "max_output_tokens");
    let renamed = Error::new(error.kind(), message).with_field(&own);
    error.code().into_iter().fold(renamed, Error::with_code)
}
