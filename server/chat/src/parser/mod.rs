//! Splits a model's text into reasoning, prose and tool calls, as the text arrives.
//!
//! The parser takes one character at a time, so it cannot matter how the text was cut into chunks.

mod call;
#[cfg(test)]
mod tests;

use std::{mem::take, sync::Arc};

use serde_json::Value;

use self::call::{CallParser, CallProgress};
use crate::{
    ContentDelta,
    reasoning::{ReasoningMode, THINK_CLOSE, THINK_OPEN},
    tools::ToolCallFormat,
};

/// The longest text between an opener and a call's object, such as Mistral's `NAME[ARGS]`.
const MAX_HEADER_BYTES: usize = 256;

/// What the parser looks for in the answers to one request.
pub struct ParserConfig {
    /// The format of tool calls, or `None` if no call is looked for.
    pub call_format: Option<ToolCallFormat>,
    /// The names of the functions that may be called.
    pub function_names: Vec<String>,
    /// Whether the calls after the first are passed on.
    pub allows_parallel_calls: bool,
    /// Whether the answer is either JSON or calls, so that an opener inside the JSON begins no call.
    pub is_json_or_calls: bool,
    pub reasoning: ReasoningMode,
}

impl ParserConfig {
    /// Returns whether an answer can hold only prose, and so needs no parser.
    pub fn is_prose_only(&self) -> bool {
        self.call_format.is_none() && self.reasoning == ReasoningMode::Off
    }

    /// Returns the markers that the parser must find in the text.
    pub fn required_markers(&self) -> impl Iterator<Item = &'static str> {
        let opener =
            self.call_format.filter(|format| !format.is_bare()).map(ToolCallFormat::opener);
        let think_close = (self.reasoning != ReasoningMode::Off).then_some(THINK_CLOSE);
        opener.into_iter().chain(think_close)
    }
}

/// The parser of one choice's text.
pub struct AnswerParser {
    config: Arc<ParserConfig>,
    state: ParserState,
    /// Whitespace that is held back, because it is dropped if a marker follows it.
    whitespace: String,
    /// The text after `whitespace`, which is held back while it could be a marker or a call.
    held: String,
    /// Whether the whitespace before the next text is dropped, as it is after a reasoning marker.
    trims_start: bool,
    /// The number of calls that have begun, including any that are not passed on.
    call_count: usize,
    /// The arguments so far of each call that is passed on.
    arguments: Vec<String>,
    /// The deltas that have not been returned yet.
    output: Vec<ContentDelta>,
}

enum ParserState {
    /// The text has not begun, and may open a reasoning block.
    Start,
    Reasoning,
    /// The answer proper has not begun. Only here can a call begin without an opener.
    AnswerStart,
    Prose,
    /// An opener has been read, and ends at this offset in `held`.
    AfterOpener(usize),
    InCall(Box<CallParser>),
    AfterCall,
}

impl AnswerParser {
    pub fn new(config: Arc<ParserConfig>) -> Self {
        let state = match config.reasoning {
            ReasoningMode::Off => ParserState::AnswerStart,
            ReasoningMode::Optional => ParserState::Start,
            ReasoningMode::Open => ParserState::Reasoning,
        };
        Self {
            trims_start: config.reasoning == ReasoningMode::Open,
            config,
            state,
            whitespace: String::new(),
            held: String::new(),
            call_count: 0,
            arguments: Vec::new(),
            output: Vec::new(),
        }
    }

    /// Returns whether there are calls, and the arguments of each are complete JSON.
    pub fn has_complete_calls(&self) -> bool {
        let is_json = |text: &String| serde_json::from_str::<Value>(text).is_ok();
        !self.arguments.is_empty() && self.arguments.iter().all(is_json)
    }

    /// Reads more text, and returns the content that is now certain.
    pub fn read(&mut self, text: &str) -> Vec<ContentDelta> {
        self.push_str(text);
        take(&mut self.output)
    }

    /// Reads the last text of the answer, and returns all the content that is left.
    pub fn finish(&mut self, text: &str) -> Vec<ContentDelta> {
        self.push_str(text);
        match &self.state {
            ParserState::InCall(call) if call.is_announced() => {}
            ParserState::Reasoning | ParserState::AfterCall if self.held.is_empty() => {}
            // The held text is a closing marker that was cut off.
            ParserState::AfterCall if self.held.len() > 1 => {}
            _ => self.emit_held(),
        }
        take(&mut self.output)
    }

    fn push_str(&mut self, text: &str) {
        for character in text.chars() {
            self.push(character);
        }
    }

