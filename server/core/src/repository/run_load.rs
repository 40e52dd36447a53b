//! Takes a load from the model's source to its place in the table of models, or to the reason that
//! the model has none.
//!
//! The functions here nest, in the order in which they are written. Two of them begin again when the
//! files change. The outer loop does so for a change that the [monitor](super::change_monitor) sees
//! while the backend is still at work, and the inner loop for one that is found after it has returned.

use std::{sync::Arc, thread};

use despina_tensor::{Quoted, Result};

use super::{
    Repository,
    active_load::{ActiveLoad, Interruption, LoadCause},
    change_monitor::MonitoredFiles,
    fingerprint::{LastLoad, ModelFingerprint},
    loader::{ConfigSummary, FileTracker, LoadError, LoadedVersions},
    memory_budget::MemoryReservation,
    poll::SETTLE_TIME,
    source::ModelSource,
};
use crate::{Name, backend::Cancellation, models::LoadFailure};

/// The most times that a load begins again because its files changed under it.
const MAX_RESTARTS: usize = 2;

/// The result of reading a model's files, before anything that is served has changed.
struct UnpublishedLoad {
    result: Result<LoadedVersions, LoadError>,
    last_load: LastLoad,
    /// The memory stays reserved until the new versions are in the table, where they are counted.
    _reservation: Option<MemoryReservation>,
}

/// Whether a failed load makes the whole server report that it is not ready.
#[derive(Clone, Copy, PartialEq)]
enum OnFailure {
    ServerNotReady,
    ServerUnaffected,
}

impl Repository {
    /// Loads a model after its steps, and then updates the ensembles that contain it, other than those
    /// that wait for this load.
    pub(super) fn run_load(&self, load: ActiveLoad<'_>, source: Result<ModelSource>) -> Result<()> {
        if load.cause == LoadCause::OnDemand && self.must_stay_as_loaded(load.name, load.cause) {
            return self.restore_ensemble(load);
        }
        let result = self.load_until_unchanged(&load, source);
        self.end_load_and_update_ensembles(load);
        result
    }

    fn load_until_unchanged(
        &self,
        load: &ActiveLoad<'_>,
        mut source: Result<ModelSource>,
    ) -> Result<()> {
        // The next poll begins again by itself, once the files have settled.
        let mut restarts_left = if load.cause == LoadCause::Poll { 0 } else { MAX_RESTARTS };
        let mut interrupted_loads = self.state.lock().interrupted_loads(load.name);
        loop {
            let monitored = if interrupted_loads >= MAX_RESTARTS {
                MonitoredFiles::MainOnly
            } else {
                MonitoredFiles::Usual
            };
            load.set_monitor(match &source {
                Ok(source) => self.change_monitor(load.name, source, monitored),
                Err(_) => None,
            });
            let may_restart = restarts_left > 0;
            if let Some(result) = self.load_once(load, &source, may_restart) {
                return result;
            }
            tracing::info!(
                "model '{}' changed while it was loading, which begins again",
                load.name
            );
            restarts_left -= 1;
            interrupted_loads += 1;
            load.set_monitor(None);
            thread::sleep(SETTLE_TIME);
            source = source.and_then(|old| {
                let located = load.locate()?;
                Ok(ModelSource {
                    config: old.config,
                    has_sent_config: old.has_sent_config,
                    ..located
                })
            });
        }
    }

    /// Loads the model's steps, locks the model, reads it and publishes the result. Returns `None` if
    /// the files changed and the load is to begin again.
    fn load_once(
        &self,
        load: &ActiveLoad<'_>,
        source: &Result<ModelSource>,
        may_restart: bool,
    ) -> Option<Result<()>> {
        let name = load.name;
        let fingerprint = ModelFingerprint::of_folder(source);
        let ConfigSummary { steps, is_optional } =
            source.as_ref().map(|source| self.loader.summarise(source)).unwrap_or_default();
        let must_restart =
            || may_restart && load.interruption() == Some(Interruption::FilesChanged);

        // The steps come before the lock, so that no thread waits for one model's lock while it holds
        // another's.
        let steps_result = self.load_steps(load, &steps);
        let wait_for_lock = || self.lock_model(name, || load.check());
        let lock = if steps.is_empty() {
            self.memory_budget.while_blocked(load.rank, name, wait_for_lock)
        } else {
            // An ensemble must keep its steps by now, and whoever holds its lock waits for no memory.
            wait_for_lock()
        };
        if must_restart() {
            return None;
        }
        let lock = match lock {
            Ok(lock) => lock,
            Err(error) => return Some(Err(error)),
        };
        if self.was_loaded_meanwhile(load, source) {
            return Some(Ok(()));
        }

        let had_all_steps = self.serves_all(&steps);
        let unpublished = self.read_supervised(load, steps_result.and(source.clone()), fingerprint);
        if must_restart() {
            return None;
        }
        let on_failure = if load.cause == LoadCause::StartUp && !is_optional {
            OnFailure::ServerNotReady
        } else {
            OnFailure::ServerUnaffected
        };
        let result = self.publish(name, unpublished, on_failure);
        if let Ok(source) = source
            && result.is_err()
            && !steps.is_empty()
        {
            self.record_failed_ensemble(name, source.clone(), steps);
            drop(lock);
            // A step that has loaded meanwhile did not know of this ensemble yet.
            if !had_all_steps && load.interruption().is_none() {
                self.refresh_ensemble_after_step_changed(name);
            }
        }
        Some(result)
    }

