//! What a reload keeps of a version that is served: all of it, its scheduler and some instances, or nothing.

use std::sync::Arc;

use despina_proto::{ModelConfig, ModelInstanceGroup};

use super::Outline;
use crate::{
    Model, Models,
    backend::{self, Alive},
    config, ensemble,
    files::LoadedFiles,
    models::Versions,
    scheduler::{InstanceId, Resize},
};

pub(super) enum Reuse {
    Nothing,
    /// For each instance of the new config, the running one that it is, if any.
    Scheduler(Vec<Option<InstanceId>>),
    Everything,
}

/// A model's versions, ready to be served. Until [`Self::commit`], nothing that is served has changed.
#[derive(Default)]
pub(in crate::repository) struct Loaded {
    pub(super) versions: Versions,
    pub(super) updates: Vec<Update>,
}

/// A change to the instances of a version that goes on serving.
pub(super) struct Update {
    pub version: u64,
    pub resize: Resize,
    /// The memory of the instances that remain.
    pub kept_bytes: usize,
    /// What the new instances take up.
    pub added: Alive,
}

impl Reuse {
    /// `files` is what the version would be loaded from now.
    pub fn of(model: &Model, outline: &Outline, files: &LoadedFiles, models: &Models) -> Self {
        let Some(old) = &model.files else { return Self::Nothing };
        let (before, now) = (&*old.config, &*files.config);
        let is_as_written = before.states_batch_size == now.states_batch_size
            && agree_beyond_placement(&before.config, &now.config);
        // Clients change a model's instances by sending back the completed config that they were given.
        let is_same_model = (is_as_written || agree_beyond_placement(&model.config, &now.config))
            && old.matches(files)
            && !ensemble::is_stale(model, models);
        if !is_same_model {
            return Self::Nothing;
        }
        let keeps_instances = outline.backend.traits().keeps_instances;
        let has_sequences = config::sequence_batching(&model.config).is_some();
        let running = model.instances.as_ref().filter(|_| keeps_instances || has_sequences);
        // Any other backend may choose its own instances when the config gives no count.
        let tunes_alike = before.is_count_open == now.is_count_open
            || model.instances.is_none()
            || running.is_some();
        if before.config.instance_group == now.config.instance_group && tunes_alike {
            return Self::Everything;
        }
        let Some(running) = running else { return Self::Nothing };
        let mut spare = Vec::from_iter(placements(&model.config).into_iter().zip(running.ids()));
        let mut kept = Vec::from_iter(placements(&now.config).into_iter().map(|wanted| {
            let at = spare.iter().position(|(placement, _)| *placement == wanted)?;
            Some(*spare.remove(at).1)
        }));
        // Such a backend starts all the instances or none. The old ones stay until their sequences end.
        if !keeps_instances && kept.contains(&None) {
            kept.fill(None);
        }
        Self::Scheduler(kept)
    }
}

/// Whether two configs differ at most in which versions are served, and on which instances.
pub(super) fn agree_beyond_placement(one: &ModelConfig, other: &ModelConfig) -> bool {
    let rest = |config: &ModelConfig| ModelConfig {
        instance_group: Vec::new(),
        version_policy: None,
        ..config.clone()
    };
    rest(one) == rest(other)
}

/// For each instance, all that tells it from another. As in Triton, its group's name and count do not.
fn placements(config: &ModelConfig) -> Vec<(ModelInstanceGroup, Option<u32>)> {
    let placement = |(group, gpu): (&ModelInstanceGroup, _)| {
        let name = String::new();
        (ModelInstanceGroup { name, count: 1, gpus: Vec::new(), ..group.clone() }, gpu)
    };
    backend::places(config).into_iter().map(placement).collect()
}

/// The model as it is served after a reload that starts nothing for it. It is the very same one,
/// unless callers can see a change in its config.
pub(super) fn continued(model: Arc<Model>, files: &LoadedFiles) -> Arc<Model> {
    let Some(old) = &model.files else { return model };
    if old.config == files.config && old.is_sent == files.is_sent {
        return model;
    }
    let mut next = model.sharing_scheduler();
    next.config.version_policy.clone_from(&files.config.config.version_policy);
    if old.config.config.instance_group != files.config.config.instance_group {
        next.config.instance_group.clone_from(&files.config.config.instance_group);
    }
    let config = Arc::clone(&files.config);
    next.files = Some(LoadedFiles { config, is_sent: files.is_sent, ..old.clone() });
    Arc::new(next)
}

impl Loaded {
    pub fn numbers(&self) -> Vec<u64> {
        self.versions.keys().copied().collect()
    }

    /// What the versions will take up.
    pub fn byte_size(&self) -> usize {
        let now: usize = self.versions.values().map(|model| model.byte_size()).sum();
        self.updates.iter().fold(now, |sum, update| {
            let before = self.versions[&update.version].alive.0.counted_bytes();
            sum + update.kept_bytes + update.added.0.counted_bytes() - before
        })
    }

    pub fn commit(self) -> Versions {
        for Update { version, resize, kept_bytes, added } in self.updates {
            let model = &self.versions[&version];
            model.alive.0.absorb(kept_bytes, &added.0);
            let count = backend::places(&model.config).len();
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
