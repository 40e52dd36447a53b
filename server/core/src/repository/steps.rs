//! Ensembles and their steps: loading the steps first, and following them as they change.

use std::sync::Arc;

use despina_tensor::{Error, Result};

use super::{
    Cause, ControlMode, Repository,
    loader::{Blueprint, Source},
    roots::Found,
};
use crate::{
    Model, Name, ensemble,
    models::{LoadFailure, Versions},
};

/// What is needed to put an ensemble back in service after a change to its steps.
#[derive(Clone, Default)]
pub(super) struct Ensemble {
    /// Its versions as they were last loaded.
    loaded: Vec<Blueprint>,
    /// A load that failed, with its steps. It is tried again once they are all served.
    pending: Option<(Source, Vec<Name>)>,
}

impl Ensemble {
    fn loaded_steps(&self) -> Vec<Name> {
        let steps = self.loaded.iter().flat_map(|version| ensemble::steps(&version.config));
        steps.map(|step| step.model_name.as_str().into()).collect()
    }

    pub fn steps(&self) -> Vec<Name> {
        let mut steps = self.loaded_steps();
        steps.extend(self.pending.iter().flat_map(|(_, steps)| steps.iter().cloned()));
        steps
    }
}

impl Repository {
    /// Notes a load that succeeded, of any kind of model.
    pub(super) fn note_loaded(&self, name: &Name, versions: &Versions) {
        let ensembles =
            versions.values().filter(|model| !ensemble::steps(model.config()).is_empty());
        let loaded = Vec::from_iter(ensembles.map(|model| Blueprint::of(model)));
        let mut ledger = self.ledger.lock();
        if loaded.is_empty() {
            ledger.ensembles.remove(name);
        } else {
            ledger.ensembles.insert(name.clone(), Ensemble { loaded, pending: None });
        }
    }

    /// Notes an ensemble's load that failed. Only a poll may later put it in place of one that succeeded.
    pub(super) fn note_refused(&self, name: &Name, source: Source, steps: Vec<Name>) {
        let is_served = self.models.versions(name).is_ok();
        let mut ledger = self.ledger.lock();
        let ensemble = ledger.ensembles.entry(name.clone()).or_default();
        if self.mode == ControlMode::Poll || (ensemble.loaded.is_empty() && !is_served) {
            ensemble.pending = Some((source, steps));
        }
    }

    /// Loads the steps that are new, or whose files have changed. `trail` ends with their ensemble.
    pub(super) fn load_steps(
        &self,
        steps: &[Name],
        found: &Found,
        cause: Cause,
        trail: &[&str],
    ) -> Result<()> {
        for step in steps.iter().filter(|step| found.contains_key(*step)) {
            if trail.contains(&step.as_str()) {
                return Err(ensemble::contains_itself(
                    trail.iter().copied().chain([step.as_str()]),
                ));
            }
            // After a failure below, the ensemble's own will name the step.
            if self.stays_as_loaded(step, cause) {
                let _ = self.resume(step, found, cause, trail);
                continue;
            }
            let source = self.roots.locate(step, found);
            let has_changed = self.change(step, &source).is_some();
            let mut ledger = self.ledger.lock();
            if !ledger.attempted.contains_key(step) {
                ledger.implied.insert(step.clone());
            }
            drop(ledger);
            let is_asked_for = matches!(cause, Cause::Request | Cause::Demand);
            if has_changed || (is_asked_for && self.models.versions(step).is_err()) {
                let _ = self.bring_up(step, source, found, cause, trail);
            }
        }
        Ok(())
    }

    /// Whether a model is loaded, and must not be read again from the repository for another's sake.
    /// An inference request replaces no model, and what was sent lasts until the model's own next load.
    pub(super) fn stays_as_loaded(&self, name: &Name, cause: Cause) -> bool {
        let served = self.models.versions(name).unwrap_or_default();
        let out_of_service = self.ensemble(name).loaded;
        let served = served.iter().filter_map(|model| model.files.as_ref());
        let mut files = served.chain(out_of_service.iter().filter_map(|it| it.files.as_ref()));
        files.any(|files| files.is_sent || cause == Cause::Demand)
    }

