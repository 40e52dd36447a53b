//! The rules that a config must keep, whatever its backend.

use std::{
    collections::HashSet,
    path::{Component, Path},
};

use despina_proto::{
    ModelConfig, ModelDynamicBatching, ModelTensorReshape, model_config::SchedulingChoice,
    model_warmup::input::InputDataType,
};

use super::Draft;

/// Each instance is a thread.
const MAX_INSTANCES: i64 = 1024;

/// What can be judged before a backend has completed the config.
pub fn as_written(draft: &mut Draft) {
    let config = draft.config.clone();
    if config.max_batch_size < 0 {
        draft.error(
            "max_batch_size",
            format_args!("max_batch_size must be 0 or more, not {}", config.max_batch_size),
        );
    }
    let inputs = config.input.iter().map(|input| (&input.name, &input.dims, &input.reshape));
    let outputs = config.output.iter().map(|output| (&output.name, &output.dims, &output.reshape));
    tensors(draft, "input", inputs);
    tensors(draft, "output", outputs);
    instances(draft, &config);
    inside_folder(draft, "default_model_filename", &config.default_model_filename);
    for (at, output) in config.output.iter().enumerate() {
        inside_folder(draft, &format!("output[{at}].label_filename"), &output.label_filename);
    }
    for key in config
        .metric_tags
        .keys()
        .filter(|key| !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'))
    {
        draft.error(
            &format!("metric_tags[{key}]"),
            format_args!("metric tag '{key}' may hold only letters, digits and '_'"),
        );
    }
}

/// What depends on fields that a backend may complete.
pub fn completed(draft: &mut Draft) {
    let config = draft.config.clone();
    let inputs =
        config.input.iter().map(|input| ("input", &input.name, input.data_type(), &input.dims));
    let outputs = config
        .output
        .iter()
        .map(|output| ("output", &output.name, output.data_type(), &output.dims));
    for (at, (side, name, data_type, dims)) in inputs.enumerate().chain(outputs.enumerate()) {
        if super::data_type(data_type).is_none() {
            draft
                .error(&format!("{side}[{at}]"), format_args!("{side} '{name}' needs a data_type"));
        }
        if dims.is_empty() {
            let advice = "for a scalar, write dims: [1] and reshape { shape: [] }";
            draft.error(
                &format!("{side}[{at}]"),
                format_args!("{side} '{name}' needs dims; {advice}"),
            );
        }
    }
    batching(draft);
    warm_up(draft, &config);
}

pub fn batching(draft: &mut Draft) {
    super::scheduling::check(draft);
    if let Some(SchedulingChoice::DynamicBatching(batching)) =
        draft.config.scheduling_choice.clone()
    {
        dynamic_batching(draft, &batching, draft.config.max_batch_size);
    }
}

fn tensors<'a>(
    draft: &mut Draft,
    side: &str,
    tensors: impl Iterator<Item = (&'a String, &'a Vec<i64>, &'a Option<ModelTensorReshape>)>,
) {
    let mut seen = HashSet::new();
    for (at, (name, dims, reshape)) in tensors.enumerate() {
        let path = format!("{side}[{at}]");
        if name.is_empty() {
            draft.error(&path, format_args!("this {side} needs a name"));
        } else if !seen.insert(name) {
            draft.error(&path, format_args!("{side} '{name}' is listed twice"));
        }
        let reshape = reshape.as_ref().map(|reshape| &reshape.shape);
        if let Some(dim) =
            dims.iter().chain(reshape.into_iter().flatten()).find(|&&dim| dim < 1 && dim != -1)
        {
            draft.error(
                &format!("{path}.dims"),
                format_args!(
                    "{side} '{name}' has a dimension of {dim}; use 1 or more, or -1 for any size"
                ),
            );
        } else if let Some(reshape) =
            reshape.filter(|reshape| !dims.is_empty() && runs(dims) != runs(reshape))
        {
            draft.error(
                &format!("{path}.reshape"),
                format_args!("{side} '{name}' cannot be reshaped from {dims:?} to {reshape:?}; both need as many -1s, and as many elements between them"),
            );
        }
    }
}

/// The number of elements before, between and after the wildcards.
fn runs(dims: &[i64]) -> Vec<i64> {
    dims.split(|&dim| dim == -1)
        .map(|run| run.iter().fold(1, |product: i64, &dim| product.saturating_mul(dim)))
        .collect()
}

fn instances(draft: &mut Draft, config: &ModelConfig) {
    let groups = &config.instance_group;
    let total: i64 = groups.iter().map(|group| i64::from(group.count.max(1))).sum();
    if total > MAX_INSTANCES {
        draft.error(
            "instance_group",
            format_args!("a model may have at most {MAX_INSTANCES} instances, not {total}"),
        );
    }
    if !groups.is_empty() && groups.iter().all(|group| group.passive) {
        draft.error(
            "instance_group",
            "every instance is passive, so none would serve; remove 'passive' from one",
        );
    }
}

fn dynamic_batching(draft: &mut Draft, batching: &ModelDynamicBatching, max_batch_size: i32) {
    for size in
        batching.preferred_batch_size.iter().filter(|size| !(1..=max_batch_size).contains(size))
    {
        draft.error(
            "dynamic_batching.preferred_batch_size",
            format_args!("preferred_batch_size {size} must be from 1 to max_batch_size, which is {max_batch_size}"),
        );
    }
    let levels = batching.priority_levels;
    let out_of_range = |level: &u64| !(1..=levels).contains(level);
    if levels > 0 && out_of_range(&batching.default_priority_level) {
        draft.error(
            "dynamic_batching.default_priority_level",
            format_args!(
                "default_priority_level {} must be from 1 to priority_levels, which is {levels}",
                batching.default_priority_level
            ),
        );
    }
    for level in batching.priority_queue_policy.keys().filter(|level| out_of_range(level)) {
        draft.error(
            &format!("dynamic_batching.priority_queue_policy[{level}]"),
            format_args!(
                "priority_queue_policy {level} must be from 1 to priority_levels, which is {levels}"
            ),
        );
    }
    let delays = batching
        .default_queue_policy
        .iter()
        .chain(batching.priority_queue_policy.values())
        .any(|policy| policy.timeout_action != 0);
    if batching.preserve_ordering && (levels > 1 || delays) {
        draft.error("dynamic_batching.preserve_ordering", "preserve_ordering cannot be combined with priority_levels or timeout_action DELAY; remove one");
    }
}

fn warm_up(draft: &mut Draft, config: &ModelConfig) {
    let implicit = super::implicit_inputs(config);
    let known = config.input.iter().map(|input| &input.name);
    let known = HashSet::<&String>::from_iter(known.chain(implicit.iter().map(|it| &it.name)));
    for (at, sample) in config.model_warmup.iter().enumerate() {
        let limit = config.max_batch_size.max(1).unsigned_abs();
        if sample.batch_size > limit {
            let size = sample.batch_size;
            draft.error(
                &format!("model_warmup[{at}].batch_size"),
                format_args!("a warm-up's batch_size must be at most {limit}, not {size}"),
            );
        }
        for (name, input) in &sample.inputs {
            let path = format!("model_warmup[{at}].inputs[{name}]");
            if !known.contains(name) {
                let advice =
                    draft.advice(name, config.input.iter().map(|known| known.name.as_str()));
                draft.error(
                    &path,
                    format_args!("the warm-up names '{name}', which is not an input; {advice}"),
                );
            }
            match &input.input_data_type {
                Some(InputDataType::InputDataFile(file)) => inside_folder(draft, &path, file),
                Some(_) => {}
                None => draft.error(
                    &path,
                    format_args!(
                        "warm-up input '{name}' needs zero_data, random_data or input_data_file"
                    ),
                ),
            }
        }
    }
}

/// A config can come from a client, and must not make us read, and send back, any file it likes.
pub(super) fn inside_folder(draft: &mut Draft, path: &str, file: &str) {
    if !stays_inside(file) {
        draft.error(path, format_args!("'{file}' leaves the model's folder; use a relative path with no '..', or a symbolic link"));
    }
}

pub fn stays_inside(file: &str) -> bool {
    Path::new(file)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(text: &str, expected: &[&str]) {
        let mut draft = Draft::from_text("c", text.as_bytes()).unwrap();
        as_written(&mut draft);
        completed(&mut draft);
        let findings: Vec<_> =
            draft.take_findings().into_iter().map(|finding| finding.message).collect();
        assert_eq!(findings.len(), expected.len(), "{findings:?}");
        for (finding, expected) in findings.iter().zip(expected) {
            assert!(finding.starts_with(expected), "{finding}");
        }
    }

    #[test]
    fn a_reshape_keeps_the_elements_around_each_wildcard() {
        let input = |dims, shape| {
            format!(
                "input {{ name: 'x' data_type: TYPE_FP32 dims: {dims}\nreshape {{ shape: {shape} }} }}"
            )
        };
        check(&input("[1]", "[]"), &[]);
        check(&input("[2, 3, -1]", "[6, -1, 1]"), &[]);
        check(&input("[2, -1]", "[-1, 2]"), &["c:2:1: input 'x' cannot be reshaped"]);
    }

    #[test]
    fn every_fault_is_found_at_its_line() {
        check(
            "max_batch_size: 4\noutput { name: 'y' dims: 0 label_filename: '../secret' }\ndynamic_batching {\npreferred_batch_size: 5 priority_levels: 2 }",
            &[
                "c:2:20: output 'y' has a dimension of 0",
                "c:2:28: '../secret' leaves",
                "c:2:8: output 'y' needs a data_type",
                "c:4:1: preferred_batch_size 5",
                "c:3:1: default_priority_level 0",
            ],
        );
    }
}