    /// Reads one character. An empty arm below holds the text back, since it may become a marker.
    fn push(&mut self, character: char) {
        use ParserState::*;
        if let InCall(_) = self.state {
            self.continue_call(character);
            return;
        }
        if character.is_whitespace() && self.held.is_empty() {
            self.whitespace.push(character);
            return;
        }
        self.held.push(character);
        let format = self.config.call_format;
        let opener = format.map_or("", ToolCallFormat::opener);
        match self.state {
            Start if self.held == THINK_OPEN => self.skip_marker(Reasoning),
            Start if THINK_OPEN.starts_with(&self.held) => {}
            Start => self.reread_held(AnswerStart),
            Reasoning if self.held == THINK_CLOSE => self.skip_marker(AnswerStart),
            Reasoning if THINK_CLOSE.starts_with(&self.held) => {}
            AnswerStart if self.held == "{" && format.is_some_and(ToolCallFormat::is_bare) => {
                self.begin_call(CallParser::default());
            }
            Prose if format.is_none_or(ToolCallFormat::is_bare) || self.config.is_json_or_calls => {
                self.emit_held();
            }
            AnswerStart | Prose | AfterCall if self.held == opener => {
                self.state = AfterOpener(opener.len());
            }
            AnswerStart | Prose | AfterCall if opener.starts_with(&self.held) => {}
            AnswerStart => self.reread_held(Prose),
            Reasoning | Prose => {
                // No marker begins at the first held character, but one may begin after it.
                let rest = self.held.split_off(self.held.ceil_char_boundary(1));
                self.emit_held();
                self.push_str(&rest);
            }
            AfterOpener(opener_end) => self.continue_header(opener_end, character),
            AfterCall => match self.held.as_str() {
                "{" => self.begin_call(CallParser::default()),
                "," | ";" | "]" | "}" | ToolCallFormat::HERMES_CLOSER => self.discard_held(),
                held if ToolCallFormat::HERMES_CLOSER.starts_with(held) => {}
                _ => self.reread_held(Prose),
            },
            InCall(_) => unreachable!("a call's characters were handled first"),
        }
    }

    /// Reads a character between an opener and the call's object. Only whitespace, the bracket of a
    /// list, or Mistral's `NAME[ARGS]` may stand there.
    fn continue_header(&mut self, opener_end: usize, character: char) {
        let is_mistral = self.config.call_format.is_some_and(ToolCallFormat::is_mistral);
        let since_opener = &self.held[opener_end..self.held.len() - character.len_utf8()];
        let header =
            since_opener.trim_start_matches(|first: char| first.is_whitespace() || first == '[');
        match character {
            '{' if header.is_empty() => self.begin_call(CallParser::default()),
            '{' => {
                let name = header.split('[').next().unwrap_or_default();
                self.begin_call(CallParser::with_name(name));
            }
            _ if since_opener.len() > MAX_HEADER_BYTES => self.abandon_call(),
            _ if character.is_whitespace() && header.is_empty() => {}
            _ if is_mistral && (character.is_alphanumeric() || "_-.:/[]".contains(character)) => {}
            _ => self.abandon_call(),
        }
    }

    /// Begins a call at the brace that is the last held character.
    fn begin_call(&mut self, call: CallParser) {
        self.held.pop();
        self.state = ParserState::InCall(Box::new(call));
        self.continue_call('{');
    }

    fn continue_call(&mut self, character: char) {
        let ParserState::InCall(call) = &mut self.state else { return };
        // Without an opener, only a known name tells a call from an answer in JSON.
        let is_bare = self.config.call_format.is_some_and(ToolCallFormat::is_bare);
        let known_names = is_bare.then_some(&self.config.function_names[..]);
        let progress = call.push(character, known_names);
        let name = call.announce();
        let arguments = call.take_arguments();
        let is_announced = call.is_announced();
        self.emit_call(name, arguments);
        if !is_announced {
            self.held.push(character);
            if progress != CallProgress::Incomplete {
                self.abandon_call();
            }
            return;
        }
        self.discard_held();
        if progress != CallProgress::Incomplete {
            self.state = ParserState::AfterCall;
        }
        if progress == CallProgress::Invalid {
            self.push(character);
        }
    }

    /// Passes on the start of a new call, if there is a `name`, and more of the latest call's arguments.
    fn emit_call(&mut self, name: Option<String>, arguments: String) {
        self.call_count += usize::from(name.is_some());
        let Some(index) = self.call_count.checked_sub(1) else { return };
        if index > 0 && !self.config.allows_parallel_calls {
            return;
        }
        if let Some(name) = name {
            let id = self.config.call_format.map(ToolCallFormat::new_call_id).unwrap_or_default();
            self.output.push(ContentDelta::ToolCallStart { index, id, name });
        }
        self.arguments.resize(index + 1, String::new());
        self.arguments[index] += &arguments;
        if !arguments.is_empty() {
            ContentDelta::ToolCallArguments { index, text: arguments }.append_to(&mut self.output);
        }
    }

    /// Drops the reasoning marker that is held, with the whitespace on both sides of it.
    fn skip_marker(&mut self, next: ParserState) {
        self.discard_held();
        self.state = next;
        self.trims_start = true;
    }

    /// Reads the held text again, in another state.
    fn reread_held(&mut self, next: ParserState) {
        let held = take(&mut self.held);
        self.state = next;
        self.push_str(&held);
    }

    /// Passes on as prose the text that had looked like the start of a call.
    fn abandon_call(&mut self) {
        self.state = ParserState::Prose;
        self.emit_held();
    }

    fn discard_held(&mut self) {
        self.whitespace.clear();
        self.held.clear();
    }

    /// Passes on the held text, as reasoning or as prose.
    fn emit_held(&mut self) {
        let whitespace = take(&mut self.whitespace);
        let held = take(&mut self.held);
        let text = if take(&mut self.trims_start) { held } else { whitespace + &held };
        let delta = match self.state {
            ParserState::Reasoning => ContentDelta::Reasoning(text),
            _ => ContentDelta::Text(text),
        };
        delta.append_to(&mut self.output);
    }
}
