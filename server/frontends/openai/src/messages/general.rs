//! Writes into the messages' text, in a general form, what a template has no place for: tools,
//! documents, earlier calls, the text beside them, their results, names, and whole messages.

use serde_json::{Value, json};

use super::{
    Variables,
    tags::{Part, Render, lost_parts},
};
use crate::{parser::THINK, tools::Format};
use despina_tensor::{Error, Result};

const TOOLS: &str = "You can call these tools:";
const HOW_TO_CALL: &str = "To call one, answer only with ";
const DOCUMENTS: &str = "Use these documents:";

/// Renders the conversation, after rewriting `variables` so that nothing is lost. `format` becomes
/// the general one if the model is told of that.
pub fn render(
    variables: &mut Variables,
    format: &mut Option<Format>,
    render: Render<'_>,
) -> Result<String> {
    let mut text = render(variables).or_else(|refusal| {
        // Many templates refuse a role that they do not know, or two calls in one turn.
        if !write_calls_and_results(messages(variables), true) {
            return Err(refusal);
        }
        render(variables).map_err(|_| refusal)
    })?;
    let mut lost = lost_parts(variables, &text, render);
    if lost.iter().any(|part| matches!(part, Part::Name(_))) {
        for part in &lost {
            if let Part::Name(at) = *part {
                write_name(&mut messages(variables)[at]);
            }
        }
        text = render(variables)?;
        lost = lost_parts(variables, &text, render);
    }
    if lost.iter().any(|part| matches!(part, Part::Call | Part::Result(_))) {
        write_calls_and_results(messages(variables), lost.contains(&Part::Call));
        text = render(variables)?;
        lost = lost_parts(variables, &text, render);
    }
    if lost.iter().any(|part| matches!(part, Part::Remark(_))) {
        let mut split = variables.clone();
        write_remarks(messages(&mut split), &lost, true);
        match render(&split) {
            Ok(_) => *variables = split,
            Err(_) => write_remarks(messages(variables), &lost, false),
        }
        text = render(variables)?;
        lost = lost_parts(variables, &text, render);
    }
    if lost.iter().any(|part| matches!(part, Part::Turn(_))) {
        write_transcript(messages(variables));
        text = render(variables)?;
        lost = lost_parts(variables, &text, render);
    }
    if lost.is_empty() {
        return Ok(text);
    }
    write_system_messages(messages(variables), &lost);
    let mut sections = Vec::new();
    if lost.contains(&Part::Tool) {
        let tools = variables.insert("tools".to_owned(), Value::Null).unwrap_or_default();
        let functions = items(&tools).map(|tool| tool.get("function").unwrap_or(tool).to_string());
        let mut lines = Vec::from_iter([TOOLS.to_owned()].into_iter().chain(functions));
        lines.push(HOW_TO_CALL.to_owned() + &format.get_or_insert(Format::Plain).pattern());
        sections.push(lines.join("\n"));
    }
    if lost.contains(&Part::Document) {
        let documents = variables.insert("documents".to_owned(), Value::Null).unwrap_or_default();
        sections.push(DOCUMENTS.to_owned());
        sections.extend(items(&documents).map(document));
    }
    if !sections.is_empty() {
        write_preamble(messages(variables), &sections.join("\n\n"));
    }
    let text = render(variables)?;
    if !lost_parts(variables, &text, render).is_empty() {
        return Err(Error::invalid_field(
            "messages",
            "has text that the chat template leaves out in any form; use another template, or /v1/completions",
        ));
    }
    Ok(text)
}

pub fn messages(variables: &mut Variables) -> &mut Vec<Value> {
    variables["messages"].as_array_mut().expect("the request's messages were put there last")
}

/// It goes before the message's text, and after any reasoning, which templates take out.
fn write_name(message: &mut Value) {
    let name = message.as_object_mut().and_then(|members| members.shift_remove("name"));
    let Some(name) = name.as_ref().and_then(Value::as_str).filter(|it| !it.is_empty()) else {
        return;
    };
    let text = content(message);
    let reasoning = text.rfind(THINK[1]).filter(|_| message["role"] == "assistant");
    let (before, after) = text.split_at(reasoning.map_or(0, |at| at + THINK[1].len()));
    message["content"] = format!("{before}{name}: {after}").into();
}

/// The whole conversation becomes one message of the user's.
fn write_transcript(messages: &mut Vec<Value>) {
    write_calls_and_results(messages, true);
    let mut transcript = json!({"role": "user", "content": ""});
    for mut message in std::mem::take(messages) {
        write_name(&mut message);
        let role = message["role"].as_str().unwrap_or_default();
        append(&mut transcript, &format!("{role}: {}", content(&message)));
    }
    messages.push(transcript);
}

