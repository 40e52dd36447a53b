//! What decides where a body is read, and what must be loaded for it.

use std::fmt;

use despina_base::text_file;
use serde::{
    Deserialize, Deserializer,
    de::{IgnoredAny, MapAccess, SeqAccess, Visitor},
};

#[derive(Default)]
pub struct Heading {
    pub model: Option<String>,
    pub has_template: bool,
}

#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "snake_case")]
enum Key {
    Model,
    ChatTemplate,
    #[serde(other)]
    Other,
}

impl Heading {
    /// A body that cannot be read has none, and is refused when it is parsed.
    pub fn of(body: &[u8]) -> Self {
        let mut deserializer = serde_json::Deserializer::from_slice(text_file::without_bom(body));
        deserializer.deserialize_map(Self::default()).unwrap_or_default()
    }
}

impl<'de> Visitor<'de> for Heading {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("an object")
    }

    /// Of keys that are repeated, the last one wins, as it does when the body is parsed.
    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key()? {
            match key {
                Key::Model => self.model = map.next_value::<Name>()?.0,
                Key::ChatTemplate => {
                    self.has_template = map.next_value::<Option<IgnoredAny>>()?.is_some();
                }
                Key::Other => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(self)
    }
}

/// A string. Any other value is skipped, since a later key may replace it.
struct Name(Option<String>);

impl<'de> Deserialize<'de> for Name {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self(None))
    }
}

impl<'de> Visitor<'de> for Name {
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
        let heading = Heading::of(body);
        assert_eq!((heading.model.as_deref(), heading.has_template), (Some("m"), true));
        assert!(!Heading::of(br#"{"chat_template": "t", "chat_template": null}"#).has_template);
    }
}
