//! Whether a model's files have changed since its last load or during one, and following them in poll mode.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use despina_base::threads;
use despina_tensor::Result;

use super::{
    CONFIG_FILE, Repository, folder,
    load::{CHECK_INTERVAL, Cause, FileWatch, Load},
    loader::{Source, Watch},
    roots::Found,
};
use crate::{
    Name,
    files::{Kind, Listing, Scope, Stamp, Tree, is_config, is_incidental},
};

/// A poll loads changed files only if they then stay as they are for this long. A copy of several
/// files has none open between them, and a writer on another machine cannot be seen at all.
pub(super) const SETTLE_TIME: Duration = Duration::from_millis(500);
/// How often the files of a load that is under way are looked at, in a folder and in a bucket.
const FOLDER_LOOK_INTERVAL: Duration = Duration::from_secs(1);
const BUCKET_LOOK_INTERVAL: Duration = Duration::from_secs(5);

/// The most loads of polls that wait for a slot, each on a thread. Beyond that, the poll itself waits.
const MAX_POLLED: usize = 256;

/// Changes whenever a model's files do. It is empty for a model that cannot be located.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Fingerprint(Vec<u64>);

/// What the last load of a model saw, whether or not it succeeded.
#[derive(Clone)]
pub(super) struct Attempt {
    /// `None` if the files were still being written, or the load was cut short.
    fingerprint: Option<Fingerprint>,
    named: Vec<Arc<Tree>>,
    changes: usize,
}

impl Fingerprint {
    /// Without what the model reads outside its folder.
    pub fn of(source: &Result<Source>) -> Self {
        let folder = source.iter().map(|source| {
            Tree::new(&source.folder, Scope::Visible, source.temporary.is_some()).full_hash()
        });
        Self(folder.collect())
    }
}

impl Attempt {
    /// `fingerprint` is from before the load, so that a change during it is seen by the next poll.
    pub fn new(mut fingerprint: Fingerprint, watch: Watch) -> Self {
        fingerprint.0.extend(watch.named.iter().map(|tree| tree.essential_hash()));
        Self {
            fingerprint: Some(fingerprint).filter(|_| !watch.has_met_writer),
            named: watch.named,
            changes: 0,
        }
    }

    /// For a load that says nothing about its files, which the next poll therefore tries again.
    pub fn unfinished(changes: usize) -> Self {
        Self { fingerprint: None, named: Vec::new(), changes }
    }

    /// How many loads in a row have been given up because the files changed.
    pub fn changes(&self) -> usize {
        self.changes
    }
}

impl Repository {
    /// Begins to bring the served models in line with the files. It waits for no load to end, and
    /// passes over the models whose loads are still under way.
    pub fn poll(&self) {
        // A repository that cannot be read for a moment must not look like an empty one.
        let mut found = match self.roots.scan() {
            Ok(found) => found,
            Err(error) => return tracing::error!("{error}; the models stay as they are"),
        };
        let is_at_rest = |name: &&Name| {
            let ledger = self.ledger.lock();
            !ledger.is_loading(name) && !ledger.polled.contains(*name)
        };
        let attempted = Vec::from_iter(self.ledger.lock().attempted.keys().cloned());
        for name in attempted.iter().filter(|name| !found.contains_key(*name)).filter(is_at_rest) {
            self.remove(name);
        }
        // Only a download tells whether a model in a bucket has changed, so its own thread sees to that.
        let (mut due, local): (Vec<_>, Vec<_>) = (found.keys().filter(is_at_rest).cloned())
            .partition(|name| self.roots.is_remote(name, &found));
        let look = |name: &str| self.change(name, &self.roots.locate(name, &found));
        let changed =
            Vec::from_iter(local.iter().filter_map(|name| Some((name.clone(), look(name)?))));
        if !changed.is_empty() {
            thread::sleep(SETTLE_TIME);
        }
        let (settled, unsettled): (Vec<_>, Vec<_>) =
            changed.into_iter().partition(|(name, first)| look(name).as_ref() == Some(first));
        // Nor may an ensemble bring them in as its steps.
        for (name, _) in &unsettled {
            found.remove(name);
        }
        due.splice(..0, settled.into_iter().map(|(name, _)| name));
        let found = Arc::new(found);
        due.into_iter().for_each(|name| self.begin_polled_load(name, &found));
    }

