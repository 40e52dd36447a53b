//! Matches text against the [`Piece`]s of a format, while that text may still grow.

use crate::tools::Piece;

/// The longest text that is held back while it may become a call's head or a message's header.
pub const MAX_HEADER_BYTES: usize = 512;

/// How a text compares with a sequence of pieces.
#[derive(Default)]
pub struct PatternMatch<'t> {
    /// Whether the text is the whole sequence.
    pub is_whole: bool,
    /// Whether more text could make it so.
    is_unfinished: bool,
    /// The function's name in a whole match.
    pub name: &'t str,
}

impl<'t> PatternMatch<'t> {
    /// Matches `text` against `first` and then `second`. A name is either made of the usual
    /// characters, or is one of `known_names`.
    pub fn of(text: &'t str, [first, second]: [&[Piece]; 2], known_names: &[String]) -> Self {
        let mut matcher = Matcher { known_names, outcome: Self::default() };
        if text.len() <= MAX_HEADER_BYTES {
            let second = Remainder { pieces: second, then: None };
            matcher.outcome.is_whole = matcher.matches(first, Some(&second), text);
        }
        matcher.outcome
    }

    /// Returns whether the text is the sequence, or the beginning of it.
    pub fn is_possible(&self) -> bool {
        self.is_whole || self.is_unfinished
    }
}

/// The pieces that are left to match once those of an inner sequence have matched.
struct Remainder<'a> {
    pieces: &'a [Piece],
    then: Option<&'a Remainder<'a>>,
}

/// A backtracking search for the first way in which a text matches.
struct Matcher<'t, 'n> {
    known_names: &'n [String],
    outcome: PatternMatch<'t>,
}

impl<'t> Matcher<'t, '_> {
    fn matches(&mut self, pieces: &[Piece], then: Option<&Remainder<'_>>, text: &'t str) -> bool {
        let text = text.trim_start();
        let Some((piece, rest)) = pieces.split_first() else {
            return then.map_or(text.is_empty(), |next| self.matches(next.pieces, next.then, text));
        };
        let remainder = Remainder { pieces: rest, then };
        match *piece {
            Piece::Gap(_) => self.matches(rest, then, text),
            Piece::Marker(literal) | Piece::Text(literal) => {
                let literal = literal.trim_start();
                self.outcome.is_unfinished |=
                    literal.len() > text.len() && literal.starts_with(text);
                text.strip_prefix(literal).is_some_and(|after| self.matches(rest, then, after))
            }
            Piece::Word { .. } => {
                let after = text.trim_start_matches(char::is_alphanumeric);
                self.outcome.is_unfinished |= after.is_empty();
                after.len() < text.len() && self.matches(rest, then, after)
            }
            Piece::Name => self.name_lengths(text).into_iter().any(|length| {
                let (name, after) = text.split_at(length);
                self.outcome.name = name;
                self.matches(rest, then, after)
            }),
            Piece::Either(choices) => {
                choices.iter().any(|choice| self.matches(choice, Some(&remainder), text))
            }
            Piece::Skippable(inner) => {
                self.matches(inner, Some(&remainder), text) || self.matches(rest, then, text)
            }
        }
    }

    /// Returns the lengths that a name at the start of `text` may have, with the likeliest first.
    fn name_lengths(&mut self, text: &str) -> Vec<usize> {
        let after_run = text.trim_start_matches(is_name_character);
        let run = &text[..text.len() - after_run.len()];
        let known = self.known_names.iter();
        self.outcome.is_unfinished |=
            after_run.is_empty() || known.clone().any(|name| name.starts_with(text));
        let known_lengths = known.filter(|name| text.starts_with(*name)).map(String::len);
        // A colon may also be what follows the name.
        let run_lengths = run.rmatch_indices(':').map(|(offset, _)| offset);
        let all = known_lengths.chain([run.len()]).chain(run_lengths);
        all.filter(|&length| length > 0).collect()
    }
}

pub fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || "_-.:/".contains(character)
}
