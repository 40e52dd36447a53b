//! Puts the reasoning of earlier turns where a template looks for it.
//!
//! A model that reasons between its calls does worse without that reasoning, and neither callers nor
//! templates agree on its key.

use serde_json::{Map, Value, json};

use super::variables::{Variables, items, messages_mut, role};

/// The keys that a message may have its reasoning under, of which the first that is there counts.
const KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Gives a message that has reasoning both `thinking` and `reasoning_content`, in the positions in
/// which `transformers` does.
pub fn copy_to_usual_keys(message: &mut Value) {
    let reasoning = KEYS.iter().map(|key| &message[key]).find(|value| !value.is_null()).cloned();
    if let (Some(reasoning), Value::Object(members)) = (reasoning, message) {
        let mut with_both = Map::from_iter([("thinking".to_owned(), reasoning.clone())]);
        with_both.extend(std::mem::take(members));
        with_both.insert("reasoning_content".to_owned(), reasoning);
        *members = with_both;
    }
}

/// Makes each turn's reasoning the first part of its content, unless that has such a part already.
pub fn copy_to_parts(variables: &mut Variables) {
    for message in messages_mut(variables) {
        let reasoning = message["reasoning_content"].as_str().unwrap_or_default();
        let has_part = items(&message["content"]).any(|part| part["type"] == "thinking");
        if reasoning.is_empty() || has_part || role(message) != "assistant" {
            continue;
        }
        let mut parts = vec![json!({"type": "thinking", "thinking": reasoning})];
        match message["content"].take() {
            Value::Array(given) => parts.extend(given),
            Value::String(text) => parts.push(json!({"type": "text", "text": text})),
            _ => {}
        }
        message["content"] = parts.into();
    }
}
