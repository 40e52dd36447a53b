//! A lock for each model's name. Changes to one model happen one at a time, while other models change
//! freely. Inference requests never take these locks.

use despina_tensor::{Error, Result};

use super::{Repository, active_load::CHECK_INTERVAL};
use crate::Name;

/// The right to load or unload one model. Dropping it releases the lock.
pub(super) struct ModelLock<'a> {
    repository: &'a Repository,
    name: &'a Name,
}

impl Repository {
    /// Waits for a model's lock, and stops waiting if `check` fails.
    pub(super) fn lock_model<'a>(
        &'a self,
        name: &'a Name,
        check: impl Fn() -> Result<()>,
    ) -> Result<ModelLock<'a>> {
        loop {
            let mut state = self.state.lock();
            if state.locked_models.insert(name.clone()) {
                return Ok(ModelLock { repository: self, name });
            }
            self.state_changed.wait_for(&mut state, CHECK_INTERVAL);
            drop(state);
            check()?;
        }
    }

    pub(super) fn try_lock_model<'a>(&'a self, name: &'a Name) -> Option<ModelLock<'a>> {
        let was_free = self.state.lock().locked_models.insert(name.clone());
        was_free.then(|| ModelLock { repository: self, name })
    }

    /// Takes a model's lock once each of its loads has ended, or has been given up for this `reason`.
    pub(super) fn lock_model_ending_loads<'a>(
        &'a self,
        name: &'a Name,
        reason: &Error,
    ) -> ModelLock<'a> {
        let mut state = self.state.lock();
        while state.is_loading(name) || !state.locked_models.insert(name.clone()) {
            state.supersede_loads(name, reason);
            self.state_changed.wait_for(&mut state, CHECK_INTERVAL);
        }
        ModelLock { repository: self, name }
    }
}

impl Drop for ModelLock<'_> {
    fn drop(&mut self) {
        self.repository.state.lock().locked_models.remove(self.name);
        self.repository.state_changed.notify_all();
    }
}
