//! Keeps ensembles in line with their steps.
//!
//! An ensemble holds the very models that it runs. So its steps are loaded before it, it is rebuilt
//! when one of them is reloaded, and it is out of service while one of them is missing.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_tensor::{Error, ErrorKind, Result};

use super::{
    ControlMode, Repository,
    active_load::{self, ActiveLoad, LoadCause},
    loader::SavedEnsemble,
    model_lock::ModelLock,
    source::ModelSource,
};
use crate::{
    Name, ensemble,
    models::{LoadFailure, Versions},
};

/// How long a change to a step waits for a load of one of its ensembles. After that, it is left to
/// that load to take up the change.
const ENSEMBLE_LOAD_WAIT: Duration = Duration::from_secs(5);

/// What is needed to put an ensemble back in service after a change to its steps.
#[derive(Clone, Default)]
pub(super) struct KnownEnsemble {
    /// The ensemble's versions as they were last loaded.
    loaded: Vec<SavedEnsemble>,
    failed_load: Option<FailedEnsembleLoad>,
}

/// A load of an ensemble that failed. It is tried again once all its steps are served.
#[derive(Clone)]
struct FailedEnsembleLoad {
    source: ModelSource,
    steps: Vec<Name>,
}

impl KnownEnsemble {
    fn loaded_steps(&self) -> Vec<Name> {
        let steps = self.loaded.iter().flat_map(|version| ensemble::steps(&version.config));
        steps.map(|step| step.model_name.as_str().into()).collect()
    }

    /// Returns the steps of the versions that loaded, and of the load that failed.
    pub fn steps(&self) -> BTreeSet<Name> {
        let mut steps: BTreeSet<Name> = self.loaded_steps().into_iter().collect();
        if let Some(failed) = &self.failed_load {
            steps.extend(failed.steps.iter().cloned());
        }
        steps
    }
}

impl Repository {
    /// Records a load that succeeded, of any kind of model.
    pub(super) fn record_loaded(&self, name: &Name, versions: &Versions) {
        let loaded: Vec<_> = versions
            .values()
            .filter(|model| !ensemble::steps(model.config()).is_empty())
            .map(|model| SavedEnsemble::of(model))
            .collect();
        let ensemble = (!loaded.is_empty()).then_some(KnownEnsemble { loaded, failed_load: None });
        self.state.lock().set_ensemble(name, ensemble);
    }

    /// Records an ensemble's failed load, so that it is tried again when its steps arrive. Only in poll
    /// mode may such a retry replace a model that has loaded.
    pub(super) fn record_failed_ensemble(
        &self,
        name: &Name,
        source: ModelSource,
        steps: Vec<Name>,
    ) {
        let loaded = self.known_ensemble(name).loaded.clone();
        if self.mode == ControlMode::Poll || (loaded.is_empty() && !self.models.is_served(name)) {
            let failed_load = Some(FailedEnsembleLoad { source, steps });
            self.state.lock().set_ensemble(name, Some(KnownEnsemble { loaded, failed_load }));
        }
    }

    /// Loads each of an ensemble's steps that is new, or whose files have changed.
    pub(super) fn load_steps(&self, load: &ActiveLoad<'_>, steps: &[Name]) -> Result<()> {
        if !steps.is_empty() && load.ancestors().count() > ensemble::MAX_DEPTH {
            return Err(ensemble::too_deep());
        }
        self.protect_steps(load.rank, steps);
        loop {
            let mut has_each_loaded = true;
            for step in steps {
                load.check()?;
                self.load_step(load, step)?;
                has_each_loaded &= self.models.is_served(step);
            }
            // While a later step waited for memory, an older load may have evicted an earlier step.
            if !has_each_loaded || self.serves_all(steps) {
                return Ok(());
            }
        }
    }

