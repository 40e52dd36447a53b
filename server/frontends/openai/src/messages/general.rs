//! Writes into the messages' text, in a general form, what a template has no place for: tools,
//! documents, earlier calls, the text beside them, their results, and system messages.
//!
//! What a template shows can depend on the whole conversation, so each request is tried: its parts
//! are tagged, and the tags are looked for in what the template makes of them.

use despina_text::Fault;
use serde_json::{Value, json};

use super::Variables;
use crate::tools::Format;

const TOOLS: &str = "You can call these tools:";
const HOW_TO_CALL: &str = "To call one, answer only with ";
const DOCUMENTS: &str = "Use these documents:";

type Render<'a> = &'a dyn Fn(&Variables) -> Result<String, Fault>;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Tool,
    Document,
    Call,
    Result,
    /// With its place among the messages.
    System(usize),
    /// The text of a message that also has calls, with that message's place.
    Remark(usize),
}

/// Renders the conversation, after rewriting `variables` so that nothing is lost. `format` becomes
/// the general one if the model is told of that.
pub fn render(
    variables: &mut Variables,
    format: &mut Option<Format>,
    render: Render<'_>,
) -> Result<String, Fault> {
    let mut text = render(variables).or_else(|refusal| {
        // Many templates refuse a role that they do not know, or two calls in one turn.
        if !write_calls_and_results(messages(variables), true) {
            return Err(refusal);
        }
        render(variables).map_err(|_| refusal)
    })?;
    let mut lost = lost_parts(variables, &text, render);
    if lost.contains(&Part::Call) || lost.contains(&Part::Result) {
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
    render(variables)
}

pub fn messages(variables: &mut Variables) -> &mut Vec<Value> {
    variables["messages"].as_array_mut().expect("the request's messages were put there last")
}

/// `text` is what the template makes of `variables`.
fn lost_parts(variables: &Variables, text: &str, render: Render<'_>) -> Vec<Part> {
    /// A shorter text could be in the prompt by chance.
    const UNMISTAKABLE_BYTES: usize = 24;
    let is_shown = |message: &Value| match message["role"].as_str() {
        Some("user" | "assistant") => message["tool_calls"].is_null(),
        _ => content(message).len() >= UNMISTAKABLE_BYTES && text.contains(content(message).trim()),
    };
    let has = |name: &str| variables.get(name).is_some_and(|list| items(list).next().is_some());
    if !has("tools") && !has("documents") && items(&variables["messages"]).all(is_shown) {
        return Vec::new();
    }
    let mut tagged = variables.clone();
    let prefix = fastrand::u64(10u64.pow(18)..).to_string();
    let parts = tag(&mut tagged, &prefix);
    let Ok(text) = render(&tagged) else { return Vec::new() };
    let mut is_lost = vec![true; parts.len()];
    for rest in text.split(&prefix).skip(1) {
        let number = rest.split('x').next().and_then(|digits| digits.parse::<usize>().ok());
        if let Some(is_lost) = number.and_then(|number| is_lost.get_mut(number)) {
            *is_lost = false;
        }
    }
    parts.into_iter().zip(is_lost).filter(|(_, is_lost)| *is_lost).map(|(part, _)| part).collect()
}

/// Ends a text of each part with `prefix`, the part's number and an `x`.
fn tag(variables: &mut Variables, prefix: &str) -> Vec<Part> {
    let mut parts = Vec::new();
    let mut add = |part: Part, value: Option<&mut Value>| {
        if let Some(Value::String(text)) = value {
            *text += &format!("{prefix}{}x", parts.len());
            parts.push(part);
        }
    };
    for tool in items_mut(variables.get_mut("tools")) {
        let is_described = tool["function"]["description"].is_string();
        let path = if is_described { "/function/description" } else { "/function/name" };
        add(Part::Tool, tool.pointer_mut(path));
    }
    for document in items_mut(variables.get_mut("documents")).filter_map(Value::as_object_mut) {
        if !document.values().any(Value::is_string) {
            document.insert("text".to_owned(), "".into());
        }
        let longest = document.values_mut().max_by_key(|value| value.as_str().map(str::len));
        add(Part::Document, longest);
    }
    for (at, message) in messages(variables).iter_mut().enumerate() {
        for call in items_mut(message.get_mut("tool_calls")) {
            add(Part::Call, call.pointer_mut("/function/name"));
        }
        let has_text = !content(message).trim().is_empty();
        match message["role"].as_str() {
            Some("assistant") if has_text && message["tool_calls"].is_array() => {
                add(Part::Remark(at), message.get_mut("content"))
            }
            Some("tool" | "function") => add(Part::Result, message.get_mut("content")),
            Some("system" | "developer") if has_text => {
                add(Part::System(at), message.get_mut("content"))
            }
            _ => {}
        }
    }
    parts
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
            Some(last) => append(last, content(&message)),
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

fn append(message: &mut Value, more: &str) {
    match &mut message["content"] {
        Value::String(text) if !text.is_empty() => text.extend(["\n\n", more]),
        empty => *empty = more.into(),
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn items_mut(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}
