//! Model repositories: which models to serve, and loading, reloading and unloading them.
//!
//! A method here may block on files and on a backend, and so does not belong on an async worker,
//! unless its name begins with `begin_` or it is `async`.

mod attempt;
mod budget;
mod calls;
mod changes;
mod demand;
mod folder;
mod ledger;
mod load;
mod loader;
mod outcome;
mod overrides;
mod roots;
mod slots;
mod steps;
mod supervisor;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
};

use despina_base::threads;
use despina_tensor::Result;
use parking_lot::{Condvar, Mutex};

pub(crate) use self::folder::CONFIG_FILE;
use self::{
    budget::Budget,
    calls::Calls,
    demand::Demand,
    ledger::Ledger,
    load::{Cause, Load},
    roots::Roots,
    slots::Slots,
};
pub use self::{
    folder::{has_versions, is_model_folder, model_folders, version_number},
    loader::Loader,
    outcome::PendingChange,
    overrides::Overrides,
    roots::{Bucket, Root},
    supervisor::Supervisor,
};
use crate::{IndexEntry, Models, Name, State, scratch};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ControlMode {
    None,
    Poll,
    Explicit,
    /// As `Explicit`, and a request loads its model, for which idle ones make room.
    OnDemand {
        budget_bytes: usize,
        threads: usize,
    },
}

pub struct Repository {
    /// For the threads that it starts.
    own: Weak<Self>,
    roots: Roots,
    mode: ControlMode,
    loader: Supervisor,
    models: Arc<Models>,
    ledger: Mutex<Ledger>,
    /// A turn or a load has ended.
    ledger_changed: Condvar,
    /// For the loads at the start, in a poll and on demand.
    slots: Arc<Slots>,
    /// How many models a poll loads at once, which is as many as at the start.
    poll_threads: AtomicUsize,
    is_starting: AtomicBool,
    calls: Calls,
    demand: Demand,
    budget: Budget,
}

impl Repository {
    pub fn open(
        roots: Vec<Root>,
        loose: BTreeMap<Name, String>,
        mode: ControlMode,
        loader: impl Into<Supervisor>,
        models: Arc<Models>,
    ) -> Result<Arc<Self>> {
        scratch::remove_abandoned(&std::env::temp_dir());
        let roots = Roots::open(roots, loose)?;
        let loader = loader.into();
        let repository = Arc::new_cyclic(|own| Self {
            own: own.clone(),
            roots,
            mode,
            models,
            ledger: Mutex::default(),
            ledger_changed: Condvar::new(),
            slots: Arc::default(),
            poll_threads: AtomicUsize::new(1),
            is_starting: AtomicBool::new(false),
            calls: Calls::new(loader.limits),
            demand: Demand::new(loader.limits),
            budget: Budget::default(),
            loader,
        });
        if repository.budget_bytes().is_some() {
            repository.models.supplier.get_or_init(|| Arc::downgrade(&repository));
        }
        Ok(repository)
    }

    /// Loads what is to be served from the start, `threads` models at a time. Where clients may load
    /// models, that is only `names`, in which `*` means all. It returns once each load has ended or
    /// been given up. Polls and calls may come meanwhile.
    pub fn start(&self, names: &[String], threads: usize) -> Result<()> {
        self.poll_threads.store(threads, Relaxed);
        self.is_starting.store(true, Relaxed);
        let outcome = self.load_at_start(names, threads);
        self.is_starting.store(false, Relaxed);
        outcome
    }

    /// Whether [`Self::start`] is still at work.
    pub fn is_starting(&self) -> bool {
        self.is_starting.load(Relaxed)
    }

    fn load_at_start(&self, names: &[String], threads: usize) -> Result<()> {
        let found = Arc::new(self.roots.scan()?);
        let mut names = BTreeSet::from_iter(names.iter().map(Name::from));
        if names.remove("*") || matches!(self.mode, ControlMode::None | ControlMode::Poll) {
            names = found.keys().cloned().collect();
        } else if self.mode == ControlMode::Explicit {
            names.extend(self.roots.loose.keys().cloned());
        }
        // Nothing is sent. The channel closes when the last load has ended.
        let (running, ended) = mpsc::channel::<()>();
        for name in &names {
            let name = name.clone();
            let slot = self.slots.take(threads, || false);
            let repository = self.shared();
            let found = Arc::clone(&found);
            let running = running.clone();
            threads::spawn("start", move || {
                let _held = (slot, running);
                let load =
                    Load::new(&repository, &name, Cause::StartUp, Some(&found), Arc::default());
                let source = load.locate();
                // The failure is in the log and the index.
                let _ = repository.load_and_keep(load, source);
            })?;
        }
        drop(running);
        let _ = ended.recv();
        self.ledger.lock().implied.retain(|name| !names.contains(name));
        Ok(())
    }

    pub fn models(&self) -> &Models {
        &self.models
    }

    /// Every model that is known or on disk, by name and version.
    pub fn index(&self, only_ready: bool) -> Result<Vec<IndexEntry>> {
        let mut index = self.models.index();
        if only_ready {
            index.retain(|entry| entry.state == Some(State::Ready));
            return Ok(index);
        }
        let mut untouched = self.roots.scan()?;
        for entry in &index {
            untouched.remove(&entry.name);
        }
        index.extend(untouched.into_keys().map(|name| IndexEntry {
            name,
            version: None,
            state: None,
            reason: String::new(),
        }));
        index.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(index)
    }

    /// Gives up the model's loads and unloads it. Gives its steps, if it was an ensemble.
    fn remove(&self, name: &Name) -> BTreeSet<Name> {
        let turn = self.seize_turn(name, &load::unloaded());
        self.budget.stop_keeping(name);
        let steps = self.ledger.lock().forget(name);
        if self.models.unload(name, false) {
            tracing::info!("unloading model '{name}'");
        }
        drop(turn);
        self.follow(name, None);
        steps
    }

    fn shared(&self) -> Arc<Self> {
        self.own.upgrade().expect("a repository exists only in an Arc, which its caller holds")
    }
}

#[cfg(test)]
mod tests;
