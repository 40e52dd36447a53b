//! Finds the pieces of a conversation that a template leaves out.
//!
//! What a template shows can depend on the whole conversation, so each request is rendered a
//! second time with a unique tag in each piece. A piece whose tag is missing has been left out.

use despina_tensor::Result;
use serde_json::{Map, Value, json};

use super::variables::{Render, Variables, content, items, items_mut, messages_mut, role};

/// A piece of a conversation that a template may leave out. A number is the index of its message.
#[derive(Clone, Copy, PartialEq)]
pub enum Omission {
    ToolDefinition,
    Document,
    ToolCall,
    ToolResult(usize),
    SystemText(usize),
    /// The text of a user's or an assistant's message that has no calls.
    TurnText(usize),
    /// The text of a message that also has calls.
    TextBesideCalls(usize),
    SpeakerName(usize),
}

impl Omission {
    /// Returns the index of the message, if the piece is a message's text.
    pub fn message_index(self) -> Option<usize> {
        match self {
            Self::ToolResult(index)
            | Self::SystemText(index)
            | Self::TurnText(index)
            | Self::TextBesideCalls(index) => Some(index),
            Self::ToolDefinition | Self::Document | Self::ToolCall | Self::SpeakerName(_) => None,
        }
    }
}

/// Returns the pieces that the template leaves out. `prompt` is what it renders from `variables`.
pub fn find(variables: &Variables, prompt: &str, render: Render<'_>) -> Vec<Omission> {
    if is_plainly_complete(variables, prompt) {
        return Vec::new();
    }
    // A template may refuse the tagged copy for what a tag has changed. That shows no omission, and
    // must not fail a request whose own text has been rendered.
    find_by_tagging(variables, render).unwrap_or_default()
}

/// Returns whether the conversation is one message that the prompt quotes, which saves a rendering.
/// In a longer conversation, one message could quote another.
fn is_plainly_complete(variables: &Variables, prompt: &str) -> bool {
    /// A shorter text could be in the prompt by chance.
    const UNMISTAKABLE_BYTES: usize = 24;
    let is_shown = |message: &Value| {
        let text = content(message).trim();
        message["tool_calls"].is_null()
            && message["name"].is_null()
            && text.len() >= UNMISTAKABLE_BYTES
            && prompt.contains(text)
    };
    let has_any = |name: &str| variables.get(name).is_some_and(|list| items(list).next().is_some());
    let messages = &variables["messages"];
    let has_at_most_one_message = messages[1].is_null();
    !has_any("tools")
        && !has_any("documents")
        && has_at_most_one_message
        && items(messages).all(is_shown)
}

/// Renders a tagged copy of `variables`, and returns the pieces that are missing, in their order.
pub fn find_by_tagging(variables: &Variables, render: Render<'_>) -> Result<Vec<Omission>> {
    // With at least 19 random digits, no tag is in the caller's text by chance.
    let prefix = fastrand::u64(10u64.pow(18)..).to_string();
    let mut tagger = Tagger { prefix, pieces: Vec::new() };
    let mut tagged = variables.clone();
    tagger.tag_conversation(&mut tagged);
    let mut missing: Vec<_> = tagger.pieces.into_iter().map(Some).collect();
    for after_prefix in render(&tagged)?.split(&tagger.prefix).skip(1) {
        // The template may have changed the case of the tag's last letter.
        let digits = after_prefix.split(['x', 'X']).next().unwrap_or_default();
        if let Ok(number) = digits.parse::<usize>()
            && let Some(piece) = missing.get_mut(number)
        {
            *piece = None;
        }
    }
    Ok(missing.into_iter().flatten().collect())
}

/// Writes tags into a conversation. A tag is the random prefix, the piece's number and an `x`.
struct Tagger {
    prefix: String,
    /// The piece that each tag stands for, by its number.
    pieces: Vec<Omission>,
}

impl Tagger {
    fn tag_conversation(&mut self, variables: &mut Variables) {
        for tool in items_mut(variables.get_mut("tools")) {
            self.tag_tool(function_of(tool));
        }
        for document in items_mut(variables.get_mut("documents")) {
            self.tag_document(document);
        }
        for (index, message) in messages_mut(variables).iter_mut().enumerate() {
            self.tag_message(index, message);
        }
    }

    fn tag_tool(&mut self, function: &mut Value) {
        let piece = Omission::ToolDefinition;
        self.append_tag(piece, function.get_mut("name"));
        self.append_tag(piece, function.get_mut("description").filter(|text| **text != ""));
        if let Some(properties) = non_empty_object(function.pointer_mut("/parameters/properties")) {
            let schema = json!({"type": "string", "description": "Text"});
            properties.insert(self.new_tag(piece), schema);
        }
    }

    fn tag_document(&mut self, value: &mut Value) {
        match value {
            Value::Object(members) => {
                for member in members.values_mut() {
                    self.tag_document(member);
                }
            }
            Value::Array(items) => {
                for item in items {
                    self.tag_document(item);
                }
            }
            Value::String(text) if !text.is_empty() => *text += &self.new_tag(Omission::Document),
            Value::Number(_) | Value::Bool(_) => *value = self.new_tag(Omission::Document).into(),
            _ => {}
        }
    }

    fn tag_message(&mut self, index: usize, message: &mut Value) {
        for call in items_mut(message.get_mut("tool_calls")).map(function_of) {
            self.append_tag(Omission::ToolCall, call.get_mut("name"));
            self.append_tag(Omission::ToolCall, call.get_mut("arguments"));
            if let Some(arguments) = non_empty_object(call.get_mut("arguments")) {
                arguments.insert("tag".to_owned(), self.new_tag(Omission::ToolCall).into());
            }
        }
        let piece = match role(message) {
            "tool" | "function" => {
                self.append_tag(Omission::ToolResult(index), message.get_mut("content"));
                return;
            }
            "system" | "developer" => Omission::SystemText(index),
            _ if message["tool_calls"].is_array() => Omission::TextBesideCalls(index),
            _ => Omission::TurnText(index),
        };
        if !content(message).trim().is_empty() {
            self.append_tag(piece, message.get_mut("content"));
        }
        let name = message.get_mut("name").filter(|name| **name != "");
        self.append_tag(Omission::SpeakerName(index), name);
    }

    /// Ends `value` with a tag, if it is a string.
    fn append_tag(&mut self, piece: Omission, value: Option<&mut Value>) {
        if let Some(Value::String(text)) = value {
            *text += &self.new_tag(piece);
        }
    }

    fn new_tag(&mut self, piece: Omission) -> String {
        self.pieces.push(piece);
        format!("{}{}x", self.prefix, self.pieces.len() - 1)
    }
}

/// Returns the function of a tool or a call, which is either under `function` or the object itself.
fn function_of(value: &mut Value) -> &mut Value {
    if value["function"].is_object() { &mut value["function"] } else { value }
}

fn non_empty_object(value: Option<&mut Value>) -> Option<&mut Map<String, Value>> {
    value.and_then(Value::as_object_mut).filter(|members| !members.is_empty())
}
