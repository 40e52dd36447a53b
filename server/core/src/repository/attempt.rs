//! From a model's source to its place in the table, or to the reason that it has none.

use std::{sync::Arc, thread};

use despina_tensor::{Error, Quoted, Result};

use super::{
    Repository,
    budget::Room,
    changes::{Attempt, Fingerprint, SETTLE_TIME},
    load::{Cause, Interruption, Load},
    loader::{Loaded, Source, Watch},
};
use crate::{Name, backend::Cancellation, models::LoadFailure};

/// How often a load begins again because its files changed under it.
const MAX_REREADS: usize = 2;

/// What came of reading a model's files.
struct Reading {
    /// A failure comes with the versions that were to load, if that is known.
    outcome: Result<Loaded, (Vec<u64>, Error)>,
    attempt: Attempt,
    /// It stays reserved until the models count for themselves.
    _room: Option<Room>,
}

impl Repository {
    /// Loads a model after its steps, and then sees to the ensembles that have it as a step, other
    /// than those that wait for this load.
    pub(super) fn bring_up(&self, load: Load<'_>, source: Result<Source>) -> Result<()> {
        if load.cause == Cause::Demand && self.stays_as_loaded(load.name, load.cause) {
            return self.resume(load);
        }
        let outcome = self.load_until_unchanged(&load, source);
        self.follow_load(load);
        outcome
    }

    fn load_until_unchanged(&self, load: &Load<'_>, mut source: Result<Source>) -> Result<()> {
        // The next poll begins again by itself, once the files have settled.
        let mut restarts = if load.cause == Cause::Poll { 0 } else { MAX_REREADS };
        let mut changes = self.ledger.lock().attempted.get(load.name).map_or(0, Attempt::changes);
        loop {
            let is_wary = changes >= MAX_REREADS;
            load.watch(source.as_ref().ok().and_then(|it| self.watch(load.name, it, is_wary)));
            if let Some(outcome) = self.load_once(load, &source, restarts > 0) {
                return outcome;
            }
            tracing::info!(
                "model '{}' changed while it was loading, which begins again",
                load.name
            );
            restarts -= 1;
            changes += 1;
            load.watch(None);
            thread::sleep(SETTLE_TIME);
            source = source.and_then(|old| {
                let located = load.locate()?;
                Ok(Source { config: old.config, is_sent: old.is_sent, ..located })
            });
        }
    }

    /// Gives `None` if the load is to begin again.
    fn load_once(
        &self,
        load: &Load<'_>,
        source: &Result<Source>,
        may_restart: bool,
    ) -> Option<Result<()>> {
        let name = load.name;
        let fingerprint = Fingerprint::of(source);
        let (steps, is_optional) =
            source.as_ref().map(|source| self.loader.peek(source)).unwrap_or_default();
        let must_restart =
            || may_restart && load.interruption() == Some(Interruption::FilesChanged);
        // Before its turn is taken, so that no one waits for a turn while holding another.
        let loaded = self.load_steps(load, &steps);
        let wait = || self.take_turn(name, || load.check());
        // An ensemble must keep its steps by now, and whoever has its turn waits for no room.
        let turn = match steps.is_empty() {
            true => self.budget.while_blocked(load.rank, name, wait),
            false => wait(),
        };
        let turn = match turn {
            _ if must_restart() => return None,
            Ok(turn) => turn,
            Err(error) => return Some(Err(error)),
        };
        // Another thread may have loaded it while this one waited.
        let is_done = match load.cause {
            Cause::StartUp => self.ledger.lock().attempted.contains_key(name),
            Cause::Demand => self.models.is_served(name),
            Cause::Poll => self.change(name, source).is_none(),
            Cause::Request => false,
        };
        if is_done {
            return Some(Ok(()));
        }
        let had_steps = self.serves_all(&steps);
        let reading = self.read_supervised(load, loaded.and(source.clone()), fingerprint);
        if must_restart() {
            return None;
        }
        let outcome = self.publish(name, reading, load.cause == Cause::StartUp && !is_optional);
        if let (Ok(source), Err(_), false) = (source, &outcome, steps.is_empty()) {
            self.note_refused(name, source.clone(), steps);
            drop(turn);
            // A step that has come meanwhile did not know of this ensemble yet.
            if !had_steps && load.interruption().is_none() {
                self.refresh(name, true);
            }
        }
        Some(outcome)
    }

