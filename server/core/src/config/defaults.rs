//! Fills in the config fields that Triton fills in when they are left out.

use despina_proto::{
    ModelInstanceGroup, ModelVersionPolicy,
    model_config::SchedulingChoice,
    model_instance_group::Kind,
    model_version_policy::{Latest, PolicyChoice},
};

use super::ConfigDraft;
use crate::{backend::Backend, ensemble};

/// Triton's default for `max_sequence_idle_microseconds`.
const SEQUENCE_IDLE_MICROSECONDS: u64 = 1_000_000;

/// Selects the latest version if the config has no `version_policy`.
pub fn version_policy(draft: &mut ConfigDraft) {
    let policy = draft.config.version_policy.get_or_insert_with(ModelVersionPolicy::default);
    policy.policy_choice.get_or_insert(PolicyChoice::Latest(Latest { num_versions: 1 }));
}

/// Fills in the fields that depend on the backend but not on the model's files.
pub fn for_backend(draft: &mut ConfigDraft, backend: &dyn Backend, force_cpu: bool) {
    let config = &mut draft.config;
    let info = backend.info();
    if !info.platform.is_empty() {
        config.platform = info.platform.to_owned();
    }
    // As in Triton, an ensemble has no backend and no instances.
    if info.name == ensemble::PLATFORM {
        return;
    }
    config.backend = info.name.to_owned();
    if config.default_model_filename.is_empty() {
        config.default_model_filename = info.default_file.to_owned();
    }
    if config.instance_group.is_empty() {
        let group = ModelInstanceGroup { name: config.name.clone(), ..Default::default() };
        config.instance_group.push(group);
    }
    draft.may_choose_instance_count =
        matches!(&config.instance_group[..], [group] if group.count < 1);
    draft.written_groups.clone_from(&config.instance_group);
    draft.force_cpu = force_cpu;
    for index in 0..config.instance_group.len() {
        complete_instance_group(draft, index, backend);
    }
}

/// Fills in a group's name, count, kind and GPUs.
///
/// As in Triton, KIND_AUTO takes the GPUs if it can, and `count` is for each GPU.
fn complete_instance_group(draft: &mut ConfigDraft, index: usize, backend: &dyn Backend) {
    let group = &mut draft.config.instance_group[index];
    let needs_gpu = group.kind() == Kind::Gpu;
    let may_use_gpu = matches!(group.kind(), Kind::Gpu | Kind::Auto) && !draft.force_cpu;
    let gpus = may_use_gpu.then(|| usable_gpus(group, backend));
    if group.name.is_empty() {
        group.name = format!("{}_{index}", draft.config.name);
    }
    if group.count < 1 {
        let is_for_gpu = needs_gpu || matches!(gpus, Some(Ok(_)));
        group.count = if is_for_gpu { 1 } else { backend.info().default_instances };
    }
    if let Some(Ok(gpus)) = gpus {
        group.set_kind(Kind::Gpu);
        group.gpus = gpus;
        return;
    }
    if group.kind() != Kind::Model {
        group.set_kind(Kind::Cpu);
    }
    group.gpus.clear();
    if !needs_gpu {
        return;
    }
    let path = format!("instance_group[{index}].kind");
    if let Some(Err(reason)) = gpus {
        draft.error(&path, format_args!("KIND_GPU needs a GPU, but {reason}. To run the model on the CPU, pass --force-cpu or write KIND_CPU"));
    } else {
        draft.warn(&path, "KIND_GPU runs on the CPU, because of --force-cpu");
    }
}

/// Returns the GPUs that a group names, or all of them if it names none. The error is the reason
/// that the group cannot have them.
fn usable_gpus(group: &ModelInstanceGroup, backend: &dyn Backend) -> Result<Vec<i32>, String> {
    let count = backend.gpus().map_err(|error| error.to_string())?;
    let present = 0..count as i32;
    if let Some(gpu) = group.gpus.iter().find(|gpu| !present.contains(gpu)) {
        return Err(format!("'gpus' names {gpu}, and the server's are 0 to {}", count - 1));
    }
    Ok(present.filter(|gpu| group.gpus.is_empty() || group.gpus.contains(gpu)).collect())
}

/// Fills in the batchers' settings. This comes last, because one depends on `max_batch_size`, which
/// a backend may have completed.
pub fn batching(draft: &mut ConfigDraft) {
    let config = &mut draft.config;
    if let Some(SchedulingChoice::DynamicBatching(batching)) = &mut config.scheduling_choice
        && batching.preferred_batch_size.is_empty()
        && config.max_batch_size > 0
    {
        batching.preferred_batch_size.push(config.max_batch_size);
    }
    if let Some(SchedulingChoice::SequenceBatching(batching)) = &mut config.scheduling_choice
        && batching.max_sequence_idle_microseconds == 0
    {
        batching.max_sequence_idle_microseconds = SEQUENCE_IDLE_MICROSECONDS;
    }
}
