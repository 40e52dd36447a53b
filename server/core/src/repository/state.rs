//! What the repository remembers of each model, apart from the versions that are being served.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use despina_tensor::Error;

use super::{
    active_load::{GRACE_PERIOD, LoadControl},
    ensembles::KnownEnsemble,
    fingerprint::LastLoad,
};
use crate::Name;

/// The repository's bookkeeping. One mutex guards all of it, and is never held during slow work.
#[derive(Default)]
pub(super) struct RepositoryState {
    /// The models whose [lock](super::model_lock) is held.
    pub locked_models: BTreeSet<Name>,
    /// Each model's loads that are under way, whether or not they hold its lock.
    active_loads: BTreeMap<Name, Vec<Arc<LoadControl>>>,
    /// The models whose loads a poll has begun, and that still wait for a permit.
    pub queued_by_poll: BTreeSet<Name>,
    pub last_loads: BTreeMap<Name, LastLoad>,
    ensembles: BTreeMap<Name, Arc<KnownEnsemble>>,
    /// For each model, the ensembles that have it as a step.
    ensembles_by_step: BTreeMap<Name, BTreeSet<Name>>,
    /// The models that nobody asked for by name, and that were loaded because an ensemble needs them.
    pub loaded_only_as_steps: BTreeSet<Name>,
}

impl RepositoryState {
    pub fn add_load(&mut self, name: &Name, load: &Arc<LoadControl>) {
        self.active_loads.entry(name.clone()).or_default().push(Arc::clone(load));
    }

    pub fn remove_load(&mut self, name: &Name, load: &Arc<LoadControl>) {
        let Some(loads) = self.active_loads.get_mut(name) else { return };
        loads.retain(|other| !Arc::ptr_eq(other, load));
        if loads.is_empty() {
            self.active_loads.remove(name);
        }
    }

    pub fn is_loading(&self, name: &str) -> bool {
        self.active_loads.contains_key(name)
    }

    /// Has each active load of a model given up after its grace period.
    pub fn supersede_loads(&self, name: &str, reason: &Error) {
        for load in self.active_loads.get(name).into_iter().flatten() {
            load.supersede(reason, GRACE_PERIOD);
        }
    }

    /// Returns how many of a model's loads in a row have been given up because its files changed.
    pub fn interrupted_loads(&self, name: &str) -> usize {
        self.last_loads.get(name).map_or(0, LastLoad::interrupted_loads)
    }

    pub fn ensemble(&self, name: &str) -> Option<Arc<KnownEnsemble>> {
        self.ensembles.get(name).cloned()
    }

    /// Records what ensemble a model is, or that it is none. Returns the steps that it had before.
    pub fn set_ensemble(&mut self, name: &Name, ensemble: Option<KnownEnsemble>) -> BTreeSet<Name> {
        let old_steps = self.ensembles.remove(name).map(|old| old.steps()).unwrap_or_default();
        for step in &old_steps {
            let users =
                self.ensembles_by_step.get_mut(step).expect("each step lists its ensembles");
            users.remove(name);
            if users.is_empty() {
                self.ensembles_by_step.remove(step);
            }
        }
        if let Some(ensemble) = ensemble {
            for step in ensemble.steps() {
                self.ensembles_by_step.entry(step).or_default().insert(name.clone());
            }
            self.ensembles.insert(name.clone(), Arc::new(ensemble));
        }
        old_steps
    }

    /// Returns the ensembles that have this model as a direct step.
    pub fn ensembles_using(&self, step: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.ensembles_by_step.get(step).into_iter().flatten()
    }

    /// Returns the model, followed by all the ensembles that contain it at any depth. Each ensemble
    /// comes after its own steps, because this is the reversed post-order of a depth-first search.
    pub fn with_dependents(&self, name: &Name) -> Vec<Name> {
        let mut visited = BTreeSet::from([name]);
        let mut stack = vec![(name, self.ensembles_using(name))];
        let mut finished = Vec::new();
        while let Some((model, users)) = stack.last_mut() {
            if let Some(user) = users.find(|user| visited.insert(user)) {
                stack.push((user, self.ensembles_using(user)));
            } else {
                finished.push(model.clone());
                stack.pop();
            }
        }
        finished.reverse();
        finished
    }

    /// Forgets a model that has been unloaded. Returns its steps, if it was an ensemble.
    pub fn forget(&mut self, name: &Name) -> BTreeSet<Name> {
        self.last_loads.remove(name);
        self.loaded_only_as_steps.remove(name);
        self.set_ensemble(name, None)
    }
}
