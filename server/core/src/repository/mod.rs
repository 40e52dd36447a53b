//! Model repositories: which models to serve, and loading, reloading and unloading them.
//!
//! Every method here may block on files and on a backend, so none belongs on an async worker.

mod budget;
mod changes;
mod demand;
mod folder;
mod loader;
mod overrides;
mod roots;
mod steps;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    thread,
};

use despina_tensor::{Error, Quoted, Result};
use parking_lot::{Condvar, Mutex};

pub(crate) use self::folder::CONFIG_FILE;
use self::{
    budget::{Budget, Room},
    changes::{Attempt, Fingerprint},
    demand::Demand,
    loader::{Source, Watch},
    roots::{Found, Roots},
    steps::Ensemble,
};
pub use self::{
    folder::{has_versions, is_model_folder, model_folders, version_number},
    loader::Loader,
    overrides::Overrides,
    roots::{Bucket, Root},
};
use crate::{
    IndexEntry, Models, Name, State,
    models::{LoadFailure, Versions},
    scratch,
};

/// How often a load begins again because its files changed under it.
const MAX_REREADS: usize = 2;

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
    roots: Roots,
    mode: ControlMode,
    loader: Loader,
    models: Arc<Models>,
    ledger: Mutex<Ledger>,
    turn_ended: Condvar,
    demand: Demand,
    budget: Budget,
}

#[derive(Default)]
struct Ledger {
    /// Models that are being changed. Changes to one model take turns; others go on meanwhile.
    busy: BTreeSet<Name>,
    attempted: BTreeMap<Name, Attempt>,
    ensembles: BTreeMap<Name, Ensemble>,
    /// Those that were loaded only as steps.
    implied: BTreeSet<Name>,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    StartUp,
    Poll,
    /// A load call.
    Request,
    /// A request for a model that is not served, where models load on demand.
    Demand,
}

impl Repository {
    pub fn open(
        roots: Vec<Root>,
        loose: BTreeMap<Name, String>,
        mode: ControlMode,
        loader: Loader,
        models: Arc<Models>,
    ) -> Result<Arc<Self>> {
        scratch::remove_abandoned(&std::env::temp_dir());
        let (roots, demand) = (Roots::open(roots, loose)?, Demand::new(loader.limits));
        let (ledger, turn_ended, budget) = Default::default();
        let repository =
            Arc::new(Self { roots, mode, loader, models, ledger, turn_ended, demand, budget });
        if repository.budget_bytes().is_some() {
            repository.models.supplier.get_or_init(|| Arc::downgrade(&repository));
        }
        Ok(repository)
    }

    /// Loads what is to be served from the start, `threads` models at a time. Where clients may load
    /// models, that is only `names`, in which `*` means all.
    pub fn start(&self, names: &[String], threads: usize) -> Result<()> {
        let found = self.roots.scan()?;
        let mut names = BTreeSet::from_iter(names.iter().map(Name::from));
        if names.remove("*") || matches!(self.mode, ControlMode::None | ControlMode::Poll) {
            names = found.keys().cloned().collect();
        } else if self.mode == ControlMode::Explicit {
            names.extend(self.roots.loose.keys().cloned());
        }
        let queue = Mutex::new(names.iter());
        let next = || queue.lock().next();
        thread::scope(|scope| {
            for _ in 0..threads.max(1).min(names.len()) {
                scope.spawn(|| {
                    while let Some(name) = next() {
                        // The failure is in the log and the index.
                        let source = self.roots.locate(name, &found);
                        let _ = self.load_and_keep(name, source, &found, Cause::StartUp);
                    }
                });
            }
        });
        self.ledger.lock().implied.retain(|name| !names.contains(name));
        Ok(())
    }

    pub fn models(&self) -> &Models {
        &self.models
    }

    /// Loads a model, or reloads it if its files have changed. On failure, what was being served
    /// goes on being served.
    pub fn load(&self, name: &str, overrides: Overrides) -> Result<()> {
        self.require_explicit_mode()?;
        let failed =
            |error: Error| error.context(format_args!("cannot load model {}", Quoted(name)));
        folder::check_name(name).map_err(failed)?;
        let source =
            overrides.apply(|| self.roots.locate(name, &self.roots.scan()?)).map_err(failed)?;
        let (name, found) = (Name::from(name), self.roots.scan().unwrap_or_default());
        self.ledger.lock().implied.remove(&name);
        self.load_and_keep(&name, Ok(source), &found, Cause::Request).map_err(failed)
    }

