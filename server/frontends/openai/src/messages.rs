//! From a chat request's messages to the text of its prompt.

use despina_tensor::{Error, Quoted};
use despina_text::{Fault, Fields, template};
use serde_json::{Map, Value, json};

use crate::{
    Shared,
    models::Speaker,
    parser::THINK,
    tools::{Format, Reasoning},
};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

/// With what the template shows of the answer.
pub struct Rendered {
    pub prompt: String,
    pub format: Option<Format>,
    pub reasoning: Reasoning,
}

pub fn render(shared: &Shared, speaker: &Speaker, fields: &mut Fields) -> Result<Rendered, Fault> {
    let templates = &speaker.language.templates;
    let tools = objects(fields, "tools")?.filter(|tools| !tools.is_empty());
    let foreign = fields.text("chat_template")?;
    let (source, sandbox) = match (&foreign, &shared.sandbox, templates.choose(tools.is_some())) {
        (Some(source), Some(sandbox), _) => (source.as_str(), Some(sandbox)),
        (Some(_), None, _) => {
            return Err(Fault::new(
                "chat_template",
                "needs a server that was started with --trust-request-chat-template",
            ));
        }
        (None, _, Some(source)) => (source, None),
        (None, _, None) => {
            return Err(Fault::from(Error::invalid(format!(
                "model {} has no chat template; use /v1/completions, or start the server with --chat-template FILE",
                Quoted(&speaker.name)
            ))));
        }
    };
    let given = fields.array("messages")?.filter(|messages| !messages.is_empty());
    let given = given
        .ok_or_else(|| Fault::new("messages", "is required: an array of at least one message"))?;
    let knows_developer = source.contains("'developer'") || source.contains("\"developer\"");
    let messages = given
        .into_iter()
        .enumerate()
        .map(|(at, message)| normalize(&format!("messages[{at}]"), message, knows_developer));
    let mut messages = messages.collect::<Result<Vec<_>, _>>()?;

    let continues = fields.flag("continue_final_message")?.unwrap_or(false);
    let opens_turn = fields.flag("add_generation_prompt")?.unwrap_or(!continues);
    if continues && opens_turn {
        return Err(Fault::new("continue_final_message", "cannot go with 'add_generation_prompt'"));
    }
    // The text itself could also occur in what the template puts after it. The space shows whether
    // the template trims.
    let mark = continues.then(|| format!("END{:x}", fastrand::u128(..)));
    if let Some((mark, last)) = mark.as_ref().zip(messages.last_mut()) {
        last["content"] = format!("{}{mark} ", last["content"].as_str().unwrap_or_default()).into();
    }
    let mut variables = templates.special_tokens.clone();
    variables.insert("tools".to_owned(), tools.into());
    variables.insert("documents".to_owned(), objects(fields, "documents")?.into());
    variables.insert("add_generation_prompt".to_owned(), opens_turn.into());
    if source.contains("reasoning_effort") {
        variables.extend(
            fields
                .text("reasoning_effort")?
                .map(|effort| ("reasoning_effort".to_owned(), effort.into())),
        );
    }
    variables.extend(fields.object("chat_template_kwargs")?.unwrap_or_default());
    variables.insert("messages".to_owned(), messages.into());

    let render = |variables: &Map<String, Value>| match sandbox {
        Some(sandbox) => sandbox.render(source, variables),
        None => template::render(source, variables),
    };
    let mut prompt = render(&variables)
        .or_else(|first| {
            if simplify(&mut variables, source.contains("tool_calls")) {
                render(&variables)
            } else {
                Err(first)
            }
        })
        .map_err(|error| Fault {
            error,
            field: Some(if sandbox.is_some() { "chat_template" } else { "messages" }.to_owned()),
            code: None,
        })?;
    if let Some(mark) = mark {
        let (kept, rest) = prompt.rsplit_once(&mark).ok_or_else(|| {
            Fault::new(
                "continue_final_message",
                "needs a last message whose text the template keeps",
            )
        })?;
        prompt.truncate(if rest.starts_with(' ') { kept } else { kept.trim_end() }.len());
    }
    let can_reason = THINK
        .iter()
        .any(|marker| source.contains(marker) || speaker.language.tokenizer.has_added(marker));
    let reasoning = Reasoning::after(&prompt, can_reason);
    Ok(Rendered { prompt, format: Format::of_template(source), reasoning })
}

fn objects(fields: &mut Fields, name: &'static str) -> Result<Option<Vec<Value>>, Fault> {
    let items = fields.array(name)?;
    match items.iter().flatten().enumerate().find(|(_, item)| !item.is_object()) {
        Some((at, other)) => Err(Fault::mismatch(&format!("{name}[{at}]"), "an object", other)),
        None => Ok(items),
    }
}

/// Puts a message in the form that templates are written for.
fn normalize(path: &str, message: Value, knows_developer: bool) -> Result<Value, Fault> {
    let Value::Object(mut message) = message else {
        return Err(Fault::mismatch(path, "an object", &message));
    };
    // Templates ask whether a key is there, and clients send every key, if only as null.
    message.retain(|key, value| {
        key == "content" || !(value.is_null() || (key == "tool_calls" && *value == json!([])))
    });
    let mut message = Value::Object(message);
    let role = ROLES.into_iter().find(|role| message["role"] == *role).ok_or_else(|| {
        Fault::mismatch(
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
        Some(Value::Array(parts)) => message["content"] = join(&content, parts)?.into(),
        None | Some(Value::Null) if role == "assistant" || role == "function" => {}
        other => {
            let given = other.map_or(&Value::Null, |other| other);
            return Err(Fault::mismatch(&content, "a string or an array of parts", given));
        }
    }
    match message.get_mut("tool_calls") {
        Some(Value::Array(calls)) => {
            for (at, call) in calls.iter_mut().enumerate() {
                parse_arguments(&format!("{path}.tool_calls[{at}]"), call)?;
            }
        }
        Some(other) => {
            return Err(Fault::mismatch(&format!("{path}.tool_calls"), "an array", other));
        }
        None => {}
    }
    Ok(message)
}

fn join(path: &str, parts: &[Value]) -> Result<String, Fault> {
    let mut texts = Vec::new();
    for (at, part) in parts.iter().enumerate() {
        let path = format!("{path}[{at}]");
        texts.push(match part["type"].as_str() {
            Some(kind @ ("text" | "refusal")) => part[kind].as_str().ok_or_else(|| {
                Fault::mismatch(&format!("{path}.{kind}"), "a string", &part[kind])
            })?,
            Some(kind) => {
                let problem = format_args!(
                    "has type {}, but this model takes only 'text' parts",
                    Quoted(kind)
                );
                return Err(Fault::new(&path, problem));
            }
            None => part
                .as_str()
                .ok_or_else(|| Fault::mismatch(&path, "an object with a 'type'", part))?,
        });
    }
    Ok(texts.join("\n"))
}

/// Arguments that are not JSON stay a string, so that one bad turn does not end a conversation.
fn parse_arguments(path: &str, call: &mut Value) -> Result<(), Fault> {
    if !call.is_object() {
        return Err(Fault::mismatch(path, "an object", call));
    }
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(text) = arguments.as_str()
        && let Ok(parsed @ Value::Object(_)) =
            serde_json::from_str(if text.trim().is_empty() { "{}" } else { text })
    {
        *arguments = parsed;
    }
    Ok(())
}

/// Replaces what the API allows and many templates fail on. Gives whether there was any.
fn simplify(variables: &mut Map<String, Value>, shows_calls: bool) -> bool {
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
