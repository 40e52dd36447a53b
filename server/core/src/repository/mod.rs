//! Model repositories: which models to serve, and how they are loaded, reloaded and unloaded.
//!
//! # What begins a load
//!
//! | [Cause](LoadCause) | File |
//! |---|---|
//! | The server starts | This one |
//! | A poll finds changed files | [`poll`], which compares each model's [`fingerprint`] |
//! | A client makes a load call | [`load_calls`], with the client's [`overrides`] and a [`pending_change`] for its answer |
//! | An inference request names a model that is not loaded | [`on_demand`] |
//!
//! # The life of a load
//!
//! Every load has a thread of its own, and passes through these stages. [`run_load`] drives 3 to 6.
//!
//! 1. It waits for one of the [`load_permits`], which limit how many models load at once.
//! 2. It registers itself as an [`active_load`], and finds the model's [`source`] among the
//!    [`roots`]. A model in a bucket is downloaded here.
//! 3. If the model is an ensemble, its steps are loaded first ([`ensembles`]).
//! 4. It takes the [`model_lock`], so that only one thread changes a model at a time.
//! 5. The [`loader`] reads the config, chooses the backend, and starts each version that has changed,
//!    in memory that it reserves from the [`memory_budget`]. This stage may hang, so the
//!    [`supervisor`] runs it on a second thread, and it changes nothing that is being served.
//! 6. The new versions replace the old ones in [`Models`], all at once. After a failure the old ones
//!    go on serving. Either way, the repository's [`state`] records which files the load saw.
//! 7. The ensembles that contain the model are rebuilt on its new versions ([`ensembles`]).
//!
//! A load is given up if it runs out of time, if a later call makes it pointless, if the server
//! stops, or if the [`change_monitor`] sees its files change. The second thread is then cancelled
//! and left behind, and its result is dropped whenever it comes.
//!
//! A method of [`Repository`] may block on files and on a backend, and so must not run on an async
//! runtime's thread, unless its name begins with `begin_` or it is `async`.

mod active_load;
mod change_monitor;
mod ensembles;
mod fingerprint;
mod folder;
mod load_calls;
mod load_permits;
mod loader;
mod memory_budget;
mod model_lock;
mod on_demand;
mod overrides;
mod pending_change;
mod poll;
mod roots;
mod run_load;
mod source;
mod state;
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

use self::{
    active_load::{ActiveLoad, LoadCause},
    load_calls::LoadCalls,
    load_permits::LoadPermits,
    memory_budget::MemoryBudget,
    on_demand::WaitingRequests,
    roots::Roots,
    state::RepositoryState,
};
pub use self::{
    folder::{has_versions, is_model_folder, model_folders},
    loader::Loader,
    overrides::Overrides,
    pending_change::PendingChange,
    roots::{Bucket, RepositoryRoot},
    supervisor::SupervisedLoader,
};
pub use crate::files::layout::version_number;
use crate::{IndexEntry, ModelState, Models, Name, scratch};

/// What decides which models are loaded. This is the flag `--model-control-mode`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ControlMode {
    /// Every model is loaded at the start, and none changes afterwards.
    None,
    /// Every model is loaded, and each [poll](Repository::poll) follows changes to the files.
    Poll,
    /// Clients load and unload models by name.
    Explicit,
    /// As in `Explicit`, and an inference request also loads its model. Idle models are evicted to
    /// make room.
    OnDemand {
        budget_bytes: usize,
        /// The number of models that may load at once.
        threads: usize,
    },
}

/// All the repositories of one server. This is the only thing that loads models into its [`Models`].
pub struct Repository {
    /// A handle on this repository, for the threads that it starts.
    weak_self: Weak<Self>,
    roots: Roots,
    mode: ControlMode,
    loader: SupervisedLoader,
    models: Arc<Models>,
    state: Mutex<RepositoryState>,
    /// Is notified when a model's lock is released, and when a load ends.
    state_changed: Condvar,
    /// The permits for loads at the start, in a poll and on demand. Load calls have their own.
    load_permits: Arc<LoadPermits>,
    /// The number of models that a poll loads at once, which is as many as at the start.
    poll_threads: AtomicUsize,
    is_starting: AtomicBool,
    load_calls: LoadCalls,
    waiting_requests: WaitingRequests,
    memory_budget: MemoryBudget,
}

