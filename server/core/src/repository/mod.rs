//! Model repositories: which models to serve, and loading, reloading and unloading them.
//!
//! Every method here may block on files and on a backend, so none belongs on an async worker.

mod budget;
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

use self::{
    budget::{Budget, Room},
    demand::Demand,
    folder::Fingerprint,
    loader::Source,
    roots::{Found, Roots},
};
pub use self::{
    folder::{has_versions, is_model_folder, model_folders},
    loader::Loader,
    overrides::Overrides,
    roots::{Bucket, Root},
};
use crate::{IndexEntry, Models, Name, State, models::LoadFailure};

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
    /// Each model's files as they were at the last attempt, whether or not it succeeded.
    attempted: BTreeMap<Name, Option<Fingerprint>>,
    /// The files that each served model came from, unless it was overridden.
    served: BTreeMap<Name, Fingerprint>,
    /// Each ensemble as it was at its last attempt, with its steps.
    ensembles: BTreeMap<Name, (Source, Vec<Name>)>,
    /// Those that were loaded only as steps.
    implied: BTreeSet<Name>,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    StartUp,
    Poll,
    Request,
}

impl Repository {
    pub fn open(
        roots: Vec<Root>,
        loose: BTreeMap<Name, String>,
        mode: ControlMode,
        loader: Loader,
        models: Arc<Models>,
    ) -> Result<Arc<Self>> {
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

    /// Brings the served models in line with the files.
    pub fn poll(&self) {
        // A repository that cannot be read for a moment must not look like an empty one.
        let found = match self.roots.scan() {
            Ok(found) => found,
            Err(error) => return tracing::error!("{error}; the models stay as they are"),
        };
        let attempted = self.ledger.lock().attempted.clone();
        attempted
            .keys()
            .filter(|name| !found.contains_key(*name))
            .for_each(|name| _ = self.remove(name));
        for name in found.keys() {
            let source = self.roots.locate(name, &found);
            let fingerprint = source.as_ref().ok().map(Source::fingerprint);
            if self.ledger.lock().attempted.get(name) != Some(&fingerprint) {
                // The failure is in the log and the index, and is not retried until a file changes.
                let _ = self.bring_up(name, source, &found, Cause::Poll, &[]);
            }
        }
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
        let (steps, is_optional) =
            source.as_ref().map(|it| self.loader.peek(it)).unwrap_or_default();
        // Before its turn is taken, so that no one waits for a turn while holding another.
        let loaded = self.load_steps(&steps, found, cause, &[trail, &[name.as_str()]].concat());
        let (turn, mut ledger) = (self.take_turn(name), self.ledger.lock());
        if cause == Cause::StartUp && ledger.attempted.contains_key(name) {
            return Ok(());
        }
        if let Some(source) = source.as_ref().ok().filter(|_| !steps.is_empty()) {
            ledger.ensembles.insert(name.clone(), (source.clone(), steps));
        }
        drop(ledger);
        let outcome =
            self.attempt(name, loaded.and(source), cause == Cause::StartUp && !is_optional);
        let is_ensemble = |it: &Arc<crate::Model>| !crate::ensemble::steps(it.config()).is_empty();
        if outcome.is_ok()
            && !self.models.versions(name).unwrap_or_default().iter().any(is_ensemble)
        {
            self.ledger.lock().ensembles.remove(name);
        }
        drop(turn);
        self.follow(name, trail);
        outcome
    }

    fn attempt(&self, name: &Name, source: Result<Source>, at_start_up: bool) -> Result<()> {
        // Taken before the files are read, so that a change during the load is seen by the next poll.
        let fingerprint = source.as_ref().ok().map(Source::fingerprint);
        let plain = fingerprint
            .clone()
            .filter(|_| source.as_ref().is_ok_and(|source| source.config.is_none()));
        let served = self.ledger.lock().served.get(name).cloned();
        let unchanged = |version| {
            served
                .as_ref()
                .zip(plain.as_ref())
                .is_some_and(|(old, new)| old.agrees_on(new, version))
        };

        self.models.begin_load(name);
        let room = Room::new(self, name);
        let outcome = match source {
            Ok(source) => (self
                .loader
                .load(name, &source, &self.models, unchanged, &|bytes| room.make(bytes)))
            .and_then(|versions| room.check(versions)),
            Err(error) => Err((Vec::new(), error)),
        };
        let mut ledger = self.ledger.lock();
        ledger.attempted.insert(name.clone(), fingerprint);
        match (&outcome, plain) {
            (Ok(_), Some(plain)) => _ = ledger.served.insert(name.clone(), plain),
            (Ok(_), None) => _ = ledger.served.remove(name),
            (Err(_), _) => {}
        }
        drop(ledger);
        match outcome {
            Ok(versions) => {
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
        self.served.remove(name);
        self.implied.remove(name);
        self.ensembles.remove(name).map(|it| it.1).unwrap_or_default()
    }
}

struct Turn<'a>(&'a Repository, &'a Name);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.ledger.lock().busy.remove(self.1);
        self.0.turn_ended.notify_all();
    }
}
