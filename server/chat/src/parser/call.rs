//! Reads one call from the end of its head to the end of its arguments, in any syntax.

use std::mem::take;

use super::{
    ParserConfig, Unread, json::JsonReader, literal::LiteralReader, output::Output,
    tagged::TaggedReader,
};
use crate::tools::{ArgumentSyntax, CallFormat, Placement};

/// The state of a call after one more character.
#[derive(Clone, Copy, PartialEq)]
pub enum CallProgress {
    Incomplete,
    Complete,
    /// The last character cannot be part of the call.
    Invalid,
}

/// The parser of one call.
pub struct CallParser {
    pub format: &'static CallFormat,
    reader: ArgumentsReader,
    /// The name in the call's head, until it has been passed on.
    name: String,
    is_announced: bool,
}

enum ArgumentsReader {
    Json(JsonReader),
    Tagged(TaggedReader),
    Literal(LiteralReader),
}

impl CallParser {
    /// `name` is the name in the call's head, which is empty if the name is among the arguments.
    pub fn new(format: &'static CallFormat, name: &str, config: &ParserConfig) -> Self {
        let reader = match &format.arguments {
            ArgumentSyntax::Json => ArgumentsReader::Json(JsonReader::with_name(name)),
            ArgumentSyntax::JsonWithName { .. } => ArgumentsReader::Json(JsonReader::default()),
            ArgumentSyntax::Tagged(tags) => ArgumentsReader::Tagged(TaggedReader::new(
                tags,
                format.tail,
                config.schema_of(name),
            )),
            ArgumentSyntax::Literal(literal) => {
                ArgumentsReader::Literal(LiteralReader::of_call(literal, config.schema_of(name)))
            }
        };
        Self { format, reader, name: name.to_owned(), is_announced: false }
    }

    /// Returns whether the start of the call has been passed on, which happens once its name is known
    /// and its arguments have begun. From then on, the text is a call whatever follows.
    pub fn is_announced(&self) -> bool {
        self.is_announced
    }

    pub fn push(
        &mut self,
        character: char,
        config: &ParserConfig,
        unread: &mut Unread,
        output: &mut Output,
    ) -> CallProgress {
        let mut json = String::new();
        let progress = match &mut self.reader {
            ArgumentsReader::Json(reader) => {
                let needs_known_name = self.format.placement != Placement::Anywhere;
                let known_names = needs_known_name.then_some(&config.function_names[..]);
                let progress = reader.push(character, known_names);
                if let Some(name) = reader.announce() {
                    self.is_announced = true;
                    output.begin_call(name);
                }
                json = reader.take_arguments();
                progress
            }
            ArgumentsReader::Tagged(reader) => reader.push(character, unread, &mut json),
            ArgumentsReader::Literal(reader) => reader.push(character, unread, &mut json),
        };
        self.pass_on(json, output);
        progress
    }

    /// Passes on what the reader holds back, since no more text will come.
    pub fn finish(&mut self, has_stopped: bool, unread: &mut Unread, output: &mut Output) {
        let mut json = String::new();
        match &mut self.reader {
            ArgumentsReader::Json(_) => {}
            ArgumentsReader::Tagged(reader) => reader.finish(has_stopped, &mut json),
            ArgumentsReader::Literal(reader) => reader.finish(unread, &mut json),
        }
        self.pass_on(json, output);
    }

    fn pass_on(&mut self, json: String, output: &mut Output) {
        if json.is_empty() {
            return;
        }
        if !self.is_announced {
            self.is_announced = true;
            output.begin_call(take(&mut self.name));
        }
        output.push_arguments(json);
    }
}
