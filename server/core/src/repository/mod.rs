//! Model repositories: which models to serve, and loading, reloading and unloading them.
//!
//! Every method here may block on files and on a backend, so none belongs on an async worker.

mod folder;
mod loader;
mod overrides;
mod steps;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::Arc,
    thread,
};

use despina_tensor::{Error, Quoted, Result};
use parking_lot::{Condvar, Mutex};

use self::{folder::Fingerprint, loader::Source};
pub use self::{
    folder::{has_versions, is_model_folder, model_folders},
    loader::Loader,
    overrides::Overrides,
};
use crate::{IndexEntry, Models, Name, State, models::LoadFailure, spelling};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ControlMode {
    None,
    Poll,
    Explicit,
}

pub struct Repository {
    roots: Vec<PathBuf>,
    /// Models that have no folder, with their configs in JSON.
    loose: BTreeMap<Name, String>,
    mode: ControlMode,
    loader: Loader,
    models: Arc<Models>,
    ledger: Mutex<Ledger>,
    turn_ended: Condvar,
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
        mut roots: Vec<PathBuf>,
        loose: BTreeMap<Name, String>,
        mode: ControlMode,
        loader: Loader,
        models: Arc<Models>,
    ) -> Result<Self> {
        for name in loose.keys() {
            folder::check_name(name).map_err(|error| error.context(Quoted(name)))?;
        }
        let mut seen = BTreeSet::new();
        roots.retain(|root| seen.insert(root.canonicalize().unwrap_or_else(|_| root.clone())));
        let repository = Self {
            roots,
            loose,
            mode,
            loader,
            models,
            ledger: Mutex::default(),
            turn_ended: Condvar::new(),
        };
        repository.scan()?;
        Ok(repository)
    }

    /// Loads what is to be served from the start, `threads` models at a time. That is every model,
    /// or in explicit mode those with no folder and those in `names`, where `*` means all.
    pub fn start(&self, names: &[String], threads: usize) -> Result<()> {
        let found = self.scan()?;
        let names: BTreeSet<Name> =
            if self.mode != ControlMode::Explicit || names.iter().any(|name| name == "*") {
                found.keys().cloned().collect()
            } else {
                names.iter().map(Name::from).chain(self.loose.keys().cloned()).collect()
            };
        let queue = Mutex::new(names.iter());
        let next = || queue.lock().next();
        thread::scope(|scope| {
            for _ in 0..threads.max(1).min(names.len()) {
                scope.spawn(|| {
                    while let Some(name) = next() {
                        // The failure is in the log and the index.
                        let _ = self.bring_up(
                            name,
                            self.locate(name, &found),
                            &found,
                            Cause::StartUp,
                            &[],
                        );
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
        let source = overrides.apply(|| self.locate(name, &self.scan()?)).map_err(failed)?;
        let (name, found) = (Name::from(name), self.scan().unwrap_or_default());
        self.ledger.lock().implied.remove(&name);
        self.bring_up(&name, Ok(source), &found, Cause::Request, &[]).map_err(failed)
    }

    /// Returns at once. Requests that were accepted still finish.
    pub fn unload(&self, name: &str, with_steps: bool) -> Result<()> {
        self.require_explicit_mode()?;
        let steps = self.remove(&name.into());
        if with_steps {
            self.remove_implied(steps);
        }
        Ok(())
    }

    /// Brings the served models in line with the files.
    pub fn poll(&self) {
        // A repository that cannot be read for a moment must not look like an empty one.
        let found = match self.scan() {
            Ok(found) => found,
            Err(error) => return tracing::error!("{error}; the models stay as they are"),
        };
        let attempted = self.ledger.lock().attempted.clone();
        attempted
            .keys()
            .filter(|name| !found.contains_key(*name))
            .for_each(|name| _ = self.remove(name));
        for name in found.keys() {
            let source = self.locate(name, &found);
            let fingerprint = source.as_ref().ok().map(|source| Fingerprint::of(&source.folder));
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
        let mut untouched = self.scan()?;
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
        found: &BTreeMap<Name, Vec<PathBuf>>,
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
        let fingerprint = source.as_ref().ok().map(|source| Fingerprint::of(&source.folder));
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
        let outcome = match source {
            Ok(source) => self.loader.load(name, &source, &self.models, unchanged),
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
        let (turn, mut ledger) = (self.take_turn(name), self.ledger.lock());
        ledger.attempted.remove(name);
        ledger.served.remove(name);
        ledger.implied.remove(name);
        let steps = ledger.ensembles.remove(name).map(|it| it.1).unwrap_or_default();
        drop(ledger);
        if self.models.unload(name) {
            tracing::info!("unloading model '{name}'");
        }
        drop(turn);
        self.follow(name, &[]);
        steps
    }

    fn scan(&self) -> Result<BTreeMap<Name, Vec<PathBuf>>> {
        let loose = self.loose.keys().map(|name| (name.clone(), vec![PathBuf::new()]));
        let mut found = BTreeMap::from_iter(loose);
        for root in &self.roots {
            for (name, folder) in model_folders(root)? {
                found.entry(name).or_default().push(folder);
            }
        }
        Ok(found)
    }

    fn locate(&self, name: &str, found: &BTreeMap<Name, Vec<PathBuf>>) -> Result<Source> {
        match found.get(name).map_or(&[][..], Vec::as_slice) {
            [folder] => {
                let config = self.loose.get(name).cloned();
                Ok(Source { folder: folder.clone(), config, uploaded: None })
            }
            [.., folder] if self.loose.contains_key(name) => Err(Error::invalid(format!(
                "{} has that name too; serve this one as NAME=SOURCE",
                folder.display()
            ))),
            [] => {
                let advice = spelling::advice(name, found.keys().map(Name::as_str));
                Err(Error::invalid(format!("no repository has a folder of that name; {advice}")))
            }
            folders => Err(Error::invalid(format!(
                "it is in more than one repository, at {folders:?}; rename all but one"
            ))),
        }
    }

    fn require_explicit_mode(&self) -> Result<()> {
        if self.models.is_closed() {
            Err(Error::unavailable("the server is shutting down"))
        } else if self.mode != ControlMode::Explicit {
            Err(Error::unavailable(
                "clients may load and unload models only with --model-control-mode=explicit",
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

struct Turn<'a>(&'a Repository, &'a Name);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.ledger.lock().busy.remove(self.1);
        self.0.turn_ended.notify_all();
    }
}
