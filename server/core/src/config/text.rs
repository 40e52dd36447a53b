//! Parses `config.pbtxt`, which is in protobuf's text format, against the `ModelConfig` schema.
//!
//! prost-reflect's parser refuses `input [ {...} ]`, which nearly every config uses, and keeps no
//! positions for later checks to report. The schema has no cycle, so it bounds the recursion.

use std::{collections::HashMap, fmt::Display};

use despina_base::spelling;
use despina_proto::ModelConfig;
use despina_tensor::Quoted;
use prost_reflect::{
    DynamicMessage, EnumDescriptor, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value,
};

use super::{
    lexer::{Lexeme, Lexer, Position, SyntaxError},
    schema,
};

/// Parses a config. Also returns where each field was written, by its path, such as `input[0].dims`.
pub fn parse(text: &[u8]) -> Result<(ModelConfig, HashMap<String, Position>), SyntaxError> {
    let mut lexer = Lexer::new(text);
    let (position, lexeme) = lexer.next()?;
    let mut parser = TextParser { lexer, position, lexeme, positions: HashMap::new() };
    let message = parser.message_body(schema(), "", None)?;
    Ok((message.transcode_to().expect("both come from one schema"), parser.positions))
}

/// Explains that a message has no field `name`, and suggests what to write.
pub fn unknown_field(message: &MessageDescriptor, name: &str) -> String {
    let fields: Vec<_> = message.fields().collect();
    let advice = spelling::advice(name, fields.iter().map(FieldDescriptor::name));
    format!("{} has no field {}; {advice}", message.name(), Quoted(name))
}

/// Explains that the enum of `field` has no value `name`, and suggests what to write.
pub fn unknown_value(descriptor: &EnumDescriptor, field: &str, name: &str) -> String {
    let values: Vec<_> = descriptor.values().collect();
    // The protocol says BYTES where a config says TYPE_STRING.
    let meant = if name.ends_with("BYTES") { "TYPE_STRING" } else { name };
    let advice = spelling::advice(meant, values.iter().map(|value| value.name()));
    format!("'{field}' cannot be {}; {advice}", Quoted(name))
}

/// A recursive-descent parser that looks one lexeme ahead.
struct TextParser<'a> {
    lexer: Lexer<'a>,
    /// The next lexeme, which has not been consumed yet.
    lexeme: Lexeme<'a>,
    /// Where `lexeme` starts.
    position: Position,
    /// Where each field so far was written, by its path.
    positions: HashMap<String, Position>,
}

/// The bracket that began a nested message.
#[derive(Clone, Copy)]
struct OpenBracket {
    closed_by: char,
    position: Position,
}

impl<'a> TextParser<'a> {
    fn advance(&mut self) -> Result<(), SyntaxError> {
        (self.position, self.lexeme) = self.lexer.next()?;
        Ok(())
    }

    /// Consumes the next lexeme if it is this punctuation, and returns whether it was.
    fn accept(&mut self, punctuation: char) -> Result<bool, SyntaxError> {
        let is_next = self.lexeme == Lexeme::Punctuation(punctuation);
        if is_next {
            self.advance()?;
        }
        Ok(is_next)
    }

    /// Returns an error at the next lexeme.
    fn error_here(&self, problem: String) -> SyntaxError {
        SyntaxError::new(self.position, problem)
    }

    fn expected<T>(&self, what: impl Display) -> Result<T, SyntaxError> {
        Err(self.error_here(format!("expected {what}, but found {}", self.lexeme)))
    }

    /// Parses a message's fields, up to the end of its `bracket`, or of the file if it has none.
    fn message_body(
        &mut self,
        descriptor: MessageDescriptor,
        path: &str,
        bracket: Option<OpenBracket>,
    ) -> Result<DynamicMessage, SyntaxError> {
        let mut message = DynamicMessage::new(descriptor.clone());
        while let Lexeme::Word(name) = self.lexeme {
            let Some(field) = descriptor.get_field_by_name(name) else {
                return Err(self.error_here(unknown_field(&descriptor, name)));
            };
            self.field(&mut message, &field, path)?;
            // A comma or a semicolon may follow a field.
            if !self.accept(',')? {
                self.accept(';')?;
            }
        }
        let Some(OpenBracket { closed_by, position }) = bracket else {
            if self.lexeme != Lexeme::End {
                return self.expected("a field's name");
            }
            return Ok(message);
        };
        if !self.accept(closed_by)? {
            return self.expected(format_args!(
                "a field's name, or '{closed_by}' to close what opened at {position}"
            ));
        }
        Ok(message)
    }

