//! Parses a caller's JSON within a limit on the memory that the parsed values take.
//!
//! A parsed value takes 72 bytes, however short its text. So values are counted as they are read,
//! and token ids, of which a request may rightly have millions, are kept as plain numbers.

use std::{cell::Cell, fmt};

use despina_base::text_file;
use despina_tensor::{Error, Result};
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

use crate::{
    Token,
    field_values::{mismatch, token_ids},
};

/// The most values under one budget. That many take up to about 50 MB.
const MAX_VALUES: usize = 400_000;
/// An object's table takes as much memory as this many values, even for one member.
const TABLE_VALUES: usize = 4;

/// The number of JSON values that may still be parsed. Several texts can share one budget.
pub struct JsonBudget {
    /// The values that are left, or `None` once the budget has been exceeded.
    left: Cell<Option<usize>>,
}

/// A prompt, or an input of an encoder.
pub enum RawInput {
    /// An array of integers that each fit a token id.
    Ids(Vec<Token>),
    /// Any other value, such as a string.
    Json(Value),
}

/// A field that holds one [`RawInput`], or a list of them.
pub enum RawInputs {
    One(RawInput),
    List(Vec<RawInput>),
}

/// A parsed object, with the member that may hold token ids set apart.
pub(crate) struct ParsedBody {
    pub members: Map<String, Value>,
    pub inputs: Option<RawInputs>,
}

impl Default for JsonBudget {
    fn default() -> Self {
        Self { left: Cell::new(Some(MAX_VALUES)) }
    }
}

impl JsonBudget {
    /// Parses a text, or returns `None` if it is not JSON. The only error is an exceeded budget, and
    /// `what` names the text in that error.
    pub fn parse(&self, what: &str, json: &str) -> Result<Option<Value>> {
        let parsed = parse_whole(json.as_bytes(), ValueReader { budget: self, id_levels: 0 });
        self.check(what)?;
        Ok(parsed.ok().map(RawInputs::into_value))
    }

    /// Parses an object, whose member `ids_field` may hold token ids.
    pub(crate) fn parse_body(
        &self,
        what: &str,
        json: &[u8],
        ids_field: Option<&str>,
    ) -> Result<ParsedBody> {
        let parsed =
            parse_whole(text_file::without_bom(json), BodyReader { budget: self, ids_field });
        self.check(what)?;
        parsed.map_err(|error| {
            if error.is_data() {
                Error::invalid(format!("{what} must be a JSON object"))
            } else {
                Error::invalid(format!("{what} is not valid JSON: {error}"))
            }
        })
    }

    /// Counts values. The error only stops the parser, and `check` then words it for the caller.
    fn spend<E: de::Error>(&self, values: usize) -> Result<(), E> {
        self.left.set(self.left.get().and_then(|left| left.checked_sub(values)));
        if self.is_exceeded() { Err(E::custom("there are too many values")) } else { Ok(()) }
    }

    fn check(&self, what: &str) -> Result<()> {
        if self.is_exceeded() {
            return Err(Error::invalid(format!(
                "{what} has over {MAX_VALUES} JSON values, which is the limit; send less at once"
            )));
        }
        Ok(())
    }

    fn is_exceeded(&self) -> bool {
        self.left.get().is_none()
    }
}

/// Parses one value, and refuses any text after it.
fn parse_whole<'de, S: DeserializeSeed<'de>>(
    json: &'de [u8],
    seed: S,
) -> serde_json::Result<S::Value> {
    let mut deserializer = serde_json::Deserializer::from_slice(json);
    let value = seed.deserialize(&mut deserializer)?;
    deserializer.end()?;
    Ok(value)
}

impl RawInput {
    /// Returns the input as token ids, each of which must be below `vocabulary`. `forms` describes
    /// what `field` may hold, for the error about an input that is not an array.
    pub fn into_tokens(self, field: &str, forms: &str, vocabulary: usize) -> Result<Vec<Token>> {
        match self {
            Self::Ids(ids) => match ids.iter().find(|&&id| id as usize >= vocabulary) {
                Some(&id) => token_ids(field, &[id.into()], vocabulary),
                None => Ok(ids),
            },
            Self::Json(Value::Array(items)) => token_ids(field, &items, vocabulary),
            Self::Json(other) => Err(mismatch(field, forms, &other)),
        }
    }

    fn into_value(self) -> Value {
        match self {
            Self::Ids(ids) => ids.into(),
            Self::Json(value) => value,
        }
    }
}

impl RawInputs {
    fn from_json(value: impl Into<Value>) -> Self {
        Self::One(RawInput::Json(value.into()))
    }

    fn into_input(self) -> RawInput {
        match self {
            Self::One(input) => input,
            Self::List(inputs) => {
                RawInput::Json(inputs.into_iter().map(RawInput::into_value).collect())
            }
        }
    }

    fn into_value(self) -> Value {
        self.into_input().into_value()
    }
}

