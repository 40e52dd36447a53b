//! Scans a JSON body for the two fields that matter before it is parsed, and builds no tree.

use std::fmt;

use despina_base::text_file;
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};

/// What decides which model must be loaded for a body, and which threads parse it.
#[derive(Default)]
pub struct BodyPeek {
    pub model: Option<String>,
    /// Whether the body brings its own chat template.
    pub has_template: bool,
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum PeekedKey {
    Model,
    ChatTemplate,
    #[serde(other)]
    Other,
}

impl BodyPeek {
    /// Scans a body. One that is not a JSON object seems to have neither field, and is refused later,
    /// when it is parsed.
    pub fn of(body: &[u8]) -> Self {
        let mut deserializer = serde_json::Deserializer::from_slice(text_file::without_bom(body));
        deserializer.deserialize_map(Self::default()).unwrap_or_default()
    }
}

impl<'de> Visitor<'de> for BodyPeek {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    /// If a key is repeated, its last value wins, as it does when the body is parsed.
    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key()? {
            match key {
                PeekedKey::Model => self.model = map.next_value::<MaybeString>()?.0,
                PeekedKey::ChatTemplate => {
                    self.has_template = map.next_value::<Option<IgnoredAny>>()?.is_some();
                }
                PeekedKey::Other => {
                    map.next_value::<IgnoredAny>()?;
                }
            }
        }
        Ok(self)
    }
}

/// A JSON value that is kept only if it is a string. Any other value is no error, since a repeat of
/// its key may replace it.
struct MaybeString(Option<String>);

impl<'de> Deserialize<'de> for MaybeString {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl<'de> Visitor<'de> for MaybeString {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("any value")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self, E> {
        Ok(Self(Some(name.to_owned())))
    }

    fn visit_unit<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_bool<E>(self, _: bool) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E>(self, _: u64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_f64<E>(self, _: f64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| self)
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_map(members).map(|_| self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_of_repeated_keys_wins() {
        let body = br#"{"model": [1], "chat_template": null, "model": "m", "chat_template": "t"}"#;
        let peek = BodyPeek::of(body);
        assert_eq!((peek.model.as_deref(), peek.has_template), (Some("m"), true));
        assert!(!BodyPeek::of(br#"{"chat_template": "t", "chat_template": null}"#).has_template);
    }
}
