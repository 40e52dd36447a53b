//! Writes into the messages' text whatever a template has no place for.
//!
//! Many templates silently drop tools, documents, earlier calls, their results, speakers' names or
//! whole messages. Each kind of omission has a rewrite that puts it where the template does show it.

use std::{collections::HashMap, mem::take};

use despina_tensor::{Error, Result};
use serde_json::{Value, json};

use super::{
    earlier_calls::{CallStyle, inline_calls, split_parallel_calls},
    omissions::{self, Omission},
    variables::{Render, Variables, append_paragraph, content, items, messages_mut, role},
};
use crate::reasoning::THINK;

const TOOLS_HEADING: &str = "You can call these tools:";
const HOW_TO_CALL: &str = "To call one, answer only with ";
const DOCUMENTS_HEADING: &str = "Use these documents:";

/// The text that a template renders, with the pieces of the conversation that the text lacks.
struct Rendering {
    prompt: String,
    omissions: Vec<Omission>,
}

impl Rendering {
    fn of(variables: &Variables, render: Render<'_>) -> Result<Self> {
        Ok(Self::checked(render(variables)?, variables, render))
    }

    fn checked(prompt: String, variables: &Variables, render: Render<'_>) -> Self {
        Self { omissions: omissions::find(variables, &prompt, render), prompt }
    }
}

/// Which parts of earlier tool use become plain text.
#[derive(Clone, Copy)]
enum ToolUseAsText<'a> {
    Results,
    CallsAndResults(&'a CallStyle<'a>),
}

/// Where the text of a message that also has calls is moved to.
#[derive(Clone, Copy)]
enum TextDestination {
    OwnTurn,
    NextMessage,
}

/// Renders the conversation, after rewriting `variables` until the template leaves nothing out.
/// `field` is the caller's name for the messages.
pub fn render_all(
    variables: &mut Variables,
    calls: &mut CallStyle<'_>,
    field: &str,
    render: Render<'_>,
) -> Result<String> {
    let prompt = render(variables).or_else(|refusal| {
        // Many templates refuse a role that they do not know, or two calls in one turn.
        if !inline_tool_use(messages_mut(variables), ToolUseAsText::CallsAndResults(calls)) {
            return Err(refusal);
        }
        render(variables).map_err(|_| refusal)
    })?;
    let prompt = without_printed_nulls(prompt, variables, render);
    let mut latest = Rendering::checked(prompt, variables, render);

    if latest.omissions.iter().any(|piece| matches!(piece, Omission::SpeakerName(_))) {
        for piece in &latest.omissions {
            if let Omission::SpeakerName(index) = *piece {
                inline_name(&mut messages_mut(variables)[index]);
            }
        }
        latest = Rendering::of(variables, render)?;
    }
    if latest.omissions.contains(&Omission::ToolCall)
        && let Some((rewritten, rendering)) = keep_results(variables, calls, render)
    {
        *variables = rewritten;
        latest = rendering;
    }
    if latest.omissions.contains(&Omission::ToolCall) {
        inline_tool_use(messages_mut(variables), ToolUseAsText::CallsAndResults(calls));
        latest = Rendering::of(variables, render)?;
    } else if latest.omissions.iter().any(|piece| matches!(piece, Omission::ToolResult(_))) {
        inline_tool_use(messages_mut(variables), ToolUseAsText::Results);
        latest = Rendering::of(variables, render)?;
    }
    if latest.omissions.iter().any(|piece| matches!(piece, Omission::TextBesideCalls(_))) {
        let omissions = &latest.omissions;
        let mut split = variables.clone();
        move_text_beside_calls(messages_mut(&mut split), omissions, TextDestination::OwnTurn);
        if render(&split).is_ok() {
            *variables = split;
        } else {
            move_text_beside_calls(
                messages_mut(variables),
                omissions,
                TextDestination::NextMessage,
            );
        }
        latest = Rendering::of(variables, render)?;
    }
    if latest.omissions.iter().any(|piece| matches!(piece, Omission::TurnText(_))) {
        merge_into_transcript(messages_mut(variables), calls);
        latest = Rendering::of(variables, render)?;
    }
    if latest.omissions.is_empty() {
        return Ok(latest.prompt);
    }

    inline_system_messages(messages_mut(variables), &latest.omissions);
    inline_tools_and_documents(variables, &latest.omissions, calls);
    latest = Rendering::of(variables, render)?;
    if !latest.omissions.is_empty() {
        let error =
            Error::invalid_field(field, "has text that the chat template leaves out in any form");
        return Err(error.with_advice("use another template, or /v1/completions"));
    }
    Ok(latest.prompt)
}

