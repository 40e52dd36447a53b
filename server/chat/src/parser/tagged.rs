//! Reads arguments whose keys and values stand between tags, and writes them as a JSON object.
//!
//! Nothing in a value is escaped, so a value may hold its own closing tag. That tag therefore ends
//! the value only if another key or the end of the call follows it.

use std::{mem::take, sync::Arc};

use serde_json::Value;

use super::{
    Unread,
    call::CallProgress,
    pattern::MAX_HEADER_BYTES,
    value::{TypedValue, json_string},
};
use crate::tools::{PathStep, Piece, Schema, Tags};

pub struct TaggedReader {
    tags: &'static Tags,
    /// What the format has after the arguments.
    tail: &'static [Piece],
    schema: Arc<Value>,
    state: State,
    /// The text that may become a tag, or the key so far.
    held: String,
    has_members: bool,
}

enum State {
    /// A key or the end of the call comes next.
    BetweenMembers,
    InKey,
    BeforeValue {
        key: String,
        tag: &'static str,
    },
    InValue(PaddedValue),
}

/// A value that may have a line break on each side, which is no part of it.
struct PaddedValue {
    value: TypedValue,
    is_padded: bool,
    is_at_start: bool,
    /// Whether a line break is held back, because it may be the last character.
    holds_line_break: bool,
}

impl TaggedReader {
    pub fn new(tags: &'static Tags, tail: &'static [Piece], schema: Arc<Value>) -> Self {
        let state = State::BetweenMembers;
        Self { tags, tail, schema, state, held: String::new(), has_members: false }
    }

    pub fn push(
        &mut self,
        character: char,
        unread: &mut Unread,
        json: &mut String,
    ) -> CallProgress {
        let expects_tag = matches!(self.state, State::BetweenMembers | State::BeforeValue { .. });
        if expects_tag && self.held.is_empty() && character.is_whitespace() {
            return CallProgress::Incomplete;
        }
        self.held.push(character);
        match &mut self.state {
            State::BetweenMembers => return self.read_between_members(unread, json),
            State::InKey => return self.read_key(json),
            State::BeforeValue { key, tag } if self.held == *tag => {
                let key = take(key);
                self.begin_value(key, json);
            }
            State::BeforeValue { tag, .. } if tag.starts_with(&self.held) => {}
            State::BeforeValue { .. } => return CallProgress::Invalid,
            State::InValue(_) => self.read_value(unread, json),
        }
        CallProgress::Incomplete
    }

    /// Writes what is held back. A model that has stopped after a value has ended its call.
    pub fn finish(&mut self, has_stopped: bool, json: &mut String) {
        let State::InValue(value) = &mut self.state else { return };
        if self.held.starts_with(self.tags.value_close) {
            value.value.end(json);
            json.extend(has_stopped.then_some('}'));
        } else {
            value.push_str(&self.held, json);
        }
    }

    fn read_between_members(&mut self, unread: &mut Unread, json: &mut String) -> CallProgress {
        if self.held == self.tags.key_open {
            self.held.clear();
            self.state = State::InKey;
        } else if self.next_tags().any(|tag| tag == self.held) {
            *json += if self.has_members { "}" } else { "{}" };
            unread.put_back(&self.held);
            return CallProgress::Complete;
        } else if !self.next_tags().any(|tag| tag.starts_with(&self.held)) {
            return CallProgress::Invalid;
        }
        CallProgress::Incomplete
    }

    fn read_key(&mut self, json: &mut String) -> CallProgress {
        let Some(key) = self.held.strip_suffix(self.tags.key_close) else {
            let is_too_long = self.held.len() > MAX_HEADER_BYTES;
            return if is_too_long { CallProgress::Invalid } else { CallProgress::Incomplete };
        };
        let key = key.trim().to_owned();
        self.held.clear();
        match self.tags.value_open {
            Some(tag) => self.state = State::BeforeValue { key, tag },
            None => self.begin_value(key, json),
        }
        CallProgress::Incomplete
    }

    fn begin_value(&mut self, key: String, json: &mut String) {
        *json += if self.has_members { ", " } else { "{" };
        json.extend([&json_string(&key), ": "]);
        self.has_members = true;
        self.held.clear();
        self.state = State::InValue(PaddedValue {
            value: TypedValue::bare(Schema::new(&self.schema).types_at(&[PathStep::Key(key)])),
            is_padded: self.tags.has_value_on_own_line,
            is_at_start: true,
            holds_line_break: false,
        });
    }

    fn read_value(&mut self, unread: &mut Unread, json: &mut String) {
        let closer = self.tags.value_close;
        let after_closer = self.held.strip_prefix(closer).map(str::trim_start);
        let next_tag = after_closer.and_then(|after| {
            let tag = self.next_tags().find(|tag| tag.starts_with(after))?;
            Some((tag, tag == after)).filter(|_| self.held.len() <= MAX_HEADER_BYTES)
        });
        let State::InValue(value) = &mut self.state else { return };
        match next_tag {
            Some((tag, true)) => {
                value.value.end(json);
                self.held.clear();
                self.state = State::BetweenMembers;
                unread.put_back(tag);
            }
            Some((_, false)) => {}
            None if closer.starts_with(&self.held) => {}
            None => value.push_str(&unread.release_first(&mut self.held), json),
        }
    }

    /// Returns the tags that may follow a member.
    fn next_tags(&self) -> impl Iterator<Item = &'static str> {
        Piece::literals(self.tail).chain([self.tags.key_open])
    }
}

impl PaddedValue {
    fn push_str(&mut self, text: &str, json: &mut String) {
        if take(&mut self.holds_line_break) {
            self.value.push_str("\n", json);
        }
        let is_first = take(&mut self.is_at_start);
        if self.is_padded && text == "\n" {
            self.holds_line_break = !is_first;
        } else {
            self.value.push_str(text, json);
        }
    }
}
