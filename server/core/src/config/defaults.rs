//! Picks a config's backend, and fills in what Triton fills in.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use despina_proto::{
    ModelInstanceGroup, ModelVersionPolicy,
    model_config::SchedulingChoice,
    model_instance_group::Kind,
    model_version_policy::{Latest, PolicyChoice},
};

use super::Draft;
use crate::{
    backend::{Backend, BackendInfo},
    ensemble, spelling,
};

/// Triton's backends that we lack: name, platform, model file, and the way forward.
const ELSEWHERE: [(&str, &str, &str, &str); 4] = [
    ("tensorrt", "tensorrt_plan", "model.plan", "serve the ONNX file that the plan was built from"),
    ("tensorflow", "tensorflow_savedmodel", "model.savedmodel", "convert the model with tf2onnx"),
    ("tensorflow", "tensorflow_graphdef", "model.graphdef", "convert the model with tf2onnx"),
    ("openvino", "openvino", "model.xml", "serve the ONNX file that it was converted from"),
];

/// By `backend`, else `platform`, else the model file, else a name such as `resnet.onnxruntime`.
pub fn choose_backend(
    draft: &mut Draft,
    backends: &[Arc<dyn Backend>],
    version_folder: Option<&Path>,
) -> Option<Arc<dyn Backend>> {
    let config = &mut draft.config;
    if config.backend.is_empty()
        && config.platform.is_empty()
        && !ensemble::steps(config).is_empty()
    {
        config.platform = ensemble::PLATFORM.to_owned();
    }
    let ours: Vec<_> = backends.iter().map(|backend| backend.info()).collect();
    let known: Vec<_> = (ours.iter().map(|info| (info.name, info.platform, info.default_file)))
        .chain(ELSEWHERE.iter().map(|&(name, platform, file, _)| (name, platform, file)))
        .collect();
    let config = &draft.config;
    let (field, given) = if config.backend.is_empty() {
        ("platform", &config.platform)
    } else {
        ("backend", &config.backend)
    };
    let has_file = |file: &str| {
        let extension = |file| Path::new(file).extension();
        let is_named =
            !file.is_empty() && extension(file) == extension(&config.default_model_filename);
        is_named
            || (!file.is_empty()
                && version_folder
                    .is_some_and(|folder| crate::backend::has_model_file(folder, file)))
    };
    let found = match (field, given.is_empty()) {
        ("backend", _) => {
            // One backend may have several platforms.
            let named = (0..known.len()).filter(|&at| known[at].0 == given);
            named.min_by_key(|&at| {
                (at >= ours.len(), known[at].1 != config.platform, !has_file(known[at].2))
            })
        }
        (_, false) => {
            known.iter().position(|it| it.1 == given || (it.1.is_empty() && it.0 == given))
        }
        (_, true) => {
            // One of ours that knows the files comes before a later one that only has a file's name.
            let by_name = known.iter().position(|known| has_file(known.2));
            let rivals = backends.get(..by_name.unwrap_or(backends.len())).unwrap_or_default();
            let recognises = |ours: &Arc<dyn Backend>| {
                version_folder.is_some_and(|folder| ours.recognises(config, folder))
            };
            rivals.iter().position(recognises).or(by_name).or_else(|| {
                known.iter().position(|known| config.name.ends_with(&format!(".{}", known.0)))
            })
        }
    };
    let supported = spelling::list(BTreeSet::from_iter(ours.iter().map(|info| info.name)));
    let problem = match found {
        Some(at)
            if at < ours.len()
                && (config.platform.is_empty()
                    || ["", &config.platform].contains(&ours[at].platform)) =>
        {
            return Some(Arc::clone(&backends[at]));
        }
        Some(at) if at < ours.len() => {
            let BackendInfo { name, platform, .. } = ours[at];
            let problem = format!(
                "backend '{name}' goes with platform '{platform}', not '{}'",
                config.platform
            );
            draft.error("platform", problem);
            return None;
        }
        Some(at) => {
            let (name, platform, _, advice) = ELSEWHERE[at - ours.len()];
            let platform =
                if platform == name { String::new() } else { format!(" (platform '{platform}')") };
            format!(
                "backend '{name}'{platform} is not supported; {advice}. The backends are {supported}"
            )
        }
        None if given.is_empty() => {
            let files = spelling::list(
                ours.iter().map(|info| info.default_file).filter(|file| !file.is_empty()),
            );
            format!(
                "cannot tell the backend: the version folder needs {files}, or the config needs 'backend' and 'default_model_filename'"
            )
        }
        None => {
            let names =
                ours.iter().map(|info| if field == "backend" { info.name } else { info.platform });
            let advice = spelling::nearest(given, names)
                .map_or("export the model to ONNX".to_owned(), |name| {
                    format!("did you mean '{name}'?")
                });
            format!("{field} '{given}' is not supported; {advice} (the backends are {supported})")
        }
    };
    draft.error(field, problem);
    None
}