    /// Parses `name: value` or `name: [value, …]` into `message`, whose own path is `parent_path`.
    fn field(
        &mut self,
        message: &mut DynamicMessage,
        field: &FieldDescriptor,
        parent_path: &str,
    ) -> Result<(), SyntaxError> {
        let name = field.name();
        let is_repeated = field.is_list() || field.is_map();
        if !is_repeated && message.has_field(field) {
            return Err(self.error_here(format!("'{name}' is given twice; keep one")));
        }
        if let Some(oneof) = field.containing_oneof()
            && let Some(other) = oneof.fields().find(|other| message.has_field(other))
        {
            let problem = format!("'{name}' cannot be combined with '{}'; keep one", other.name());
            return Err(self.error_here(problem));
        }
        let path =
            if parent_path.is_empty() { name.to_owned() } else { format!("{parent_path}.{name}") };
        self.positions.entry(path.clone()).or_insert(self.position);
        self.advance()?;
        // The colon is optional only before a message.
        if !self.accept(':')? && !matches!(field.kind(), Kind::Message(_)) {
            return self.expected(format_args!("':' after '{name}'"));
        }
        if is_repeated && self.accept('[')? {
            self.list_body(message, field, &path)
        } else {
            self.element(message, field, &path)
        }
    }

    /// Parses the elements of a repeated field, from after the `[` to the `]`.
    fn list_body(
        &mut self,
        message: &mut DynamicMessage,
        field: &FieldDescriptor,
        path: &str,
    ) -> Result<(), SyntaxError> {
        let name = field.name();
        if self.accept(']')? {
            return Ok(());
        }
        loop {
            self.element(message, field, path)?;
            if self.accept(']')? {
                return Ok(());
            }
            if !self.accept(',')? {
                return self.expected(format_args!("',' or ']' in the list of '{name}'"));
            }
            if self.lexeme == Lexeme::Punctuation(']') {
                let problem = format!("the list of '{name}' ends in a comma; remove it");
                return Err(self.error_here(problem));
            }
        }
    }

