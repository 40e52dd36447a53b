//! Reads arguments that are written as a programming language would, and writes them as JSON.
//!
//! One reader serves Gemma's `{a:<|"|>x<|"|>}` and Python's `(a='x')`. Inside the arguments, it takes
//! lists, tuples and dicts, keys with or without quotes, and the keywords of Python and of JSON.

use std::{mem::take, sync::Arc};

use serde_json::Value;

use super::{
    Unread,
    call::CallProgress::{self, Complete, Incomplete, Invalid},
    pattern::MAX_HEADER_BYTES,
    python_string::PythonString,
    value::{TypedValue, json_string, word_to_json},
};
use crate::tools::{Literal, PathStep, Schema, Strings, ValueTypes};

pub struct LiteralReader {
    /// The syntax of the call, or `None` if the text is a value on its own.
    syntax: Option<&'static Literal>,
    schema: Arc<Value>,
    state: State,
    /// The lists and dicts that are open, with the outermost first.
    containers: Vec<Container>,
    /// The way from the arguments to the value that is being read.
    path: Vec<PathStep>,
    /// The word or key so far, or the text that may become a string's delimiter.
    held: String,
}

struct Container {
    closer: char,
    is_dict: bool,
    item_count: usize,
}

enum State {
    /// A key, a list's item or the container's end comes next.
    BeforeItem,
    InBareKey,
    InQuotedKey {
        string: StringReader,
        key: String,
    },
    AfterQuotedKey(String),
    BeforeValue,
    InWord,
    InString {
        string: StringReader,
        value: TypedValue,
    },
    AfterValue,
}

enum StringReader {
    Delimited { delimiter: &'static str, held: String },
    Python(PythonString),
}

/// Returns the JSON of a list or a dict in Python's syntax.
pub fn python_to_json(text: &str) -> Option<String> {
    let mut reader = LiteralReader::new(None, Arc::default());
    let mut unread = Unread::default();
    let mut json = String::new();
    unread.put_back(text);
    loop {
        match reader.push(unread.pop()?, &mut unread, &mut json) {
            Incomplete => {}
            Complete => return unread.pop().is_none().then_some(json),
            Invalid => return None,
        }
    }
}

impl LiteralReader {
    pub fn of_call(syntax: &'static Literal, schema: Arc<Value>) -> Self {
        Self::new(Some(syntax), schema)
    }

    fn new(syntax: Option<&'static Literal>, schema: Arc<Value>) -> Self {
        Self {
            syntax,
            schema,
            state: State::BeforeValue,
            containers: Vec::new(),
            path: Vec::new(),
            held: String::new(),
        }
    }

    pub fn push(
        &mut self,
        character: char,
        unread: &mut Unread,
        json: &mut String,
    ) -> CallProgress {
        let mut text = String::new();
        match &mut self.state {
            State::InString { string, value } => {
                let has_ended = string.push(character, unread, &mut text);
                value.push_str(&text, json);
                if has_ended {
                    value.end(json);
                    self.end_value();
                }
            }
            State::InQuotedKey { string, key } => {
                if string.push(character, unread, key) {
                    self.state = State::AfterQuotedKey(take(key));
                }
            }
            State::InBareKey => return self.read_bare_key(character, json),
            State::InWord => return self.read_word(character, json),
            _ if self.held.is_empty() && character.is_whitespace() => {}
            State::BeforeItem => return self.read_item_start(character, json),
            State::BeforeValue => return self.read_value_start(character, json),
            State::AfterQuotedKey(key) => {
                let key = take(key);
                if character != self.assign() {
                    return Invalid;
                }
                self.begin_item(PathStep::Key(key), json);
            }
            State::AfterValue => return self.read_after_value(character, json),
        }
        Incomplete
    }

    /// Writes what is held back, since no more text will come.
    pub fn finish(&mut self, unread: &mut Unread, json: &mut String) {
        let State::InString { string: StringReader::Python(string), value } = &mut self.state
        else {
            return;
        };
        let mut text = String::new();
        let has_ended = string.finish(unread, &mut text);
        value.push_str(&text, json);
        if has_ended {
            value.end(json);
            self.end_value();
        }
    }

    fn read_item_start(&mut self, character: char, json: &mut String) -> CallProgress {
        let Some(container) = self.containers.last() else { return Invalid };
        if self.held.is_empty() && character == container.closer {
            return self.close_container(json);
        }
        if !container.is_dict {
            self.begin_item(PathStep::Index(container.item_count), json);
            return self.read_value_start(character, json);
        }
        self.held.push(character);
        if let Some(string) = self.open_string(None) {
            self.state = State::InQuotedKey { string, key: String::new() };
        } else if !self.may_open_string() {
            self.held.pop();
            self.state = State::InBareKey;
            return self.read_bare_key(character, json);
        }
        Incomplete
    }

    fn read_bare_key(&mut self, character: char, json: &mut String) -> CallProgress {
        let ends_item = matches!(character, '<' | ',') || self.is_closer(character);
        if character == self.assign() && !self.continues_key(character) {
            let key = take(&mut self.held).trim_end().to_owned();
            self.begin_item(PathStep::Key(key), json);
        } else if self.held.len() > MAX_HEADER_BYTES
            || (ends_item && !self.continues_key(character))
        {
            return Invalid;
        } else {
            self.held.push(character);
        }
        Incomplete
    }

