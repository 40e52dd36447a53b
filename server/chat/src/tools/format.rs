//! The description of a format of tool calls.
//!
//! A format is data. `parser` reads a model's calls by it, `grammar` forces calls by it, and `writer`
//! spells earlier calls by it. `families.rs` has the formats themselves.

/// How a model writes its tool calls: `start`, then for each call `head`, the arguments and `tail`,
/// with `separator` between two calls, and last `end`.
#[derive(Debug, PartialEq)]
pub struct CallFormat {
    /// What comes before the first call. If calls may follow prose, the first piece is the marker
    /// that opens them.
    pub start: &'static [Piece],
    /// What comes before a call's arguments.
    pub head: &'static [Piece],
    pub arguments: ArgumentSyntax,
    /// What comes after a call's arguments.
    pub tail: &'static [Piece],
    /// What comes between two calls, or `None` if a turn has only one call.
    pub separator: Option<&'static [Piece]>,
    /// What comes after the last call.
    pub end: &'static [Piece],
    /// The token with which the model waits for the results, if that is not its usual end token.
    pub end_token: Option<&'static str>,
    /// The end of a turn and the start of the model's next, if the template may end a prompt between
    /// the two after a tool's result.
    pub turn_boundary: Option<[&'static str; 2]>,
    pub placement: Placement,
    pub ids: CallIds,
    /// Other ways in which these models write a call. They are read, and never forced.
    pub variants: &'static [CallFormat],
}

/// One piece of the text around a call's arguments. The parser allows whitespace between any two.
#[derive(Debug, PartialEq)]
pub enum Piece {
    /// A tag, which may be a special token.
    Marker(&'static str),
    Text(&'static str),
    /// Whitespace that the model may leave out.
    Gap(&'static str),
    /// The name of the function.
    Name,
    /// A word that means nothing to us, such as the model's own id for a call.
    Word {
        /// The regular expression that a forced word matches.
        pattern: &'static str,
        example: &'static str,
    },
    /// Any one of several sequences, of which the first is the usual one.
    Either(&'static [&'static [Piece]]),
    /// A sequence that a forced call has, and that the parser can do without.
    Skippable(&'static [Piece]),
}

/// Where in an answer a call may begin.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Placement {
    Anywhere,
    /// Anywhere, if it names one of the request's functions.
    AnywhereIfKnown,
    /// Only at the start of the answer, and only if it names one of the request's functions. Nothing
    /// else tells such a call from an answer in JSON.
    WholeAnswer,
    /// In a message of its own, whose header addresses the function.
    OwnMessage,
}

/// How the arguments of a call are written.
#[derive(Debug, PartialEq)]
pub enum ArgumentSyntax {
    /// A JSON object of the arguments.
    Json,
    /// A JSON object that has the function's `name`, and the arguments under `key`.
    JsonWithName {
        key: &'static str,
    },
    Tagged(Tags),
    Literal(Literal),
}

/// Arguments whose keys and values stand between tags. A string has no quotes and no escapes, so
/// only the tool's schema tells it from a number. Any other value is JSON.
#[derive(Debug, PartialEq)]
pub struct Tags {
    pub key_open: &'static str,
    pub key_close: &'static str,
    /// The tag before a value, if the value does not follow its key at once.
    pub value_open: Option<&'static str>,
    pub value_close: &'static str,
    /// Whether a value has a line break on each side, which is no part of it.
    pub has_value_on_own_line: bool,
}

/// Arguments that are written as a programming language would, with keys that have no quotes.
#[derive(Debug, PartialEq)]
pub struct Literal {
    pub open: char,
    pub close: char,
    /// The sign between a key and its value.
    pub assign: char,
    pub separator: &'static str,
    pub strings: Strings,
}

/// How a [`Literal`] writes a string.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strings {
    /// Between two of this marker, with no escapes.
    Delimited(&'static str),
    /// As Python does.
    Python,
    /// Between Python's quotes, by a template that does not escape an argument's text.
    PythonUnescaped,
}

/// The form of a call's id, which a template may print or check once the caller sends it back.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CallIds {
    Random,
    /// Nine random letters and digits.
    Short,
    /// `functions.NAME:N`, where `N` counts the calls of the conversation.
    Numbered,
}

impl CallFormat {
    /// Returns the marker that opens the calls, if the format has one.
    pub fn opener(&self) -> Option<&'static str> {
        match self.start.first() {
            Some(Piece::Marker(marker)) => Some(marker),
            _ => None,
        }
    }

    /// Returns each marker of the format and of its variants, perhaps more than once.
    pub fn markers(&self) -> Vec<&'static str> {
        let mut markers = Vec::new();
        let separator = self.separator.unwrap_or_default();
        for pieces in [self.start, self.head, self.tail, separator, self.end] {
            markers.extend(Piece::markers(pieces));
        }
        match &self.arguments {
            ArgumentSyntax::Tagged(tags) => {
                markers.extend([tags.key_open, tags.key_close, tags.value_close]);
                markers.extend(tags.value_open);
            }
            ArgumentSyntax::Literal(Literal { strings: Strings::Delimited(marker), .. }) => {
                markers.push(marker);
            }
            _ => {}
        }
        markers.extend(self.variants.iter().flat_map(Self::markers));
        markers
    }

    /// Makes the id of a call. `number` counts the calls before it in the conversation.
    pub fn new_call_id(&self, name: &str, number: usize) -> String {
        let letters = |count| (0..count).map(|_| fastrand::alphanumeric()).collect::<String>();
        match self.ids {
            CallIds::Random => format!("call_{}", letters(24)),
            CallIds::Short => letters(9),
            CallIds::Numbered => format!("functions.{name}:{number}"),
        }
    }
}

impl Piece {
    /// Returns the markers in a sequence.
    pub fn markers(pieces: &[Self]) -> Vec<&'static str> {
        let markers_of = |piece: &Self| match piece {
            Self::Marker(marker) => vec![*marker],
            Self::Either(choices) => choices.iter().copied().flat_map(Self::markers).collect(),
            Self::Skippable(pieces) => Self::markers(pieces),
            _ => Vec::new(),
        };
        pieces.iter().flat_map(markers_of).collect()
    }

    /// Returns the markers and the texts at the top level of a sequence.
    pub fn literals(pieces: &[Self]) -> impl DoubleEndedIterator<Item = &'static str> {
        pieces.iter().filter_map(|piece| match piece {
            Self::Marker(text) | Self::Text(text) => Some(*text),
            _ => None,
        })
    }
}

impl ArgumentSyntax {
    /// Returns the character that follows a call's head.
    pub fn first_character(&self) -> char {
        match self {
            Self::Json | Self::JsonWithName { .. } => '{',
            Self::Tagged(_) => '<',
            Self::Literal(literal) => literal.open,
        }
    }
}

impl Tags {
    /// Returns the whitespace on each side of a value.
    pub fn padding(&self) -> &'static str {
        if self.has_value_on_own_line { "\n" } else { "" }
    }
}
