//! Reads a string in Python's quotes, as far as its closing quote, and undoes its escapes.
//!
//! Some templates put quotes around an argument and escape nothing in it, and their models do either.
//! So a quote closes an argument only if the rest of a call follows it. Under such a template, a
//! string also keeps its backslashes if it has anything that escaping would not have left.

use std::mem::take;

use super::{Unread, pattern::PatternMatch};
use crate::tools::Piece::{self, Either, Name, Skippable, Text};

/// What follows an argument that is not the last.
const NEXT_ARGUMENT: &[Piece] = &[Text(","), Name, Text("=")];
/// What follows a call's last argument: the end of the calls, or another call's first argument.
const END_OF_CALL: &[Piece] = &[
    Skippable(&[Text(",")]),
    Text(")"),
    Either(&[
        &[Skippable(&[Text("]")]), Text("<|")],
        &[Text(","), Name, Text("("), Either(&[&[Text(")")], &[Name, Text("=")]])],
    ]),
];
/// The most bytes in an escape, which a pair of surrogates has.
const LONGEST_ESCAPE: usize = 12;

pub struct PythonString {
    quote: char,
    /// The keys of the call's arguments, if the string is one of those and not inside another value.
    argument_keys: Option<Vec<String>>,
    may_be_unescaped: bool,
    /// Whether the text has shown that nothing in it is escaped.
    is_unescaped: bool,
    /// The text from the first backslash whose meaning is not certain yet.
    undecoded: String,
    is_after_backslash: bool,
    /// The text after a quote that may close the string.
    after_quote: Option<String>,
}

impl PythonString {
    pub fn new(quote: char, argument_keys: Option<Vec<String>>, may_be_unescaped: bool) -> Self {
        Self {
            quote,
            may_be_unescaped: may_be_unescaped && argument_keys.is_some(),
            argument_keys,
            is_unescaped: false,
            undecoded: String::new(),
            is_after_backslash: false,
            after_quote: None,
        }
    }

    /// Reads a character, and adds to `text` what is now certain. Returns whether the string has ended.
    pub fn push(&mut self, character: char, unread: &mut Unread, text: &mut String) -> bool {
        if let Some(mut after_quote) = self.after_quote.take() {
            after_quote.push(character);
            return self.look_past_quote(after_quote, unread, text);
        }
        if character != self.quote || (self.is_after_backslash && !self.is_unescaped) {
            self.add(character, text);
        } else if self.argument_keys.is_some() {
            self.after_quote = Some(String::new());
        } else {
            self.flush(text);
            return true;
        }
        false
    }

    /// Adds the rest to `text`, since no more will come. Returns whether the string has ended.
    pub fn finish(&mut self, unread: &mut Unread, text: &mut String) -> bool {
        self.flush(text);
        let after_quote = self.after_quote.take();
        after_quote.inspect(|after_quote| unread.put_back(after_quote)).is_some()
    }

    fn look_past_quote(&mut self, after: String, unread: &mut Unread, text: &mut String) -> bool {
        let keys = self.argument_keys.as_deref().unwrap_or_default();
        let argument = PatternMatch::of(&after, [NEXT_ARGUMENT, &[]], keys);
        let end = PatternMatch::of(&after, [END_OF_CALL, &[]], keys);
        // Text that is not escaped may be code, which has arguments of its own.
        let is_own_key =
            !self.is_unescaped || keys.is_empty() || keys.iter().any(|key| key == argument.name);
        let is_closed = end.is_whole || (argument.is_whole && is_own_key);
        if !is_closed && !argument.is_whole && (argument.is_possible() || end.is_possible()) {
            self.after_quote = Some(after);
            return false;
        }
        unread.put_back(&after);
        if is_closed {
            self.flush(text);
        } else {
            self.is_unescaped |= self.may_be_unescaped;
            self.add(self.quote, text);
        }
        is_closed
    }

    fn add(&mut self, character: char, text: &mut String) {
        let is_left_by_escaping = if self.is_after_backslash {
            // A tab is escaped in indented code, and `\t` also begins the names of many folders.
            let indents = self.undecoded.ends_with(r"\n\") || self.undecoded.ends_with(r"\t\");
            "\\'\"nr".contains(character) || (character == 't' && indents)
        } else {
            character != '\n'
        };
        self.is_unescaped |= self.may_be_unescaped && !is_left_by_escaping;
        self.is_after_backslash = character == '\\' && !self.is_after_backslash;
        self.undecoded.push(character);
        let is_certain = self.is_unescaped
            || !self.undecoded.starts_with('\\')
            || (!self.may_be_unescaped
                && !self.undecoded.bytes().rev().take(LONGEST_ESCAPE).any(|byte| byte == b'\\'));
        if is_certain {
            self.flush(text);
        }
    }

    fn flush(&mut self, text: &mut String) {
        let undecoded = take(&mut self.undecoded);
        *text += &if self.is_unescaped { undecoded } else { unescape(&undecoded) };
    }
}

/// Undoes the escapes of Python and of JSON. Any other backslash stays, as it does in Python.
fn unescape(mut escaped: &str) -> String {
    let mut text = String::new();
    while let Some((before, after)) = escaped.split_once('\\') {
        let (character, length) = read_escape(after).unwrap_or(('\\', 0));
        text += before;
        text.push(character);
        escaped = &after[length..];
    }
    text + escaped
}

/// Returns the character that the text after a backslash stands for, and the length of its code.
fn read_escape(code: &str) -> Option<(char, usize)> {
    let number = |start: usize, digits: usize| {
        u32::from_str_radix(code.get(start..start + digits)?, 16).ok()
    };
    let by_number = |digits| Some((char::from_u32(number(1, digits)?)?, 1 + digits));
    let by_surrogates = || {
        let units = [number(1, 4)?, number(7, 4)?].map(|unit| unit as u16);
        let character = char::decode_utf16(units).next()?.ok()?;
        Some((character, 11)).filter(|_| code.get(5..7) == Some(r"\u"))
    };
    match code.chars().next()? {
        same @ ('\\' | '\'' | '"') => Some((same, 1)),
        'n' => Some(('\n', 1)),
        'r' => Some(('\r', 1)),
        't' => Some(('\t', 1)),
        'b' => Some(('\u{8}', 1)),
        'f' => Some(('\u{c}', 1)),
        'x' => by_number(2),
        'u' => by_number(4).or_else(by_surrogates),
        'U' => by_number(8),
        _ => None,
    }
}
