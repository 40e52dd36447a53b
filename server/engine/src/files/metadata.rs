//! A model's settings, from config.json or from a GGUF file's header.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use despina_tensor::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Settings that remember which of them were asked for, so that none is passed over in silence.
/// A null is as good as absent.
pub struct Metadata {
    values: BTreeMap<String, Value>,
    asked: RefCell<BTreeSet<String>>,
}

impl Metadata {
    pub fn new(values: impl IntoIterator<Item = (String, Value)>) -> Self {
        Self { values: values.into_iter().collect(), asked: RefCell::default() }
    }

    pub(crate) fn from_json(json: &[u8]) -> Result<Self> {
        let object = serde_json::from_slice::<Map<String, Value>>(json);
        object.map(Self::new).map_err(|error| Error::invalid(error.to_string()))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.value(key).map(T::deserialize).transpose();
        value.map_err(|error| Error::invalid(format!("'{key}' is not valid: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| {
            Error::invalid(format!("the metadata lacks '{key}'; save or convert the model again"))
        })
    }

    /// Whether the key is there, even as a null.
    pub(crate) fn has(&self, key: &str) -> bool {
        self.values.contains_key(key)
    }

    /// Refuses a setting that asks for anything but what we do anyway.
    pub fn refuse_unless(
        &self,
        key: &str,
        is_harmless: impl FnOnce(&Value) -> bool,
        advice: &str,
    ) -> Result<()> {
        match self.value(key) {
            Some(value) if !is_harmless(value) => {
                Err(Error::unsupported(format!("'{key}' is not supported; {advice}")))
            }
            _ => Ok(()),
        }
    }

    /// Counts as read the keys that are known to change no answer.
    pub fn ignore(&self, is_harmless: impl Fn(&str) -> bool) {
        let harmless = self.values.keys().filter(|key| is_harmless(key));
        self.asked.borrow_mut().extend(harmless.cloned());
    }

    /// The keys that nothing has asked for.
    pub fn unread(&self) -> Vec<String> {
        let asked = self.asked.borrow();
        let stated = self.values.iter().filter(|(_, value)| !value.is_null());
        stated.map(|(key, _)| key).filter(|key| !asked.contains(*key)).cloned().collect()
    }

    fn value(&self, key: &str) -> Option<&Value> {
        let value = self.values.get(key)?;
        self.asked.borrow_mut().insert(key.to_owned());
        Some(value).filter(|value| !value.is_null())
    }
}
