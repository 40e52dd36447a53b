//! Ensembles and their steps: loading the steps first, and following them as they change.

use std::sync::Arc;

use despina_tensor::{Error, Result};

use super::{Cause, Repository, loader::Source, roots::Found};
use crate::{
    Model, Name, ensemble,
    models::{LoadFailure, Versions},
};

impl Repository {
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
            let source = self.roots.locate(step, found);
            let fingerprint = source.as_ref().ok().map(Source::fingerprint);
            let mut ledger = self.ledger.lock();
            if !ledger.attempted.contains_key(step) {
                ledger.implied.insert(step.clone());
            }
            let has_changed = ledger.attempted.get(step) != Some(&fingerprint);
            drop(ledger);
            if has_changed || (cause == Cause::Request && self.models.versions(step).is_err()) {
                // The ensemble's own failure will name it.
                let _ = self.bring_up(step, source, found, cause, trail);
            }
        }
        Ok(())
    }

    /// After a change to a model, renews the ensembles that have it as a step, or takes them out of
    /// service until it is back.
    pub(super) fn follow(&self, step: &str, trail: &[&str]) {
        let all = self.ledger.lock().ensembles.clone();
        for (name, (source, steps)) in all.iter().filter(|it| !trail.contains(&it.0.as_str())) {
            let is_stale = |it: &Arc<Model>| ensemble::is_stale(it, &self.models);
            if !steps.iter().any(|it| it == step)
                && !self.models.versions(name).is_ok_and(|it| it.iter().any(is_stale))
            {
                continue;
            }
            let turn = self.take_turn(name);
            let served = self.models.versions(name).unwrap_or_default();
            let has_changed = if self.models.is_closed() {
                false
            } else if served.is_empty() {
                steps.iter().all(|it| self.models.versions(it).is_ok())
                    && self.ledger.lock().ensembles.contains_key(name)
                    && self.attempt(name, Ok(source.clone()), false).is_ok()
            } else {
                self.renew(name, source, &served)
            };
            drop(turn);
            if has_changed {
                self.follow(name, trail);
            }
        }
    }

    /// Gives whether any version held a step that has gone.
    fn renew(&self, name: &Name, source: &Source, served: &[Arc<Model>]) -> bool {
        if !served.iter().any(|model| ensemble::is_stale(model, &self.models)) {
            return false;
        }
        let renew = |model: &Arc<Model>| {
            Ok::<_, Error>((
                model.version,
                Arc::new(self.loader.renew(model, source, &self.models)?),
            ))
        };
        let outcome = served.iter().map(renew).collect::<Result<Versions>>().map_err(|error| {
            tracing::warn!("ensemble '{name}' is not served until its steps are: {error}");
            self.models.unload(name, false);
            let versions = served.iter().map(|model| model.version).collect();
            LoadFailure { versions, reason: error.to_string(), at_start_up: false }
        });
        self.models.end_load(name, outcome);
        true
    }

    /// Unloads those that were loaded only for an ensemble, and that no other needs.
    pub(super) fn remove_implied(&self, steps: Vec<Name>) {
        for step in steps {
            let ledger = self.ledger.lock();
            let is_needed = ledger.ensembles.values().any(|(_, steps)| steps.contains(&step));
            if ledger.implied.contains(&step) && !is_needed {
                drop(ledger);
                self.remove_implied(self.remove(&step));
            }
        }
    }
}
