//! Loads each version of one model, or keeps the version that is already being served.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{Arc, Weak},
    time::Instant,
};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

use super::{
    FileTracker, LoadError, LoadedVersions, Loader,
    model_config::CheckedConfig,
    planning::{PlannedVersion, StartOptions, VersionPlanner},
    report_findings,
    reuse::{self, InstanceUpdate, Reuse},
};
use crate::{
    Model, Models, Signature,
    backend::{Cancellation, ModelLease},
    ensemble::{self, StepModel},
    files::{LoadedFiles, TreeScope, layout::is_documentation},
    repository::{memory_budget::MemoryReservation, source::ModelSource},
    scheduler::{InstanceId, PendingResize, SchedulerHandover},
};

/// What the versions of one load share, and the versions that are done so far.
struct VersionLoader<'a> {
    loader: &'a Loader,
    source: &'a ModelSource,
    checked: &'a CheckedConfig,
    models: &'a Models,
    reservation: &'a MemoryReservation,
    tracker: &'a mut FileTracker,
    loaded: LoadedVersions,
    /// The versions that stay as they are. They are held weakly, so that they can still be unloaded if
    /// another version hangs.
    unchanged: Vec<(Weak<Model>, LoadedFiles)>,
}

impl Loader {
    /// Loads every version that the config selects, or none. Of a version that is being served, it
    /// keeps what has not changed.
    pub(in crate::repository) fn load(
        &self,
        name: &str,
        source: &ModelSource,
        models: &Models,
        tracker: &mut FileTracker,
        reservation: &MemoryReservation,
        cancellation: &Cancellation,
    ) -> Result<LoadedVersions, LoadError> {
        let common = tracker.track(source, &source.folder, TreeScope::Common)?;
        let mut findings = Vec::new();
        let checked = self.read_checked_config(name, source, &mut findings);
        let mut checked = report_findings(checked, findings)?;
        checked.draft.has_fixed_files = source.temporary.is_some();
        checked.draft.cancellation = cancellation.clone();
        let config = Arc::new(checked.draft.written_config());
        let documentation = if may_read_documentation(&checked) {
            Some(tracker.track(source, &source.folder, TreeScope::Documentation)?)
        } else {
            None
        };

        let mut version_loader = VersionLoader {
            loader: self,
            source,
            checked: &checked,
            models,
            reservation,
            tracker,
            loaded: LoadedVersions::default(),
            unchanged: Vec::new(),
        };
        let with_versions =
            |error| LoadError { versions: checked.versions.keys().copied().collect(), error };
        for (&version, folder) in &checked.versions {
            cancellation.check().map_err(with_versions)?;
            let version_files = version_loader.tracker.track(source, folder, TreeScope::Whole);
            let files = LoadedFiles {
                config: Arc::clone(&config),
                common: Arc::clone(&common),
                documentation: documentation.clone(),
                version: version_files.map_err(with_versions)?,
                external: Vec::new(),
                late: Vec::new(),
                has_sent_config: source.has_sent_config,
            };
            version_loader.load_or_keep(version, folder, files).map_err(with_versions)?;
        }
        version_loader.finish().map_err(with_versions)
    }
}

/// Returns whether a change to a file such as `README.md` could change the model. A model that has code
/// may read any file in its folder. Any other reads only the files that its config names.
fn may_read_documentation(checked: &CheckedConfig) -> bool {
    let config = &checked.draft.config;
    let labels = config.output.iter().map(|output| &output.label_filename);
    let parameters = config.parameters.values().map(|parameter| &parameter.string_value);
    checked.backend.traits().runs_model_code
        || labels.chain(parameters).any(|file| is_documentation(Path::new(file)))
}

