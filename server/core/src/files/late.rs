//! Files that a model turns out to depend on only while it starts or runs, such as the modules that its
//! code imports.

use std::{path::Path, sync::Arc};

use parking_lot::Mutex;

use super::{TreeFingerprint, TreeOrigin, TreeScope};

/// A growing list of such files. All its clones share one list.
#[derive(Clone, Default)]
pub struct LateFiles(Arc<Mutex<Vec<Arc<TreeFingerprint>>>>);

impl LateFiles {
    /// Adds a file, with the same effect as [`ConfigDraft::track_environment`](crate::config::ConfigDraft::track_environment). Call this
    /// once for each file, before the file is read.
    pub fn add(&self, path: &Path) {
        let tree =
            Arc::new(TreeFingerprint::new(path, TreeScope::Environment, TreeOrigin::Original));
        self.0.lock().push(tree);
    }

    /// Returns the files so far, in the order in which they were added.
    pub(crate) fn trees(&self) -> Vec<Arc<TreeFingerprint>> {
        self.0.lock().clone()
    }
}
