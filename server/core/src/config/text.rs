//! Reads config.pbtxt against the ModelConfig schema.
//!
//! prost-reflect's parser refuses `input [ {...} ]`, which nearly every config uses, and keeps no
//! positions for later checks to report. The schema has no cycle, so it bounds the recursion.

use std::collections::HashMap;

use despina_proto::ModelConfig;
use despina_tensor::Quoted;
use prost_reflect::{
    DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value,
};

use super::{
    lexer::{Fault, Lexer, Position, Token},
    schema,
};
use crate::spelling;

pub fn parse(text: &[u8]) -> Result<(ModelConfig, HashMap<String, Position>), Fault> {
    let mut lexer = Lexer::new(text);
    let (position, token) = lexer.next()?;
    let mut parser = Parser { lexer, position, token, positions: HashMap::new() };
    let message = parser.fields(schema(), "", None)?;
    Ok((message.transcode_to().expect("both come from one schema"), parser.positions))
}

/// Why a message has no field `name`, and what to write.
pub fn unknown_field(message: &MessageDescriptor, name: &str) -> String {
    let fields: Vec<_> = message.fields().collect();
    let advice = spelling::advice(name, fields.iter().map(FieldDescriptor::name));
    format!("{} has no field {}; {advice}", message.name(), Quoted(name))
}

pub fn unknown_value(kind: &EnumDescriptor, field: &str, name: &str) -> String {
    let values: Vec<_> = kind.values().collect();
    // BYTES is the protocol's name for it.
    let meant = if name.ends_with("BYTES") { "TYPE_STRING" } else { name };
    format!(
        "'{field}' cannot be {}; {}",
        Quoted(name),
        spelling::advice(meant, values.iter().map(|value| value.name()))
    )
}

struct Parser<'a> {
    lexer: Lexer<'a>,
    position: Position,
    token: Token<'a>,
    positions: HashMap<String, Position>,
}

