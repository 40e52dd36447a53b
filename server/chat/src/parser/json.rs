//! Parses the JSON object of one tool call, `{"name": ..., "arguments": ...}`, a character at a time.
//!
//! The keys may come in any order, and the arguments are passed on while they are being written.

use std::mem::take;

use serde_json::Value;

use super::call::CallProgress;

/// The keys under which models write a call's arguments.
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];
/// The other keys that a call may have.
const OTHER_KEYS: [&str; 3] = ["name", "type", "id"];

/// The reader of one call's object.
#[derive(Default)]
pub struct JsonReader {
    position: JsonPosition,
    /// The latest key of the object.
    key: String,
    /// The JSON text of the key or value that is being read, unless that is the arguments' object.
    literal: String,
    /// The number of brackets that are open in the current value.
    depth: usize,
    is_in_string: bool,
    /// Whether the previous character was a backslash inside a string.
    is_escaped: bool,
    name: Option<String>,
    /// The text of the arguments that has not been taken yet.
    arguments: String,
    has_arguments: bool,
    /// Whether the object holds only the arguments, because the name came before it.
    is_arguments_only: bool,
    is_announced: bool,
}

/// The place in the call's object that the next character belongs to.
#[derive(Clone, Copy, Default, PartialEq)]
enum JsonPosition {
    #[default]
    BeforeObject,
    BeforeKey,
    InKey,
    BeforeColon,
    BeforeValue,
    InValue,
    InArguments,
    AfterValue,
}

impl JsonReader {
    /// Makes a reader for a format that has the name first, and then an object of arguments.
    pub fn with_name(name: &str) -> Self {
        Self {
            position: JsonPosition::BeforeValue,
            key: ARGUMENT_KEYS[0].to_owned(),
            name: Some(name.to_owned()),
            is_arguments_only: true,
            ..Self::default()
        }
    }

    /// Returns the function's name exactly once, as soon as the arguments have begun too.
    pub fn announce(&mut self) -> Option<String> {
        let name = self.name.take_if(|_| self.has_arguments && !self.is_announced);
        self.is_announced |= name.is_some();
        name
    }

    /// Returns the new text of the arguments, which is held back until the call has been announced.
    pub fn take_arguments(&mut self) -> String {
        if self.is_announced { take(&mut self.arguments) } else { String::new() }
    }

    /// Reads one character. With `known_names`, any other function name makes the call invalid, and
    /// so does a key that no call has.
    pub fn push(&mut self, character: char, known_names: Option<&[String]>) -> CallProgress {
        use JsonPosition::*;
        self.position = match (self.position, character) {
            (InKey | InValue | InArguments, _) => return self.push_inside(character, known_names),
            _ if character.is_whitespace() => self.position,
            (BeforeObject, '{') | (AfterValue, ',') => BeforeKey,
            (BeforeKey | AfterValue, '}') => {
                self.set_arguments_once("{}");
                return CallProgress::Complete;
            }
            (BeforeColon, ':') => BeforeValue,
            (BeforeKey, '"') => {
                self.position = InKey;
                return self.push_inside(character, known_names);
            }
            (BeforeValue, _) => {
                let opens_arguments =
                    character == '{' && self.is_at_arguments_key() && !self.has_arguments;
                self.position = if opens_arguments { InArguments } else { InValue };
                self.has_arguments |= opens_arguments;
                return self.push_inside(character, known_names);
            }
            _ => return CallProgress::Invalid,
        };
        CallProgress::Incomplete
    }

    /// Reads one character of a key or a value.
    fn push_inside(&mut self, character: char, known_names: Option<&[String]>) -> CallProgress {
        let was_enclosed = self.is_enclosed();
        match character {
            _ if self.is_escaped => self.is_escaped = false,
            '\\' if self.is_in_string => self.is_escaped = true,
            '"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => {}
            // The model has left a bracket open, and gone on to the closing marker.
            '<' => return CallProgress::Invalid,
            '{' | '[' => self.depth += 1,
            '}' | ']' if self.depth > 0 => self.depth -= 1,
            // A number or a word such as `null` ends only with the character that follows it.
            ',' | '}' | ']' if self.depth == 0 => {
                return match self.end_literal(known_names) {
                    CallProgress::Incomplete => self.push(character, known_names),
                    progress => progress,
                };
            }
            _ => {}
        }
        if self.position == JsonPosition::InArguments {
            self.arguments.push(character);
        } else {
            self.literal.push(character);
        }
        if was_enclosed && !self.is_enclosed() {
            self.end_literal(known_names)
        } else {
            CallProgress::Incomplete
        }
    }

    /// Handles a key or a value that has just ended.
    fn end_literal(&mut self, known_names: Option<&[String]>) -> CallProgress {
        let value = serde_json::from_str(&take(&mut self.literal)).unwrap_or(Value::Null);
        let was_key = self.position == JsonPosition::InKey;
        self.position = if was_key { JsonPosition::BeforeColon } else { JsonPosition::AfterValue };
        let Value::String(text) = value else {
            return if self.is_arguments_only {
                CallProgress::Complete
            } else {
                CallProgress::Incomplete
            };
        };
        if was_key {
            let is_key_of_a_call = OTHER_KEYS.iter().chain(&ARGUMENT_KEYS).any(|key| *key == text);
            self.key = text;
            if known_names.is_some() && !is_key_of_a_call && !self.is_announced {
                return CallProgress::Invalid;
            }
        } else if self.key == "name" && !self.is_announced {
            if text.is_empty() || known_names.is_some_and(|names| !names.contains(&text)) {
                return CallProgress::Invalid;
            }
            self.name = Some(text);
        } else if self.is_at_arguments_key() {
            // The arguments are a string that holds JSON, as they are in OpenAI's own messages.
            self.set_arguments_once(if text.trim().is_empty() { "{}" } else { &text });
        }
        CallProgress::Incomplete
    }

    /// Returns whether a string or a bracket is open.
    fn is_enclosed(&self) -> bool {
        self.is_in_string || self.depth > 0
    }

    fn is_at_arguments_key(&self) -> bool {
        ARGUMENT_KEYS.contains(&self.key.as_str())
    }

    fn set_arguments_once(&mut self, text: &str) {
        if !self.has_arguments {
            self.arguments = text.to_owned();
            self.has_arguments = true;
        }
    }
}
