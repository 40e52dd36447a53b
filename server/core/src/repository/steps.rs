//! Ensembles and their steps: loading the steps first, and following them as they change.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use despina_tensor::{Error, ErrorKind, Result};

use super::{
    ControlMode, Repository,
    load::{self, Cause, Load},
    loader::{Blueprint, Source},
};
use crate::{
    Name, ensemble,
    models::{LoadFailure, Versions},
};

/// How long a change to a step waits for a load of one of its ensembles. After that, it is left to
/// that load to take up the change.
const ENSEMBLE_PATIENCE: Duration = Duration::from_secs(5);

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

    pub fn steps(&self) -> BTreeSet<Name> {
        let pending = self.pending.iter().flat_map(|(_, steps)| steps.iter().cloned());
        self.loaded_steps().into_iter().chain(pending).collect()
    }
}

impl Repository {
    /// Notes a load that succeeded, of any kind of model.
    pub(super) fn note_loaded(&self, name: &Name, versions: &Versions) {
        let ensembles =
            versions.values().filter(|model| !ensemble::steps(model.config()).is_empty());
        let loaded = Vec::from_iter(ensembles.map(|model| Blueprint::of(model)));
        let ensemble = (!loaded.is_empty()).then_some(Ensemble { loaded, pending: None });
        self.ledger.lock().set_ensemble(name, ensemble);
    }

    /// Notes an ensemble's load that failed. Only a poll may later put it in place of one that succeeded.
    pub(super) fn note_refused(&self, name: &Name, source: Source, steps: Vec<Name>) {
        let loaded = self.ensemble(name).loaded.clone();
        if self.mode == ControlMode::Poll || (loaded.is_empty() && !self.models.is_served(name)) {
            let ensemble = Ensemble { loaded, pending: Some((source, steps)) };
            self.ledger.lock().set_ensemble(name, Some(ensemble));
        }
    }

    /// Loads the steps that are new, or whose files have changed.
    pub(super) fn load_steps(&self, load: &Load<'_>, steps: &[Name]) -> Result<()> {
        if !steps.is_empty() && load.chain().count() > ensemble::MAX_DEPTH {
            return Err(ensemble::too_deep());
        }
        self.want(load.rank, steps);
        loop {
            let mut are_all_up = true;
            for step in steps {
                load.check()?;
                self.load_step(load, step)?;
                are_all_up &= self.models.is_served(step);
            }
            // While a later step waited for room, an older load may have taken an earlier step's.
            if !are_all_up || self.serves_all(steps) {
                return Ok(());
            }
        }
    }

    /// It mostly succeeds though the step does not, since the ensemble's own failure will name the step.
    fn load_step(&self, ensemble: &Load<'_>, step: &Name) -> Result<()> {
        if !ensemble.can_find(step)? {
            return Ok(());
        }
        if ensemble.chain().any(|load| load.name == step) {
            let mut trail = Vec::from_iter(ensemble.chain().map(|load| load.name.as_str()));
            trail.reverse();
            return Err(ensemble::contains_itself(trail.into_iter().chain([step.as_str()])));
        }
        let load = ensemble.step(step);
        let outcome = if self.stays_as_loaded(step, load.cause) {
            self.resume(load)
        } else {
            let source = load.locate();
            let has_changed = self.is_due(&load, &source);
            let mut ledger = self.ledger.lock();
            if !ledger.attempted.contains_key(step) {
                ledger.implied.insert(step.clone());
            }
            drop(ledger);
            let is_asked_for = matches!(load.cause, Cause::Request | Cause::Demand);
            let is_due = has_changed || (is_asked_for && !self.models.is_served(step));
            if is_due { self.bring_up(load, source) } else { Ok(()) }
        };
        match outcome {
            Err(error) if load::is_replaced(&error) => {
                self.await_calls(step, || ensemble.check())?;
                self.load_step(ensemble, step)
            }
            // The caller must hear that trying again may help.
            Err(error)
                if ensemble.cause == Cause::Demand && error.kind() == ErrorKind::Unavailable =>
            {
                Err(error.context(format_args!("step '{step}'")))
            }
            // Each ensemble in between would add its own line, and bury the cause.
            Err(error) if error.message() == ensemble::too_deep().message() => Err(error),
            _ => Ok(()),
        }
    }