    /// Returns whether a character that would end a key is a part of one that the schema lists.
    fn continues_key(&self, character: char) -> bool {
        let keys = Schema::new(&self.schema).keys_at(&self.path);
        let longer = format!("{}{character}", self.held);
        !keys.contains(&self.held.as_str()) && keys.iter().any(|key| key.starts_with(&longer))
    }

    fn begin_item(&mut self, step: PathStep, json: &mut String) {
        if let Some(container) = self.containers.last_mut() {
            // The opening bracket waits for the first item, so that text which only looks like a
            // call writes nothing.
            *json += if container.item_count == 0 { &container.brackets()[..1] } else { ", " };
            container.item_count += 1;
        }
        if let PathStep::Key(key) = &step {
            json.extend([&json_string(key), ": "]);
        }
        self.path.push(step);
        self.state = State::BeforeValue;
    }

    fn read_value_start(&mut self, character: char, json: &mut String) -> CallProgress {
        let closer_and_is_dict = match (self.syntax, character) {
            _ if !self.held.is_empty() => None,
            (Some(syntax), _) if self.containers.is_empty() => Some((syntax.close, true)),
            (_, '{') => Some(('}', true)),
            (_, '[') => Some((']', false)),
            (_, '(') => Some((')', false)),
            _ => None,
        };
        if let Some((closer, is_dict)) = closer_and_is_dict {
            self.containers.push(Container { closer, is_dict, item_count: 0 });
            self.state = State::BeforeItem;
            return Incomplete;
        }
        self.held.push(character);
        if let Some(string) = self.open_string(self.argument_keys()) {
            self.state = State::InString { string, value: TypedValue::quoted(self.types(), json) };
        } else if !self.may_open_string() {
            self.held.pop();
            self.state = State::InWord;
            return self.read_word(character, json);
        }
        Incomplete
    }

    fn read_word(&mut self, character: char, json: &mut String) -> CallProgress {
        if character != ',' && !self.is_closer(character) {
            self.held.push(character);
            // The model has left a bracket open, and gone on to the closing marker.
            return if character == '<' { Invalid } else { Incomplete };
        }
        let word = take(&mut self.held);
        if word.is_empty() {
            return Invalid;
        }
        *json += &word_to_json(word.trim_end(), &self.types());
        self.end_value();
        self.read_after_value(character, json)
    }

    fn end_value(&mut self) {
        self.path.pop();
        self.state = State::AfterValue;
    }

    fn read_after_value(&mut self, character: char, json: &mut String) -> CallProgress {
        match self.containers.last() {
            Some(container) if container.closer == character => self.close_container(json),
            Some(_) if character == ',' => {
                self.state = State::BeforeItem;
                Incomplete
            }
            _ => Invalid,
        }
    }

    fn close_container(&mut self, json: &mut String) -> CallProgress {
        if let Some(container) = self.containers.pop() {
            *json += &container.brackets()[usize::from(container.item_count > 0)..];
        }
        self.end_value();
        if self.containers.is_empty() { Complete } else { Incomplete }
    }

    /// Begins a string, if the held text is a quote.
    fn open_string(&mut self, argument_keys: Option<Vec<String>>) -> Option<StringReader> {
        let strings = self.syntax.map_or(Strings::Python, |syntax| syntax.strings);
        let python = |quote| {
            let may_be_unescaped = strings == Strings::PythonUnescaped;
            StringReader::Python(PythonString::new(quote, argument_keys, may_be_unescaped))
        };
        let string = match (strings, self.held.as_str()) {
            (Strings::Delimited(delimiter), held) if held == delimiter => {
                StringReader::Delimited { delimiter, held: String::new() }
            }
            (_, "'") => python('\''),
            (_, "\"") => python('"'),
            _ => return None,
        };
        self.held.clear();
        Some(string)
    }

    /// Returns whether a character closes the innermost container.
    fn is_closer(&self, character: char) -> bool {
        self.containers.last().is_some_and(|container| container.closer == character)
    }

    fn may_open_string(&self) -> bool {
        let strings = self.syntax.map(|syntax| syntax.strings);
        matches!(strings, Some(Strings::Delimited(delimiter)) if delimiter.starts_with(&self.held))
    }

    /// Returns the keys of the call's arguments, if the held text opens one of those in Python's quotes.
    fn argument_keys(&self) -> Option<Vec<String>> {
        let is_python = !matches!(self.syntax?.strings, Strings::Delimited(_));
        let keys =
            || Schema::new(&self.schema).keys_at(&[]).into_iter().map(str::to_owned).collect();
        (is_python && self.containers.len() == 1).then(keys)
    }

    /// Returns the sign between a key and its value in the innermost container.
    fn assign(&self) -> char {
        self.syntax.filter(|_| self.containers.len() == 1).map_or(':', |syntax| syntax.assign)
    }

    fn types(&self) -> ValueTypes {
        Schema::new(&self.schema).types_at(&self.path)
    }
}

impl Container {
    /// Returns the two brackets of its JSON.
    fn brackets(&self) -> &'static str {
        if self.is_dict { "{}" } else { "[]" }
    }
}

impl StringReader {
    /// Reads a character, and adds to `text` what is now certain. Returns whether the string has ended.
    fn push(&mut self, character: char, unread: &mut Unread, text: &mut String) -> bool {
        match self {
            Self::Python(string) => string.push(character, unread, text),
            Self::Delimited { delimiter, held } => {
                held.push(character);
                if !delimiter.starts_with(held.as_str()) {
                    *text += &unread.release_first(held);
                }
                held == delimiter
            }
        }
    }
}
