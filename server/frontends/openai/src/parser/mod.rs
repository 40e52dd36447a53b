//! Splits a model's text into reasoning, prose and tool calls, as it arrives.
//!
//! It takes one character at a time, so it cannot matter how the text was cut into pieces.

mod call;
#[cfg(test)]
mod tests;

use std::{mem::take, sync::Arc};

use self::call::{Call, Progress};
use crate::tools::{Format, Outline, Reasoning};

pub const THINK: [&str; 2] = ["<think>", "</think>"];
/// Of Mistral's `NAME[ARGS]`.
const MAX_HEADER_BYTES: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// Begins a call.
    Call {
        index: usize,
        id: String,
        name: String,
    },
    Arguments {
        index: usize,
        text: String,
    },
}

/// Joins a piece to the last, if it continues that.
pub fn append(pieces: &mut Vec<Piece>, piece: Piece) {
    match (pieces.last_mut(), piece) {
        (Some(Piece::Reasoning(all)), Piece::Reasoning(text))
        | (Some(Piece::Text(all)), Piece::Text(text))
        | (Some(Piece::Arguments { text: all, .. }), Piece::Arguments { text, .. }) => {
            *all += &text
        }
        (_, Piece::Reasoning(text) | Piece::Text(text)) if text.is_empty() => {}
        (_, piece) => pieces.push(piece),
    }
}

pub struct Parser {
    outline: Arc<Outline>,
    state: State,
    /// Whitespace, which is dropped if a marker follows it.
    blank: String,
    /// What follows that, and could yet turn out to be a marker or a call.
    held: String,
    /// Whether leading whitespace is being dropped.
    trims: bool,
    calls: usize,
    /// Of each call that is passed on, so far.
    arguments: Vec<String>,
    pieces: Vec<Piece>,
}

enum State {
    Start,
    Reasoning,
    /// Where a call with no marker could begin.
    Answer,
    Prose,
    /// After a marker, with where that ends in `held`.
    Marked(usize),
    Call(Box<Call>),
    AfterCall,
}

impl Parser {
    pub fn new(outline: Arc<Outline>) -> Self {
        let (state, trims) = match outline.reasoning {
            Reasoning::None => (State::Answer, false),
            Reasoning::Possible => (State::Start, false),
            Reasoning::Begun => (State::Reasoning, true),
        };
        Self {
            outline,
            state,
            blank: String::new(),
            held: String::new(),
            trims,
            calls: 0,
            arguments: Vec::new(),
            pieces: Vec::new(),
        }
    }

    /// Whether there are calls, and the model has written the arguments of each to their end.
    pub fn has_whole_calls(&self) -> bool {
        !self.arguments.is_empty()
            && self
                .arguments
                .iter()
                .all(|text| serde_json::from_str::<serde_json::Value>(text).is_ok())
    }

    /// Gives what is now certain. With `is_last`, that is everything.
    pub fn read(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        self.replay(text);
        match &self.state {
            _ if !is_last => {}
            State::Call(call) if call.is_announced() => {}
            State::Reasoning | State::AfterCall if self.held.is_empty() => {}
            // A closing marker that was cut off.
            State::AfterCall if self.held.len() > 1 => {}
            _ => self.release(),
        }
        take(&mut self.pieces)
    }

    fn replay(&mut self, text: &str) {
        text.chars().for_each(|letter| self.push(letter));
    }