    /// Returns at once. Requests that were accepted still finish.
    pub fn unload(&self, name: &str, with_steps: bool) -> Result<()> {
        self.require_explicit_mode()?;
        self.budget.stop_keeping(name);
        let steps = self.remove(&name.into());
        if with_steps {
            self.remove_implied(steps);
        }
        Ok(())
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

    /// Loads a model after its steps, and then sees to the ensembles that have it as a step, other
    /// than those in `trail`, which wait for it.
    fn bring_up(
        &self,
        name: &Name,
        source: Result<Source>,
        found: &Found,
        cause: Cause,
        trail: &[&str],
    ) -> Result<()> {
        if cause == Cause::Demand && self.stays_as_loaded(name, cause) {
            return self.resume(name, found, cause, trail);
        }
        let (steps, is_optional) =
            source.as_ref().map(|it| self.loader.peek(it)).unwrap_or_default();
        // Before its turn is taken, so that no one waits for a turn while holding another.
        let loaded = self.load_steps(&steps, found, cause, &[trail, &[name.as_str()]].concat());
        let turn = self.take_turn(name);
        // Another thread may have loaded it while this one waited.
        let is_done = match cause {
            Cause::StartUp => self.ledger.lock().attempted.contains_key(name),
            Cause::Demand => self.models.versions(name).is_ok(),
            Cause::Poll | Cause::Request => false,
        };
        if is_done {
            return Ok(());
        }
        let ensemble = source.as_ref().ok().filter(|_| !steps.is_empty()).cloned();
        let outcome =
            self.attempt(name, loaded.and(source), cause == Cause::StartUp && !is_optional);
        if let Some(source) = ensemble.filter(|_| outcome.is_err()) {
            self.note_refused(name, source, steps);
        }
        drop(turn);
        self.follow(name, trail);
        outcome
    }

    fn attempt(&self, name: &Name, source: Result<Source>, at_start_up: bool) -> Result<()> {
        self.models.begin_load(name);
        // The room stays reserved until the models count for themselves.
        let (outcome, _room) = self.read(name, &source);
        match outcome {
            Ok(versions) => {
                self.note_loaded(name, &versions);
                self.models.end_load(name, Ok(versions));
                Ok(())
            }
            Err((versions, error)) => {
                tracing::error!("cannot load model {}: {error}", Quoted(name));
                self.models.end_load(
                    name,
                    Err(LoadFailure { versions, reason: error.to_string(), at_start_up }),
                );
                Err(error)
            }
        }
    }

    /// Loads a model's versions from files that did not change meanwhile.
    fn read<'a>(
        &'a self,
        name: &'a Name,
        source: &Result<Source>,
    ) -> (Result<Versions, (Vec<u64>, Error)>, Room<'a>) {
        let mut rereads = 0;
        loop {
            let fingerprint = Fingerprint::of(source);
            let room = Room::new(self, name);
            let mut watch = Watch::default();
            let mut outcome = match source {
                Ok(source) => (self.loader)
                    .load(name, source, &self.models, &mut watch, &|bytes| room.make(bytes))
                    .and_then(|versions| room.check(versions)),
                Err(error) => Err((Vec::new(), error.clone())),
            };
            if !watch.has_met_writer
                && let Err(error) = watch.verify()
            {
                if rereads < MAX_REREADS {
                    rereads += 1;
                    continue;
                }
                let versions = outcome.map_or_else(|it| it.0, |it| it.into_keys().collect());
                outcome = Err((versions, error));
            }
            self.ledger.lock().attempted.insert(name.clone(), Attempt::new(fingerprint, watch));
            return (outcome, room);
        }
    }

    /// Gives its steps, if it was an ensemble.
    fn remove(&self, name: &Name) -> Vec<Name> {
        let turn = self.take_turn(name);
        let steps = self.ledger.lock().forget(name);
        if self.models.unload(name, false) {
            tracing::info!("unloading model '{name}'");
        }
        drop(turn);
        self.follow(name, &[]);
        steps
    }

    fn require_explicit_mode(&self) -> Result<()> {
        if self.models.is_closed() {
            Err(Error::unavailable("the server is shutting down"))
        } else if matches!(self.mode, ControlMode::None | ControlMode::Poll) {
            Err(Error::unavailable(
                "clients may load and unload models only with --model-control-mode=explicit or on-demand",
            ))
        } else {
            Ok(())
        }
    }

    fn take_turn<'a>(&'a self, name: &'a Name) -> Turn<'a> {
        let mut ledger = self.ledger.lock();
        while !ledger.busy.insert(name.clone()) {
            self.turn_ended.wait(&mut ledger);
        }
        Turn(self, name)
    }
}

impl Ledger {
    /// Gives its steps, if it was an ensemble.
    fn forget(&mut self, name: &Name) -> Vec<Name> {
        self.attempted.remove(name);
        self.implied.remove(name);
        self.ensembles.remove(name).map(|ensemble| ensemble.steps()).unwrap_or_default()
    }
}

struct Turn<'a>(&'a Repository, &'a Name);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.ledger.lock().busy.remove(self.1);
        self.0.turn_ended.notify_all();
    }
}