    /// If an ensemble is out of service, loads its steps and puts it back as it was loaded.
    pub(super) fn resume(
        &self,
        name: &Name,
        found: &Found,
        cause: Cause,
        trail: &[&str],
    ) -> Result<()> {
        if self.models.versions(name).is_ok() {
            return Ok(());
        }
        let steps = self.ensemble(name).loaded_steps();
        self.load_steps(&steps, found, cause, &[trail, &[name.as_str()]].concat())?;
        self.refresh(name, trail);
        self.models.versions(name).map(drop)
    }

    /// After a change to a model, renews the ensembles that have it as a step, or takes them out of
    /// service until it is back.
    pub(super) fn follow(&self, step: &str, trail: &[&str]) {
        let ledger = self.ledger.lock();
        let all =
            Vec::from_iter(ledger.ensembles.iter().map(|(name, it)| (name.clone(), it.steps())));
        drop(ledger);
        let is_stale = |model: &Arc<Model>| ensemble::is_stale(model, &self.models);
        for (name, steps) in all.iter().filter(|(name, _)| !trail.contains(&name.as_str())) {
            if steps.iter().any(|name| name == step)
                || self.models.versions(name).is_ok_and(|served| served.iter().any(is_stale))
            {
                self.refresh(name, trail);
            }
        }
    }

    fn refresh(&self, name: &Name, trail: &[&str]) {
        let turn = self.take_turn(name);
        let ensemble = self.ensemble(name);
        let retry = |(source, steps): &(Source, Vec<Name>)| {
            self.serves_all(steps) && self.attempt(name, Ok(source.clone()), false).is_ok()
        };
        let has_changed = !self.models.is_closed()
            && (ensemble.pending.as_ref().is_some_and(retry) || self.renew(name, &ensemble));
        drop(turn);
        if has_changed {
            self.follow(name, trail);
        }
    }

    /// Builds an ensemble anew on the steps that are served now. Gives whether that changed anything.
    fn renew(&self, name: &Name, ensemble: &Ensemble) -> bool {
        let served = self.models.versions(name).unwrap_or_default();
        let is_due = if served.is_empty() {
            !ensemble.loaded.is_empty() && self.serves_all(&ensemble.loaded_steps())
        } else {
            served.iter().any(|model| ensemble::is_stale(model, &self.models))
        };
        if !is_due {
            return false;
        }
        let renew = |old: &Blueprint| {
            Ok::<_, Error>((old.version, Arc::new(self.loader.renew(old, &self.models)?)))
        };
        let outcome = ensemble.loaded.iter().map(renew).collect::<Result<Versions>>();
        let has_changed = outcome.is_ok() || !served.is_empty();
        let outcome = outcome.map_err(|error| {
            tracing::warn!("ensemble '{name}' is not served until its steps are: {error}");
            self.models.unload(name, false);
            let versions = ensemble.loaded.iter().map(|old| old.version).collect();
            LoadFailure { versions, reason: error.to_string(), at_start_up: false }
        });
        self.models.end_load(name, outcome);
        has_changed
    }

    /// Empty for any other kind of model.
    fn ensemble(&self, name: &Name) -> Ensemble {
        self.ledger.lock().ensembles.get(name).cloned().unwrap_or_default()
    }

    fn serves_all(&self, names: &[Name]) -> bool {
        names.iter().all(|name| self.models.versions(name).is_ok())
    }

    /// Unloads those that were loaded only for an ensemble, and that no other needs.
    pub(super) fn remove_implied(&self, steps: Vec<Name>) {
        for step in steps {
            let ledger = self.ledger.lock();
            let is_needed = ledger.ensembles.values().any(|other| other.steps().contains(&step));
            if ledger.implied.contains(&step) && !is_needed {
                drop(ledger);
                self.remove_implied(self.remove(&step));
            }
        }
    }
}
