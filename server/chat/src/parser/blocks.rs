//! Reads an answer that may have a block of reasoning at its start, and then prose and calls.

use std::{mem::take, sync::Arc};

use super::{
    ParserConfig, Unread,
    call::{CallParser, CallProgress},
    output::Output,
    pattern::PatternMatch,
};
use crate::{
    ContentDelta,
    reasoning::{ReasoningBlock, ReasoningMode},
    tools::{ArgumentSyntax, CallFormat, Piece, Placement},
};

/// What models write between and after calls in JSON, whatever their format is.
const JSON_PUNCTUATION: [&str; 4] = [",", ";", "]", "}"];

pub struct BlockParser {
    config: Arc<ParserConfig>,
    block: Option<&'static ReasoningBlock>,
    state: State,
    unread: Unread,
    /// Whitespace that is held back, because it is dropped if a marker follows it.
    whitespace: String,
    /// The text after `whitespace`, which is held back while it could be a marker or a call.
    held: String,
    /// Whether the whitespace before the next text is dropped, as it is after a reasoning marker.
    trims_start: bool,
    /// A marker that may stand at the start of the answer proper, and is dropped there.
    answer_opener: Option<&'static str>,
    /// The tag that closes the answer proper, once its opening tag has been read.
    answer_closer: Option<&'static str>,
}

enum State {
    /// The text has not begun, and may open a reasoning block.
    Start,
    Reasoning,
    /// A call has begun in the reasoning. It is a draft if the block is closed later, and a real call
    /// if the model stops after it, so all the text is held back until either happens.
    ReasoningOrCalls,
    /// The answer proper has not begun. Only here can a call be the whole answer.
    AnswerStart,
    Prose,
    InCall(Box<CallParser>),
    /// A call's arguments have ended. Once the format's `end` has been read too, `is_closed` is true.
    AfterCall {
        format: &'static CallFormat,
        is_closed: bool,
    },
}

/// Whether the held text begins a call.
enum CallStart {
    No,
    Possibly,
    /// The last held character begins the arguments.
    Yes(Box<CallParser>),
}

