//! Whether a model's files have changed since its last load, and following them in poll mode.

use std::{sync::Arc, thread, time::Duration};

use despina_tensor::Result;

use super::{
    Cause, Repository,
    loader::{Source, Watch},
};
use crate::files::{Scope, Tree};

/// A poll loads changed files only if they then stay as they are for this long. A copy of several
/// files has none open between them, and a writer on another machine cannot be seen at all.
const SETTLE_TIME: Duration = Duration::from_millis(500);

/// Changes whenever a model's files do. It is empty for a model that cannot be located.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Fingerprint(Vec<u64>);

/// What the last load of a model saw, whether or not it succeeded.
#[derive(Clone)]
pub(super) struct Attempt {
    /// `None` if the files were still being written.
    fingerprint: Option<Fingerprint>,
    named: Vec<Arc<Tree>>,
}

impl Fingerprint {
    /// Without what the model reads outside its folder.
    pub fn of(source: &Result<Source>) -> Self {
        let folder = source.iter().map(|source| {
            Tree::new(&source.folder, Scope::Visible, source.temporary.is_some()).full_hash()
        });
        Self(folder.collect())
    }
}

impl Attempt {
    /// `fingerprint` is from before the load, so that a change during it is seen by the next poll.
    pub fn new(mut fingerprint: Fingerprint, watch: Watch) -> Self {
        fingerprint.0.extend(watch.named.iter().map(|tree| tree.essential_hash()));
        Self {
            fingerprint: Some(fingerprint).filter(|_| !watch.has_met_writer),
            named: watch.named,
        }
    }
}

impl Repository {
    /// Brings the served models in line with the files.
    pub fn poll(&self) {
        // A repository that cannot be read for a moment must not look like an empty one.
        let mut found = match self.roots.scan() {
            Ok(found) => found,
            Err(error) => return tracing::error!("{error}; the models stay as they are"),
        };
        let attempted = Vec::from_iter(self.ledger.lock().attempted.keys().cloned());
        for name in attempted.iter().filter(|name| !found.contains_key(*name)) {
            self.remove(name);
        }
        let look = |name: &str| self.change(name, &self.roots.locate(name, &found));
        let changed =
            Vec::from_iter(found.keys().filter_map(|name| Some((name.clone(), look(name)?))));
        if changed.is_empty() {
            return;
        }
        thread::sleep(SETTLE_TIME);
        let (settled, unsettled): (Vec<_>, Vec<_>) =
            changed.into_iter().partition(|(name, first)| look(name).as_ref() == Some(first));
        // Nor may an ensemble bring them in as its steps.
        for (name, _) in &unsettled {
            found.remove(name);
        }
        for (name, _) in &settled {
            let source = self.roots.locate(name, &found);
            // It may have been loaded meanwhile, as a step.
            if self.change(name, &source).is_some() {
                // The failure is in the log and the index, and is not retried until a file changes.
                let _ = self.bring_up(name, source, &found, Cause::Poll, &[]);
            }
        }
    }

    /// The fingerprint of a model's files, unless it is the one that its last load saw.
    pub(super) fn change(&self, name: &str, source: &Result<Source>) -> Option<Fingerprint> {
        let mut now = Fingerprint::of(source);
        let Some(last) = self.ledger.lock().attempted.get(name).cloned() else { return Some(now) };
        now.0.extend(last.named.iter().map(|tree| tree.again().essential_hash()));
        Some(now).filter(|now| last.fingerprint.as_ref() != Some(now))
    }
}