impl Repository {
    /// Opens the repositories, and loads nothing yet. `folderless` holds the config, in JSON, of each
    /// model that has no folder, such as a language model that is named by its hub id.
    pub fn open(
        roots: Vec<RepositoryRoot>,
        folderless: BTreeMap<Name, String>,
        mode: ControlMode,
        loader: impl Into<SupervisedLoader>,
        models: Arc<Models>,
    ) -> Result<Arc<Self>> {
        scratch::remove_abandoned(&std::env::temp_dir());
        let roots = Roots::open(roots, folderless)?;
        let loader = loader.into();
        let repository = Arc::new_cyclic(|weak_self| Self {
            weak_self: weak_self.clone(),
            roots,
            mode,
            models,
            state: Mutex::default(),
            state_changed: Condvar::new(),
            load_permits: Arc::default(),
            poll_threads: AtomicUsize::new(1),
            is_starting: AtomicBool::new(false),
            load_calls: LoadCalls::new(loader.limits),
            waiting_requests: WaitingRequests::new(loader.limits),
            memory_budget: MemoryBudget::default(),
            loader,
        });
        if repository.budget_bytes().is_some() {
            repository.models.on_demand_repository.get_or_init(|| Arc::downgrade(&repository));
        }
        Ok(repository)
    }

    /// Loads the models that are to be served from the start, `threads` at a time, and returns once
    /// each load has ended or been given up. Polls and load calls may come meanwhile.
    ///
    /// In the modes where clients may load models, only `names` are loaded, and `*` means all.
    pub fn start(&self, names: &[String], threads: usize) -> Result<()> {
        self.poll_threads.store(threads, Relaxed);
        self.is_starting.store(true, Relaxed);
        let result = self.load_at_start(names, threads);
        self.is_starting.store(false, Relaxed);
        result
    }

    /// Returns whether [`Self::start`] is still running.
    pub fn is_starting(&self) -> bool {
        self.is_starting.load(Relaxed)
    }

    fn load_at_start(&self, names: &[String], threads: usize) -> Result<()> {
        let locations = Arc::new(self.roots.scan()?);
        let mut names: BTreeSet<Name> = names.iter().map(Name::from).collect();
        let wants_all = names.remove("*");
        if wants_all || matches!(self.mode, ControlMode::None | ControlMode::Poll) {
            names = locations.keys().cloned().collect();
        } else if self.mode == ControlMode::Explicit {
            names.extend(self.roots.folderless.keys().cloned());
        }
        // Nothing is sent on this channel. It closes when the last load has ended.
        let (running, all_ended) = mpsc::channel::<()>();
        for name in &names {
            let name = name.clone();
            let permit = self.load_permits.acquire(threads, || false);
            let repository = self.shared();
            let locations = Arc::clone(&locations);
            let running = running.clone();
            threads::spawn("start", move || {
                let _held_until_loaded = (permit, running);
                let load = ActiveLoad::new(
                    &repository,
                    &name,
                    LoadCause::StartUp,
                    Some(&locations),
                    Arc::default(),
                );
                let source = load.locate();
                // A failure is already in the log and in the index.
                let _ = repository.load_and_pin(load, source);
            })?;
        }
        drop(running);
        let _ = all_ended.recv();
        self.state.lock().loaded_only_as_steps.retain(|name| !names.contains(name));
        Ok(())
    }

    pub fn models(&self) -> &Models {
        &self.models
    }

    /// Returns every model that is known or on disk, sorted by name and version.
    pub fn index(&self, only_ready: bool) -> Result<Vec<IndexEntry>> {
        let mut index = self.models.index();
        if only_ready {
            index.retain(|entry| entry.state == Some(ModelState::Ready));
            return Ok(index);
        }
        let mut never_loaded = self.roots.scan()?;
        for entry in &index {
            never_loaded.remove(&entry.name);
        }
        index.extend(never_loaded.into_keys().map(|name| IndexEntry {
            name,
            version: None,
            state: None,
            reason: String::new(),
        }));
        index.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(index)
    }

    /// Gives up a model's loads and unloads the model. Returns its steps, if it was an ensemble.
    fn remove_model(&self, name: &Name) -> BTreeSet<Name> {
        let lock = self.lock_model_ending_loads(name, &active_load::unloaded());
        self.memory_budget.unpin(name);
        let steps = self.state.lock().forget(name);
        if self.models.unload(name) {
            tracing::info!("unloading model '{name}'");
        }
        drop(lock);
        self.update_ensembles_after_change(name, None);
        steps
    }

    fn shared(&self) -> Arc<Self> {
        let repository = self.weak_self.upgrade();
        repository.expect("a repository exists only in an Arc, which its caller holds")
    }
}

#[cfg(test)]
mod tests;
