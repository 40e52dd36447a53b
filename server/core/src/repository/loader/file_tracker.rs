//! Tracks the files of one load, from before they are read until the model is ready. This keeps a model
//! from being served from a file that was incomplete, or from a mix of old and new files.

use std::{
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};

use crate::{
    files::{TreeFingerprint, TreeScope, UnwrittenParts},
    repository::source::ModelSource,
};

/// How long a load waits for a file's writer to finish.
const WRITER_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);

/// The fingerprints of everything that one load has read.
#[derive(Default)]
pub(in crate::repository) struct FileTracker {
    /// The parts of the model's own folder that the load reads.
    own: Vec<Arc<TreeFingerprint>>,
    /// The files that the model's versions depend on elsewhere.
    pub external: Vec<Arc<TreeFingerprint>>,
    /// Whether the model's own code has run, and so may be what changed its folder.
    pub(super) has_run_code: bool,
    /// Whether a file was still being written. Such a file may be finished without any change to its
    /// stamp, so its fingerprint cannot be trusted.
    pub has_met_writer: bool,
}

impl FileTracker {
    /// Waits until no file in one part of the model's folder is being written, and returns that part's
    /// fingerprint. It is called before the part is read.
    pub(super) fn track(
        &mut self,
        source: &ModelSource,
        root: &Path,
        scope: TreeScope,
    ) -> Result<Arc<TreeFingerprint>> {
        let began = Instant::now();
        loop {
            let tree = Arc::new(TreeFingerprint::before_reading(root, scope, source.origin()));
            match tree.check_finished(UnwrittenParts::Refuse) {
                Ok(()) => {
                    self.own.push(Arc::clone(&tree));
                    return Ok(tree);
                }
                Err(error) if began.elapsed() > WRITER_TIMEOUT => {
                    self.has_met_writer = true;
                    return Err(error);
                }
                Err(_) => thread::sleep(RETRY_INTERVAL),
            }
        }
    }

    /// Takes the files that a backend has said it reads, and tracks and returns those that lie outside
    /// `already_tracked`. Fails if one of them is still being written.
    pub(super) fn track_external(
        &mut self,
        mut trees: Vec<Arc<TreeFingerprint>>,
        already_tracked: [&TreeFingerprint; 2],
    ) -> Result<Vec<Arc<TreeFingerprint>>> {
        trees.retain(|tree| !already_tracked.iter().any(|tracked| tracked.covers(tree)));
        self.external.extend(trees.iter().cloned());
        for tree in &trees {
            if let Err(error) = tree.check_finished(UnwrittenParts::Refuse) {
                self.has_met_writer = true;
                return Err(error);
            }
        }
        Ok(trees)
    }

    /// Fails if what the load read may be a mix of old and new files.
    pub fn verify_unchanged(&mut self) -> Result<()> {
        let result = self.find_change();
        self.has_met_writer |= result.is_err();
        result
    }

    fn find_change(&self) -> Result<()> {
        let own: &[_] = if self.has_run_code { &[] } else { &self.own };
        let external = self.external.iter().filter(|tree| !tree.is_environment());
        for tree in own.iter().chain(external) {
            if tree.rescan().essential_hash() != tree.essential_hash() {
                return Err(Error::unavailable(format!(
                    "{} changed while it was being loaded; load the model once its files are complete",
                    tree.root().display()
                )));
            }
        }
        // A model with code may change its own folder, but no other process may be writing there.
        if self.has_run_code {
            for tree in &self.own {
                tree.check_finished(UnwrittenParts::Allow)?;
            }
        }
        Ok(())
    }
}