    /// Whether a model is loaded, and must not be read again from the repository for another's sake.
    /// An inference request replaces no model, and what was sent lasts until the model's own next load.
    pub(super) fn stays_as_loaded(&self, name: &Name, cause: Cause) -> bool {
        let served = self.models.served(name);
        let ensemble = self.ensemble(name);
        let served = served.values().filter_map(|model| model.files.as_ref());
        let mut files = served.chain(ensemble.loaded.iter().filter_map(|it| it.files.as_ref()));
        files.any(|files| files.is_sent || cause == Cause::Demand)
    }

    /// If an ensemble is out of service, loads its steps and puts it back as it was loaded.
    pub(super) fn resume(&self, load: Load<'_>) -> Result<()> {
        let name = load.name;
        if self.models.is_served(name) {
            return Ok(());
        }
        let loaded = self.load_steps(&load, &self.ensemble(name).loaded_steps());
        self.follow_load(load);
        loaded.and_then(|()| self.models.resolve_for_model(name, None).map(drop))
    }

    /// Ends a load, whatever came of it, and [follows](Self::follow) the change.
    pub(super) fn follow_load(&self, load: Load<'_>) {
        let name = load.name;
        let waiting = load.parent;
        drop(load);
        self.follow(name, waiting);
    }

    /// After a change to a model, renews the ensembles that contain it, or takes them out of service
    /// until it is back. Those whose loads are `waiting` for the change see to themselves.
    pub(super) fn follow(&self, name: &Name, waiting: Option<&Load<'_>>) {
        // If it is an ensemble itself, a step may have changed during its load.
        self.refresh(name, false);
        let ledger = self.ledger.lock();
        let dependents = ledger.with_dependents(name);
        let mut due = BTreeSet::from_iter(ledger.users(name).cloned());
        drop(ledger);
        let is_waiting = |name| waiting.is_some_and(|it| it.chain().any(|load| load.name == name));
        for ensemble in dependents.iter().skip(1).filter(|ensemble| !is_waiting(*ensemble)) {
            if due.contains(ensemble) && self.refresh(ensemble, true) {
                due.extend(self.ledger.lock().users(ensemble).cloned());
            }
        }
    }

    /// Brings one ensemble in line with its steps, and gives whether that changed anything. With
    /// `has_new_step`, a load of it that failed is tried again.
    pub(super) fn refresh(&self, name: &Name, has_new_step: bool) -> bool {
        if self.models.is_closed() || self.ledger.lock().ensemble(name).is_none() {
            return false;
        }
        let began = Instant::now();
        let check = || match self.ledger.lock().is_loading(name) {
            true if began.elapsed() > ENSEMBLE_PATIENCE => Err(Error::unavailable("it is loading")),
            _ => Ok(()),
        };
        let Ok(_turn) = self.take_turn(name, check) else { return false };
        let retry = |(source, steps): &(Source, Vec<Name>)| {
            // If its files are no longer an ensemble's, their load could take any time.
            self.serves_all(steps)
                && !self.loader.peek(source).0.is_empty()
                && self.attempt(name, source.clone()).is_ok()
        };
        let has_loaded = has_new_step && self.ensemble(name).pending.as_ref().is_some_and(retry);
        self.renew(name, &self.ensemble(name)) || has_loaded
    }

    /// Builds an ensemble anew on the steps that are served now. Gives whether that changed anything.
    fn renew(&self, name: &Name, ensemble: &Ensemble) -> bool {
        let served = self.models.served(name);
        let is_due = if served.is_empty() {
            !ensemble.loaded.is_empty() && self.serves_all(&ensemble.loaded_steps())
        } else {
            served.values().any(|model| ensemble::is_stale(model, &self.models))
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
    fn ensemble(&self, name: &Name) -> Arc<Ensemble> {
        self.ledger.lock().ensemble(name).unwrap_or_default()
    }

    pub(super) fn serves_all(&self, names: &[Name]) -> bool {
        names.iter().all(|name| self.models.is_served(name))
    }

    /// Unloads those that were loaded only for an ensemble, and that no other needs.
    pub(super) fn remove_implied(&self, mut steps: BTreeSet<Name>) {
        while let Some(step) = steps.pop_first() {
            let ledger = self.ledger.lock();
            let is_spare = ledger.implied.contains(&step) && ledger.users(&step).next().is_none();
            drop(ledger);
            if is_spare {
                steps.extend(self.remove(&step));
            }
        }
    }
}
