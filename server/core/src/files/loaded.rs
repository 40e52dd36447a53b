//! The record of what one version of a model was loaded from. A reload compares it with the files as
//! they are then, and keeps the version if nothing has changed.

use std::sync::Arc;

use despina_proto::ModelConfig;

use super::{LateFiles, TreeFingerprint};

/// The config and the files of one version, as they were when it was loaded.
#[derive(Clone)]
pub(crate) struct LoadedFiles {
    pub config: Arc<WrittenConfig>,
    /// The model's folder, without its version folders and its documentation.
    pub common: Arc<TreeFingerprint>,
    /// The documentation in the model's folder, or `None` if the model could not have read it.
    pub documentation: Option<Arc<TreeFingerprint>>,
    /// The version's own folder.
    pub version: Arc<TreeFingerprint>,
    /// The files that the backend read outside those folders.
    pub external: Vec<Arc<TreeFingerprint>>,
    /// The files that were found only later. There is one list for each load that started some of the
    /// version's instances.
    pub late: Vec<LateFiles>,
    /// Whether a load call carried the config, and perhaps the files.
    pub has_sent_config: bool,
}

/// Everything that a config means before it is completed from the model's files.
#[derive(PartialEq)]
pub(crate) struct WrittenConfig {
    pub config: ModelConfig,
    /// Whether `max_batch_size` was written. A value of 0 is completed only if it was left out.
    pub has_max_batch_size: bool,
    /// Whether the config leaves the number of instances to the backend.
    pub may_choose_instance_count: bool,
    /// Whether KIND_GPU was written for an instance group.
    pub needs_gpu: bool,
}

impl LoadedFiles {
    /// Returns whether loading from the `current` files, with the same config, would give the same model.
    pub fn matches(&self, current: &Self) -> bool {
        let has_same_documentation = match (&self.documentation, &current.documentation) {
            (Some(old), Some(new)) => old.matches(new),
            (None, None) => true,
            _ => false,
        };
        self.common.matches(&current.common)
            && has_same_documentation
            && self.version.matches(&current.version)
            && self.outside_folder().all(|tree| tree.matches(&tree.rescan()))
    }

    /// Returns all the files outside the model's folder that the version depends on.
    pub fn outside_folder(&self) -> impl Iterator<Item = Arc<TreeFingerprint>> {
        self.external.iter().cloned().chain(self.late.iter().flat_map(LateFiles::trees))
    }

    /// Returns a hash of the files' contents, or `None` if a file has changed since the load and had not
    /// been hashed by then.
    pub fn digest(&self) -> Option<blake3::Hash> {
        let mut hasher = blake3::Hasher::new();
        let own = [&self.common, &self.version].into_iter().chain(&self.documentation);
        for tree in own.chain(&self.external) {
            hasher.update(tree.digest()?.as_bytes());
        }
        Some(hasher.finalize())
    }
}
