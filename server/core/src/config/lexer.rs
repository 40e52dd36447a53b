//! The tokens of protobuf's text format.

use std::fmt;

use despina_tensor::Quoted;

/// Counted from 1, in characters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    line: usize,
    column: usize,
}

pub type Fault = (Position, String);

#[derive(Debug, PartialEq)]
pub enum Token<'a> {
    /// A name or a number without its sign.
    Word(&'a str),
    /// A string, with its escapes resolved.
    Text(Vec<u8>),
    Mark(char),
    End,
}

pub struct Lexer<'a> {
    rest: &'a [u8],
    position: Position,
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { rest: text, position: Position { line: 1, column: 1 } }
    }

    pub fn next(&mut self) -> Result<(Position, Token<'a>), Fault> {
        self.skip_blanks();
        let start = self.position;
        let token = match *self.rest {
            [] => Token::End,
            [quote @ (b'"' | b'\''), ..] => {
                Token::Text(self.text(quote).map_err(|problem| (start, problem))?)
            }
            [b'0'..=b'9', ..] | [b'.', b'0'..=b'9', ..] => Token::Word(self.word(true)),
            [b'a'..=b'z' | b'A'..=b'Z' | b'_', ..] => Token::Word(self.word(false)),
            [byte, ..] if byte.is_ascii_graphic() => Token::Mark(self.take(1)[0].into()),
            _ => {
                let first =
                    self.rest.utf8_chunks().next().and_then(|chunk| chunk.valid().chars().next());
                let first = first.unwrap_or(char::REPLACEMENT_CHARACTER);
                let problem = format!(
                    "unexpected character {first:?} (U+{:04X}); outside strings and comments, use plain ASCII quotes and spaces",
                    u32::from(first)
                );
                return Err((start, problem));
            }
        };
        Ok((start, token))
    }

    fn take(&mut self, count: usize) -> &'a [u8] {
        let (taken, rest) = self.rest.split_at(count);
        for (at, &byte) in taken.iter().enumerate() {
            if byte == b'\n' || (byte == b'\r' && self.rest.get(at + 1) != Some(&b'\n')) {
                self.position = Position { line: self.position.line + 1, column: 1 };
            } else if byte & 0xC0 != 0x80 {
                self.position.column += 1;
            }
        }
        self.rest = rest;
        taken
    }

    fn take_while(&mut self, limit: usize, accept: impl Fn(u8) -> bool) -> &'a [u8] {
        self.take(self.rest.iter().take(limit).take_while(|&&byte| accept(byte)).count())
    }

    fn skip_blanks(&mut self) {
        loop {
            self.take_while(usize::MAX, |byte| byte.is_ascii_whitespace() || byte == 0x0B);
            if self.rest.first() != Some(&b'#') {
                return;
            }
            self.take_while(usize::MAX, |byte| byte != b'\n' && byte != b'\r');
        }
    }

    fn word(&mut self, numeric: bool) -> &'a str {
        let belongs = |at: usize| match self.rest[at] {
            b'.' => numeric,
            b'+' | b'-' => numeric && matches!(self.rest[at - 1], b'e' | b'E'),
            byte => byte.is_ascii_alphanumeric() || byte == b'_',
        };
        let length = (0..self.rest.len()).take_while(|&at| belongs(at)).count();
        str::from_utf8(self.take(length)).expect("a word is ASCII")
    }

    fn text(&mut self, quote: u8) -> Result<Vec<u8>, String> {
        let mut text = Vec::new();
        self.take(1);
        loop {
            text.extend(
                self.take_while(usize::MAX, |byte| !matches!(byte, b'\\' | b'\n') && byte != quote),
            );
            match self.take(self.rest.len().min(1)) {
                [b'\\'] => self.escape(&mut text)?,
                [byte] if *byte == quote => return Ok(text),
                _ => {
                    return Err(format!(
                        "this string has no closing {} on its line",
                        char::from(quote)
                    ));
                }
            }
        }
    }

    fn escape(&mut self, text: &mut Vec<u8>) -> Result<(), String> {
        let malformed =
            || r"this string holds a malformed escape; write a backslash as \\".to_owned();
        if let Some(code) = self.digits(8, 1, 3) {
            text.push(code as u8);
            return Ok(());
        }
        let letter = *self.take(self.rest.len().min(1)).first().ok_or_else(malformed)?;
        match letter {
            b'x' | b'X' => text.push(self.digits(16, 1, 2).ok_or_else(malformed)? as u8),
            b'u' | b'U' => {
                let character =
                    self.character(if letter == b'u' { 4 } else { 8 }).ok_or_else(malformed)?;
                text.extend(character.encode_utf8(&mut [0; 4]).as_bytes());
            }
            _ => {
                let at = br#"abfnrtv\?'""#.iter().position(|&known| known == letter).ok_or_else(malformed)?;
                text.push(b"\x07\x08\x0C\n\r\t\x0B\\?'\""[at]);
            }
        }
        Ok(())
    }

    fn character(&mut self, digits: usize) -> Option<char> {
        let code = self.digits(16, digits, digits)?;
        if (0xD800..0xDC00).contains(&code) && self.rest.starts_with(br"\u") {
            self.take(2);
            return char::decode_utf16([code as u16, self.digits(16, 4, 4)? as u16]).next()?.ok();
        }
        char::from_u32(code)
    }

    fn digits(&mut self, radix: u32, least: usize, most: usize) -> Option<u32> {
        let digits = self.take_while(most, |byte| char::from(byte).is_digit(radix));
        u32::from_str_radix(str::from_utf8(digits).ok()?, radix)
            .ok()
            .filter(|_| digits.len() >= least)
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.line, self.column)
    }
}

impl fmt::Display for Token<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Word(word) => Quoted(word).fmt(f),
            Self::Text(text) => write!(f, "the string {}", Quoted(&String::from_utf8_lossy(text))),
            Self::Mark('$') => f.write_str("'$'; fill in the template's placeholders first"),
            Self::Mark('/') => f.write_str("'/'; a comment starts with '#'"),
            Self::Mark(mark) => write!(f, "'{mark}'"),
            Self::End => f.write_str("the end of the file"),
        }
    }
}
