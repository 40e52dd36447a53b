//! Reads one call, `{"name": ..., "arguments": ...}`, with its keys in any order.

use std::mem::take;

use serde_json::Value;

const ARGUMENTS: [&str; 2] = ["arguments", "parameters"];

#[derive(Clone, Copy, PartialEq)]
pub enum Progress {
    More,
    Done,
    /// The last character does not belong.
    Broken,
}

#[derive(Default)]
pub struct Call {
    phase: Phase,
    key: String,
    /// The key or value that is being read, unless it is the arguments' object.
    token: String,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    name: Option<String>,
    /// What has not been taken of them.
    arguments: String,
    has_arguments: bool,
    /// It is nothing but its arguments.
    is_headless: bool,
    is_announced: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Opening,
    BeforeKey,
    Key,
    Colon,
    BeforeValue,
    Value,
    Arguments,
    AfterValue,
}

impl Call {
    /// For a format that has the name before the object.
    pub fn named(name: &str) -> Self {
        let (phase, key) = (Phase::BeforeValue, ARGUMENTS[0].to_owned());
        Self { phase, key, name: Some(name.to_owned()), is_headless: true, ..Self::default() }
    }

    pub fn is_announced(&self) -> bool {
        self.is_announced
    }

    /// The name, once, as soon as the arguments have begun too; and from then on what is new of them.
    pub fn take_news(&mut self) -> (Option<String>, String) {
        let name = self.name.take_if(|_| self.has_arguments && !self.is_announced);
        self.is_announced |= name.is_some();
        (name, if self.is_announced { take(&mut self.arguments) } else { String::new() })
    }

    /// With `known`, any other name breaks it, and so does a key that no call has.
    pub fn push(&mut self, letter: char, known: Option<&[String]>) -> Progress {
        let is_between = !matches!(self.phase, Phase::Key | Phase::Value | Phase::Arguments);
        self.phase = match (self.phase, letter) {
            _ if is_between && letter.is_whitespace() => self.phase,
            (Phase::Opening, '{') | (Phase::AfterValue, ',') => Phase::BeforeKey,
            (Phase::BeforeKey | Phase::AfterValue, '}') => {
                self.give_arguments("{}");
                return Progress::Done;
            }
            (Phase::Colon, ':') => Phase::BeforeValue,
            (Phase::BeforeKey, '"') | (Phase::BeforeValue, _) => {
                let are_arguments =
                    letter == '{' && ARGUMENTS.contains(&&*self.key) && !self.has_arguments;
                self.phase = match self.phase {
                    Phase::BeforeKey => Phase::Key,
                    _ if are_arguments => Phase::Arguments,
                    _ => Phase::Value,
                };
                self.has_arguments |= self.phase == Phase::Arguments;
                return self.push(letter, known);
            }
            (Phase::Key | Phase::Value | Phase::Arguments, _) => {
                return self.push_inside(letter, known);
            }
            _ => return Progress::Broken,
        };
        Progress::More
    }

    fn push_inside(&mut self, letter: char, known: Option<&[String]>) -> Progress {
        let was_inside = self.is_in_string || self.depth > 0;
        match letter {
            _ if self.is_escaped => self.is_escaped = false,
            '\\' if self.is_in_string => self.is_escaped = true,
            '"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => {}
            // The model has left a bracket open, and gone on to the closing marker.
            '<' => return Progress::Broken,
            '{' | '[' => self.depth += 1,
            '}' | ']' if self.depth > 0 => self.depth -= 1,
            // A number or a word ends only with what follows it.
            ',' | '}' | ']' if self.depth == 0 => {
                return match self.end_token(known) {
                    Progress::More => self.push(letter, known),
                    progress => progress,
                };
            }
            _ => {}
        }
        let text =
            if self.phase == Phase::Arguments { &mut self.arguments } else { &mut self.token };
        text.push(letter);
        if was_inside && !self.is_in_string && self.depth == 0 {
            self.end_token(known)
        } else {
            Progress::More
        }
    }

    fn end_token(&mut self, known: Option<&[String]>) -> Progress {
        let value = serde_json::from_str(&take(&mut self.token)).unwrap_or(Value::Null);
        let was_key = self.phase == Phase::Key;
        self.phase = if was_key { Phase::Colon } else { Phase::AfterValue };
        let Value::String(text) = value else {
            return if self.is_headless { Progress::Done } else { Progress::More };
        };
        if was_key {
            let is_usual = ["name", "type", "id"].iter().chain(&ARGUMENTS).any(|key| *key == text);
            self.key = text;
            if known.is_some() && !is_usual && !self.is_announced {
                return Progress::Broken;
            }
        } else if self.key == "name" && !self.is_announced {
            if text.is_empty() || known.is_some_and(|names| !names.contains(&text)) {
                return Progress::Broken;
            }
            self.name = Some(text);
        } else if ARGUMENTS.contains(&&*self.key) {
            // As OpenAI's own messages have them.
            self.give_arguments(if text.trim().is_empty() { "{}" } else { &text });
        }
        Progress::More
    }

    fn give_arguments(&mut self, text: &str) {
        if !self.has_arguments {
            (self.arguments, self.has_arguments) = (text.to_owned(), true);
        }
    }
}
