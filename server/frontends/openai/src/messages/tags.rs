//! Finds the parts of a request that a template leaves out.
//!
//! What a template shows can depend on the whole conversation, so each request is tried: its parts
//! are tagged, and the tags are looked for in what the template makes of them.

use serde_json::{Value, json};

use super::{
    Variables,
    general::{content, items, messages},
};
use despina_tensor::Result;

pub type Render<'a> = &'a dyn Fn(&Variables) -> Result<String>;

/// A number is the place of the part's message.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Tool,
    Document,
    Call,
    Result(usize),
    System(usize),
    /// The text of a user's or an assistant's message that has no calls.
    Turn(usize),
    /// The text of a message that also has calls.
    Remark(usize),
    Name(usize),
}

impl Part {
    /// The place of the message whose text it is.
    pub fn text_of(self) -> Option<usize> {
        match self {
            Self::Result(at) | Self::System(at) | Self::Turn(at) | Self::Remark(at) => Some(at),
            _ => None,
        }
    }
}

/// `text` is what the template makes of `variables`.
pub fn lost_parts(variables: &Variables, text: &str, render: Render<'_>) -> Vec<Part> {
    /// A shorter text could be in the prompt by chance.
    const UNMISTAKABLE_BYTES: usize = 24;
    let is_shown = |message: &Value| {
        let own = content(message).trim();
        message["tool_calls"].is_null()
            && message["name"].is_null()
            && own.len() >= UNMISTAKABLE_BYTES
            && text.contains(own)
    };
    let has = |name: &str| variables.get(name).is_some_and(|list| items(list).next().is_some());
    // In a longer conversation, one message could quote another.
    let all = &variables["messages"];
    if !has("tools") && !has("documents") && all[1].is_null() && items(all).all(is_shown) {
        return Vec::new();
    }
    try_tags(variables, render).unwrap_or_default()
}

/// Gives the lost parts in the request's order.
pub fn try_tags(variables: &Variables, render: Render<'_>) -> Result<Vec<Part>> {
    let mut tags = Tags { prefix: fastrand::u64(10u64.pow(18)..).to_string(), parts: Vec::new() };
    let mut tagged = variables.clone();
    tags.request(&mut tagged);
    let mut parts = Vec::from_iter(tags.parts.into_iter().map(Some));
    for rest in render(&tagged)?.split(&tags.prefix).skip(1) {
        let number = rest.split(['x', 'X']).next().and_then(|it| it.parse::<usize>().ok());
        if let Some(shown) = number.and_then(|number| parts.get_mut(number)) {
            *shown = None;
        }
    }
    Ok(parts.into_iter().flatten().collect())
}

/// A tag is the prefix, the part's number and an `x`.
struct Tags {
    prefix: String,
    parts: Vec<Part>,
}

impl Tags {
    fn request(&mut self, variables: &mut Variables) {
        for tool in items_mut(variables.get_mut("tools")).map(function) {
            self.end(Part::Tool, tool.get_mut("name"));
            self.end(Part::Tool, tool.get_mut("description").filter(|text| **text != ""));
            if let Some(properties) = filled(tool.pointer_mut("/parameters/properties")) {
                let schema = json!({"type": "string", "description": "Text"});
                properties.insert(self.tag(Part::Tool), schema);
            }
        }
        for document in items_mut(variables.get_mut("documents")) {
            self.document(document);
        }
        for (at, message) in messages(variables).iter_mut().enumerate() {
            for call in items_mut(message.get_mut("tool_calls")).map(function) {
                self.end(Part::Call, call.get_mut("name"));
                self.end(Part::Call, call.get_mut("arguments"));
                if let Some(arguments) = filled(call.get_mut("arguments")) {
                    arguments.insert("tag".to_owned(), self.tag(Part::Call).into());
                }
            }
            let part = match message["role"].as_str() {
                Some("tool" | "function") => {
                    self.end(Part::Result(at), message.get_mut("content"));
                    continue;
                }
                Some("system" | "developer") => Part::System(at),
                _ if message["tool_calls"].is_array() => Part::Remark(at),
                _ => Part::Turn(at),
            };
            if !content(message).trim().is_empty() {
                self.end(part, message.get_mut("content"));
            }
            self.end(Part::Name(at), message.get_mut("name").filter(|name| **name != ""));
        }
    }

    fn document(&mut self, value: &mut Value) {
        match value {
            Value::Object(members) => members.values_mut().for_each(|it| self.document(it)),
            Value::Array(items) => items.iter_mut().for_each(|it| self.document(it)),
            Value::String(text) if !text.is_empty() => *text += &self.tag(Part::Document),
            Value::Number(_) | Value::Bool(_) => *value = self.tag(Part::Document).into(),
            _ => {}
        }
    }

    /// Ends a string with a tag.
    fn end(&mut self, part: Part, value: Option<&mut Value>) {
        if let Some(Value::String(text)) = value {
            *text += &self.tag(part);
        }
    }

    fn tag(&mut self, part: Part) -> String {
        self.parts.push(part);
        format!("{}{}x", self.prefix, self.parts.len() - 1)
    }
}

/// A tool or a call has its function one level down, or is one itself.
fn function(value: &mut Value) -> &mut Value {
    if value["function"].is_object() { &mut value["function"] } else { value }
}

fn filled(value: Option<&mut Value>) -> Option<&mut Variables> {
    value.and_then(Value::as_object_mut).filter(|members| !members.is_empty())
}

fn items_mut(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}