    /// Loads one step if it needs that. Most of a step's failures are not returned, because the
    /// ensemble's own failure will name the step.
    fn load_step(&self, parent: &ActiveLoad<'_>, step: &Name) -> Result<()> {
        if !parent.can_find(step)? {
            return Ok(());
        }
        if parent.ancestors().any(|load| load.name == step) {
            let mut cycle: Vec<&str> = parent.ancestors().map(|load| load.name.as_str()).collect();
            cycle.reverse();
            cycle.push(step.as_str());
            return Err(ensemble::cycle_error(cycle));
        }
        let load = parent.begin_step(step);
        let result = if self.must_stay_as_loaded(step, load.cause) {
            self.restore_ensemble(load)
        } else {
            let source = load.locate();
            let has_changed = self.needs_load(&load, &source);
            let mut state = self.state.lock();
            if !state.last_loads.contains_key(step) {
                state.loaded_only_as_steps.insert(step.clone());
            }
            drop(state);
            // A client's call also retries a step that failed, though its files are the same.
            let is_for_client = matches!(load.cause, LoadCause::LoadCall | LoadCause::OnDemand);
            if has_changed || (is_for_client && !self.models.is_served(step)) {
                self.run_load(load, source)
            } else {
                Ok(())
            }
        };
        let Err(error) = result else { return Ok(()) };
        if active_load::is_replaced(&error) {
            self.wait_for_calls(step, || parent.check())?;
            self.load_step(parent, step)
        } else if parent.cause == LoadCause::OnDemand && error.kind() == ErrorKind::Unavailable {
            // The client must hear that trying again may help.
            Err(error.context(format_args!("step '{step}'")))
        } else if error == ensemble::too_deep() {
            // Otherwise each ensemble in between would add its own line, and bury the cause.
            Err(error)
        } else {
            Ok(())
        }
    }

    /// Returns whether a model has been loaded, and must not be read from the repository again for
    /// another model's sake.
    ///
    /// An inference request never replaces a model, and a config that a client sent lasts until the
    /// model's own next load.
    pub(super) fn must_stay_as_loaded(&self, name: &Name, cause: LoadCause) -> bool {
        let served = self.models.served(name);
        let ensemble = self.known_ensemble(name);
        let served_files = served.values().filter_map(|model| model.files.as_ref());
        let saved_files = ensemble.loaded.iter().filter_map(|version| version.files.as_ref());
        served_files
            .chain(saved_files)
            .any(|files| files.has_sent_config || cause == LoadCause::OnDemand)
    }

    /// If an ensemble is out of service, loads its steps and puts it back as it was last loaded. A
    /// model that is being served stays as it is.
    pub(super) fn restore_ensemble(&self, load: ActiveLoad<'_>) -> Result<()> {
        let name = load.name;
        if self.models.is_served(name) {
            return Ok(());
        }
        let steps_result = self.load_steps(&load, &self.known_ensemble(name).loaded_steps());
        self.end_load_and_update_ensembles(load);
        steps_result?;
        self.models.resolve_for_model(name, None)?;
        Ok(())
    }

    /// Ends a load, whatever came of it, and updates the ensembles that contain its model.
    pub(super) fn end_load_and_update_ensembles(&self, load: ActiveLoad<'_>) {
        let name = load.name;
        let parent = load.parent;
        drop(load);
        self.update_ensembles_after_change(name, parent);
    }

    /// After a model has been loaded or unloaded, rebuilds the ensembles that contain it, or takes them
    /// out of service until it is back. `parent` and its ancestors are skipped: those loads wait for
    /// this change, and will take it up themselves.
    pub(super) fn update_ensembles_after_change(
        &self,
        name: &Name,
        parent: Option<&ActiveLoad<'_>>,
    ) {
        // If the model is an ensemble itself, one of its steps may have changed during its load.
        if let Some(_lock) = self.lock_ensemble(name) {
            self.rebuild_if_stale(name, &self.known_ensemble(name));
        }
        let state = self.state.lock();
        let dependents = state.with_dependents(name);
        let mut affected: BTreeSet<Name> = state.ensembles_using(name).cloned().collect();
        drop(state);
        let is_waiting = |ensemble: &Name| {
            parent.is_some_and(|parent| parent.ancestors().any(|load| load.name == ensemble))
        };
        // The first entry is the model itself.
        for ensemble in dependents.iter().skip(1) {
            if is_waiting(ensemble) || !affected.contains(ensemble) {
                continue;
            }
            let has_changed = self.refresh_ensemble_after_step_changed(ensemble);
            if has_changed {
                affected.extend(self.state.lock().ensembles_using(ensemble).cloned());
            }
        }
    }

