//! A JSON reader that goes straight from text to what its caller builds, and the matching writers.
//!
//! serde_json will not do for tensors: Triton's clients write `NaN` and `Infinity` as bare words,
//! and `data` can come before the `datatype` that says how to read it.

use std::{borrow::Cow, fmt::Display};

use despina_base::text_file;
use despina_core::Parameter;
use despina_tensor::{Error, Quoted, Result};

/// The limit on nesting, which bounds the reader's recursion.
const MAX_DEPTH: usize = 100;

/// For each byte, whether it ends the plain part of a string: a quote, a backslash or a control
/// character.
static ENDS_PLAIN_TEXT: [bool; 256] = {
    let mut table = [false; 256];
    let mut byte = 0;
    while byte < 256 {
        table[byte] = matches!(byte as u8, b'"' | b'\\' | ..b' ');
        byte += 1;
    }
    table
};

/// A position in a JSON text. A clone is cheap, and serves to look ahead or to come back.
#[derive(Clone)]
pub struct JsonReader<'a> {
    text: &'a str,
    /// The offset of the next byte to read.
    at: usize,
    depth: usize,
}

impl<'a> JsonReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Result<Self> {
        let text = str::from_utf8(bytes).map_err(|error| {
            let advice =
                "if tensors follow the JSON as bytes, send Inference-Header-Content-Length";
            Error::invalid(format!(
                "the JSON is not UTF-8 at byte {}; {advice}",
                error.valid_up_to()
            ))
        })?;
        // C clients send the string's terminator too.
        let text = text.trim_end_matches('\0');
        Ok(Self { text, at: text.len() - text_file::str_without_bom(text).len(), depth: 0 })
    }

    /// Returns the number of bytes that have not been read.
    pub fn remaining(&self) -> usize {
        self.text.len() - self.at
    }

    /// Skips whitespace, and returns the next byte without consuming it.
    pub fn peek(&mut self) -> Option<u8> {
        loop {
            match self.text.as_bytes().get(self.at) {
                Some(b' ' | b'\t' | b'\r' | b'\n') => self.at += 1,
                next => return next.copied(),
            }
        }
    }

    /// Consumes the next byte if it is `mark`, and returns whether it was.
    fn accept(&mut self, mark: u8) -> bool {
        let found = self.peek() == Some(mark);
        self.at += usize::from(found);
        found
    }

    /// Checks that nothing but whitespace is left.
    pub fn finish(mut self) -> Result<()> {
        if self.peek().is_none() { Ok(()) } else { Err(self.expected("the end of the JSON")) }
    }

    /// Returns an error that says `what` was expected here, and what was found instead.
    #[cold]
    pub fn expected(&mut self, what: impl Display) -> Error {
        let found = match self.peek() {
            None => "the end of the JSON".to_owned(),
            Some(b'[') => "an array".to_owned(),
            Some(b'{') => "an object".to_owned(),
            Some(b'"') => self
                .clone()
                .string()
                .map_or("a string".to_owned(), |text| format!("the string {}", Quoted(&text))),
            Some(_) => match self.clone().word() {
                "" => Quoted(&self.text[self.at..self.text.ceil_char_boundary(self.at + 1)])
                    .to_string(),
                word => Quoted(word).to_string(),
            },
        };
        Error::invalid(format!("expected {what}, but found {found} at byte {}", self.at))
    }

    /// Reads an object. Calls `member` with each key, to read that key's value. A member whose
    /// value is null is skipped, as if it were absent.
    pub fn object(&mut self, mut member: impl FnMut(&mut Self, &str) -> Result<()>) -> Result<()> {
        self.list(b'{', b'}', "an object", |reader| {
            let key = reader.string()?;
            if !reader.accept(b':') {
                return Err(reader.expected("':'"));
            }
            if reader.peek() == Some(b'n')
                && reader.parse(|word| (word == "null").then_some(())).is_some()
            {
                return Ok(());
            }
            member(reader, &key)
        })
    }

    /// Reads an array. Calls `item` to read each of its values.
    pub fn array(&mut self, item: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.list(b'[', b']', "an array", item)
    }

    /// Reads items that are separated by commas, between the brackets `open` and `close`.
    fn list(
        &mut self,
        open: u8,
        close: u8,
        what: &str,
        mut item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if !self.accept(open) {
            return Err(self.expected(what));
        }
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(Error::invalid(format!("the JSON is nested more than {MAX_DEPTH} deep")));
        }
        if !self.accept(close) {
            item(self)?;
            while self.accept(b',') {
                item(self)?;
            }
            if !self.accept(close) {
                return Err(self.expected(format_args!("',' or '{}'", char::from(close))));
            }
        }
        self.depth -= 1;
        Ok(())
    }

    /// Reads a string. It is borrowed from the text unless it has escapes.
    #[inline]
    pub fn string(&mut self) -> Result<Cow<'a, str>> {
        if !self.accept(b'"') {
            return Err(self.expected("a string"));
        }
        let rest = &self.text[self.at..];
        match rest.bytes().position(|byte| ENDS_PLAIN_TEXT[usize::from(byte)]) {
            Some(length) if rest.as_bytes()[length] == b'"' => {
                self.at += length + 1;
                Ok(Cow::Borrowed(&rest[..length]))
            }
            _ => self.escaped_string().map(Cow::Owned),
        }
    }

    /// Reads a string with serde_json. The reader must be just after the opening quote.
    fn escaped_string(&mut self) -> Result<String> {
        let start = self.at - 1;
        let mut strings = serde_json::Deserializer::from_str(&self.text[start..]).into_iter();
        let text = strings.next().expect("a quote begins a value");
        self.at = start + strings.byte_offset();
        text.map_err(|error| {
            Error::invalid(format!("the string at byte {start} is malformed: {error}"))
        })
    }

    /// Reads a bare word: a number, `true`, `false`, `null`, or whatever stands in place of those.
    fn word(&mut self) -> &'a str {
        self.peek();
        let rest = &self.text[self.at..];
        let length = rest
            .bytes()
            .take_while(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'+' | b'.'))
            .count();
        self.at += length;
        &rest[..length]
    }

    /// Returns what `read` makes of the next word. If that is `None`, the word is not consumed.
    #[inline]
    pub fn parse<T>(&mut self, read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let start = self.at;
        let value = read(self.word());
        if value.is_none() {
            self.at = start;
        }
        value
    }

    /// Reads a string, a number or a boolean. A number gets the first type that can hold it, of
    /// `Int`, `Uint` and `Float`.
    pub fn parameter(&mut self) -> Result<Parameter> {
        if self.peek() == Some(b'"') {
            return Ok(Parameter::Text(self.string()?.into_owned()));
        }
        let value = self.parse(|word| {
            (word.parse().ok().map(Parameter::Bool))
                .or_else(|| word.parse().ok().map(Parameter::Int))
                .or_else(|| word.parse().ok().map(Parameter::Uint))
                .or_else(|| word.parse().ok().map(Parameter::Float))
        });
        value.ok_or_else(|| self.expected("a string, a number, true or false"))
    }

    /// Reads the next value, and returns its text as it was written.
    pub fn verbatim(&mut self) -> Result<&'a str> {
        let start = self.at;
        self.skip()?;
        Ok(&self.text[start..self.at])
    }

    /// Reads the next value, and discards it.
    pub fn skip(&mut self) -> Result<()> {
        match self.peek() {
            Some(b'{') => self.object(|reader, _| reader.skip()),
            Some(b'[') => self.array(Self::skip),
            Some(b'"') => self.string().map(drop),
            _ => {
                let is_value = |word: &str| {
                    matches!(word, "true" | "false" | "null") || word.parse::<f64>().is_ok()
                };
                self.parse(|word| is_value(word).then_some(()))
                    .ok_or_else(|| self.expected("a value"))
            }
        }
    }
}

