//! What the table of models holds under one name.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use despina_tensor::Error;

use crate::{Model, footprint::Footprint};

/// The loaded versions of one model, by number.
pub(crate) type Versions = BTreeMap<u64, Arc<Model>>;

/// One model's served versions, and what the index and error messages say about its others.
#[derive(Default)]
pub(super) struct ModelEntry {
    pub served: Versions,
    /// The versions that have been taken out of service. The list keeps the last one of each number,
    /// and any that is still finishing its requests.
    pub retired: Vec<RetiredVersion>,
    pub is_loading: bool,
    /// The failure of the last load, if that failed.
    pub failure: Option<LoadFailure>,
    /// On a gateway, the error that callers get while no worker has the model.
    pub why_absent: Option<Error>,
}

/// A version that has been unloaded or replaced.
pub(super) struct RetiredVersion {
    pub version: u64,
    /// Whoever still holds the model can submit to it.
    pub model: Weak<Model>,
    /// The footprint outlives the model for as long as its scheduler has work or memory.
    pub footprint: Weak<Footprint>,
}

/// Why a model's last load failed.
pub(crate) struct LoadFailure {
    /// The versions that were to load. The list is empty if the load failed before they were known.
    pub versions: Vec<u64>,
    pub reason: String,
    /// Whether the model was to be served from the start, and so keeps the server from being ready.
    pub at_start_up: bool,
}

impl ModelEntry {
    /// Returns whether the model is served, and no caller is using any of its versions.
    pub fn is_idle(&self) -> bool {
        !self.served.is_empty() && self.served.values().all(Model::is_idle)
    }

    /// Returns a number that is higher for a model that was used more recently.
    pub fn last_used(&self) -> Option<u64> {
        self.served.values().map(|model| model.lease.0.last_used()).max()
    }

    /// Serves `versions`, and retires the old ones that these do not continue. Returns all the old
    /// versions, which the caller drops outside the table's lock.
    pub fn replace_served(&mut self, versions: Versions) -> Versions {
        versions.values().for_each(|model| model.lease.0.publish());
        let old_versions = std::mem::replace(&mut self.served, versions);
        // A sequence's steps that name no version have been going to a higher version, so the one that
        // is now the highest has missed them.
        if let Some((version, highest)) = self.served.last_key_value()
            && old_versions.keys().next_back().is_some_and(|old_highest| old_highest > version)
            && let Some(instances) = &highest.instances
        {
            instances.end_unversioned_sequences();
        }
        let (continued, leaving): (Versions, Versions) =
            old_versions.into_iter().partition(|(version, old)| {
                self.served.get(version).is_some_and(|new| old.is_continued_by(new))
            });
        self.retired
            .retain(|retired| retired.is_in_memory() || !leaving.contains_key(&retired.version));
        for (&version, model) in &leaving {
            model.lease.0.retire();
            model.scheduler.stop_delaying();
            let footprint = Arc::downgrade(&model.lease.0);
            self.retired.push(RetiredVersion { version, model: Arc::downgrade(model), footprint });
        }
        leaving.into_iter().chain(continued).collect()
    }
}

impl RetiredVersion {
    pub fn is_in_memory(&self) -> bool {
        self.footprint.strong_count() > 0
    }
}
