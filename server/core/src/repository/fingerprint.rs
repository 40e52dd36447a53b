//! Tells whether a model's files have changed since its last load.

use std::sync::Arc;

use despina_tensor::Result;

use super::{Repository, loader::FileTracker, source::ModelSource};
use crate::files::{TreeFingerprint, TreeScope};

/// Hashes that change whenever a model's files do: one for its folder, and then one for each of its
/// dependencies outside that folder. A model that cannot be located has no hash for its folder.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct ModelFingerprint(Vec<u64>);

/// What the last load of a model saw of its files, whether or not that load succeeded.
#[derive(Clone)]
pub(super) struct LastLoad {
    /// The fingerprint, or `None` if the files were still being written or the load was given up.
    fingerprint: Option<ModelFingerprint>,
    /// The files that the model depends on outside its folder.
    external: Vec<Arc<TreeFingerprint>>,
    /// The number of loads in a row that have been given up because the files changed.
    interrupted_loads: usize,
}

impl ModelFingerprint {
    /// Returns the fingerprint of the model's own folder, without its dependencies elsewhere.
    pub fn of_folder(source: &Result<ModelSource>) -> Self {
        let Ok(source) = source else { return Self(Vec::new()) };
        let tree = TreeFingerprint::new(&source.folder, TreeScope::Visible, source.origin());
        Self(vec![tree.full_hash()])
    }
}

impl LastLoad {
    /// `fingerprint` was taken before the load, so that the next poll sees a change made during it.
    pub fn new(mut fingerprint: ModelFingerprint, tracker: FileTracker) -> Self {
        fingerprint.0.extend(tracker.external.iter().map(|tree| tree.essential_hash()));
        Self {
            fingerprint: (!tracker.has_met_writer).then_some(fingerprint),
            external: tracker.external,
            interrupted_loads: 0,
        }
    }

    /// Returns the record of a load that says nothing about the files. The next poll tries it again.
    pub fn unfinished(interrupted_loads: usize) -> Self {
        Self { fingerprint: None, external: Vec::new(), interrupted_loads }
    }

    pub fn interrupted_loads(&self) -> usize {
        self.interrupted_loads
    }
}

impl Repository {
    /// Returns the fingerprint of a model's files, unless it is the one that its last load saw.
    pub(super) fn changed_fingerprint(
        &self,
        name: &str,
        source: &Result<ModelSource>,
    ) -> Option<ModelFingerprint> {
        let mut current = ModelFingerprint::of_folder(source);
        let last_load = self.state.lock().last_loads.get(name).cloned();
        let Some(last_load) = last_load else { return Some(current) };
        current.0.extend(last_load.external.iter().map(|tree| tree.rescan().essential_hash()));
        (last_load.fingerprint.as_ref() != Some(&current)).then_some(current)
    }
}
