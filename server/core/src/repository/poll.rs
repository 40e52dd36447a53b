//! Poll mode: loads the models whose files have changed, and unloads those whose folders have gone.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use despina_base::threads;
use despina_tensor::Result;

use super::{
    Repository,
    active_load::{ActiveLoad, CHECK_INTERVAL, LoadCause},
    roots::ModelLocations,
    source::ModelSource,
};
use crate::Name;

/// A poll loads changed files only if they then stay as they are for this long. A copy of several
/// files has none open between them, and a writer on another machine cannot be seen at all.
pub(super) const SETTLE_TIME: Duration = Duration::from_millis(500);

/// The most loads begun by polls that may wait for a permit, each on a thread. Beyond that, the poll
/// itself waits.
const MAX_QUEUED_LOADS: usize = 256;

impl Repository {
    /// Begins to bring the served models in line with the files. It waits for no load to end, and
    /// skips the models whose loads are still under way.
    pub fn poll(&self) {
        // A repository that cannot be read for a moment must not look like an empty one.
        let mut locations = match self.roots.scan() {
            Ok(locations) => locations,
            Err(error) => {
                tracing::error!("{error}; the models stay as they are");
                return;
            }
        };
        let known: Vec<Name> = self.state.lock().last_loads.keys().cloned().collect();
        for name in &known {
            if !locations.contains_key(name) && !self.is_loading_or_queued(name) {
                self.remove_model(name);
            }
        }
        // Only a download tells whether a model in a bucket has changed, so that is left to the
        // model's own thread.
        let (in_buckets, in_folders): (Vec<Name>, Vec<Name>) = locations
            .keys()
            .filter(|name| !self.is_loading_or_queued(name))
            .cloned()
            .partition(|name| self.roots.is_in_bucket(name, &locations));
        let (settled, unsettled) = self.find_changed(in_folders, &locations);
        // An ensemble must not load the unsettled ones as its steps either.
        for name in &unsettled {
            locations.remove(name);
        }
        let locations = Arc::new(locations);
        for name in settled.into_iter().chain(in_buckets) {
            self.begin_polled_load(name, &locations);
        }
    }

    fn is_loading_or_queued(&self, name: &Name) -> bool {
        let state = self.state.lock();
        state.is_loading(name) || state.queued_by_poll.contains(name)
    }

    /// Returns the models whose files have changed and then settled, and those whose files are still
    /// changing.
    fn find_changed(&self, names: Vec<Name>, locations: &ModelLocations) -> (Vec<Name>, Vec<Name>) {
        let fingerprint_of =
            |name: &str| self.changed_fingerprint(name, &self.roots.locate(name, locations));
        let changed: Vec<_> = names
            .into_iter()
            .filter_map(|name| fingerprint_of(&name).map(|fingerprint| (name, fingerprint)))
            .collect();
        if !changed.is_empty() {
            thread::sleep(SETTLE_TIME);
        }
        let mut settled = Vec::new();
        let mut unsettled = Vec::new();
        for (name, first) in changed {
            if fingerprint_of(&name) == Some(first) {
                settled.push(name);
            } else {
                unsettled.push(name);
            }
        }
        (settled, unsettled)
    }

    fn begin_polled_load(&self, name: Name, locations: &Arc<ModelLocations>) {
        let mut state = self.state.lock();
        while state.queued_by_poll.len() >= MAX_QUEUED_LOADS {
            self.state_changed.wait_for(&mut state, CHECK_INTERVAL);
        }
        state.queued_by_poll.insert(name.clone());
        drop(state);
        let spawned = threads::spawn("poll", {
            let name = name.clone();
            let repository = self.shared();
            let locations = Arc::clone(locations);
            move || repository.run_polled_load(&name, &locations)
        });
        if let Err(error) = spawned {
            self.state.lock().queued_by_poll.remove(&name);
            tracing::error!("{error}; the next poll tries again");
        }
    }

    fn run_polled_load(&self, name: &Name, locations: &ModelLocations) {
        let concurrency = self.poll_threads.load(Relaxed);
        let permit = self.load_permits.acquire(concurrency, || self.models.is_closed());
        // The load is registered before the name leaves the queue, so that no poll sees neither.
        let load = ActiveLoad::new(self, name, LoadCause::Poll, Some(locations), Arc::default());
        self.state.lock().queued_by_poll.remove(name);
        let Some(_permit) = permit else { return };
        let source = load.locate();
        // The model may have been loaded meanwhile, as a step of an ensemble.
        if self.needs_load(&load, &source) {
            // A failure is in the log and in the index, and is not retried until a file changes.
            let _ = self.run_load(load, source);
        }
    }

    /// Returns whether a model's files have changed since its last load. For a poll, they must also
    /// have settled.
    pub(super) fn needs_load(&self, load: &ActiveLoad<'_>, source: &Result<ModelSource>) -> bool {
        let Some(first) = self.changed_fingerprint(load.name, source) else { return false };
        // The poll itself has already seen the models in folders settle.
        let is_downloaded = source.as_ref().is_ok_and(|source| source.temporary.is_some());
        if load.cause != LoadCause::Poll || !is_downloaded {
            return true;
        }
        thread::sleep(SETTLE_TIME);
        self.changed_fingerprint(load.name, &load.locate()) == Some(first)
    }
}