    /// Parses one value, and sets it in `message`, or adds it to the field's list or map.
    fn element(
        &mut self,
        message: &mut DynamicMessage,
        field: &FieldDescriptor,
        path: &str,
    ) -> Result<(), SyntaxError> {
        let start = self.position;
        if field.is_map() {
            let Value::Message(entry) = self.value(field, path)? else {
                unreachable!("a map entry is a message")
            };
            let part =
                |name| entry.get_field_by_name(name).expect("an entry has both").into_owned();
            let key = part("key").into_map_key().expect("the schema's keys are scalars");
            let key_text = match &key {
                MapKey::String(text) => text.clone(),
                number => number.as_u64().unwrap_or_default().to_string(),
            };
            self.positions.insert(format!("{path}[{key_text}]"), start);
            let map = message.get_field_mut(field).as_map_mut().expect("it is a map");
            map.insert(key, part("value"));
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

    fn value(&mut self, field: &FieldDescriptor, path: &str) -> Result<Value, SyntaxError> {
        let name = field.name();
        Ok(match field.kind() {
            Kind::Message(descriptor) => {
                let closed_by = match self.lexeme {
                    Lexeme::Punctuation('{') => '}',
                    Lexeme::Punctuation('<') => '>',
                    _ => return self.expected(format_args!("'{{' to begin '{name}'")),
                };
                let bracket = OpenBracket { closed_by, position: self.position };
                self.advance()?;
                Value::Message(self.message_body(descriptor, path, Some(bracket))?)
            }
            Kind::String => Value::String(self.string(name)?),
            Kind::Bool => Value::Bool(self.boolean(name)?),
            Kind::Enum(descriptor) => Value::EnumNumber(self.enum_value(&descriptor, name)?),
            Kind::Int32 => Value::I32(self.integer(name)?),
            Kind::Int64 => Value::I64(self.integer(name)?),
            Kind::Uint32 => Value::U32(self.integer(name)?),
            Kind::Uint64 => Value::U64(self.integer(name)?),
            Kind::Float => Value::F32(self.float(name)? as f32),
            Kind::Double => Value::F64(self.float(name)?),
            kind => unreachable!("ModelConfig has no field of kind {kind:?}"),
        })
    }

    /// Parses a string for the field `name`. As in C, strings that follow each other are joined.
    fn string(&mut self, name: &str) -> Result<String, SyntaxError> {
        if !matches!(self.lexeme, Lexeme::String(_)) {
            return self.expected(format_args!("a string in quotes for '{name}'"));
        }
        let start = self.position;
        let mut bytes = Vec::new();
        while let Lexeme::String(part) = &self.lexeme {
            bytes.extend(part);
            self.advance()?;
        }
        String::from_utf8(bytes).map_err(|_| {
            SyntaxError::new(start, format!("'{name}' is not UTF-8; save the file as UTF-8"))
        })
    }

    fn boolean(&mut self, name: &str) -> Result<bool, SyntaxError> {
        let value = match self.lexeme {
            Lexeme::Word("true" | "True" | "t" | "1") => true,
            Lexeme::Word("false" | "False" | "f" | "0") => false,
            _ => return self.expected(format_args!("true or false for '{name}'")),
        };
        self.advance()?;
        Ok(value)
    }

    /// Parses an enum's value, which may be written as its name or its number.
    fn enum_value(&mut self, descriptor: &EnumDescriptor, name: &str) -> Result<i32, SyntaxError> {
        let Some(word) = self.peek_word() else {
            return self.expected(format_args!("a name without quotes for '{name}'"));
        };
        let by_number = || descriptor.get_value(parse_unsigned(word)?.try_into().ok()?);
        let Some(value) = descriptor.get_value_by_name(word).or_else(by_number) else {
            return Err(self.error_here(unknown_value(descriptor, name, word)));
        };
        self.advance()?;
        Ok(value.number())
    }

    fn integer<T: TryFrom<i128>>(&mut self, name: &str) -> Result<T, SyntaxError> {
        let sign = if self.accept('-')? { -1 } else { 1 };
        let Some(magnitude) = self.peek_word().and_then(parse_unsigned) else {
            return self.expected(format_args!("an integer for '{name}'"));
        };
        let number = sign * magnitude;
        let Ok(value) = T::try_from(number) else {
            let type_name = std::any::type_name::<T>();
            let problem = format!("{number} is out of range for '{name}' ({type_name})");
            return Err(self.error_here(problem));
        };
        self.advance()?;
        Ok(value)
    }

    fn float(&mut self, name: &str) -> Result<f64, SyntaxError> {
        let sign = if self.accept('-')? { -1.0 } else { 1.0 };
        let Some(magnitude) = self.peek_word().and_then(parse_float) else {
            return self.expected(format_args!("a number for '{name}'"));
        };
        self.advance()?;
        Ok(sign * magnitude)
    }

    /// Returns the next lexeme if it is a word, without consuming it.
    fn peek_word(&self) -> Option<&'a str> {
        if let Lexeme::Word(word) = self.lexeme { Some(word) } else { None }
    }
}

/// Parses an integer in decimal, in hexadecimal after `0x`, or in octal after `0`.
fn parse_unsigned(word: &str) -> Option<i128> {
    let (digits, radix) = match word.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&word[2..], 16),
        [b'0', _, ..] => (&word[1..], 8),
        _ => (word, 10),
    };
    i128::from_str_radix(digits, radix).ok()
}

/// Parses a number that may end in `f`. The whole word is tried first, because `inf` ends so too.
fn parse_float(word: &str) -> Option<f64> {
    word.parse().ok().or_else(|| word.strip_suffix(['f', 'F'])?.parse().ok())
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[track_caller]
    fn check_same(text: &str, plain: &str) {
        let read = |text: &str| parse(text.as_bytes()).map(|(config, _)| config).unwrap();
        assert_eq!(read(text), read(plain));
        assert_ne!(read(text), ModelConfig::default());
    }

    #[track_caller]
    fn check_refused(text: &str, expected_position: &str, expected_words: &str) {
        let SyntaxError { position, problem } = parse(text.as_bytes()).unwrap_err();
        assert_eq!(position.to_string(), expected_position, "{problem}");
        assert!(problem.contains(expected_words), "{problem}");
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
    fn a_fault_gives_its_position_and_the_fix() {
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
            for (offset, byte) in edits {
                let index = offset % text.len();
                text[index] = byte;
            }
            text.truncate(length + 20);
            if let Err(SyntaxError { position, .. }) = parse(&text) {
                let line: usize = position.to_string().split(':').next().unwrap().parse().unwrap();
                prop_assert!(line <= text.split(|byte| b"\r\n".contains(byte)).count());
            }
        }
    }
}
