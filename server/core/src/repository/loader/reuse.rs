//! Decides what a reload keeps of a version that is being served: all of it, its scheduler and some
//! instances, or nothing.

use std::sync::Arc;

use despina_proto::{ModelConfig, ModelInstanceGroup};

use super::model_config::CheckedConfig;
use crate::{
    Model, Models,
    backend::{self, Health, ModelLease},
    config, ensemble,
    files::LoadedFiles,
    models::Versions,
    scheduler::{InstanceId, PendingResize, SchedulerHandle},
};

/// What a reload keeps of one version.
pub(super) enum Reuse {
    Nothing,
    /// The queue and the sequences are kept. For each instance of the new config, the list has the
    /// running instance that it is, or `None` if it must be started.
    Scheduler(Vec<Option<InstanceId>>),
    Everything,
}

/// A model's versions, ready to be served. Until [`Self::commit`], nothing that is served has changed.
#[derive(Default)]
pub(in crate::repository) struct LoadedVersions {
    pub(super) versions: Versions,
    pub(super) updates: Vec<InstanceUpdate>,
}

/// A change to the instances of a version that goes on serving.
pub(super) struct InstanceUpdate {
    pub version: u64,
    pub resize: PendingResize,
    /// The memory of the instances that remain.
    pub kept_bytes: usize,
    /// The memory and the files of the new instances.
    pub added: ModelLease,
}

impl Reuse {
    /// Compares a served version with `files`, which is what that version would be loaded from now.
    pub fn decide(
        served: &Model,
        checked: &CheckedConfig,
        files: &LoadedFiles,
        models: &Models,
    ) -> Self {
        let Some(served_files) = &served.files else { return Self::Nothing };
        let old = &*served_files.config;
        let new = &*files.config;
        let is_same_as_written = old.has_max_batch_size == new.has_max_batch_size
            && agree_beyond_placement(&old.config, &new.config);
        // Clients change a model's instances by sending back the completed config that they were given.
        let is_same_config =
            is_same_as_written || agree_beyond_placement(&served.config, &new.config);
        if !is_same_config || !served_files.matches(files) || ensemble::is_stale(served, models) {
            return Self::Nothing;
        }

        // A text model whose device has failed never recovers, but another device may take it.
        if checked.backend.has_text() && served.health() != Health::Ready {
            return Self::Nothing;
        }

        let keeps_instances = checked.backend.traits().keeps_instances;
        let has_sequences = config::sequence_batching(&served.config).is_some();
        let resizable = served.instances.as_ref().filter(|_| keeps_instances || has_sequences);
        // Where the config gives no count, a scheduler that cannot be resized may have auto-tuned its
        // instances. Writing the count, or removing it, is then a change, though the groups are equal.
        let may_be_tuned = served.instances.is_some() && resizable.is_none();
        let changes_tuning =
            may_be_tuned && old.may_choose_instance_count != new.may_choose_instance_count;
        // A model that did not need a GPU may have been started on fewer devices than its config allows.
        let has_same_placement = served.config.instance_group == new.config.instance_group
            || (old.config.instance_group == new.config.instance_group
                && (old.needs_gpu || !new.needs_gpu));
        if has_same_placement && !changes_tuning {
            return Self::Everything;
        }

        let Some(running) = resizable else { return Self::Nothing };
        let mut kept = match_instances(&served.config, running, &new.config);
        // A backend that cannot keep instances starts all of them or none. The old ones stay until
        // their sequences end.
        if !keeps_instances && kept.contains(&None) {
            kept.fill(None);
        }
        Self::Scheduler(kept)
    }
}

/// Returns, for each instance of the `new` config, a running instance with the same placement, if one
/// is left.
fn match_instances(
    old: &ModelConfig,
    running: &SchedulerHandle,
    new: &ModelConfig,
) -> Vec<Option<InstanceId>> {
    let mut unmatched: Vec<_> = comparable_placements(old).into_iter().zip(running.ids()).collect();
    let take_match = |wanted| {
        let index = unmatched.iter().position(|(placement, _)| *placement == wanted)?;
        let (_, id) = unmatched.remove(index);
        Some(*id)
    };
    comparable_placements(new).into_iter().map(take_match).collect()
}

/// Returns each instance's placement, with only what tells one instance from another. As in Triton, its
/// group's name and count do not.
fn comparable_placements(config: &ModelConfig) -> Vec<(ModelInstanceGroup, Option<u32>)> {
    let comparable = |(group, gpu): (&ModelInstanceGroup, _)| {
        let name = String::new();
        (ModelInstanceGroup { name, count: 1, gpus: Vec::new(), ..group.clone() }, gpu)
    };
    backend::instance_placements(config).into_iter().map(comparable).collect()
}

/// Returns whether two configs differ at most in which versions are served, and on which instances.
pub(super) fn agree_beyond_placement(left: &ModelConfig, right: &ModelConfig) -> bool {
    let without_placement = |config: &ModelConfig| ModelConfig {
        instance_group: Vec::new(),
        version_policy: None,
        ..config.clone()
    };
    without_placement(left) == without_placement(right)
}

/// Returns the model as it is served after a reload that starts nothing for it. The result is the very
/// same model, unless its config has changed.
pub(super) fn with_new_config(model: Arc<Model>, files: &LoadedFiles) -> Arc<Model> {
    let Some(old_files) = &model.files else { return model };
    if old_files.config == files.config && old_files.has_sent_config == files.has_sent_config {
        return model;
    }
    let old_config = &old_files.config.config;
    let new_config = &files.config.config;
    let mut updated = model.sharing_scheduler();
    updated.config.version_policy.clone_from(&new_config.version_policy);
    if old_config.instance_group != new_config.instance_group {
        updated.config.instance_group.clone_from(&new_config.instance_group);
    }
    updated.files = Some(LoadedFiles {
        config: Arc::clone(&files.config),
        has_sent_config: files.has_sent_config,
        ..old_files.clone()
    });
    Arc::new(updated)
}

impl LoadedVersions {
    pub fn numbers(&self) -> Vec<u64> {
        self.versions.keys().copied().collect()
    }

    /// Returns the memory that the versions will take up once they are committed.
    pub fn byte_size(&self) -> usize {
        let mut byte_size: usize = self.versions.values().map(|model| model.byte_size()).sum();
        for update in &self.updates {
            byte_size += update.kept_bytes + update.added.0.counted_bytes();
            byte_size -= self.versions[&update.version].lease.0.counted_bytes();
        }
        byte_size
    }

    /// Applies the changes to running instances, and returns the versions for the table of models.
    pub fn commit(self) -> Versions {
        for InstanceUpdate { version, resize, kept_bytes, added } in self.updates {
            let model = &self.versions[&version];
            model.lease.0.absorb(kept_bytes, &added.0);
            let count = backend::instance_placements(&model.config).len();
            match resize.apply() {
                Ok(()) => tracing::info!(
                    "model '{}' version {version} goes on with {count} instances",
                    model.name()
                ),
                Err(error) => tracing::error!(
                    "model '{}' version {version} lacks some of its instances: {error}",
                    model.name()
                ),
            }
        }
        self.versions
    }
}