    fn begin_polled_load(&self, name: Name, found: &Arc<Found>) {
        let mut ledger = self.ledger.lock();
        while ledger.polled.len() >= MAX_POLLED {
            self.ledger_changed.wait_for(&mut ledger, CHECK_INTERVAL);
        }
        ledger.polled.insert(name.clone());
        drop(ledger);
        let polled = name.clone();
        let repository = self.shared();
        let found = Arc::clone(found);
        let started = threads::spawn("poll", move || {
            let count = repository.poll_threads.load(Relaxed);
            let slot = repository.slots.take(count, || repository.models.is_closed());
            let load = Load::new(&repository, &name, Cause::Poll, Some(&found), Arc::default());
            repository.ledger.lock().polled.remove(&name);
            let Some(_slot) = slot else { return };
            let source = load.locate();
            // It may have been loaded meanwhile, as a step.
            if repository.is_due(&load, &source) {
                // The failure is in the log and the index, and is not retried until a file changes.
                let _ = repository.bring_up(load, source);
            }
        });
        if let Err(error) = started {
            self.ledger.lock().polled.remove(&polled);
            tracing::error!("{error}; the next poll tries again");
        }
    }

    /// Whether a model's files have changed since its last load, and for a poll, have settled.
    pub(super) fn is_due(&self, load: &Load<'_>, source: &Result<Source>) -> bool {
        let Some(first) = self.change(load.name, source) else { return false };
        // The poll itself has seen the models in folders settle.
        if load.cause != Cause::Poll || !source.as_ref().is_ok_and(|it| it.temporary.is_some()) {
            return true;
        }
        thread::sleep(SETTLE_TIME);
        self.change(load.name, &load.locate()) == Some(first)
    }

    /// The fingerprint of a model's files, unless it is the one that its last load saw.
    pub(super) fn change(&self, name: &str, source: &Result<Source>) -> Option<Fingerprint> {
        let mut now = Fingerprint::of(source);
        let Some(last) = self.ledger.lock().attempted.get(name).cloned() else { return Some(now) };
        now.0.extend(last.named.iter().map(|tree| tree.again().essential_hash()));
        Some(now).filter(|now| last.fingerprint.as_ref() != Some(now))
    }

    /// Watches for the changes that make a load from `source` pointless. With `is_wary`, earlier loads
    /// have met changes too, which may therefore be the model's own work.
    pub(super) fn watch(&self, name: &Name, source: &Source, is_wary: bool) -> Option<FileWatch> {
        let folder = source.folder.clone();
        if source.has_sent_files || folder.as_os_str().is_empty() {
            return None;
        }
        if source.temporary.is_some() {
            let repository = self.shared();
            let name = name.clone();
            return Some(FileWatch::new(BUCKET_LOOK_INTERVAL, move || {
                let roots = &repository.roots;
                let now = roots.find(&name).and_then(|found| roots.locate(&name, &found));
                now.is_ok_and(|now| now.folder != folder)
            }));
        }
        let versions = folder::versions(&folder);
        let files = decisive_files(&folder, is_wary).into_iter();
        let stamps = Vec::from_iter(files.map(|file| (Stamp::of(&file), file)));
        Some(FileWatch::new(FOLDER_LOOK_INTERVAL, move || {
            folder::versions(&folder) != versions
                || stamps.iter().any(|(stamp, file)| Stamp::of(file) != *stamp)
        }))
    }
}

/// The files in a model's folder that the model itself will not write while it loads. One that has
/// code may download or convert its weights there, and a few generate some of their code.
fn decisive_files(folder: &Path, is_wary: bool) -> Vec<PathBuf> {
    let entries = Listing::of(folder, is_incidental).entries.into_iter();
    let files = entries.filter(|entry| matches!(entry.kind, Kind::File(_) | Kind::Other));
    let mut files = Vec::from_iter(files.map(|entry| entry.path));
    let is_code = |file: &Path| file.extension().is_some_and(|ending| ending == "py");
    let has_code = files.iter().any(|file| is_code(file));
    files.retain(|file| {
        let is_main = file.file_stem().is_some_and(|stem| stem == "model");
        is_config(file) || ((is_code(file) || !has_code) && (is_main || !is_wary))
    });
    // A config that appears is a change too.
    files.push(CONFIG_FILE.into());
    files.into_iter().map(|file| folder.join(file)).collect()
}
