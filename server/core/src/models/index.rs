//! The repository index, which tells clients the state of each version of each model.

use std::collections::BTreeMap;

use despina_tensor::Error;

use super::{LoadFailure, Models, entry::ModelEntry};
use crate::Name;

/// A line of the repository index.
pub struct IndexEntry {
    pub name: Name,
    /// The version, or `None` if the model's versions are not known.
    pub version: Option<u64>,
    /// The state, or `None` for a model that was never asked for.
    pub state: Option<ModelState>,
    /// Why the version is unavailable. It is empty in the other states.
    pub reason: String,
}

/// The state of one version of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ModelState {
    Ready,
    Loading,
    Unloading,
    Unavailable,
}

impl ModelState {
    /// Returns the state's name in the protocol.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ready => "READY",
            Self::Loading => "LOADING",
            Self::Unloading => "UNLOADING",
            Self::Unavailable => "UNAVAILABLE",
        }
    }
}

impl Models {
    /// Returns the lines of the index for every model that has been asked for.
    pub(crate) fn index(&self) -> Vec<IndexEntry> {
        let table = self.table.read();
        let mut index = Vec::new();
        for (name, entry) in &table.entries {
            for (version, (state, reason)) in version_states(entry) {
                index.push(IndexEntry { name: name.clone(), version, state: Some(state), reason });
            }
        }
        index
    }
}

/// Returns the state of each version of a model, with its reason. Each rule here overrides the ones
/// before it.
fn version_states(entry: &ModelEntry) -> BTreeMap<Option<u64>, (ModelState, String)> {
    let mut states = BTreeMap::new();
    let why_retired = entry.why_absent.as_ref().map_or("unloaded", Error::message);
    for retired in &entry.retired {
        states.insert(Some(retired.version), (ModelState::Unavailable, why_retired.to_owned()));
    }
    for retired in entry.retired.iter().filter(|retired| retired.is_in_memory()) {
        states.insert(Some(retired.version), (ModelState::Unloading, String::new()));
    }
    if let Some(LoadFailure { versions, reason, .. }) = &entry.failure {
        for &version in versions {
            states.insert(Some(version), (ModelState::Unavailable, reason.clone()));
        }
        if versions.is_empty() && entry.served.is_empty() {
            states = BTreeMap::from([(None, (ModelState::Unavailable, reason.clone()))]);
        }
    }
    if entry.is_loading && entry.served.is_empty() {
        states = BTreeMap::from([(None, (ModelState::Loading, String::new()))]);
    }
    for (&version, model) in &entry.served {
        let state = match model.health().problem() {
            Some(problem) => (ModelState::Unavailable, problem),
            None => (ModelState::Ready, String::new()),
        };
        states.insert(Some(version), state);
    }
    states
}
