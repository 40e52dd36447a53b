//! Splits protobuf's text format into lexemes, each with its position.

use std::{fmt, ops::RangeInclusive};

use despina_tensor::Quoted;

/// A line and a column. Both are counted from 1, and the column counts characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    line: usize,
    column: usize,
}

/// The reason that a config cannot be parsed.
#[derive(Debug)]
pub struct SyntaxError {
    pub position: Position,
    pub problem: String,
}

#[derive(Debug, PartialEq)]
pub enum Lexeme<'a> {
    /// A name, or a number without its sign.
    Word(&'a str),
    /// A quoted string, with its escapes resolved. The bytes need not be UTF-8.
    String(Vec<u8>),
    Punctuation(char),
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum WordKind {
    Name,
    /// A number may also hold a point, and a sign after its exponent's `e`.
    Number,
}

pub struct Lexer<'a> {
    /// The text that has not been read yet.
    rest: &'a [u8],
    /// The position of the start of `rest`.
    position: Position,
}

impl SyntaxError {
    pub fn new(position: Position, problem: String) -> Self {
        Self { position, problem }
    }
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { rest: text, position: Position { line: 1, column: 1 } }
    }

    /// Reads the next lexeme, and returns it with the position at which it starts.
    pub fn next(&mut self) -> Result<(Position, Lexeme<'a>), SyntaxError> {
        self.skip_spaces_and_comments();
        let start = self.position;
        let error_at_start = |problem| SyntaxError::new(start, problem);
        let lexeme = match *self.rest {
            [] => Lexeme::End,
            [quote @ (b'"' | b'\''), ..] => {
                Lexeme::String(self.read_string(quote).map_err(error_at_start)?)
            }
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => {
                Lexeme::Word(self.read_word(WordKind::Number))
            }
            [b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => Lexeme::Word(self.read_word(WordKind::Name)),
            [byte, ..] if byte.is_ascii_graphic() => {
                self.take(1);
                Lexeme::Punctuation(byte.into())
            }
            _ => return Err(error_at_start(self.describe_unexpected_character())),
        };
        Ok((start, lexeme))
    }

    fn describe_unexpected_character(&self) -> String {
        let first = self.rest.utf8_chunks().next().and_then(|chunk| chunk.valid().chars().next());
        let first = first.unwrap_or(char::REPLACEMENT_CHARACTER);
        format!(
            "unexpected character {first:?} (U+{:04X}); outside strings and comments, use plain ASCII quotes and spaces",
            u32::from(first)
        )
    }

    /// Consumes `count` bytes, and moves the position past them.
    fn take(&mut self, count: usize) -> &'a [u8] {
        let (taken, rest) = self.rest.split_at(count);
        for (index, &byte) in taken.iter().enumerate() {
            let is_lone_return = byte == b'\r' && self.rest.get(index + 1) != Some(&b'\n');
            let is_utf8_continuation = byte & 0xC0 == 0x80;
            if byte == b'\n' || is_lone_return {
                self.position = Position { line: self.position.line + 1, column: 1 };
            } else if !is_utf8_continuation {
                self.position.column += 1;
            }
        }
        self.rest = rest;
        taken
    }

    /// Consumes one byte, or returns `None` at the end of the text.
    fn take_byte(&mut self) -> Option<u8> {
        let byte = *self.rest.first()?;
        self.take(1);
        Some(byte)
    }

    /// Consumes at most `limit` bytes, for as long as `accepts` is true of them.
    fn take_while(&mut self, limit: usize, accepts: impl Fn(u8) -> bool) -> &'a [u8] {
        let count = self.rest.iter().take(limit).take_while(|&&byte| accepts(byte)).count();
        self.take(count)
    }

    fn skip_spaces_and_comments(&mut self) {
        const VERTICAL_TAB: u8 = 0x0B;
        loop {
            self.take_while(usize::MAX, |byte| byte.is_ascii_whitespace() || byte == VERTICAL_TAB);
            if self.rest.first() != Some(&b'#') {
                return;
            }
            self.take_while(usize::MAX, |byte| byte != b'\n' && byte != b'\r');
        }
    }

    fn read_word(&mut self, kind: WordKind) -> &'a str {
        let is_number = kind == WordKind::Number;
        let is_in_word = |index: usize| match self.rest[index] {
            b'.' => is_number,
            b'+' | b'-' => is_number && matches!(self.rest[index - 1], b'e' | b'E'),
            byte => byte.is_ascii_alphanumeric() || byte == b'_',
        };
        let length = (0..self.rest.len()).take_while(|&index| is_in_word(index)).count();
        str::from_utf8(self.take(length)).expect("a word is ASCII")
    }

    /// Reads a string, from its opening `quote` to its closing one.
    fn read_string(&mut self, quote: u8) -> Result<Vec<u8>, String> {
        let mut string = Vec::new();
        self.take(1);
        loop {
            match self.take_byte() {
                Some(b'\\') => self.read_escape(&mut string)?,
                Some(byte) if byte == quote => return Ok(string),
                Some(b'\n') | None => {
                    let quote = char::from(quote);
                    return Err(format!("this string has no closing {quote} on its line"));
                }
                Some(byte) => string.push(byte),
            }
        }
    }

    /// Reads what follows a backslash, and appends the bytes that it stands for to `string`.
    fn read_escape(&mut self, string: &mut Vec<u8>) -> Result<(), String> {
        let malformed =
            || r"this string holds a malformed escape; write a backslash as \\".to_owned();
        if let Some(octal) = self.read_digits(8, 1..=3) {
            string.push(octal as u8);
            return Ok(());
        }
        let byte = match self.take_byte().ok_or_else(malformed)? {
            letter @ (b'u' | b'U') => {
                let digit_count = if letter == b'u' { 4 } else { 8 };
                let character = self.read_code_point(digit_count).ok_or_else(malformed)?;
                string.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
                return Ok(());
            }
            b'x' | b'X' => self.read_digits(16, 1..=2).ok_or_else(malformed)? as u8,
            b'a' => 0x07,
            b'b' => 0x08,
            b'f' => 0x0C,
            b'n' => b'\n',
            b'r' => b'\r',
            b't' => b'\t',
            b'v' => 0x0B,
            literal @ (b'\\' | b'?' | b'\'' | b'"') => literal,
            _ => return Err(malformed()),
        };
        string.push(byte);
        Ok(())
    }

    /// Reads a code point in hexadecimal. A high surrogate takes the `\u` escape that follows it too.
    fn read_code_point(&mut self, digit_count: usize) -> Option<char> {
        let code = self.read_digits(16, digit_count..=digit_count)?;
        let is_high_surrogate = (0xD800..0xDC00).contains(&code);
        if is_high_surrogate && self.rest.starts_with(br"\u") {
            self.take(2);
            let low_surrogate = self.read_digits(16, 4..=4)?;
            return char::decode_utf16([code as u16, low_surrogate as u16]).next()?.ok();
        }
        char::from_u32(code)
    }

    /// Reads a number of as many digits as `count` allows. Returns `None` if there are too few.
    fn read_digits(&mut self, radix: u32, count: RangeInclusive<usize>) -> Option<u32> {
        let digits = self.take_while(*count.end(), |byte| char::from(byte).is_digit(radix));
        if !count.contains(&digits.len()) {
            return None;
        }
        u32::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.line, self.column)
    }
}

/// Describes a lexeme at the end of the sentence "expected …, but found …".
impl fmt::Display for Lexeme<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Word(word) => Quoted(word).fmt(f),
            Self::String(text) => {
                write!(f, "the string {}", Quoted(&String::from_utf8_lossy(text)))
            }
            Self::Punctuation('$') => f.write_str("'$'; fill in the template's placeholders first"),
            Self::Punctuation('/') => f.write_str("'/'; a comment starts with '#'"),
            Self::Punctuation(character) => write!(f, "'{character}'"),
            Self::End => f.write_str("the end of the file"),
        }
    }
}
