//! Files that a model turns out to depend on only while it starts or runs.

use std::{path::Path, sync::Arc};

use parking_lot::Mutex;

use super::{Scope, Tree};

/// Its clones share one list.
#[derive(Clone, Default)]
pub struct LateFiles(Arc<Mutex<Vec<Arc<Tree>>>>);

impl LateFiles {
    /// As [`Draft::runs_on`](crate::config::Draft::runs_on). Call it once for each file, before reading.
    pub fn add(&self, path: &Path) {
        let tree = Arc::new(Tree::new(path, Scope::Environment, false));
        self.0.lock().push(tree);
    }

    pub(crate) fn trees(&self) -> Vec<Arc<Tree>> {
        self.0.lock().clone()
    }
}
