//! What the repository knows of each model besides what is served, and the turns at changing one.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use despina_tensor::{Error, Result};

use super::{
    Repository,
    changes::Attempt,
    load::{CHECK_INTERVAL, Control, GRACE},
    steps::Ensemble,
};
use crate::Name;

#[derive(Default)]
pub(super) struct Ledger {
    /// Models that are being changed. Changes to one model take turns; others go on meanwhile.
    busy: BTreeSet<Name>,
    /// Each model's loads that are under way, whether or not they have its turn.
    loads: BTreeMap<Name, Vec<Arc<Control>>>,
    /// The models whose loads a poll has begun, and that wait for a slot.
    pub polled: BTreeSet<Name>,
    pub attempted: BTreeMap<Name, Attempt>,
    ensembles: BTreeMap<Name, Arc<Ensemble>>,
    /// For each step, the ensembles that have it.
    users: BTreeMap<Name, BTreeSet<Name>>,
    /// Those that were loaded only as steps.
    pub implied: BTreeSet<Name>,
}

/// The right to change one model.
pub(super) struct Turn<'a> {
    repository: &'a Repository,
    name: &'a Name,
}

impl Ledger {
    pub fn note_begun(&mut self, name: &Name, load: &Arc<Control>) {
        self.loads.entry(name.clone()).or_default().push(Arc::clone(load));
    }

    pub fn note_ended(&mut self, name: &Name, load: &Arc<Control>) {
        let Some(loads) = self.loads.get_mut(name) else { return };
        loads.retain(|other| !Arc::ptr_eq(other, load));
        if loads.is_empty() {
            self.loads.remove(name);
        }
    }

    pub fn is_loading(&self, name: &str) -> bool {
        self.loads.contains_key(name)
    }

    pub fn supersede_loads(&self, name: &str, reason: &Error) {
        self.loads.get(name).into_iter().flatten().for_each(|load| load.supersede(reason, GRACE));
    }

    pub fn ensemble(&self, name: &str) -> Option<Arc<Ensemble>> {
        self.ensembles.get(name).cloned()
    }

    /// Gives the steps that the model had before.
    pub fn set_ensemble(&mut self, name: &Name, ensemble: Option<Ensemble>) -> BTreeSet<Name> {
        let earlier = self.ensembles.remove(name).map(|old| old.steps()).unwrap_or_default();
        for step in &earlier {
            let users = self.users.get_mut(step).expect("each step lists its ensembles");
            users.remove(name);
            if users.is_empty() {
                self.users.remove(step);
            }
        }
        if let Some(ensemble) = ensemble {
            for step in ensemble.steps() {
                self.users.entry(step).or_default().insert(name.clone());
            }
            self.ensembles.insert(name.clone(), Arc::new(ensemble));
        }
        earlier
    }

    /// The ensembles that have this model as a step.
    pub fn users(&self, step: &str) -> impl Iterator<Item = &Name> + use<'_> {
        self.users.get(step).into_iter().flatten()
    }

    /// The model, and all the ensembles that contain it at any depth, each after its own steps.
    pub fn with_dependents(&self, name: &Name) -> Vec<Name> {
        let mut seen = BTreeSet::from([name]);
        let mut path = vec![(name, self.users(name))];
        let mut finished = Vec::new();
        while let Some((last, users)) = path.last_mut() {
            if let Some(user) = users.find(|user| seen.insert(user)) {
                path.push((user, self.users(user)));
            } else {
                finished.push(last.clone());
                path.pop();
            }
        }
        finished.reverse();
        finished
    }

    /// Gives its steps, if it was an ensemble.
    pub fn forget(&mut self, name: &Name) -> BTreeSet<Name> {
        self.attempted.remove(name);
        self.implied.remove(name);
        self.set_ensemble(name, None)
    }
}

impl Repository {
    /// Waits for the turn, unless `check` fails meanwhile.
    pub(super) fn take_turn<'a>(
        &'a self,
        name: &'a Name,
        check: impl Fn() -> Result<()>,
    ) -> Result<Turn<'a>> {
        loop {
            let mut ledger = self.ledger.lock();
            if ledger.busy.insert(name.clone()) {
                return Ok(Turn { repository: self, name });
            }
            self.ledger_changed.wait_for(&mut ledger, CHECK_INTERVAL);
            drop(ledger);
            check()?;
        }
    }

    pub(super) fn try_turn<'a>(&'a self, name: &'a Name) -> Option<Turn<'a>> {
        let is_free = self.ledger.lock().busy.insert(name.clone());
        is_free.then(|| Turn { repository: self, name })
    }

    /// Takes the turn once each load of the model has ended, or has been given up for this `reason`.
    pub(super) fn seize_turn<'a>(&'a self, name: &'a Name, reason: &Error) -> Turn<'a> {
        let mut ledger = self.ledger.lock();
        while ledger.is_loading(name) || !ledger.busy.insert(name.clone()) {
            ledger.supersede_loads(name, reason);
            self.ledger_changed.wait_for(&mut ledger, CHECK_INTERVAL);
        }
        Turn { repository: self, name }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.repository.ledger.lock().busy.remove(self.name);
        self.repository.ledger_changed.notify_all();
    }
}
