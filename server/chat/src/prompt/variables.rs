//! The variables that a chat template reads, and helpers for the messages among them.

use despina_tensor::Result;
use serde_json::{Map, Value};

/// A template's variables by name. `messages` is always there, and is an array of objects.
pub type Variables = Map<String, Value>;

/// A function that renders the request's template with the given variables.
pub type Render<'a> = &'a dyn Fn(&Variables) -> Result<String>;

pub fn messages_mut(variables: &mut Variables) -> &mut Vec<Value> {
    variables["messages"].as_array_mut().expect("the request's messages were inserted last")
}

/// Returns a message's text, which is empty if the message has none.
pub fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub fn role(message: &Value) -> &str {
    message["role"].as_str().unwrap_or_default()
}

/// Adds a paragraph to the end of a message's text.
pub fn append_paragraph(message: &mut Value, paragraph: &str) {
    match &mut message["content"] {
        Value::String(text) if !text.is_empty() => text.extend(["\n\n", paragraph]),
        empty => *empty = paragraph.into(),
    }
}

/// Returns the items of an array. Any other value has none.
pub fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// Returns the items of an array that may be absent.
pub fn items_mut(array: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    array.and_then(Value::as_array_mut).into_iter().flatten()
}