    /// Returns whether another thread did this load's work while it waited for the model's lock.
    fn was_loaded_meanwhile(&self, load: &ActiveLoad<'_>, source: &Result<ModelSource>) -> bool {
        match load.cause {
            LoadCause::StartUp => self.state.lock().last_loads.contains_key(load.name),
            LoadCause::OnDemand => self.models.is_served(load.name),
            LoadCause::Poll => self.changed_fingerprint(load.name, source).is_none(),
            LoadCause::LoadCall => false,
        }
    }

    /// Loads an ensemble whose lock the caller holds, and whose steps are served.
    pub(super) fn load_while_locked(&self, name: &Name, source: ModelSource) -> Result<()> {
        let load = ActiveLoad::new(self, name, LoadCause::LoadCall, None, Arc::default());
        let source = Ok(source);
        let fingerprint = ModelFingerprint::of_folder(&source);
        let unpublished = self.read_supervised(&load, source, fingerprint);
        self.publish(name, unpublished, OnFailure::ServerUnaffected)
    }

    /// Runs [`Self::read_until_consistent`] on a thread that is left behind if the load is given up.
    fn read_supervised(
        &self,
        load: &ActiveLoad<'_>,
        source: Result<ModelSource>,
        fingerprint: ModelFingerprint,
    ) -> UnpublishedLoad {
        self.models.begin_load(load.name);
        let read = source.and_then(|source| {
            let repository = self.shared();
            let name = load.name.clone();
            let rank = load.rank;
            let fingerprint = fingerprint.clone();
            self.loader.run(load, move |cancellation| {
                repository.read_until_consistent(&name, rank, source, fingerprint, cancellation)
            })
        });
        read.unwrap_or_else(|error| {
            let last_load = match load.interruption() {
                // The same files would fail again, so polls leave the model alone until they change.
                None | Some(Interruption::TimedOut) => {
                    LastLoad::new(fingerprint, FileTracker::default())
                }
                Some(Interruption::Unwanted) => LastLoad::unfinished(0),
                Some(Interruption::FilesChanged) => {
                    LastLoad::unfinished(self.state.lock().interrupted_loads(load.name) + 1)
                }
            };
            UnpublishedLoad { result: Err(error.into()), last_load, _reservation: None }
        })
    }

    /// Loads a model's versions from files that did not change meanwhile. This changes nothing that is
    /// served, because the load may have been given up by the time it returns.
    fn read_until_consistent(
        self: Arc<Self>,
        name: &Name,
        rank: u64,
        source: ModelSource,
        mut fingerprint: ModelFingerprint,
        cancellation: &Cancellation,
    ) -> UnpublishedLoad {
        let mut restarts = 0;
        let reservation = MemoryReservation::new(Arc::clone(&self), name, rank, cancellation);
        loop {
            let mut tracker = FileTracker::default();
            let mut result = self
                .loader
                .load(name, &source, &self.models, &mut tracker, &reservation, cancellation)
                .and_then(|loaded| reservation.check_actual_size(loaded));
            let mut must_restart = reservation.is_preempted();
            if !must_restart
                && !tracker.has_met_writer
                && let Err(error) = tracker.verify_unchanged()
            {
                restarts += 1;
                must_restart = restarts <= MAX_RESTARTS;
                let versions =
                    result.map_or_else(|failure| failure.versions, |loaded| loaded.numbers());
                result = Err(LoadError { versions, error });
            }
            if !must_restart || cancellation.is_cancelled() {
                let last_load = LastLoad::new(fingerprint, tracker);
                return UnpublishedLoad { result, last_load, _reservation: Some(reservation) };
            }
            reservation.release();
            fingerprint = ModelFingerprint::of_folder(&Ok(source.clone()));
        }
    }

    /// Puts the new versions into service, or records why there are none.
    fn publish(&self, name: &Name, load: UnpublishedLoad, on_failure: OnFailure) -> Result<()> {
        self.state.lock().last_loads.insert(name.clone(), load.last_load);
        match load.result {
            Ok(loaded) => {
                let versions = loaded.commit();
                self.record_loaded(name, &versions);
                self.models.end_load(name, Ok(versions));
                Ok(())
            }
            Err(LoadError { versions, error }) => {
                tracing::error!("cannot load model {}: {error}", Quoted(name));
                let at_start_up = on_failure == OnFailure::ServerNotReady;
                let failure = LoadFailure { versions, reason: error.to_string(), at_start_up };
                self.models.end_load(name, Err(failure));
                Err(error)
            }
        }
    }
}
