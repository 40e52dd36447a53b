//! Writes a value that came as bare text as JSON, with the type that the tool's schema gives it.

use serde_json::Value;

use super::literal::python_to_json;
use crate::tools::{JsonType, ValueTypes};

/// The words for JSON's constants, with their JSON. Templates print them as JSON or as Python does.
const KEYWORDS: [(&str, &str); 6] = [
    ("true", "true"),
    ("True", "true"),
    ("false", "false"),
    ("False", "false"),
    ("null", "null"),
    ("None", "null"),
];

/// A value whose text is being read. Once it can only be a string, it is passed on as it comes.
pub struct TypedValue {
    /// The types that the value may have, or `None` once its opening quote has been written.
    types: Option<ValueTypes>,
    text: String,
}

impl TypedValue {
    /// Begins a value that has no quotes, so that only `types` tell a string from anything else.
    pub fn bare(types: ValueTypes) -> Self {
        Self { types: Some(types), text: String::new() }
    }

    /// Begins a value that has quotes. It is a string unless `types` rule that out.
    pub fn quoted(types: ValueTypes, json: &mut String) -> Self {
        if !types.allows(JsonType::String) {
            return Self::bare(types);
        }
        json.push('"');
        Self { types: None, text: String::new() }
    }

    pub fn push_str(&mut self, text: &str, json: &mut String) {
        self.text += text;
        if self.types.take_if(|types| can_only_be_string(&self.text, types)).is_some() {
            json.push('"');
        }
        if self.types.is_none() && !self.text.is_empty() {
            let quoted = json_string(&std::mem::take(&mut self.text));
            *json += &quoted[1..quoted.len() - 1];
        }
    }

    pub fn end(&self, json: &mut String) {
        match &self.types {
            Some(types) => *json += &typed_json(&self.text, types),
            None => json.push('"'),
        }
    }
}

pub fn json_string(text: &str) -> String {
    Value::from(text).to_string()
}

/// Returns the JSON of a word that has no quotes, in a syntax whose strings have them. A keyword is
/// therefore never a string.
pub fn word_to_json(word: &str, types: &ValueTypes) -> String {
    keyword(word).map_or_else(|| typed_json(word, types), str::to_owned)
}

/// Returns whether a text that begins with `start` is a string, however it goes on.
fn can_only_be_string(start: &str, types: &ValueTypes) -> bool {
    let may_be = |json_type| types.allows(json_type);
    let may_be_other = match start.chars().next() {
        None => true,
        Some('{') => may_be(JsonType::Object),
        Some('[') => may_be(JsonType::Array),
        Some('-' | '0'..='9') => may_be(JsonType::Integer) || may_be(JsonType::Fraction),
        Some(_) => KEYWORDS.iter().any(|(word, _)| word.starts_with(start)),
    };
    may_be(JsonType::String) && !may_be_other
}

/// Returns the JSON for a value's whole text. Text that fits none of the types becomes a string, so
/// that the caller sees what the model wrote.
fn typed_json(text: &str, types: &ValueTypes) -> String {
    if !types.allows(JsonType::String) {
        return lenient_json(text.trim()).unwrap_or_else(|| json_string(text));
    }
    // Only what a template would write for another type is taken for that type, so `007` is a string.
    let json = keyword(text).unwrap_or(text);
    let json_type = serde_json::from_str(json).ok().map(|value| match JsonType::of(&value) {
        JsonType::Integer if json.contains(['.', 'e', 'E']) => JsonType::Fraction,
        json_type => json_type,
    });
    let is_other = |json_type| json_type != JsonType::String && types.allows(json_type);
    if json_type.is_some_and(is_other) && json == json.trim() && !types.names_string(text) {
        json.to_owned()
    } else {
        json_string(text)
    }
}

/// Returns the JSON for a text that is known not to be a string, in any spelling that models use.
fn lenient_json(text: &str) -> Option<String> {
    let is_json = |json: &String| serde_json::from_str::<Value>(json).is_ok();
    if let Some(json) = Some(keyword(text).unwrap_or(text).to_owned()).filter(is_json) {
        return Some(json);
    }
    if text.starts_with(['[', '{']) {
        return python_to_json(text).filter(is_json);
    }
    // Rust reads a number with leading zeros or a plus sign, which JSON does not.
    let integer = text.parse::<i128>().map(|integer| integer.to_string());
    integer.ok().or_else(|| Some(serde_json::Number::from_f64(text.parse().ok()?)?.to_string()))
}

fn keyword(word: &str) -> Option<&'static str> {
    KEYWORDS.iter().find(|(spelling, _)| *spelling == word).map(|&(_, json)| json)
}
