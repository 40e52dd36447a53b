//! The rules that a config must keep, whatever its backend.

use std::collections::HashSet;

use despina_proto::{
    DataType, ModelConfig, ModelDynamicBatching, model_config::SchedulingChoice,
    model_warmup::input::InputDataType,
};

use super::{ConfigDraft, paths::check_inside_folder};

/// The most instances of one model. Each instance is a thread.
const MAX_INSTANCES: i64 = 1024;

/// The fields that an input and an output have in common.
struct TensorFields<'a> {
    /// "input" or "output".
    side: &'static str,
    /// The tensor's index among those of its side.
    index: usize,
    name: &'a str,
    data_type: DataType,
    dims: &'a [i64],
    reshape: Option<&'a [i64]>,
}

impl TensorFields<'_> {
    fn path(&self) -> String {
        format!("{}[{}]", self.side, self.index)
    }
}

/// Returns the config's inputs, and then its outputs.
fn tensors(config: &ModelConfig) -> impl Iterator<Item = TensorFields<'_>> {
    let inputs = config.input.iter().enumerate().map(|(index, input)| TensorFields {
        side: "input",
        index,
        name: &input.name,
        data_type: input.data_type(),
        dims: &input.dims,
        reshape: input.reshape.as_ref().map(|reshape| &reshape.shape[..]),
    });
    let outputs = config.output.iter().enumerate().map(|(index, output)| TensorFields {
        side: "output",
        index,
        name: &output.name,
        data_type: output.data_type(),
        dims: &output.dims,
        reshape: output.reshape.as_ref().map(|reshape| &reshape.shape[..]),
    });
    inputs.chain(outputs)
}

/// Reports the faults that can be judged before a backend has completed the config.
pub fn as_written(draft: &mut ConfigDraft) {
    let config = draft.config.clone();
    if config.max_batch_size < 0 {
        draft.error(
            "max_batch_size",
            format_args!("max_batch_size must be 0 or more, not {}", config.max_batch_size),
        );
    }
    let mut seen_names = HashSet::new();
    for tensor in tensors(&config) {
        let TensorFields { side, name, .. } = tensor;
        if name.is_empty() {
            draft.error(&tensor.path(), format_args!("this {side} needs a name"));
        } else if !seen_names.insert((side, name)) {
            draft.error(&tensor.path(), format_args!("{side} '{name}' is listed twice"));
        }
        check_shape(draft, &tensor);
    }
    check_instances(draft, &config);
    check_inside_folder(draft, "default_model_filename", &config.default_model_filename);
    for (index, output) in config.output.iter().enumerate() {
        let path = format!("output[{index}].label_filename");
        check_inside_folder(draft, &path, &output.label_filename);
    }
    for key in config.metric_tags.keys() {
        if !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            draft.error(
                &format!("metric_tags[{key}]"),
                format_args!("metric tag '{key}' may hold only letters, digits and '_'"),
            );
        }
    }
}

/// Reports the faults that depend on fields which a backend may complete.
pub fn completed(draft: &mut ConfigDraft) {
    let config = draft.config.clone();
    for tensor in tensors(&config) {
        let TensorFields { side, name, .. } = tensor;
        if super::tensor_data_type(tensor.data_type).is_none() {
            draft.error(&tensor.path(), format_args!("{side} '{name}' needs a data_type"));
        }
        if tensor.dims.is_empty() {
            let advice = "for a scalar, write dims: [1] and reshape { shape: [] }";
            draft.error(&tensor.path(), format_args!("{side} '{name}' needs dims; {advice}"));
        }
    }
    batching(draft);
    check_warm_up(draft, &config);
}

/// Reports the faults in sequence batching, ragged batching and dynamic batching.
pub fn batching(draft: &mut ConfigDraft) {
    super::scheduling::check(draft);
    if let Some(SchedulingChoice::DynamicBatching(batching)) =
        draft.config.scheduling_choice.clone()
    {
        check_dynamic_batching(draft, &batching);
    }
}