impl<'a> Parser<'a> {
    fn advance(&mut self) -> Result<Token<'a>, Fault> {
        let (position, token) = self.lexer.next()?;
        self.position = position;
        Ok(std::mem::replace(&mut self.token, token))
    }

    fn accept(&mut self, mark: char) -> Result<bool, Fault> {
        Ok(self.token == Token::Mark(mark) && self.advance().map(|_| true)?)
    }

    fn expected<T>(&self, what: impl std::fmt::Display) -> Result<T, Fault> {
        Err((self.position, format!("expected {what}, but found {}", self.token)))
    }

    /// Up to the mark that closes what was opened at a position, or to the end of the file.
    fn fields(
        &mut self,
        descriptor: MessageDescriptor,
        path: &str,
        close: Option<(char, Position)>,
    ) -> Result<DynamicMessage, Fault> {
        let mut message = DynamicMessage::new(descriptor.clone());
        loop {
            match (&self.token, close) {
                (Token::End, None) => return Ok(message),
                (Token::Mark(mark), Some((close, _))) if *mark == close => {
                    return self.advance().map(|_| message);
                }
                (Token::Word(name), _) => {
                    let field = descriptor.get_field_by_name(name);
                    let field =
                        field.ok_or_else(|| (self.position, unknown_field(&descriptor, name)))?;
                    self.field(&mut message, &field, path)?;
                    _ = self.accept(',')? || self.accept(';')?;
                }
                (_, None) => return self.expected("a field's name"),
                (_, Some((close, opened))) => {
                    return self.expected(format_args!(
                        "a field's name, or '{close}' to close what opened at {opened}"
                    ));
                }
            }
        }
    }

    fn field(
        &mut self,
        message: &mut DynamicMessage,
        field: &FieldDescriptor,
        parent: &str,
    ) -> Result<(), Fault> {
        let (name, start) = (field.name(), self.position);
        let path = if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") };
        let repeated = field.is_list() || field.is_map();
        if !repeated && message.has_field(field) {
            return Err((start, format!("'{name}' is given twice; keep one")));
        }
        if let Some(rival) = field
            .containing_oneof()
            .and_then(|one| one.fields().find(|rival| message.has_field(rival)))
        {
            return Err((
                start,
                format!("'{name}' cannot be combined with '{}'; keep one", rival.name()),
            ));
        }
        self.positions.entry(path.clone()).or_insert(start);
        self.advance()?;
        if !self.accept(':')? && !matches!(field.kind(), Kind::Message(_)) {
            return self.expected(format_args!("':' after '{name}'"));
        }
        if !(repeated && self.accept('[')?) {
            return self.element(message, field, &path);
        }
        if self.accept(']')? {
            return Ok(());
        }
        loop {
            self.element(message, field, &path)?;
            if self.accept(']')? {
                return Ok(());
            }
            if !self.accept(',')? {
                return self.expected(format_args!("',' or ']' in the list of '{name}'"));
            }
            if self.token == Token::Mark(']') {
                return Err((
                    self.position,
                    format!("the list of '{name}' ends in a comma; remove it"),
                ));
            }
        }
    }

    fn element(
        &mut self,
        message: &mut DynamicMessage,
        field: &FieldDescriptor,
        path: &str,
    ) -> Result<(), Fault> {
        let start = self.position;
        if field.is_map() {
            let Value::Message(entry) = self.value(field, path)? else {
                unreachable!("a map entry is a message")
            };
            let [key, value] = [1, 2].map(|number| {
                entry.get_field_by_number(number).expect("an entry has both").into_owned()
            });
            let key = key.into_map_key().expect("the schema's keys are scalars");
            let label = match &key {
                MapKey::String(text) => text.clone(),
                number => number.as_u64().unwrap_or_default().to_string(),
            };
            self.positions.insert(format!("{path}[{label}]"), start);
            message.get_field_mut(field).as_map_mut().expect("it is a map").insert(key, value);
        } else if field.is_list() {
            let list = message.get_field_mut(field).as_list_mut().expect("it is a list");
            let path = format!("{path}[{}]", list.len());
            list.push(self.value(field, &path)?);
            self.positions.insert(path, start);
        } else {
            message.set_field(field, self.value(field, path)?);
        }
        Ok(())
    }

    fn value(&mut self, field: &FieldDescriptor, path: &str) -> Result<Value, Fault> {
        let name = field.name();
        Ok(match field.kind() {
            Kind::Message(descriptor) => {
                let close = match self.token {
                    Token::Mark('{') => ('}', self.position),
                    Token::Mark('<') => ('>', self.position),
                    _ => return self.expected(format_args!("'{{' to begin '{name}'")),
                };
                self.advance()?;
                Value::Message(self.fields(descriptor, path, Some(close))?)
            }
            Kind::String => Value::String(self.string(name)?),
            Kind::Bool => Value::Bool(self.boolean(name)?),
            Kind::Enum(kind) => Value::EnumNumber(self.enumerated(&kind, name)?),
            Kind::Int32 => Value::I32(self.integer(name)?),
            Kind::Int64 => Value::I64(self.integer(name)?),
            Kind::Uint32 => Value::U32(self.integer(name)?),
            Kind::Uint64 => Value::U64(self.integer(name)?),
            Kind::Float => Value::F32(self.float(name)? as f32),
            Kind::Double => Value::F64(self.float(name)?),
            kind => unreachable!("ModelConfig has no field of kind {kind:?}"),
        })
    }

    fn string(&mut self, name: &str) -> Result<String, Fault> {
        if !matches!(self.token, Token::Text(_)) {
            return self.expected(format_args!("a string in quotes for '{name}'"));
        }
        let (start, mut bytes) = (self.position, Vec::new());
        while let Token::Text(part) = &self.token {
            bytes.extend(part);
            self.advance()?;
        }
        String::from_utf8(bytes)
            .map_err(|_| (start, format!("'{name}' is not UTF-8; save the file as UTF-8")))
    }

    fn boolean(&mut self, name: &str) -> Result<bool, Fault> {
        let value = match self.token {
            Token::Word("true" | "True" | "t" | "1") => true,
            Token::Word("false" | "False" | "f" | "0") => false,
            _ => return self.expected(format_args!("true or false for '{name}'")),
        };
        self.advance().map(|_| value)
    }

    fn enumerated(&mut self, kind: &EnumDescriptor, name: &str) -> Result<i32, Fault> {
        let value = match self.token {
            Token::Word(word) => {
                let by_number = || kind.get_value(magnitude(word)?.try_into().ok()?);
                let value = kind.get_value_by_name(word).or_else(by_number);
                value.ok_or_else(|| (self.position, unknown_value(kind, name, word)))?
            }
            _ => return self.expected(format_args!("a name without quotes for '{name}'")),
        };
        self.advance().map(|_| value.number())
    }

    fn integer<T: TryFrom<i128>>(&mut self, name: &str) -> Result<T, Fault> {
        let sign = if self.accept('-')? { -1 } else { 1 };
        let Some(value) = self.word().and_then(magnitude).map(|magnitude| sign * magnitude) else {
            return self.expected(format_args!("an integer for '{name}'"));
        };
        let kind = std::any::type_name::<T>();
        let value = T::try_from(value).map_err(|_| {
            (self.position, format!("{value} is out of range for '{name}' ({kind})"))
        })?;
        self.advance().map(|_| value)
    }

    fn float(&mut self, name: &str) -> Result<f64, Fault> {
        let sign = if self.accept('-')? { -1.0 } else { 1.0 };
        let read = |word: &str| {
            word.parse().ok().or_else(|| word.strip_suffix(['f', 'F'])?.parse::<f64>().ok())
        };
        let Some(value) = self.word().and_then(read) else {
            return self.expected(format_args!("a number for '{name}'"));
        };
        self.advance().map(|_| sign * value)
    }

    fn word(&self) -> Option<&'a str> {
        if let Token::Word(word) = self.token { Some(word) } else { None }
    }
}

