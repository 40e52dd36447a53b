//! Splits a model's text into reasoning, prose and tool calls, as the text arrives.
//!
//! The parser takes one character at a time, so it cannot matter how the text was cut into chunks.
//!
//! | File | Job |
//! |---|---|
//! | `blocks.rs` | Reads an answer that has a block of reasoning, and then prose and calls |
//! | `channels.rs` | Reads an answer that is a series of Harmony messages |
//! | `pattern.rs` | Matches the text around a call's arguments against its format |
//! | `call.rs` | Reads one call's arguments, with the reader for their syntax |
//! | `json.rs`, `tagged.rs`, `literal.rs` | Those readers, each of which writes JSON |
//! | `python_string.rs` | Finds the end of a string in Python's quotes, and undoes its escapes |
//! | `value.rs` | Gives a value the type that the tool's schema asks for |
//! | `output.rs` | Collects the deltas |

mod blocks;
mod call;
mod channels;
mod json;
mod literal;
mod output;
mod pattern;
mod python_string;
mod tagged;
#[cfg(test)]
mod tests;
mod value;

use std::{collections::HashMap, sync::Arc};

use despina_text::{Token, Tokenizer};
use serde_json::Value;

use self::{blocks::BlockParser, channels::ChannelParser, output::Output};
use crate::{
    ContentDelta, ToolSet, harmony,
    reasoning::{Reasoning, ReasoningFormat, ReasoningMode},
    tools::CallFormat,
};

/// What the parser looks for in the answers to one request.
pub struct ParserConfig {
    /// The format of tool calls, or `None` if no call is looked for.
    pub call_format: Option<&'static CallFormat>,
    /// The names of the functions that may be called.
    pub function_names: Vec<String>,
    /// The schema of each of those functions' arguments.
    pub schemas: Vec<Arc<Value>>,
    /// Whether the calls after the first are passed on.
    pub allows_parallel_calls: bool,
    /// The number of calls in the conversation before this answer.
    pub earlier_call_count: usize,
    /// Whether a grammar governs the calls. It does not know the format's variants, so those are
    /// not read as calls.
    pub are_calls_constrained: bool,
    /// Whether the answer is either calls or a text that the caller has constrained, in which a
    /// marker means nothing.
    pub is_content_constrained: bool,
    /// The reasoning that an answer may have, or `None` if none is looked for.
    pub reasoning: Option<Reasoning>,
}

impl ParserConfig {
    pub fn new(
        call_format: Option<&'static CallFormat>,
        tools: &ToolSet,
        reasoning: Option<Reasoning>,
    ) -> Self {
        let functions = tools.functions.iter();
        Self {
            call_format: call_format.filter(|_| !tools.functions.is_empty()),
            function_names: functions.clone().map(|function| function.name.clone()).collect(),
            schemas: functions.map(|function| Arc::new(function.parameters.clone())).collect(),
            allows_parallel_calls: tools.allows_parallel_calls,
            earlier_call_count: 0,
            are_calls_constrained: false,
            is_content_constrained: false,
            reasoning: reasoning.filter(|reasoning| match reasoning.format {
                ReasoningFormat::Block(block) => {
                    reasoning.mode != ReasoningMode::Closed || block.may_reopen
                }
                ReasoningFormat::Channels => true,
            }),
        }
    }

    /// Returns whether an answer can hold only prose, and so needs no parser.
    pub fn is_prose_only(&self) -> bool {
        self.call_format.is_none() && self.reasoning.is_none()
    }

    /// Returns whether an answer is a series of Harmony messages.
    pub fn has_channels(&self) -> bool {
        self.reasoning.is_some_and(|reasoning| reasoning.format == ReasoningFormat::Channels)
    }

