//! Converts the JSON value of one field, with errors that name the field.

use std::fmt::Display;

use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

use crate::Token;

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

/// Returns a value as an integer. A whole number such as `5.0` counts as one.
pub fn as_integer(value: &Value) -> Option<i128> {
    let from_float =
        || value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i128);
    value.as_number()?.as_i128().or_else(from_float)
}

/// Reads the items of an array as token ids, each of which must be below `vocabulary`.
pub fn token_ids(field: &str, items: &[Value], vocabulary: usize) -> Result<Vec<Token>> {
    let to_token = |item| match as_integer(item) {
        Some(token @ 0..) if token < vocabulary as i128 => Ok(token as Token),
        _ => Err(mismatch(field, format!("token ids from 0 to {}", vocabulary - 1), item)),
    };
    items.iter().map(to_token).collect()
}
