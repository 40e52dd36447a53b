//! Reads an answer that is a series of [Harmony](harmony) messages.
//!
//! A message's header decides what its text is. Models vary the order of a header's parts, and repeat
//! some, so the header is searched for its channel and its recipient and not matched as a whole.

use std::{mem::take, sync::Arc};

use super::{
    ParserConfig, Unread,
    output::Output,
    pattern::{MAX_HEADER_BYTES, is_name_character},
};
use crate::{ContentDelta, harmony, reasoning::ReasoningMode};

const RECIPIENT: &str = "to=";
/// The namespace of the caller's functions.
const FUNCTIONS: &str = "functions.";
/// The texts that a header may begin with.
const HEADER_STARTS: [&str; 4] = [harmony::START, harmony::CHANNEL, harmony::MESSAGE, RECIPIENT];

pub struct ChannelParser {
    config: Arc<ParserConfig>,
    state: State,
    unread: Unread,
    /// The header so far, or the text that may become a marker.
    held: String,
    /// The kinds of text that earlier messages had. More of the same kind begins a new line.
    kinds_so_far: Vec<TextKind>,
    /// Whether the current message has had no text yet.
    is_message_empty: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Header,
    Text(TextKind),
    /// A call's arguments, in whose strings a marker means nothing.
    Arguments {
        is_in_string: bool,
        is_escaped: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum TextKind {
    Reasoning,
    Prose,
}

impl ChannelParser {
    pub fn new(config: Arc<ParserConfig>, mode: ReasoningMode) -> Self {
        let state = match mode {
            ReasoningMode::Optional => State::Header,
            ReasoningMode::Open => State::Text(TextKind::Reasoning),
            ReasoningMode::Closed => State::Text(TextKind::Prose),
        };
        Self {
            config,
            state,
            unread: Unread::default(),
            held: String::new(),
            kinds_so_far: Vec::new(),
            is_message_empty: true,
        }
    }

    pub fn push_str(&mut self, text: &str, output: &mut Output) {
        self.unread.put_back(text);
        while let Some(character) = self.unread.pop() {
            self.held.push(character);
            match self.state {
                State::Header => self.read_header(output),
                _ => self.read_text(output),
            }
        }
    }

    pub fn finish(&mut self, has_stopped: bool, output: &mut Output) {
        let held = take(&mut self.held);
        if self.state == State::Header {
            // A header that was cut off is no content.
            let header = held.trim_start();
            if header.is_empty() || HEADER_STARTS.iter().any(|start| header.starts_with(start)) {
                return;
            }
            self.state = State::Text(TextKind::Prose);
        }
        self.emit(held, output);
        if has_stopped {
            self.end_message(output);
        }
    }

    fn read_header(&mut self, output: &mut Output) {
        let header = self.held.trim_start();
        let is_header = |start: &&str| header.starts_with(start) || start.starts_with(header);
        if self.held.ends_with(harmony::MESSAGE) {
            let header = take(&mut self.held);
            self.begin_message(&header, output);
        } else if self.held.len() > MAX_HEADER_BYTES || !HEADER_STARTS.iter().any(is_header) {
            // The model has written text with no header. Its first character is passed on at once, so
            // that it is not taken for a header again.
            self.state = State::Text(TextKind::Prose);
            let first = self.unread.release_first(&mut self.held);
            self.emit(first, output);
        }
    }

    fn begin_message(&mut self, header: &str, output: &mut Output) {
        self.state = if let Some(name) = self.called_function(header) {
            output.begin_call(name.to_owned());
            State::Arguments { is_in_string: false, is_escaped: false }
        } else if harmony::is_reasoning(header) {
            State::Text(TextKind::Reasoning)
        } else {
            State::Text(TextKind::Prose)
        };
    }

    /// Returns the function that a header addresses. Any other recipient is a tool that the model
    /// knows from its training, and that nobody has offered.
    fn called_function<'h>(&self, header: &'h str) -> Option<&'h str> {
        self.config.call_format?;
        header.split(RECIPIENT).skip(1).find_map(|recipient| {
            let unprefixed = recipient.strip_prefix(FUNCTIONS);
            let rest = unprefixed.unwrap_or(recipient);
            let run_length = rest.len() - rest.trim_start_matches(is_name_character).len();
            let known = self.config.function_names.iter().filter(|name| rest.starts_with(*name));
            let known_length = known.map(String::len).filter(|&length| length >= run_length).max();
            let length = known_length.or(unprefixed.map(|_| run_length))?;
            Some(&rest[..length]).filter(|name| !name.is_empty())
        })
    }

    fn read_text(&mut self, output: &mut Output) {
        let is_literal = match self.state {
            State::Arguments { is_in_string, .. } => is_in_string,
            state => state == State::Text(TextKind::Prose) && self.config.is_content_constrained,
        };
        let markers = if is_literal { &[][..] } else { &harmony::AFTER_TEXT };
        if markers.contains(&self.held.as_str()) {
            self.end_message(output);
            if !HEADER_STARTS.contains(&self.held.as_str()) {
                self.held.clear();
            }
        } else if !markers.iter().any(|marker| marker.starts_with(&self.held)) {
            let first = self.unread.release_first(&mut self.held);
            self.emit(first, output);
        }
    }

    fn end_message(&mut self, output: &mut Output) {
        match self.state {
            State::Arguments { .. } if self.is_message_empty => output.push_arguments("{}".into()),
            State::Text(kind) if !self.is_message_empty => self.kinds_so_far.push(kind),
            _ => {}
        }
        self.state = State::Header;
        self.is_message_empty = true;
    }

    /// Passes on text of the current message. In a call's arguments, that is one character at a time.
    fn emit(&mut self, mut text: String, output: &mut Output) {
        if text.is_empty() {
            return;
        }
        let is_first = take(&mut self.is_message_empty);
        match &mut self.state {
            State::Arguments { is_in_string, is_escaped } => {
                *is_in_string ^= text == "\"" && !*is_escaped;
                *is_escaped = text == "\\" && !*is_escaped;
                output.push_arguments(text);
            }
            State::Text(kind) => {
                if is_first && self.kinds_so_far.contains(kind) {
                    text.insert(0, '\n');
                }
                output.push(match kind {
                    TextKind::Reasoning => ContentDelta::Reasoning(text),
                    TextKind::Prose => ContentDelta::Text(text),
                });
            }
            State::Header => {}
        }
    }
}