    /// Returns the token of each marker that the parser looks for, and that is a single token.
    pub fn marker_tokens(&self, tokenizer: &Tokenizer) -> HashMap<&'static str, Token> {
        let mut markers = self.call_format.map(CallFormat::markers).unwrap_or_default();
        markers.extend(self.reasoning.iter().flat_map(|reasoning| reasoning.format.markers()));
        // A lone bracket is a token too, but models write it as a part of longer ones.
        markers.retain(|marker| marker.len() > 1);
        markers.sort_unstable();
        markers.dedup();
        markers.into_iter().filter_map(|marker| Some((marker, tokenizer.find(marker)?))).collect()
    }

    /// Returns the special tokens after which the model has nothing more to say. Some checkpoints do
    /// not list them among their end tokens.
    pub fn end_tokens(&self, tokenizer: &Tokenizer) -> Vec<Token> {
        let markers = if self.has_channels() {
            vec![harmony::CALL, harmony::RETURN]
        } else {
            self.call_format.and_then(|format| format.end_token).into_iter().collect()
        };
        let tokens = markers.into_iter().filter_map(|marker| tokenizer.find(marker));
        tokens.filter(|&token| tokenizer.is_special(token)).collect()
    }

    fn knows_function(&self, name: &str) -> bool {
        self.function_names.iter().any(|known| known == name)
    }

    /// Returns the schema of a function's arguments, which says nothing for an unknown function.
    fn schema_of(&self, name: &str) -> Arc<Value> {
        let index = self.function_names.iter().position(|known| known == name);
        index.and_then(|index| self.schemas.get(index)).cloned().unwrap_or_default()
    }
}

/// The parser of one choice's text.
pub struct AnswerParser {
    layout: Layout,
    output: Output,
}

enum Layout {
    Blocks(BlockParser),
    Channels(ChannelParser),
}

impl AnswerParser {
    pub fn new(config: Arc<ParserConfig>) -> Self {
        let output = Output::new(Arc::clone(&config));
        let layout = match config.reasoning {
            Some(Reasoning { format: ReasoningFormat::Channels, mode }) => {
                Layout::Channels(ChannelParser::new(config, mode))
            }
            Some(Reasoning { format: ReasoningFormat::Block(block), mode }) => {
                Layout::Blocks(BlockParser::new(config, Some((block, mode))))
            }
            None => Layout::Blocks(BlockParser::new(config, None)),
        };
        Self { layout, output }
    }

    /// Returns whether there are calls, and the arguments of each are complete JSON.
    pub fn has_complete_calls(&self) -> bool {
        self.output.has_complete_calls()
    }

    /// Reads more text, and returns the content that is now certain.
    pub fn read(&mut self, text: &str) -> Vec<ContentDelta> {
        self.push_str(text);
        self.output.take_deltas()
    }

    /// Reads the last text of the answer, and returns all the content that is left. `has_stopped`
    /// says that the answer was not cut off by a limit on its length.
    pub fn finish(&mut self, text: &str, has_stopped: bool) -> Vec<ContentDelta> {
        self.push_str(text);
        match &mut self.layout {
            Layout::Blocks(parser) => parser.finish(has_stopped, &mut self.output),
            Layout::Channels(parser) => parser.finish(has_stopped, &mut self.output),
        }
        self.output.take_deltas()
    }

    fn push_str(&mut self, text: &str) {
        match &mut self.layout {
            Layout::Blocks(parser) => parser.push_str(text, &mut self.output),
            Layout::Channels(parser) => parser.push_str(text, &mut self.output),
        }
    }
}

/// The characters that a parser has yet to read. A parser that has looked ahead puts text back.
#[derive(Default)]
struct Unread(Vec<char>);

impl Unread {
    /// Makes `text` the next to be read.
    fn put_back(&mut self, text: &str) {
        self.0.extend(text.chars().rev());
    }

    /// Empties `held`, returns its first character, and puts the others back. No marker begins at that
    /// character, but one may begin after it.
    fn release_first(&mut self, held: &mut String) -> String {
        self.put_back(&held.split_off(held.ceil_char_boundary(1)));
        std::mem::take(held)
    }

    fn pop(&mut self) -> Option<char> {
        self.0.pop()
    }
}