/// Reads any value, and counts it against a budget.
#[derive(Clone, Copy)]
struct ValueReader<'a> {
    budget: &'a JsonBudget,
    /// How many levels of arrays, from this value inwards, may hold token ids. A field of inputs
    /// has two, for `[1, 2]` and for `[[1, 2], [3]]`.
    id_levels: u8,
}

impl<'de> DeserializeSeed<'de> for ValueReader<'_> {
    type Value = RawInputs;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<RawInputs, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueReader<'_> {
    type Value = RawInputs;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<RawInputs, E> {
        Ok(RawInputs::from_json(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<RawInputs, E> {
        Ok(RawInputs::from_json(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<RawInputs, E> {
        Ok(RawInputs::from_json(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<RawInputs, E> {
        Ok(RawInputs::from_json(value))
    }

    fn visit_f64<E>(self, value: f64) -> Result<RawInputs, E> {
        Ok(RawInputs::from_json(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<RawInputs, E> {
        Ok(RawInputs::from_json(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<RawInputs, A::Error> {
        // The items go into `ids` for as long as all of them are token ids, and then into `items`.
        let mut ids = Vec::new();
        let mut items = Vec::new();
        let mut inner = Self { id_levels: self.id_levels.saturating_sub(1), ..self };
        let mut begins_with_number = false;
        while let Some(item) = array.next_element_seed(inner)? {
            let item = item.into_input();
            if items.is_empty()
                && let RawInput::Json(Value::Number(number)) = &item
            {
                // This array is one input and not a list of them, so no array inside it holds ids.
                begins_with_number = true;
                inner.id_levels = 0;
                let id = number.as_u64().and_then(|id| Token::try_from(id).ok());
                if let Some(id) = id.filter(|_| self.id_levels > 0) {
                    ids.push(id);
                    continue;
                }
            }
            self.budget.spend(ids.len() + 1)?;
            items.extend(ids.drain(..).map(|id| RawInput::Json(id.into())));
            items.push(item);
        }
        items.shrink_to_fit();
        if !ids.is_empty() {
            Ok(RawInputs::One(RawInput::Ids(ids)))
        } else if begins_with_number {
            Ok(RawInputs::One(RawInputs::List(items).into_input()))
        } else {
            Ok(RawInputs::List(items))
        }
    }

    fn visit_map<A: MapAccess<'de>>(self, object: A) -> Result<RawInputs, A::Error> {
        let body = BodyReader { budget: self.budget, ids_field: None }.visit_map(object)?;
        Ok(RawInputs::from_json(body.members))
    }
}

/// Reads an object, whose member `ids_field` may hold token ids.
struct BodyReader<'a> {
    budget: &'a JsonBudget,
    ids_field: Option<&'a str>,
}

impl<'de> DeserializeSeed<'de> for BodyReader<'_> {
    type Value = ParsedBody;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<ParsedBody, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for BodyReader<'_> {
    type Value = ParsedBody;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<ParsedBody, A::Error> {
        let Self { budget, ids_field } = self;
        let mut body = ParsedBody { members: Map::new(), inputs: None };
        budget.spend(TABLE_VALUES)?;
        while let Some(key) = object.next_key::<String>()? {
            budget.spend(1)?;
            if ids_field == Some(&key) {
                let inputs = object.next_value_seed(ValueReader { budget, id_levels: 2 })?;
                let is_null = matches!(inputs, RawInputs::One(RawInput::Json(Value::Null)));
                body.inputs = (!is_null).then_some(inputs);
            } else {
                let value = object.next_value_seed(ValueReader { budget, id_levels: 0 })?;
                body.members.insert(key, value.into_value());
            }
        }
        Ok(body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_those_of_the_usual_parser_whether_or_not_they_are_token_ids() {
        for json in [
            r#"[1, -2, 0.5, "a\n", null, true, {"b": [[], {}], "a": 1, "b": 2}]"#,
            "[1, 2, 4294967296]",
            r#"[[1, 2], "a", [], [3, [4]], [[5]]]"#,
            "[7, [8]]",
            "[7, 8]",
        ] {
            let expected: Value = serde_json::from_str(json).unwrap();
            let body = format!(r#"{{"ids": {json}, "other": {json}}}"#);
            let body =
                JsonBudget::default().parse_body("it", body.as_bytes(), Some("ids")).unwrap();
            assert_eq!(body.members["other"], expected);
            assert_eq!(body.inputs.unwrap().into_value(), expected);
        }
    }

    #[test]
    fn only_token_ids_in_their_own_field_are_not_counted() {
        let ids = format!("[{}0]", "0,".repeat(MAX_VALUES));
        let fits =
            |json: String| JsonBudget::default().parse_body("it", json.as_bytes(), Some("ids"));
        assert!(fits(format!(r#"{{"ids": {ids}}}"#)).is_ok());
        assert!(fits(format!(r#"{{"ids": ["a", {ids}]}}"#)).is_ok());
        assert!(fits(format!(r#"{{"other": {ids}}}"#)).is_err());
        assert!(fits(format!(r#"{{"ids": [[{ids}]]}}"#)).is_err());
        assert!(fits(format!(r#"{{"ids": [0, {ids}]}}"#)).is_err());
    }
}