pub fn version_policy(draft: &mut Draft) {
    let policy = draft.config.version_policy.get_or_insert_with(ModelVersionPolicy::default);
    policy.policy_choice.get_or_insert(PolicyChoice::Latest(Latest { num_versions: 1 }));
}

/// What depends on the backend but not on the model's files.
pub fn for_backend(draft: &mut Draft, backend: &dyn Backend, force_cpu: bool) {
    let (config, info) = (&mut draft.config, backend.info());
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
        config
            .instance_group
            .push(ModelInstanceGroup { name: config.name.clone(), ..Default::default() });
    }
    draft.is_count_open = matches!(&config.instance_group[..], [group] if group.count < 1);
    for at in 0..config.instance_group.len() {
        place(draft, at, backend, force_cpu);
    }
}

/// As in Triton, KIND_AUTO takes the GPUs if it can, and `count` is for each GPU.
fn place(draft: &mut Draft, at: usize, backend: &dyn Backend, force_cpu: bool) {
    let group = &mut draft.config.instance_group[at];
    let wants_gpu = group.kind() == Kind::Gpu;
    let gpus = match group.kind() {
        Kind::Gpu | Kind::Auto if !force_cpu => backend.gpus().map_err(|why| why.to_string()),
        _ => Err(String::new()),
    };
    let gpus = gpus.and_then(|count| {
        match group.gpus.iter().find(|&&gpu| !(0..count as i32).contains(&gpu)) {
            Some(gpu) => {
                Err(format!("'gpus' names {gpu}, and the server's are 0 to {}", count - 1))
            }
            None => Ok(count as i32),
        }
    });
    if group.name.is_empty() {
        group.name = format!("{}_{at}", draft.config.name);
    }
    if group.count < 1 {
        group.count = if wants_gpu || gpus.is_ok() { 1 } else { backend.info().default_instances };
    }
    let why_not = match gpus {
        Ok(count) => {
            group.set_kind(Kind::Gpu);
            group.gpus = (0..count)
                .filter(|gpu| group.gpus.is_empty() || group.gpus.contains(gpu))
                .collect();
            return;
        }
        Err(why_not) => why_not,
    };
    if group.kind() != Kind::Model {
        group.set_kind(Kind::Cpu);
    }
    group.gpus.clear();
    let path = format!("instance_group[{at}].kind");
    if wants_gpu && force_cpu {
        draft.warn(&path, "KIND_GPU runs on the CPU, because of --force-cpu");
    } else if wants_gpu {
        draft.error(&path, format_args!("KIND_GPU needs a GPU, but {why_not}. To run the model on the CPU, pass --force-cpu or write KIND_CPU"));
    }
}

/// What depends on `max_batch_size`, which a backend may have completed.
pub fn batching(draft: &mut Draft) {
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
        batching.max_sequence_idle_microseconds = 1_000_000;
    }
}