/// Decimal, hexadecimal after `0x`, or octal after `0`.
fn magnitude(word: &str) -> Option<i128> {
    let (digits, radix) = match word.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&word[2..], 16),
        [b'0', _, ..] => (&word[1..], 8),
        _ => (word, 10),
    };
    i128::from_str_radix(digits, radix).ok()
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[track_caller]
    fn check_same(text: &str, plain: &str) {
        let read = |text: &str| parse(text.as_bytes()).unwrap().0;
        assert_eq!(read(text), read(plain));
        assert_ne!(read(text), ModelConfig::default());
    }

    #[track_caller]
    fn check_refused(text: &str, at: &str, problem: &str) {
        let (position, message) = parse(text.as_bytes()).unwrap_err();
        assert_eq!(position.to_string(), at, "{message}");
        assert!(message.contains(problem), "{message}");
    }

    #[test]
    fn every_way_to_write_a_list_means_the_same() {
        let plain = "input { dims: 2 dims: -1 } input { }";
        check_same("input [ { dims: [ 2, -1 ] }, { } ]", plain);
        check_same("input: [<dims: [2]; dims: [], dims: - 1>], input: {};", plain);
    }

    #[test]
    fn scalars_take_each_of_their_spellings() {
        check_same(
            "input { dims: [0x1F, 017] optional: True data_type: 9 }",
            "input { dims: [31, 15] optional: true data_type: TYPE_INT64 }",
        );
        check_same(r#"name: 'a#' "\t\x21\041\u0142\ud83d\ude42" # note"#, "name: \"a#\t!!ł🙂\"");
        let utilisation = |value| {
            format!("sequence_batching {{ direct {{ minimum_slot_utilization: {value} }} }}")
        };
        check_same(&utilisation("2.5e-1F"), &utilisation(".25"));
    }

    #[test]
    fn a_fault_gives_its_place_and_the_fix() {
        check_refused("\r\n# é\r\n  max_bacth_size: 4", "3:3", "did you mean 'max_batch_size'?");
        check_refused("input { data_type: TYPE_BYTES }", "1:20", "did you mean 'TYPE_STRING'?");
        check_refused("input {\n name: 'x'\n", "3:1", "'}' to close what opened at 1:7");
        check_refused("max_batch_size: ${size}", "1:17", "placeholders");
        check_refused("max_batch_size: 4294967296", "1:17", "out of range");
        check_refused("name: 'a'\nname: 'b'", "2:1", "given twice");
        check_refused("dynamic_batching {} sequence_batching {}", "1:21", "cannot be combined");
        check_refused("name: “a”", "1:7", "U+201C");
        check_refused("name: \"a\nb\"", "1:7", "no closing");
        check_refused(r"name: 'C:\models'", "1:7", "backslash");
        check_refused("input { dims: [1,] }", "1:18", "ends in a comma");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn damage_gives_a_config_or_a_fault_inside_the_file(edits in prop::collection::vec((0..200usize, any::<u8>()), 1..4), length in 0..200usize) {
            let mut text = br#"name: "m\x41\u00e9" input [ { dims: [-1, 0x2] data_type: TYPE_FP32 } ]
                parameters { key: "k" value: { string_value: 'v' } }
                sequence_batching { direct { minimum_slot_utilization: 1e-1f } }"#.to_vec();
            for (at, byte) in edits {
                let at = at % text.len();
                text[at] = byte;
            }
            text.truncate(length + 20);
            if let Err((position, _)) = parse(&text) {
                let line: usize = position.to_string().split(':').next().unwrap().parse().unwrap();
                prop_assert!(line <= text.split(|byte| b"\r\n".contains(byte)).count());
            }
        }
    }
}
