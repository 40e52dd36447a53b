//! A model's settings, from config.json or from a GGUF file's header.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use despina_tensor::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// A model's settings by key. It remembers which keys were read, so that none is passed over in
/// silence. A null counts as absent.
pub struct Metadata {
    values: BTreeMap<String, Value>,
    read_keys: RefCell<BTreeSet<String>>,
}

impl Metadata {
    pub fn new(values: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { values: values.into_iter().collect(), read_keys: RefCell::default() }
    }

    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        let object = serde_json::from_slice::<Map<String, Value>>(json);
        object.map(Self::new).map_err(|error| Error::invalid(error.to_string()))
    }

    /// Returns the value of a key, or `None` if it is absent.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.value(key).map(T::deserialize).transpose();
        value.map_err(|error| Error::invalid(format!("'{key}' is not valid: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| {
            Error::invalid(format!("the metadata lacks '{key}'; save or convert the model again"))
        })
    }

    /// Returns whether the key is there, even as a null.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// Refuses a setting by name, unless it is absent or `is_harmless` accepts its value.
    pub fn refuse_unless(
        &self,
        key: &str,
        is_harmless: impl FnOnce(&Value) -> bool,
        advice: &str,
    ) -> Result<()> {
        match self.value(key) {
            Some(value) if !is_harmless(value) => {
                Err(Error::unsupported(format!("'{key}' is not supported")).with_advice(advice))
            }
            _ => Ok(()),
        }
    }

    /// Marks as read the keys that are known to change no answer.
    pub fn ignore(&self, is_harmless: impl Fn(&str) -> bool) {
        let harmless = self.values.keys().filter(|key| is_harmless(key));
        self.read_keys.borrow_mut().extend(harmless.cloned());
    }

    /// Returns the keys that have a value, and that nothing has read.
    pub fn unread(&self) -> Vec<String> {
        let read_keys = self.read_keys.borrow();
        let stated = self.values.iter().filter(|(_, value)| !value.is_null());
        stated.map(|(key, _)| key).filter(|key| !read_keys.contains(*key)).cloned().collect()
    }

    fn value(&self, key: &str) -> Option<&Value> {
        let value = self.values.get(key)?;
        self.read_keys.borrow_mut().insert(key.to_owned());
        Some(value).filter(|value| !value.is_null())
    }
}

/// Returns whether Python takes a value for false.
pub fn is_falsy(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}
