//! Takes typed values out of a JSON object, with errors that name the field.

use std::{fmt::Display, ops::RangeInclusive};

use despina_base::text_file;
use despina_tensor::{Error, ErrorCode, Quoted, Result};
use serde_json::{Map, Value};

use crate::{
    Token,
    json::{Budget, Inputs},
};

/// Returns the error for a field whose value is of the wrong type, or out of range.
pub fn mismatch(field: &str, expected: impl Display, given: &Value) -> Error {
    let given = match given {
        Value::String(text) => format!("the string {}", Quoted(text)),
        Value::Array(items) => format!("an array of {}", items.len()),
        Value::Object(_) => "an object".to_owned(),
        other => other.to_string(),
    };
    Error::invalid_field(field, format_args!("must be {expected}, not {given}"))
}

type Taken<T> = Result<Option<T>>;

/// A field that is null is as good as absent.
#[derive(Default)]
pub struct Fields {
    map: Map<String, Value>,
    /// Whether a number or a flag may come as a string, as Triton's tools send them.
    lenient: bool,
    asked: Vec<&'static str>,
    /// The field that may hold token ids, which is not in the map.
    inputs: Option<Inputs>,
}

impl Fields {
    pub fn new(mut map: Map<String, Value>, lenient: bool) -> Self {
        map.retain(|_, value| !value.is_null());
        Self { map, lenient, asked: Vec::new(), inputs: None }
    }

    /// Parses a caller's JSON, within a limit. The field `ids` is left for [`Self::inputs`].
    pub fn parse_request(what: &str, json: &[u8], ids: Option<&str>) -> Result<Self> {
        let body = Budget::default().parse_body(what, json, ids)?;
        Ok(Self { inputs: body.inputs, ..Self::new(body.members, false) })
    }

    /// [`Self::parse_request`], for an object that is yet to be merged with others.
    pub fn parse_options(what: &str, json: &[u8]) -> Result<Map<String, Value>> {
        Ok(Budget::default().parse_body(what, json, None)?.members)
    }

    /// For the operator's own files, which have no limit. `what` is the name of the text, for errors.
    pub fn parse_object(what: &str, json: &[u8]) -> Result<Map<String, Value>> {
        match serde_json::from_slice(text_file::without_bom(json)) {
            Ok(Value::Object(map)) => Ok(map),
            Ok(_) => Err(Error::invalid(format!("{what} must be a JSON object"))),
            Err(error) => Err(Error::invalid(format!("{what} is not valid JSON: {error}"))),
        }
    }

    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name)
    }

    pub fn take(&mut self, name: &'static str) -> Option<Value> {
        self.asked.push(name);
        self.map.swap_remove(name)
    }

    /// Takes the field that [`Self::parse_request`] was told of, which is `name`.
    pub fn inputs(&mut self, name: &'static str) -> Option<Inputs> {
        self.asked.push(name);
        self.inputs.take()
    }

    pub fn set(&mut self, name: &str, value: Value) {
        if !value.is_null() {
            self.map.insert(name.to_owned(), value);
        }
    }

    /// Lets `other` stand for `name`, and win over it.
    pub fn alias(&mut self, other: &'static str, name: &str) {
        if let Some(value) = self.take(other) {
            self.map.insert(name.to_owned(), value);
        }
    }

    /// The fields that nothing has taken.
    pub fn unknown(&self) -> impl Iterator<Item = &str> {
        self.map.keys().map(String::as_str)
    }

    /// The fields that were looked for.
    pub fn known(&self) -> impl Iterator<Item = &'static str> + Clone {
        self.asked.iter().copied()
    }

    pub fn flag(&mut self, name: &'static str) -> Taken<bool> {
        self.scalar(name, "true or false", Value::as_bool)
    }

    pub fn number(&mut self, name: &'static str, range: RangeInclusive<f32>) -> Taken<f32> {
        let expected = format_args!("a number from {} to {}", range.start(), range.end());
        self.scalar(name, expected, |value| {
            Some(value.as_f64()? as f32).filter(|n| range.contains(n))
        })
    }

    pub fn integer(&mut self, name: &'static str, range: RangeInclusive<i128>) -> Taken<i128> {
        let expected = match range.clone().into_inner() {
            (low @ -1.., high) if high >= i32::MAX.into() => format!("an integer, {low} or more"),
            (low, high) => format!("an integer from {low} to {high}"),
        };
        self.scalar(name, expected, |value| integer(value).filter(|n| range.contains(n)))
    }

    pub fn count(&mut self, name: &'static str, range: RangeInclusive<usize>) -> Taken<usize> {
        let range = *range.start() as i128..=*range.end() as i128;
        Ok(self.integer(name, range)?.map(|count| count as usize))
    }

    pub fn text(&mut self, name: &'static str) -> Taken<String> {
        match self.take(name) {
            Some(Value::String(text)) => Ok(Some(text)),
            other => other.map_or(Ok(None), |other| Err(mismatch(name, "a string", &other))),
        }
    }

    pub fn array(&mut self, name: &'static str) -> Taken<Vec<Value>> {
        match self.take_structure(name) {
            Some(Value::Array(items)) => Ok(Some(items)),
            other => other.map_or(Ok(None), |other| Err(mismatch(name, "an array", &other))),
        }
    }

    pub fn object(&mut self, name: &'static str) -> Taken<Map<String, Value>> {
        match self.take_structure(name) {
            Some(Value::Object(map)) => Ok(Some(map)),
            other => other.map_or(Ok(None), |other| Err(mismatch(name, "an object", &other))),
        }
    }

    pub fn tokens(&mut self, name: &'static str, vocabulary: usize) -> Taken<Vec<Token>> {
        self.array(name)?.map(|items| Self::read_tokens(name, &items, vocabulary)).transpose()
    }

    pub fn read_tokens(name: &str, items: &[Value], vocabulary: usize) -> Result<Vec<Token>> {
        let token = |item| match integer(item) {
            Some(token @ 0..) if token < vocabulary as i128 => Ok(token as Token),
            _ => Err(mismatch(name, format!("token ids from 0 to {}", vocabulary - 1), item)),
        };
        items.iter().map(token).collect()
    }

    /// Refuses a field that asks for anything but what we do anyway.
    pub fn refuse_unless(
        &mut self,
        name: &'static str,
        is_harmless: impl Fn(&Value) -> bool,
        advice: &str,
    ) -> Result<()> {
        match self.take(name) {
            Some(value) if !is_harmless(self.unquote(&value).as_ref().unwrap_or(&value)) => {
                let error = Error::invalid_field(name, format_args!("is not supported; {advice}"));
                Err(error.with_code(ErrorCode::UnsupportedParameter))
            }
            _ => Ok(()),
        }
    }

    fn scalar<T>(
        &mut self,
        name: &'static str,
        expected: impl Display,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Taken<T> {
        let Some(value) = self.take(name) else { return Ok(None) };
        let read = read(self.unquote(&value).as_ref().unwrap_or(&value));
        read.map(Some).ok_or_else(|| mismatch(name, expected, &value))
    }

    fn take_structure(&mut self, name: &'static str) -> Option<Value> {
        self.take(name).map(|value| self.unquote(&value).unwrap_or(value))
    }

    pub(crate) fn unquote(&self, value: &Value) -> Option<Value> {
        match value.as_str().filter(|_| self.lenient)? {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            text => Budget::default().parse("it", text).ok()?,
        }
    }
}

fn integer(value: &Value) -> Option<i128> {
    let whole =
        || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    value.as_number()?.as_i128().or_else(whole)
}