fn check_shape(draft: &mut ConfigDraft, tensor: &TensorFields<'_>) {
    let &TensorFields { side, name, dims, reshape, .. } = tensor;
    let mut all_dims = dims.iter().chain(reshape.unwrap_or_default());
    if let Some(dim) = all_dims.find(|&&dim| dim < 1 && dim != -1) {
        draft.error(
            &format!("{}.dims", tensor.path()),
            format_args!(
                "{side} '{name}' has a dimension of {dim}; use 1 or more, or -1 for any size"
            ),
        );
    } else if let Some(reshape) = reshape
        && !dims.is_empty()
        && counts_around_wildcards(dims) != counts_around_wildcards(reshape)
    {
        draft.error(
            &format!("{}.reshape", tensor.path()),
            format_args!("{side} '{name}' cannot be reshaped from {dims:?} to {reshape:?}; both need as many -1s, and as many elements between them"),
        );
    }
}

/// Returns the number of elements before, between and after a shape's dimensions of -1.
fn counts_around_wildcards(dims: &[i64]) -> Vec<i64> {
    dims.split(|&dim| dim == -1)
        .map(|fixed_dims| fixed_dims.iter().copied().fold(1, i64::saturating_mul))
        .collect()
}

fn check_instances(draft: &mut ConfigDraft, config: &ModelConfig) {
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

fn check_dynamic_batching(draft: &mut ConfigDraft, batching: &ModelDynamicBatching) {
    let max_batch_size = draft.config.max_batch_size;
    for size in &batching.preferred_batch_size {
        if !(1..=max_batch_size).contains(size) {
            draft.error(
                "dynamic_batching.preferred_batch_size",
                format_args!("preferred_batch_size {size} must be from 1 to max_batch_size, which is {max_batch_size}"),
            );
        }
    }
    let levels = batching.priority_levels;
    let is_out_of_range = |level: u64| !(1..=levels).contains(&level);
    if levels > 0 && is_out_of_range(batching.default_priority_level) {
        draft.error(
            "dynamic_batching.default_priority_level",
            format_args!(
                "default_priority_level {} must be from 1 to priority_levels, which is {levels}",
                batching.default_priority_level
            ),
        );
    }
    for &level in batching.priority_queue_policy.keys() {
        if is_out_of_range(level) {
            draft.error(
                &format!("dynamic_batching.priority_queue_policy[{level}]"),
                format_args!(
                    "priority_queue_policy {level} must be from 1 to priority_levels, which is {levels}"
                ),
            );
        }
    }
    // A `timeout_action` of 0 is REJECT, and the only other is DELAY.
    let delays_on_timeout = batching
        .default_queue_policy
        .iter()
        .chain(batching.priority_queue_policy.values())
        .any(|policy| policy.timeout_action != 0);
    if batching.preserve_ordering && (levels > 1 || delays_on_timeout) {
        draft.error("dynamic_batching.preserve_ordering", "preserve_ordering cannot be combined with priority_levels or timeout_action DELAY; remove one");
    }
}

fn check_warm_up(draft: &mut ConfigDraft, config: &ModelConfig) {
    let listed_names = || config.input.iter().map(|input| input.name.as_str());
    let implicit_inputs = super::implicit_inputs(config);
    let implicit_names = implicit_inputs.iter().map(|input| input.name.as_str());
    let input_names: HashSet<&str> = listed_names().chain(implicit_names).collect();
    let max_size = config.max_batch_size.max(1).unsigned_abs();
    for (index, sample) in config.model_warmup.iter().enumerate() {
        let size = sample.batch_size;
        if size > max_size {
            draft.error(
                &format!("model_warmup[{index}].batch_size"),
                format_args!("a warm-up's batch_size must be at most {max_size}, not {size}"),
            );
        }
        for (name, input) in &sample.inputs {
            let path = format!("model_warmup[{index}].inputs[{name}]");
            if !input_names.contains(name.as_str()) {
                let advice = draft.advice(name, listed_names());
                draft.error(
                    &path,
                    format_args!("the warm-up names '{name}', which is not an input; {advice}"),
                );
            }
            match &input.input_data_type {
                Some(InputDataType::InputDataFile(file)) => check_inside_folder(draft, &path, file),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(text: &str, expected: &[&str]) {
        let mut draft = ConfigDraft::from_text("c", text.as_bytes()).unwrap();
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
