//! Takes typed values out of a JSON object, with errors that name the field.

use std::{fmt::Display, ops::RangeInclusive};

use despina_base::text_file;
use despina_tensor::{Error, ErrorCode, Result};
use serde_json::{Map, Value};

use crate::{
    Token,
    field_values::{as_integer, mismatch, token_ids},
    json::{JsonBudget, RawInputs},
};

/// The members of a JSON object, such as a request's body or a config file.
///
/// Each getter removes its field, and returns `None` if the field is absent or null. What is left at
/// the end is what nothing has understood, which [`Self::unknown`] lists.
#[derive(Default)]
pub struct Fields {
    map: Map<String, Value>,
    /// Whether a value may come as a string that holds its JSON, as Triton's tools send numbers.
    lenient: bool,
    /// The names of the fields that have been looked for.
    asked: Vec<&'static str>,
    /// The value of the field that may hold token ids, which is not in `map`.
    inputs: Option<RawInputs>,
}

impl Fields {
    /// With `lenient`, a value may also come as a string that holds its JSON, such as `"0.5"`.
    pub fn new(mut map: Map<String, Value>, lenient: bool) -> Self {
        map.retain(|_, value| !value.is_null());
        Self { map, lenient, asked: Vec::new(), inputs: None }
    }

    /// Returns fields whose values must each have their own JSON type.
    pub(crate) fn strict(map: Map<String, Value>) -> Self {
        let lenient = false;
        Self::new(map, lenient)
    }

    /// Parses a caller's JSON object, within the limit of a [`JsonBudget`]. `what` names the text in
    /// errors. The field that `ids_field` names may hold token ids, and is left for [`Self::inputs`].
    pub fn parse_request(what: &str, json: &[u8], ids_field: Option<&str>) -> Result<Self> {
        let body = JsonBudget::default().parse_body(what, json, ids_field)?;
        Ok(Self { inputs: body.inputs, ..Self::strict(body.members) })
    }

    /// Parses a caller's JSON object within the same limit, and returns it as a map that can be merged
    /// with others.
    pub fn parse_options(what: &str, json: &[u8]) -> Result<Map<String, Value>> {
        Ok(JsonBudget::default().parse_body(what, json, None)?.members)
    }

    /// Parses a JSON object from one of the operator's own files, which have no limit. `what` names
    /// the text in errors.
    pub fn parse_object(what: &str, json: &[u8]) -> Result<Map<String, Value>> {
        match serde_json::from_slice(text_file::without_bom(json)) {
            Ok(Value::Object(map)) => Ok(map),
            Ok(_) => Err(Error::invalid(format!("{what} must be a JSON object"))),
            Err(error) => Err(Error::invalid(format!("{what} is not valid JSON: {error}"))),
        }
    }

    /// Returns a field without taking it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.map.get(name)
    }

    pub fn take(&mut self, name: &'static str) -> Option<Value> {
        self.asked.push(name);
        self.map.swap_remove(name)
    }

    /// Takes the field that [`Self::parse_request`] set apart. `name` must be that field's name.
    pub fn inputs(&mut self, name: &'static str) -> Option<RawInputs> {
        self.asked.push(name);
        self.inputs.take()
    }

    /// Adds or replaces a field, unless the value is null.
    pub fn set(&mut self, name: &str, value: Value) {
        if !value.is_null() {
            self.map.insert(name.to_owned(), value);
        }
    }

    /// Renames the field `other` to `name`. If both are present, `other` wins.
    pub fn alias(&mut self, other: &'static str, name: &str) {
        if let Some(value) = self.take(other) {
            self.map.insert(name.to_owned(), value);
        }
    }

    /// Returns the names of the fields that nothing has taken.
    pub fn unknown(&self) -> impl Iterator<Item = &str> {
        self.map.keys().map(String::as_str)
    }

    /// Returns the names of the fields that have been looked for.
    pub fn known(&self) -> impl Iterator<Item = &'static str> + Clone {
        self.asked.iter().copied()
    }

    pub fn flag(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.scalar(name, "true or false", Value::as_bool)
    }

    pub fn number(
        &mut self,
        name: &'static str,
        range: RangeInclusive<f32>,
    ) -> Result<Option<f32>> {
        let expected = format_args!("a number from {} to {}", range.start(), range.end());
        self.scalar(name, expected, |value| {
            let number = value.as_f64()? as f32;
            range.contains(&number).then_some(number)
        })
    }

    pub fn integer(
        &mut self,
        name: &'static str,
        range: RangeInclusive<i128>,
    ) -> Result<Option<i128>> {
        // A huge upper bound stands for "no limit", so the message leaves it out.
        let expected = match range.clone().into_inner() {
            (low @ -1.., high) if high >= i32::MAX.into() => format!("an integer, {low} or more"),
            (low, high) => format!("an integer from {low} to {high}"),
        };
        self.scalar(name, expected, |value| {
            as_integer(value).filter(|number| range.contains(number))
        })
    }

    /// Takes an integer that counts something.
    pub fn count(
        &mut self,
        name: &'static str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        let range = *range.start() as i128..=*range.end() as i128;
        Ok(self.integer(name, range)?.map(|count| count as usize))
    }

    pub fn text(&mut self, name: &'static str) -> Result<Option<String>> {
        match self.take(name) {
            Some(Value::String(text)) => Ok(Some(text)),
            Some(other) => Err(mismatch(name, "a string", &other)),
            None => Ok(None),
        }
    }

    pub fn array(&mut self, name: &'static str) -> Result<Option<Vec<Value>>> {
        match self.take_structure(name) {
            Some(Value::Array(items)) => Ok(Some(items)),
            Some(other) => Err(mismatch(name, "an array", &other)),
            None => Ok(None),
        }
    }

    pub fn object(&mut self, name: &'static str) -> Result<Option<Map<String, Value>>> {
        match self.take_structure(name) {
            Some(Value::Object(map)) => Ok(Some(map)),
            Some(other) => Err(mismatch(name, "an object", &other)),
            None => Ok(None),
        }
    }

    /// Takes an array of token ids, each of which must be below `vocabulary`.
    pub fn tokens(&mut self, name: &'static str, vocabulary: usize) -> Result<Option<Vec<Token>>> {
        self.array(name)?.map(|items| token_ids(name, &items, vocabulary)).transpose()
    }

    /// Takes a field that is not implemented, and refuses it unless its value asks for what the
    /// server does anyway.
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

    /// Takes a field and converts it with `read`. `expected` describes a valid value, for the error.
    fn scalar<T>(
        &mut self,
        name: &'static str,
        expected: impl Display,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        match read(self.unquote(&value).as_ref().unwrap_or(&value)) {
            Some(scalar) => Ok(Some(scalar)),
            None => Err(mismatch(name, expected, &value)),
        }
    }

    /// Takes a field that should be an array or an object.
    fn take_structure(&mut self, name: &'static str) -> Option<Value> {
        self.take(name).map(|value| self.unquote(&value).unwrap_or(value))
    }

    /// Returns the JSON value that a string holds, if these fields are lenient. Python's spellings of
    /// true and false count too.
    pub(crate) fn unquote(&self, value: &Value) -> Option<Value> {
        match value.as_str().filter(|_| self.lenient)? {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            text => JsonBudget::default().parse("it", text).ok()?,
        }
    }
}