/// Returns the prompt, after making each null content empty if the template prints it as `None`.
/// GLM's would show the model that it has said that word before each of its calls.
fn without_printed_nulls(prompt: String, variables: &mut Variables, render: Render<'_>) -> String {
    let null_count = |text: &str| text.matches("None").count();
    let is_null = |message: &Value| message.get("content").is_some_and(Value::is_null);
    if !items(&variables["messages"]).any(is_null) || null_count(&prompt) == 0 {
        return prompt;
    }
    let mut emptied = variables.clone();
    for message in messages_mut(&mut emptied).iter_mut().filter(|message| is_null(message)) {
        message["content"] = "".into();
    }
    // Some templates show a turn's calls, with any nulls in them, only if its content is null.
    match Rendering::of(&emptied, render) {
        Ok(other)
            if null_count(&other.prompt) < null_count(&prompt)
                && !other.omissions.contains(&Omission::ToolCall) =>
        {
            *variables = emptied;
            other.prompt
        }
        _ => prompt,
    }
}

/// Rewrites the calls that a template leaves out, in a way that keeps their results in messages of
/// their own. Returns the variables and their rendering, if the template then shows calls and results.
fn keep_results(
    variables: &Variables,
    calls: &CallStyle<'_>,
    render: Render<'_>,
) -> Option<(Variables, Rendering)> {
    let attempt = |rewrite: &dyn Fn(&mut Vec<Value>) -> bool| {
        let mut rewritten = variables.clone();
        rewrite(messages_mut(&mut rewritten)).then_some(())?;
        let rendering = Rendering::of(&rewritten, render).ok()?;
        let is_tool_use =
            |piece: &Omission| matches!(piece, Omission::ToolCall | Omission::ToolResult(_));
        (!rendering.omissions.iter().any(is_tool_use)).then_some((rewritten, rendering))
    };
    let inline_own_calls = |messages: &mut Vec<Value>| {
        for message in messages {
            inline_calls(message, calls);
        }
        calls.own_format().is_some()
    };
    attempt(&split_parallel_calls).or_else(|| attempt(&inline_own_calls))
}

/// Moves the speaker's name to the start of a message's text. It goes after any reasoning, since
/// templates cut that out.
fn inline_name(message: &mut Value) {
    let name = message.as_object_mut().and_then(|members| members.shift_remove("name"));
    let Some(name) = name.as_ref().and_then(Value::as_str).filter(|name| !name.is_empty()) else {
        return;
    };
    let text = content(message);
    let think_close = text.rfind(THINK.close).filter(|_| role(message) == "assistant");
    let (reasoning, answer) = text.split_at(think_close.map_or(0, |at| at + THINK.close.len()));
    message["content"] = format!("{reasoning}{name}: {answer}").into();
}

/// Replaces the whole conversation with one message of the user's, which quotes each turn.
fn merge_into_transcript(messages: &mut Vec<Value>, calls: &CallStyle<'_>) {
    inline_tool_use(messages, ToolUseAsText::CallsAndResults(calls));
    let mut transcript = json!({"role": "user", "content": ""});
    for mut message in take(messages) {
        inline_name(&mut message);
        append_paragraph(&mut transcript, &format!("{}: {}", role(&message), content(&message)));
    }
    messages.push(transcript);
}

/// Turns tool results into text of the user's, and perhaps calls into text of the assistant's.
/// Returns whether anything changed.
fn inline_tool_use(messages: &mut Vec<Value>, as_text: ToolUseAsText<'_>) -> bool {
    let mut names_by_call_id = HashMap::new();
    let mut has_changed = false;
    let mut follows_result = false;
    for mut message in take(messages) {
        for call in items(&message["tool_calls"]) {
            names_by_call_id.insert(call["id"].to_string(), call["function"]["name"].clone());
        }
        if let ToolUseAsText::CallsAndResults(style) = as_text {
            has_changed |= inline_calls(&mut message, style);
        }
        let is_result = matches!(role(&message), "tool" | "function");
        if is_result {
            let call_id = message["tool_call_id"].to_string();
            let name = names_by_call_id.get(&call_id).unwrap_or(&message["name"]);
            let name = name.as_str().unwrap_or("a tool");
            let text = format!("Result of {name}:\n{}", content(&message));
            message = json!({"role": "user", "content": text});
            has_changed = true;
        }
        // Most templates that know only two roles insist that those take turns.
        let joins_last = role(&message) == "user" && (is_result || follows_result);
        match messages.last_mut().filter(|last| joins_last && role(last) == "user") {
            Some(last) => {
                inline_name(&mut message);
                append_paragraph(last, content(&message));
            }
            None => messages.push(message),
        }
        follows_result = is_result;
    }
    has_changed
}