impl VersionLoader<'_> {
    /// Loads one version, or keeps all or part of it if it is being served. `files` is what it would be
    /// loaded from.
    fn load_or_keep(&mut self, version: u64, folder: &Path, files: LoadedFiles) -> Result<()> {
        let name = &self.checked.draft.config.name;
        let Some(served) = self.models.served_version(name, version) else {
            let model =
                self.load_with_retries(version, folder, &files, &SchedulerHandover::default())?;
            self.add_new(model);
            return Ok(());
        };
        let reuse = if self.source.has_folder() {
            Reuse::decide(&served, self.checked, &files, self.models)
        } else {
            // The model only names a source, and only its backend can tell whether that has changed.
            Reuse::Nothing
        };
        if !matches!(reuse, Reuse::Nothing) {
            if let Some(served_files) = &served.files {
                self.tracker.external.extend(served_files.outside_folder());
            }
            if let Some(cache) = &served.cache {
                cache.clear();
            }
        }
        // The new model goes on with the old statistics, so that no counter falls back to zero.
        let statistics = Arc::clone(&served.statistics);
        let handover = match reuse {
            Reuse::Everything => {
                self.unchanged.push((Arc::downgrade(&served), files));
                return Ok(());
            }
            // Every instance that the new config wants is running already.
            Reuse::Scheduler(kept) if !kept.contains(&None) => {
                self.remove_instances(served, &files, kept.into_iter().flatten().collect());
                return Ok(());
            }
            Reuse::Scheduler(kept) => {
                SchedulerHandover { earlier: Some(served), kept, ..Default::default() }
            }
            Reuse::Nothing => {
                // The old version must be free to unload while the new one loads.
                drop(served);
                SchedulerHandover::default()
            }
        };
        let model = self.load_with_retries(version, folder, &files, &handover)?;
        let model = Model { statistics, ..model };
        match handover.earlier.zip(handover.outcome.into_inner()) {
            Some((served, resize)) => self.add_instances(&served, model, resize),
            None => self.add_new(model),
        }
        Ok(())
    }

    /// Adds a version that shares nothing with a served one.
    fn add_new(&mut self, model: Model) {
        tracing::info!(
            "loaded model '{}' version {} on {} in {:.0?}",
            model.name(),
            model.version,
            model.engine,
            model.load_duration
        );
        self.loaded.versions.insert(model.version, Arc::new(model));
    }

    /// Adds a served version that goes on with only its `kept` instances.
    fn remove_instances(&mut self, served: Arc<Model>, files: &LoadedFiles, kept: Vec<InstanceId>) {
        let running = served.instances.as_ref().expect("only a running scheduler is reused");
        let resize = running.keeping(kept);
        let model = reuse::with_new_config(Arc::clone(&served), files).sharing_scheduler();
        let model = Model { instances: Some(resize.running.clone()), ..model };
        self.add_resized(&served, model, resize, ModelLease::default());
    }

    /// Adds a served version that gets new instances. `model` comes with only those instances' memory
    /// and files.
    fn add_instances(&mut self, served: &Model, mut model: Model, resize: PendingResize) {
        let added = std::mem::replace(&mut model.lease, served.lease.clone());
        if let (Some(files), Some(served_files)) = (&mut model.files, &served.files) {
            files.late.extend(served_files.late.iter().cloned());
        }
        self.add_resized(served, model, resize, added);
    }

    /// Adds a version whose instances change when the load is committed.
    fn add_resized(
        &mut self,
        served: &Model,
        model: Model,
        resize: PendingResize,
        added: ModelLease,
    ) {
        let old_ids = served.instances.as_ref().map_or(&[][..], |running| running.ids());
        let kept_count = old_ids.iter().filter(|id| resize.running.ids().contains(id)).count();
        let bytes_per_instance = served.lease.0.counted_bytes() / old_ids.len().max(1);
        let kept_bytes = bytes_per_instance * kept_count;
        let version = model.version;
        self.loaded.updates.push(InstanceUpdate { version, resize, kept_bytes, added });
        self.loaded.versions.insert(version, Arc::new(model));
    }

    /// Adds the versions that stay as they are, and returns all of them.
    fn finish(mut self) -> Result<LoadedVersions> {
        for (model, files) in self.unchanged {
            let unloaded = || Error::unavailable("it was unloaded during its load");
            let model = reuse::with_new_config(model.upgrade().ok_or_else(unloaded)?, &files);
            self.loaded.versions.insert(model.version, model);
        }
        Ok(self.loaded)
    }

    fn load_with_retries(
        &mut self,
        version: u64,
        folder: &Path,
        files: &LoadedFiles,
        handover: &SchedulerHandover,
    ) -> Result<Model> {
        let mut retries_left = self.loader.retries;
        loop {
            let attempt = || self.load_version(version, folder, files.clone(), handover);
            let result = catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|_| {
                Err(Error::internal("the backend panicked; the log has the details"))
            });
            let is_retry_pointless =
                self.checked.draft.cancellation.is_cancelled() || self.reservation.is_preempted();
            if result.is_ok() || retries_left == 0 || is_retry_pointless {
                return result;
            }
            // The failed attempt may have left a resize behind.
            handover.outcome.lock().take();
            retries_left -= 1;
        }
    }

    /// Plans one version, reserves its memory and starts it.
    fn load_version(
        &mut self,
        version: u64,
        folder: &Path,
        mut files: LoadedFiles,
        handover: &SchedulerHandover,
    ) -> Result<Model> {
        let began = Instant::now();
        // The folder is hashed before the model's own code can add to it.
        self.hash_if_wanted(&files);
        let mut findings = Vec::new();
        let mut draft = self.checked.draft.fork();
        let planner = VersionPlanner {
            backend: &*self.checked.backend,
            version_folder: folder,
            may_download: true,
            find_step: &|name, version| {
                ensemble::resolve(self.models, name, version).map(StepModel::Served)
            },
            make_signature: &|config| Signature::new(config, &self.source.folder),
        };
        let planned = planner.plan(&mut draft, &mut findings);

        // The files are tracked even if planning failed, so that a poll notices when they are mended.
        self.tracker.has_run_code |= draft.runs_own_code;
        let late_files = draft.late_files;
        let found_while_planning = late_files.trees();
        self.tracker.external.extend(found_while_planning.iter().cloned());
        files.external =
            self.tracker.track_external(draft.external_files, [&files.common, &files.version])?;
        let planned = report_findings(planned, findings)?;
        self.hash_if_wanted(&files);

        let no_handover = SchedulerHandover::default();
        let handover = match &handover.earlier {
            Some(served) if !can_share_instances(&served.config, &planned, &files) => &no_handover,
            _ => handover,
        };
        let is_ensemble = !ensemble::steps(&planned.config).is_empty();
        self.reservation.add_version(estimate_new_bytes(&planned, handover), is_ensemble)?;
        draft.cancellation.check()?;
        let options = StartOptions {
            models: self.models,
            folder: &self.source.folder,
            version,
            lease: ModelLease::with_files(self.source.temporary.clone()),
            handover,
            began,
        };
        let model = self.loader.start(planned, options);

        // A file that has changed already may be the model's own work, and would have every poll reload
        // the model.
        let found_while_starting = late_files.trees().into_iter().skip(found_while_planning.len());
        let unchanged = found_while_starting.filter(|tree| tree.matches(&tree.rescan()));
        self.tracker.external.extend(unchanged);
        files.late.push(late_files);
        Ok(Model { files: Some(files), ..model? })
    }

    /// Computes the digests that `files` does not have yet, and that it then remembers. A text model's
    /// backend hashes its weights itself.
    fn hash_if_wanted(&self, files: &LoadedFiles) {
        if self.loader.hashes_files && !self.checked.backend.has_text() {
            files.digest();
        }
    }
}

/// Returns whether new instances can run beside those of the served version. The model's own code may
/// have completed the config in another way this time.
fn can_share_instances(
    served: &ModelConfig,
    planned: &PlannedVersion,
    files: &LoadedFiles,
) -> bool {
    reuse::agree_beyond_placement(served, &planned.config)
        && planned.config.instance_group == files.config.config.instance_group
}

/// Estimates the memory that starting a version adds, which leaves out the instances that are kept.
fn estimate_new_bytes(planned: &PlannedVersion, handover: &SchedulerHandover) -> usize {
    let total_bytes = planned.plan.estimated_bytes(&planned.config);
    let bytes_per_instance = total_bytes / handover.kept.len().max(1);
    let kept_count = handover.kept.iter().flatten().count();
    total_bytes - bytes_per_instance * kept_count
}
