//! The files that a model is loaded from: whether they are complete, whether they have changed, and
//! what they hold.

mod extents;
mod late;
mod lease;
mod listing;
mod tree;
mod writers;

use std::sync::Arc;

pub use self::{
    late::LateFiles,
    listing::{Entry, Kind, Listing, Stamp, is_incidental, is_log},
};
pub(crate) use self::{
    tree::{Scope, Tree},
    writers::Gaps,
};

/// What one version of a model was loaded from.
#[derive(Clone)]
pub(crate) struct LoadedFiles {
    /// The model's folder without its version folders.
    pub common: Arc<Tree>,
    pub version: Arc<Tree>,
    /// What the backend read elsewhere.
    pub named: Vec<Arc<Tree>>,
    pub late: LateFiles,
    /// A load call carried the config, and perhaps the files.
    pub is_sent: bool,
}

impl LoadedFiles {
    /// Whether loading from `common` and `version` would give the same model.
    pub fn matches(&self, common: &Tree, version: &Tree) -> bool {
        !self.is_sent
            && self.common.matches(common)
            && self.version.matches(version)
            && self.named.iter().chain(&self.late.trees()).all(|tree| tree.matches(&tree.again()))
    }

    /// `None` if a file has changed since the load, and had not been hashed by then.
    pub fn digest(&self) -> Option<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        for tree in [&self.common, &self.version].into_iter().chain(&self.named) {
            hasher.update(tree.digest()?.as_bytes());
        }
        Some(hasher.finalize())
    }
}