    fn push(&mut self, letter: char) {
        let format = self.outline.format;
        if let State::Call(_) = self.state {
            return self.continue_call(letter);
        } else if letter.is_whitespace() && self.held.is_empty() {
            return self.blank.push(letter);
        }
        self.held.push(letter);
        let opener = format.map_or("", Format::opener);
        match self.state {
            State::Start if self.held == THINK[0] => self.pass_marker(State::Reasoning),
            State::Start if THINK[0].starts_with(&self.held) => {}
            State::Start => self.retry(State::Answer),
            State::Reasoning if self.held == THINK[1] => self.pass_marker(State::Answer),
            State::Reasoning if THINK[1].starts_with(&self.held) => {}
            State::Answer if self.held == "{" && format.is_some_and(Format::is_bare) => {
                self.begin_call(Call::default())
            }
            State::Prose if format.is_none_or(Format::is_bare) || self.outline.is_either => {
                self.release()
            }
            State::Answer | State::Prose | State::AfterCall if self.held == opener => {
                self.state = State::Marked(opener.len())
            }
            State::Answer | State::Prose | State::AfterCall if opener.starts_with(&self.held) => {}
            State::Answer => self.retry(State::Prose),
            State::Reasoning | State::Prose => {
                let rest = self.held.split_off(self.held.ceil_char_boundary(1));
                self.release();
                self.replay(&rest);
            }
            State::Marked(end) => self.after_marker(end, letter),
            State::AfterCall => match self.held.as_str() {
                "{" => self.begin_call(Call::default()),
                "," | ";" | "]" | "}" | Format::CLOSER => {
                    (self.blank, self.held) = Default::default()
                }
                held if Format::CLOSER.starts_with(held) => {}
                _ => self.retry(State::Prose),
            },
            State::Call(_) => unreachable!("that was handled first"),
        }
    }

    /// Only whitespace, the bracket of a list, or Mistral's header may come before the object.
    fn after_marker(&mut self, end: usize, letter: char) {
        let is_mistral = matches!(self.outline.format, Some(Format::Mistral | Format::MistralArgs));
        let since = &self.held[end..self.held.len() - letter.len_utf8()];
        let header =
            since.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '[');
        match letter {
            '{' if header.is_empty() => self.begin_call(Call::default()),
            '{' => self.begin_call(Call::named(header.split('[').next().unwrap_or_default())),
            _ if since.len() > MAX_HEADER_BYTES => self.give_up(),
            _ if letter.is_whitespace() && header.is_empty() => {}
            _ if is_mistral && (letter.is_alphanumeric() || "_-.:/[]".contains(letter)) => {}
            _ => self.give_up(),
        }
    }

    fn begin_call(&mut self, call: Call) {
        self.held.pop();
        self.state = State::Call(Box::new(call));
        self.continue_call('{');
    }

    fn continue_call(&mut self, letter: char) {
        let State::Call(call) = &mut self.state else { return };
        let Outline { format, names, is_single, .. } = &*self.outline;
        // With no marker, only a known name tells a call from an answer in JSON.
        let known = format.is_some_and(Format::is_bare).then_some(&names[..]);
        let progress = call.push(letter, known);
        let (name, arguments) = call.take_news();
        self.calls += usize::from(name.is_some());
        if let Some(index) = self.calls.checked_sub(1).filter(|&index| index == 0 || !is_single) {
            let id = || format.map(Format::new_id).unwrap_or_default();
            self.pieces.extend(name.map(|name| Piece::Call { index, id: id(), name }));
            self.arguments.resize(index + 1, String::new());
            self.arguments[index] += &arguments;
            if !arguments.is_empty() {
                append(&mut self.pieces, Piece::Arguments { index, text: arguments });
            }
        }
        if !call.is_announced() {
            self.held.push(letter);
            if progress != Progress::More {
                self.give_up();
            }
            return;
        }
        (self.blank, self.held) = Default::default();
        if progress != Progress::More {
            self.state = State::AfterCall;
        }
        if progress == Progress::Broken {
            self.push(letter);
        }
    }

    fn pass_marker(&mut self, next: State) {
        (self.blank, self.held) = Default::default();
        (self.state, self.trims) = (next, true);
    }

    /// Reads what is held again, in another state.
    fn retry(&mut self, next: State) {
        let held = take(&mut self.held);
        self.state = next;
        self.replay(&held);
    }

    /// What looked like a call is text after all.
    fn give_up(&mut self) {
        self.state = State::Prose;
        self.release();
    }

    fn release(&mut self) {
        let (blank, held) = (take(&mut self.blank), take(&mut self.held));
        let text = if take(&mut self.trims) { held } else { blank + &held };
        let piece =
            if matches!(self.state, State::Reasoning) { Piece::Reasoning } else { Piece::Text };
        append(&mut self.pieces, piece(text));
    }
}
