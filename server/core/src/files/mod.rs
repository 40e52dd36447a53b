//! The files that a model is loaded from: whether they are complete, whether they have changed, and
//! what they hold.

mod extents;
mod late;
mod lease;
mod listing;
mod tree;
mod writers;

use std::sync::Arc;

use despina_proto::ModelConfig;

pub use self::{
    late::LateFiles,
    listing::{Entry, Kind, Listing, Stamp, is_incidental, is_log},
};
pub(crate) use self::{
    tree::{Scope, Tree, is_config, is_documentation},
    writers::Gaps,
};
use crate::config::Draft;

/// What one version of a model was loaded from.
#[derive(Clone)]
pub(crate) struct LoadedFiles {
    pub config: Arc<WrittenConfig>,
    /// The model's folder without its version folders and its documentation.
    pub common: Arc<Tree>,
    /// Only for a model that could read it.
    pub documentation: Option<Arc<Tree>>,
    pub version: Arc<Tree>,
    /// What the backend read elsewhere.
    pub named: Vec<Arc<Tree>>,
    /// One list for each load that started some of its instances.
    pub late: Vec<LateFiles>,
    /// A load call carried the config, and perhaps the files.
    pub is_sent: bool,
}

/// All that a config means before the model's files have completed it.
#[derive(PartialEq)]
pub(crate) struct WrittenConfig {
    pub config: ModelConfig,
    /// A `max_batch_size` of 0 is completed only if it was left out.
    pub states_batch_size: bool,
    pub is_count_open: bool,
}

impl WrittenConfig {
    pub fn of(draft: &Draft) -> Self {
        Self {
            config: draft.config.clone(),
            states_batch_size: draft.is_written("max_batch_size"),
            is_count_open: draft.is_count_open,
        }
    }
}

impl LoadedFiles {
    /// Whether loading from the files as they are `now`, with the same config, would give the same model.
    pub fn matches(&self, now: &Self) -> bool {
        let has_same_documentation = match (&self.documentation, &now.documentation) {
            (Some(before), Some(now)) => before.matches(now),
            (before, now) => before.is_none() && now.is_none(),
        };
        self.common.matches(&now.common)
            && has_same_documentation
            && self.version.matches(&now.version)
            && self.elsewhere().all(|tree| tree.matches(&tree.again()))
    }

    /// What it depends on outside the model's folder.
    pub fn elsewhere(&self) -> impl Iterator<Item = Arc<Tree>> {
        self.named.iter().cloned().chain(self.late.iter().flat_map(LateFiles::trees))
    }

    /// `None` if a file has changed since the load, and had not been hashed by then.
    pub fn digest(&self) -> Option<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        let own = [&self.common, &self.version].into_iter().chain(&self.documentation);
        for tree in own.chain(&self.named) {
            hasher.update(tree.digest()?.as_bytes());
        }
        Some(hasher.finalize())
    }
}
