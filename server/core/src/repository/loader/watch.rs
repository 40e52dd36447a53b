//! Watches the files of one load, from before they are read until the model is ready.

use std::{
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use despina_tensor::{Error, Result};

use super::Source;
use crate::files::{Gaps, Scope, Tree};

/// How long a load waits for a file's writer to finish.
const WRITER_PATIENCE: Duration = Duration::from_secs(2);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(in crate::repository) struct Watch {
    /// The parts of the model's folder that the load reads.
    own: Vec<Arc<Tree>>,
    /// What its versions depend on elsewhere.
    pub named: Vec<Arc<Tree>>,
    /// The model's own code has run, and may be what changed its folder.
    pub(super) has_run_code: bool,
    /// A file was still being written. It may be finished without any change to its stamp.
    pub has_met_writer: bool,
}

impl Watch {
    /// Waits until no file in this part of the model's folder is being written.
    pub(super) fn begin(
        &mut self,
        source: &Source,
        root: &Path,
        scope: Scope,
    ) -> Result<Arc<Tree>> {
        let began = Instant::now();
        loop {
            let tree = Arc::new(Tree::before_reading(root, scope, source.temporary.is_some()));
            match tree.check_finished(Gaps::Refuse) {
                Ok(()) => {
                    self.own.push(Arc::clone(&tree));
                    return Ok(tree);
                }
                Err(error) if began.elapsed() > WRITER_PATIENCE => {
                    self.has_met_writer = true;
                    return Err(error);
                }
                Err(_) => thread::sleep(LOOK_INTERVAL),
            }
        }
    }

    /// Takes what a backend has named, and gives those that lie outside `own`.
    pub(super) fn add_named(
        &mut self,
        mut named: Vec<Arc<Tree>>,
        own: [&Tree; 2],
    ) -> Result<Vec<Arc<Tree>>> {
        named.retain(|tree| !own.iter().any(|own| own.covers(tree)));
        self.named.extend(named.iter().cloned());
        let finished = named.iter().try_for_each(|tree| tree.check_finished(Gaps::Refuse));
        self.has_met_writer |= finished.is_err();
        finished.map(|()| named)
    }

    /// Fails if what the load read may be a mix of old and new files.
    pub fn verify(&mut self) -> Result<()> {
        let own = self.own.iter().filter(|_| !self.has_run_code);
        let named = self.named.iter().filter(|tree| !tree.is_environment());
        let has_changed =
            |tree: &&Arc<Tree>| tree.again().essential_hash() != tree.essential_hash();
        let outcome = match own.chain(named).find(has_changed) {
            Some(tree) => Err(Error::unavailable(format!(
                "{} changed while it was being loaded; load the model once its files are complete",
                tree.root().display()
            ))),
            None if self.has_run_code => {
                self.own.iter().try_for_each(|tree| tree.check_finished(Gaps::Allow))
            }
            None => Ok(()),
        };
        self.has_met_writer |= outcome.is_err();
        outcome
    }
}