impl BlockParser {
    pub fn new(
        config: Arc<ParserConfig>,
        reasoning: Option<(&'static ReasoningBlock, ReasoningMode)>,
    ) -> Self {
        let state = match reasoning {
            None => State::AnswerStart,
            Some((_, ReasoningMode::Open)) => State::Reasoning,
            Some(_) => State::Start,
        };
        let block = reasoning.map(|(block, _)| block);
        Self {
            config,
            block,
            trims_start: matches!(state, State::Reasoning),
            state,
            unread: Unread::default(),
            whitespace: String::new(),
            held: String::new(),
            // A model that may open a block again may also close the prompt's block again.
            answer_opener: block.filter(|block| block.may_reopen).map(|block| block.close),
            answer_closer: None,
        }
    }

    pub fn push_str(&mut self, text: &str, output: &mut Output) {
        self.unread.put_back(text);
        while let Some(character) = self.unread.pop() {
            self.push(character, output);
        }
    }

    pub fn finish(&mut self, has_stopped: bool, output: &mut Output) {
        if let State::InCall(call) = &mut self.state {
            call.finish(has_stopped, &mut self.unread, output);
            self.push_str("", output);
        }
        match &self.state {
            State::InCall(call) if call.is_announced() => {}
            State::Reasoning | State::AfterCall { .. } if self.held.is_empty() => {}
            // The held text is a closing marker that was cut off.
            &State::AfterCall { format, is_closed }
                if self.held.len() > 1
                    && fillers(format, is_closed).any(|text| text.starts_with(&self.held)) => {}
            State::ReasoningOrCalls if has_stopped && self.read_held_as_calls(output) => {}
            _ => self.emit_held(output),
        }
    }

    fn push(&mut self, character: char, output: &mut Output) {
        if let State::InCall(_) = self.state {
            return self.continue_call(character, output);
        }
        if character.is_whitespace() && self.held.is_empty() {
            return self.whitespace.push(character);
        }
        self.held.push(character);
        match (&self.state, self.block) {
            (State::Start, Some(block)) => self.read_start(block),
            (State::Reasoning, Some(block)) => self.read_reasoning(block, output),
            (State::ReasoningOrCalls, Some(block)) => {
                if let Some(draft) = self.held.strip_suffix(block.close) {
                    self.held.truncate(draft.trim_end().len());
                    self.emit_held(output);
                    self.close_block(block);
                }
            }
            (State::AnswerStart, _) => self.read_answer_start(),
            (&State::AfterCall { format, is_closed }, _) => self.read_after_call(format, is_closed),
            _ => self.read_prose(output),
        }
    }

    fn read_start(&mut self, block: &ReasoningBlock) {
        let opening = PatternMatch::of(&self.held, [block.open, &[]], &[]);
        if opening.is_whole {
            self.skip_marker(State::Reasoning);
        } else if !opening.is_possible() {
            self.reread_held(State::AnswerStart);
        }
    }

    fn read_reasoning(&mut self, block: &ReasoningBlock, output: &mut Output) {
        if self.held == block.close {
            return self.close_block(block);
        }
        match self.find_call_start() {
            CallStart::Yes(_) => self.state = State::ReasoningOrCalls,
            CallStart::No if !block.close.starts_with(&self.held) => self.emit_first(output),
            _ => {}
        }
    }

    fn close_block(&mut self, block: &ReasoningBlock) {
        self.skip_marker(State::AnswerStart);
        self.answer_opener = block.answer_tags.map(|[open, _]| open);
    }

    fn read_answer_start(&mut self) {
        if self.answer_opener.take_if(|opener| *opener == self.held).is_some() {
            self.answer_closer = self.block.and_then(|block| block.answer_tags).map(|[_, tag]| tag);
            return self.skip_marker(State::AnswerStart);
        }
        let may_be_opener = self.answer_opener.is_some_and(|opener| opener.starts_with(&self.held));
        match self.find_call_start() {
            CallStart::Yes(call) => self.begin_call(call),
            CallStart::No if !may_be_opener => self.reread_held(State::Prose),
            _ => {}
        }
    }

    fn read_prose(&mut self, output: &mut Output) {
        if self.config.is_content_constrained {
            return self.emit_held(output);
        }
        if self.answer_closer == Some(&self.held) {
            return self.discard_held();
        }
        let may_be_closer = self.answer_closer.is_some_and(|closer| closer.starts_with(&self.held));
        match self.find_call_start() {
            CallStart::Yes(call) => self.begin_call(call),
            CallStart::No if !may_be_closer => self.emit_first(output),
            _ => {}
        }
    }

    fn read_after_call(&mut self, format: &'static CallFormat, is_closed: bool) {
        if fillers(format, is_closed).any(|filler| filler == self.held) {
            let closes = Piece::literals(format.end).next_back() == Some(&self.held);
            self.state = State::AfterCall { format, is_closed: is_closed || closes };
            return self.discard_held();
        }
        let may_be_filler = fillers(format, is_closed).any(|filler| filler.starts_with(&self.held));
        let mut start = self.find_call_start();
        if !is_closed && continues_without_opener(format) {
            start = self.match_call_start(format, &[]).or(start);
        }
        match start {
            CallStart::Yes(call) => self.begin_call(call),
            CallStart::No if !may_be_filler => self.reread_held(State::Prose),
            _ => {}
        }
    }

    /// Compares the held text with the start of a call, in each form that may begin here.
    fn find_call_start(&self) -> CallStart {
        let Some(format) = self.config.call_format else { return CallStart::No };
        let variants = if self.config.are_calls_constrained { &[] } else { format.variants };
        let may_begin_here = |format: &&CallFormat| match format.placement {
            Placement::Anywhere | Placement::AnywhereIfKnown => true,
            Placement::WholeAnswer => {
                matches!(self.state, State::AnswerStart | State::AfterCall { is_closed: false, .. })
            }
            Placement::OwnMessage => false,
        };
        let formats = std::iter::once(format).chain(variants).filter(may_begin_here);
        let starts = formats.map(|format| self.match_call_start(format, format.start));
        starts.fold(CallStart::No, CallStart::or)
    }

    /// Compares the held text with `start` and then the format's head.
    fn match_call_start(&self, format: &'static CallFormat, start: &[Piece]) -> CallStart {
        let config = &*self.config;
        let pattern = [start, format.head];
        if let Some(head) = self.held.strip_suffix(format.arguments.first_character()) {
            let head = PatternMatch::of(head, pattern, &config.function_names);
            let needs_known_name = format.placement == Placement::AnywhereIfKnown;
            if head.is_whole && (!needs_known_name || config.knows_function(head.name)) {
                return CallStart::Yes(Box::new(CallParser::new(format, head.name, config)));
            }
        }
        let is_possible =
            PatternMatch::of(&self.held, pattern, &config.function_names).is_possible();
        if is_possible { CallStart::Possibly } else { CallStart::No }
    }

    /// Begins a call whose arguments begin at the last held character.
    fn begin_call(&mut self, call: Box<CallParser>) {
        let first = self.held.split_off(self.held.floor_char_boundary(self.held.len() - 1));
        self.unread.put_back(&first);
        self.state = State::InCall(call);
    }

    fn continue_call(&mut self, character: char, output: &mut Output) {
        let State::InCall(call) = &mut self.state else { return };
        let progress = call.push(character, &self.config, &mut self.unread, output);
        let format = call.format;
        if !call.is_announced() {
            self.held.push(character);
            if progress != CallProgress::Incomplete {
                // The text only looked like the start of a call.
                self.state = State::Prose;
                self.emit_held(output);
            }
            return;
        }
        self.discard_held();
        if progress != CallProgress::Incomplete {
            self.state = State::AfterCall { format, is_closed: false };
        }
        if progress == CallProgress::Invalid {
            self.unread.put_back(character.encode_utf8(&mut [0; 4]));
        }
    }

    /// Reads the held text as an answer proper. Passes that on and returns true if it has whole calls.
    fn read_held_as_calls(&self, output: &mut Output) -> bool {
        let mut parser = Self::new(Arc::clone(&self.config), None);
        let mut calls = Output::new(Arc::clone(&self.config));
        parser.push_str(&self.held, &mut calls);
        let has_stopped = true;
        parser.finish(has_stopped, &mut calls);
        // A draft that the model went on to think about is followed by text.
        let are_calls = calls.has_complete_calls() && !matches!(parser.state, State::Prose);
        if are_calls {
            output.adopt(calls);
        }
        are_calls
    }

    /// Drops the reasoning marker that is held, with the whitespace on both sides of it.
    fn skip_marker(&mut self, next: State) {
        self.discard_held();
        self.state = next;
        self.trims_start = true;
    }

    /// Reads the held text again, in another state.
    fn reread_held(&mut self, next: State) {
        self.unread.put_back(&take(&mut self.held));
        self.state = next;
    }

    fn discard_held(&mut self) {
        self.whitespace.clear();
        self.held.clear();
    }

    /// Passes on the first held character, and reads the others again.
    fn emit_first(&mut self, output: &mut Output) {
        self.held = self.unread.release_first(&mut self.held);
        self.emit_held(output);
    }

    /// Passes on the held text, as reasoning or as prose.
    fn emit_held(&mut self, output: &mut Output) {
        let whitespace = take(&mut self.whitespace);
        let held = take(&mut self.held);
        let text = if take(&mut self.trims_start) { held } else { whitespace + &held };
        output.push(match self.state {
            State::Reasoning | State::ReasoningOrCalls => ContentDelta::Reasoning(text),
            _ => ContentDelta::Text(text),
        });
    }
}

impl CallStart {
    /// Returns the more certain of the two.
    fn or(self, other: Self) -> Self {
        match (self, other) {
            (Self::Yes(call), _) | (_, Self::Yes(call)) => Self::Yes(call),
            (Self::No, Self::No) => Self::No,
            _ => Self::Possibly,
        }
    }
}

/// Returns the texts that are dropped after a call. Models leave some of them out, so they may come
/// in any order.
fn fillers(format: &CallFormat, is_closed: bool) -> impl Iterator<Item = &'static str> {
    let separator = format.separator.unwrap_or_default();
    let own = [format.tail, separator, format.end].into_iter().flat_map(Piece::literals);
    let is_json =
        matches!(format.arguments, ArgumentSyntax::Json | ArgumentSyntax::JsonWithName { .. });
    let punctuation = JSON_PUNCTUATION.into_iter().filter(move |_| is_json);
    let in_section = own.filter(|text| Some(*text) != format.opener()).chain(punctuation);
    in_section.filter(move |_| !is_closed).chain(format.end_token)
}

/// Returns whether another call may follow a call at once, with no marker that opens it.
fn continues_without_opener(format: &CallFormat) -> bool {
    let separator = format.separator.unwrap_or_default();
    matches!(format.arguments, ArgumentSyntax::JsonWithName { .. })
        || Piece::literals(separator).all(|text| Some(text) != format.opener())
}