/// Moves the omitted text out of each message that also has calls.
fn move_text_beside_calls(
    messages: &mut Vec<Value>,
    omissions: &[Omission],
    destination: TextDestination,
) {
    let mut omitted =
        omissions.iter().filter(|piece| matches!(piece, Omission::TextBesideCalls(_))).peekable();
    let mut pending = None;
    for (index, mut message) in take(messages).into_iter().enumerate() {
        if let Some(text) = pending.take() {
            message["content"] =
                format!("The assistant said: {text}\n\n{}", content(&message)).into();
        }
        if omitted.next_if_eq(&&Omission::TextBesideCalls(index)).is_some() {
            let text = content(&message).to_owned();
            message["content"] = "".into();
            match destination {
                TextDestination::OwnTurn => {
                    messages.push(json!({"role": "assistant", "content": text}));
                }
                TextDestination::NextMessage => pending = Some(text),
            }
        }
        messages.push(message);
    }
}

/// Moves each omitted system message in front of the user's next text. If none follows, it goes after
/// the user's last text, or else becomes a message of the user's.
fn inline_system_messages(messages: &mut Vec<Value>, omissions: &[Omission]) {
    let mut omitted =
        omissions.iter().filter(|piece| matches!(piece, Omission::SystemText(_))).peekable();
    let mut pending = json!({"role": "user", "content": ""});
    for (index, mut message) in take(messages).into_iter().enumerate() {
        if omitted.next_if_eq(&&Omission::SystemText(index)).is_some() {
            append_paragraph(&mut pending, content(&message));
            continue;
        }
        if role(&message) == "user" && !content(&pending).is_empty() {
            append_paragraph(&mut pending, content(&message));
            message["content"] = std::mem::replace(&mut pending["content"], "".into());
        }
        messages.push(message);
    }
    if !content(&pending).is_empty() {
        match messages.iter_mut().rfind(|message| role(message) == "user") {
            Some(last) => append_paragraph(last, content(&pending)),
            None => messages.insert(0, pending),
        }
    }
}

/// Moves the tools and the documents, if they are omitted, from their variables into a message.
fn inline_tools_and_documents(
    variables: &mut Variables,
    omissions: &[Omission],
    calls: &mut CallStyle<'_>,
) {
    let mut sections = Vec::new();
    if omissions.contains(&Omission::ToolDefinition) {
        let tools = variables.insert("tools".to_owned(), Value::Null).unwrap_or_default();
        let mut lines = vec![TOOLS_HEADING.to_owned()];
        lines.extend(items(&tools).map(|tool| tool.get("function").unwrap_or(tool).to_string()));
        lines.push(HOW_TO_CALL.to_owned() + &calls.example());
        sections.push(lines.join("\n"));
    }
    if omissions.contains(&Omission::Document) {
        let documents = variables.insert("documents".to_owned(), Value::Null).unwrap_or_default();
        sections.push(DOCUMENTS_HEADING.to_owned());
        sections.extend(items(&documents).map(document_as_text));
    }
    if !sections.is_empty() {
        insert_preamble(messages_mut(variables), &sections.join("\n\n"));
    }
}

/// Puts `preamble` after the system message, or else before the user's first text. A system message
/// of its own would displace the template's default one, or be refused.
fn insert_preamble(messages: &mut Vec<Value>, preamble: &str) {
    if let Some(first) = messages.first_mut()
        && role(first) == "system"
        && !content(first).trim().is_empty()
    {
        append_paragraph(first, preamble);
    } else if let Some(user) = messages.iter_mut().find(|message| role(message) == "user") {
        user["content"] = format!("{preamble}\n\n{}", content(user)).into();
    } else {
        messages.insert(0, json!({"role": "user", "content": preamble}));
    }
}

/// Writes a document with one line for each of its members.
fn document_as_text(document: &Value) -> String {
    let Some(members) = document.as_object() else { return document.to_string() };
    let line = |(key, value): (&String, &Value)| match value {
        Value::String(text) => format!("{key}: {text}"),
        other => format!("{key}: {other}"),
    };
    members.iter().map(line).collect::<Vec<_>>().join("\n")
}