    /// Retries an ensemble's failed load, and rebuilds the ensemble on the steps that are served now.
    /// Returns whether either changed anything.
    pub(super) fn refresh_ensemble_after_step_changed(&self, name: &Name) -> bool {
        let Some(_lock) = self.lock_ensemble(name) else { return false };
        let has_loaded = self.retry_failed_load(name);
        let was_rebuilt = self.rebuild_if_stale(name, &self.known_ensemble(name));
        has_loaded || was_rebuilt
    }

    /// Takes an ensemble's lock. Returns `None` if the model is no ensemble, if the server is stopping,
    /// or if a load of the ensemble holds the lock for too long.
    fn lock_ensemble<'a>(&'a self, name: &'a Name) -> Option<ModelLock<'a>> {
        if self.models.is_closed() || self.state.lock().ensemble(name).is_none() {
            return None;
        }
        let began = Instant::now();
        let check = || {
            let is_loading = self.state.lock().is_loading(name);
            if is_loading && began.elapsed() > ENSEMBLE_LOAD_WAIT {
                return Err(Error::unavailable("it is loading"));
            }
            Ok(())
        };
        self.lock_model(name, check).ok()
    }

    /// Runs an ensemble's failed load again if all its steps are served. Returns whether it loaded.
    fn retry_failed_load(&self, name: &Name) -> bool {
        let ensemble = self.known_ensemble(name);
        let Some(FailedEnsembleLoad { source, steps }) = &ensemble.failed_load else {
            return false;
        };
        // If the files are no longer an ensemble's, their load could take any time.
        self.serves_all(steps)
            && !self.loader.summarise(source).steps.is_empty()
            && self.load_while_locked(name, source.clone()).is_ok()
    }

    /// Builds an ensemble again if its steps have changed, or have all come back. Returns whether that
    /// changed what is served.
    fn rebuild_if_stale(&self, name: &Name, ensemble: &KnownEnsemble) -> bool {
        let served = self.models.served(name);
        let is_stale = if served.is_empty() {
            !ensemble.loaded.is_empty() && self.serves_all(&ensemble.loaded_steps())
        } else {
            served.values().any(|model| ensemble::is_stale(model, &self.models))
        };
        if !is_stale {
            return false;
        }
        let rebuild = |saved: &SavedEnsemble| {
            let model = self.loader.rebuild_ensemble(saved, &self.models)?;
            Ok((saved.version, Arc::new(model)))
        };
        let rebuilt: Result<Versions> = ensemble.loaded.iter().map(rebuild).collect();
        match rebuilt {
            Ok(versions) => {
                self.models.end_load(name, Ok(versions));
                true
            }
            Err(error) => {
                tracing::warn!("ensemble '{name}' is not served until its steps are: {error}");
                self.models.unload(name);
                let versions = ensemble.loaded.iter().map(|saved| saved.version).collect();
                let failure =
                    LoadFailure { versions, reason: error.to_string(), at_start_up: false };
                self.models.end_load(name, Err(failure));
                !served.is_empty()
            }
        }
    }

    /// Returns what is known of an ensemble. The result is empty for any other kind of model.
    fn known_ensemble(&self, name: &Name) -> Arc<KnownEnsemble> {
        self.state.lock().ensemble(name).unwrap_or_default()
    }

    pub(super) fn serves_all(&self, names: &[Name]) -> bool {
        names.iter().all(|name| self.models.is_served(name))
    }

    /// Unloads each of `steps`, and of their own steps, that was loaded only for an ensemble and that
    /// no ensemble needs any more.
    pub(super) fn remove_unneeded_steps(&self, mut steps: BTreeSet<Name>) {
        while let Some(step) = steps.pop_first() {
            let state = self.state.lock();
            let is_unneeded = state.loaded_only_as_steps.contains(&step)
                && state.ensembles_using(&step).next().is_none();
            drop(state);
            if is_unneeded {
                steps.extend(self.remove_model(&step));
            }
        }
    }
}