/// Results become the user's text, and with `calls_too` calls become the assistant's. Gives whether
/// there were any.
fn write_calls_and_results(messages: &mut Vec<Value>, calls_too: bool) -> bool {
    let mut names = std::collections::HashMap::new();
    let mut has_changed = false;
    let mut follows_result = false;
    for mut message in std::mem::take(messages) {
        for call in items(&message["tool_calls"]) {
            names.insert(call["id"].to_string(), call["function"]["name"].clone());
        }
        let calls = message.as_object_mut().filter(|_| calls_too);
        if let Some(calls) = calls.and_then(|members| members.shift_remove("tool_calls")) {
            append(&mut message, &Vec::from_iter(items(&calls).map(call)).join("\n"));
            has_changed = true;
        }
        let is_result = message["role"] == "tool" || message["role"] == "function";
        if is_result {
            let name = names.get(&message["tool_call_id"].to_string()).unwrap_or(&message["name"]);
            let text =
                format!("Result of {}:\n{}", name.as_str().unwrap_or("a tool"), content(&message));
            message = json!({"role": "user", "content": text});
            has_changed = true;
        }
        // Templates that know only two roles mostly insist that they take turns.
        let joins = message["role"] == "user" && (is_result || follows_result);
        match messages.last_mut().filter(|last| joins && last["role"] == "user") {
            Some(last) => {
                write_name(&mut message);
                append(last, content(&message));
            }
            None => messages.push(message),
        }
        follows_result = is_result;
    }
    has_changed
}

/// Each lost one becomes a turn of its own, or else goes before the next message's text.
fn write_remarks(messages: &mut Vec<Value>, lost: &[Part], as_turns: bool) {
    let mut lost = lost.iter().filter(|part| matches!(part, Part::Remark(_))).peekable();
    let mut waiting = None;
    for (at, mut message) in std::mem::take(messages).into_iter().enumerate() {
        if let Some(remark) = waiting.take() {
            message["content"] =
                format!("The assistant said: {remark}\n\n{}", content(&message)).into();
        }
        if lost.next_if_eq(&&Part::Remark(at)).is_some() {
            let remark = content(&message).to_owned();
            message["content"] = "".into();
            match as_turns {
                true => messages.push(json!({"role": "assistant", "content": remark})),
                false => waiting = Some(remark),
            }
        }
        messages.push(message);
    }
}

/// Each lost one goes before the user's next text, or after the last, or becomes the user's.
fn write_system_messages(messages: &mut Vec<Value>, lost: &[Part]) {
    let mut waiting = json!({"role": "user", "content": ""});
    let mut lost = lost.iter().filter(|part| matches!(part, Part::System(_))).peekable();
    for (at, mut message) in std::mem::take(messages).into_iter().enumerate() {
        if lost.next_if_eq(&&Part::System(at)).is_some() {
            append(&mut waiting, content(&message));
            continue;
        }
        if message["role"] == "user" && !content(&waiting).is_empty() {
            append(&mut waiting, content(&message));
            message["content"] = std::mem::replace(&mut waiting["content"], "".into());
        }
        messages.push(message);
    }
    if !content(&waiting).is_empty() {
        match messages.iter_mut().rfind(|message| message["role"] == "user") {
            Some(last) => append(last, content(&waiting)),
            None => messages.insert(0, waiting),
        }
    }
}

/// It goes after the system message, or else before the user's first text. A system message of its
/// own would displace the template's default one, or be refused.
fn write_preamble(messages: &mut Vec<Value>, preamble: &str) {
    let is_instruction =
        |first: &&mut Value| first["role"] == "system" && !content(first).trim().is_empty();
    if let Some(system) = messages.first_mut().filter(is_instruction) {
        append(system, preamble);
    } else if let Some(user) = messages.iter_mut().find(|message| message["role"] == "user") {
        user["content"] = format!("{preamble}\n\n{}", content(user)).into();
    } else {
        messages.insert(0, json!({"role": "user", "content": preamble}));
    }
}

/// As the model is asked to write one.
fn call(call: &Value) -> String {
    match call.get("function").filter(|function| function.is_object()) {
        Some(function) => {
            format!(r#"{{"name": {}, "arguments": {}}}"#, function["name"], function["arguments"])
        }
        None => call.to_string(),
    }
}

fn document(document: &Value) -> String {
    let Some(members) = document.as_object() else { return document.to_string() };
    let line = |(key, value): (&String, &Value)| match value {
        Value::String(text) => format!("{key}: {text}"),
        other => format!("{key}: {other}"),
    };
    Vec::from_iter(members.iter().map(line)).join("\n")
}

pub fn append(message: &mut Value, more: &str) {
    match &mut message["content"] {
        Value::String(text) if !text.is_empty() => text.extend(["\n\n", more]),
        empty => *empty = more.into(),
    }
}

pub fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