pub fn write_string(json: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(json, text).expect("a Vec takes any write");
}

pub fn write_integer(json: &mut Vec<u8>, value: impl itoa::Integer) {
    json.extend_from_slice(itoa::Buffer::new().format(value).as_bytes());
}

/// Writes a number. NaN and the infinities are written as Triton writes them, and as Python reads
/// them.
pub fn write_float(json: &mut Vec<u8>, value: f64) {
    match value {
        _ if value.is_finite() => {
            json.extend_from_slice(ryu::Buffer::new().format_finite(value).as_bytes())
        }
        f64::INFINITY => json.extend_from_slice(b"Infinity"),
        f64::NEG_INFINITY => json.extend_from_slice(b"-Infinity"),
        _ => json.extend_from_slice(b"NaN"),
    }
}

/// Writes each item, with commas between.
pub fn write_list<T>(
    json: &mut Vec<u8>,
    items: impl IntoIterator<Item = T>,
    mut write: impl FnMut(&mut Vec<u8>, T),
) {
    for (at, item) in items.into_iter().enumerate() {
        if at > 0 {
            json.push(b',');
        }
        write(json, item);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn accepts(text: &[u8]) -> bool {
        JsonReader::new(text)
            .and_then(|mut reader| reader.skip().and_then(|()| reader.finish()))
            .is_ok()
    }

    #[test]
    fn malformed_text_is_refused() {
        for text in [
            "",
            "[1,]",
            "[1 2]",
            "{\"a\"}",
            "{\"a\":nul}",
            "\"a",
            "\"\\",
            "\"\\é\"",
            "\"\n\"",
            "[]]",
            "é",
            &"[".repeat(100_000),
        ] {
            assert!(!accepts(text.as_bytes()), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 5000, ..Default::default() })]

        #[test]
        fn all_that_serde_json_reads_is_read_and_nothing_panics(text in r#"([\[\]{},:"\\ é1e.-]|null|"k":|\\u00e9){0,12}"#) {
            let is_json = serde_json::from_str::<serde_json::Value>(&text).is_ok();
            prop_assert!(accepts(text.as_bytes()) || !is_json);
        }

        #[test]
        fn strings_survive_the_round_trip(text: String) {
            let mut json = Vec::new();
            write_string(&mut json, &text);
            prop_assert_eq!(JsonReader::new(&json).unwrap().string().unwrap(), text);
        }
    }
}
