//! Notices that a model's files change while the model is loading, so that a load which hangs on a
//! broken file ends when someone mends the file.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use despina_base::threads;
use parking_lot::Mutex;

use super::{Repository, folder, source::ModelSource};
use crate::{
    Name,
    files::{
        FileListing, FileStamp, Kind, is_incidental,
        layout::{CONFIG_FILE, is_config},
    },
};

const FOLDER_SCAN_INTERVAL: Duration = Duration::from_secs(1);
const BUCKET_SCAN_INTERVAL: Duration = Duration::from_secs(5);

/// Scans a model's files for a change from time to time.
pub(super) struct ChangeMonitor {
    has_changed: Box<dyn Fn() -> bool + Send + Sync>,
    interval: Duration,
    scan: Mutex<ScanState>,
}

enum ScanState {
    DueAt(Instant),
    Running,
    FoundChange,
}

/// Which files of a model's folder a monitor looks at, besides its configs.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum MonitoredFiles {
    /// The model's code if it has any, and otherwise all its files.
    Usual,
    /// Of those, only the files named `model.*`. This is for a model whose earlier loads all met
    /// changes, which may therefore be the model's own work.
    MainOnly,
}

impl ChangeMonitor {
    fn new(interval: Duration, has_changed: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let scan = Mutex::new(ScanState::DueAt(Instant::now() + interval));
        Self { has_changed: Box::new(has_changed), interval, scan }
    }

    /// Returns whether a change has been found, and begins a scan if one is due. Each scan has a
    /// thread of its own, because it may be slow too.
    pub fn poll(self: Arc<Self>) -> bool {
        let mut scan = self.scan.lock();
        if matches!(*scan, ScanState::DueAt(due) if due <= Instant::now()) {
            let monitor = Arc::clone(&self);
            if threads::spawn("watch", move || monitor.run_scan()).is_ok() {
                *scan = ScanState::Running;
            }
        }
        matches!(*scan, ScanState::FoundChange)
    }

    fn run_scan(&self) {
        let began = Instant::now();
        let next = if (self.has_changed)() {
            ScanState::FoundChange
        } else {
            // A folder with very many files is scanned less often.
            ScanState::DueAt(Instant::now() + self.interval.max(10 * began.elapsed()))
        };
        *self.scan.lock() = next;
    }
}

impl Repository {
    /// Returns a monitor for the changes that make a load from `source` pointless, or `None` if that
    /// source cannot change.
    pub(super) fn change_monitor(
        &self,
        name: &Name,
        source: &ModelSource,
        monitored: MonitoredFiles,
    ) -> Option<ChangeMonitor> {
        if source.has_sent_files || !source.has_folder() {
            return None;
        }
        let folder = source.folder.clone();
        if source.temporary.is_some() {
            // A model in a bucket is copied to a new folder whenever its objects change.
            let repository = self.shared();
            let name = name.clone();
            return Some(ChangeMonitor::new(BUCKET_SCAN_INTERVAL, move || {
                let roots = &repository.roots;
                let current = roots.find(&name).and_then(|found| roots.locate(&name, &found));
                current.is_ok_and(|current| current.folder != folder)
            }));
        }
        let versions = folder::versions(&folder);
        let files = files_to_monitor(&folder, monitored);
        let stamps: Vec<_> = files.into_iter().map(|file| (FileStamp::of(&file), file)).collect();
        Some(ChangeMonitor::new(FOLDER_SCAN_INTERVAL, move || {
            folder::versions(&folder) != versions
                || stamps.iter().any(|(stamp, file)| FileStamp::of(file) != *stamp)
        }))
    }
}

/// Returns the files in a model's folder that the model itself will not write while it loads. A model
/// with code may download or convert its weights there, and a few generate some of their code.
fn files_to_monitor(folder: &Path, monitored: MonitoredFiles) -> Vec<PathBuf> {
    let mut files: Vec<PathBuf> = FileListing::of(folder, is_incidental)
        .entries
        .into_iter()
        .filter(|entry| matches!(entry.kind, Kind::File(_) | Kind::Other))
        .map(|entry| entry.path)
        .collect();
    let is_code = |file: &Path| file.extension().is_some_and(|extension| extension == "py");
    let has_code = files.iter().any(|file| is_code(file));
    files.retain(|file| {
        let is_usual = is_code(file) || !has_code;
        let is_main = file.file_stem().is_some_and(|stem| stem == "model");
        is_config(file) || (is_usual && (is_main || monitored == MonitoredFiles::Usual))
    });
    // A config that appears is a change too.
    files.push(CONFIG_FILE.into());
    files.into_iter().map(|file| folder.join(file)).collect()
}