    /// Loads a model whose turn the caller has, and whose steps are served.
    pub(super) fn attempt(&self, name: &Name, source: Source) -> Result<()> {
        let load = Load::new(self, name, Cause::Request, None, Arc::default());
        let source = Ok(source);
        let fingerprint = Fingerprint::of(&source);
        self.publish(name, self.read_supervised(&load, source, fingerprint), false)
    }

    fn read_supervised(
        &self,
        load: &Load<'_>,
        source: Result<Source>,
        fingerprint: Fingerprint,
    ) -> Reading {
        self.models.begin_load(load.name);
        let repository = self.shared();
        let name = load.name.clone();
        let rank = load.rank;
        let first = fingerprint.clone();
        let reading = source.and_then(|source| {
            self.loader.run(load, move |cancellation| {
                repository.read(&name, rank, source, first, cancellation)
            })
        });
        reading.unwrap_or_else(|error| {
            let attempt = match load.interruption() {
                None | Some(Interruption::TimedOut) => Attempt::new(fingerprint, Watch::default()),
                Some(Interruption::Unwanted) => Attempt::unfinished(0),
                Some(Interruption::FilesChanged) => {
                    let ledger = self.ledger.lock();
                    Attempt::unfinished(
                        1 + ledger.attempted.get(load.name).map_or(0, Attempt::changes),
                    )
                }
            };
            Reading { outcome: Err((Vec::new(), error)), attempt, _room: None }
        })
    }

    /// Loads a model's versions from files that did not change meanwhile. It changes nothing that is
    /// served, because the load may have been given up by the time it returns.
    fn read(
        self: Arc<Self>,
        name: &Name,
        rank: u64,
        source: Source,
        mut fingerprint: Fingerprint,
        cancellation: &Cancellation,
    ) -> Reading {
        let mut rereads = 0;
        let room = Room::new(Arc::clone(&self), name, rank, cancellation);
        loop {
            let mut watch = Watch::default();
            let mut outcome = (self.loader)
                .load(name, &source, &self.models, &mut watch, &room, cancellation)
                .and_then(|loaded| room.check(loaded));
            let mut begins_again = room.has_given_way();
            if !begins_again
                && !watch.has_met_writer
                && let Err(error) = watch.verify()
            {
                rereads += 1;
                begins_again = rereads <= MAX_REREADS;
                let versions = outcome.map_or_else(|it| it.0, |loaded| loaded.numbers());
                outcome = Err((versions, error));
            }
            if !begins_again || cancellation.is_cancelled() {
                let attempt = Attempt::new(fingerprint, watch);
                return Reading { outcome, attempt, _room: Some(room) };
            }
            room.release();
            fingerprint = Fingerprint::of(&Ok(source.clone()));
        }
    }

    fn publish(&self, name: &Name, reading: Reading, at_start_up: bool) -> Result<()> {
        self.ledger.lock().attempted.insert(name.clone(), reading.attempt);
        match reading.outcome {
            Ok(loaded) => {
                let versions = loaded.commit();
                self.note_loaded(name, &versions);
                self.models.end_load(name, Ok(versions));
                Ok(())
            }
            Err((versions, error)) => {
                tracing::error!("cannot load model {}: {error}", Quoted(name));
                let failure = LoadFailure { versions, reason: error.to_string(), at_start_up };
                self.models.end_load(name, Err(failure));
                Err(error)
            }
        }
    }
}
