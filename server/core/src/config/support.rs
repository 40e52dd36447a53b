//! Names each feature that a config asks for and this server lacks.
//!
//! One that would change the answers is an error. One that only tunes is a warning.

use despina_proto::model_config::SchedulingChoice;

use super::Draft;

pub fn check(draft: &mut Draft) {
    for (path, advice) in refused(draft) {
        draft.error(&path, format_args!("'{path}' is not supported; {advice}"));
    }
    for path in ignored(draft) {
        draft.warn(&path, format_args!("'{path}' is not supported, and has no effect"));
    }
}

fn refused(Draft { config, .. }: &Draft) -> Vec<(String, &'static str)> {
    const PAD: &str = "pad the inputs to one shape in the client";
    const TENSORRT: &str = "it applies to TensorRT alone, so remove it";
    let mut found = Vec::new();
    let mut note =
        |used: bool, path: &str, advice| found.extend(used.then(|| (path.to_owned(), advice)));
    let scheduling = &config.scheduling_choice;
    note(
        matches!(scheduling, Some(SchedulingChoice::SequenceBatching(_))),
        "sequence_batching",
        "pass the state in and out as tensors",
    );
    note(
        matches!(scheduling, Some(SchedulingChoice::EnsembleScheduling(_))),
        "ensemble_scheduling",
        "call the steps from the client",
    );
    note(!config.batch_input.is_empty(), "batch_input", PAD);
    note(!config.batch_output.is_empty(), "batch_output", PAD);
    // A library of Triton's own is the backend that `backend` names already.
    let is_custom = !config.runtime.is_empty() && !config.runtime.starts_with("libtriton_");
    note(is_custom, "runtime", "backends are built in, so remove it");
    let has_agents =
        config.model_repository_agents.as_ref().is_some_and(|all| !all.agents.is_empty());
    note(has_agents, "model_repository_agents", "verify or decrypt the files before serving them");
    let has_libraries =
        config.model_operations.as_ref().is_some_and(|all| !all.op_library_filename.is_empty());
    note(has_libraries, "model_operations", "export the model without custom operators");
    for (at, input) in config.input.iter().enumerate() {
        note(input.allow_ragged_batch, &format!("input[{at}].allow_ragged_batch"), PAD);
        note(input.is_shape_tensor, &format!("input[{at}].is_shape_tensor"), TENSORRT);
        note(
            input.is_non_linear_format_io,
            &format!("input[{at}].is_non_linear_format_io"),
            TENSORRT,
        );
    }
    for (at, output) in config.output.iter().enumerate() {
        note(output.is_shape_tensor, &format!("output[{at}].is_shape_tensor"), TENSORRT);
        note(
            output.is_non_linear_format_io,
            &format!("output[{at}].is_non_linear_format_io"),
            TENSORRT,
        );
    }
    found
}

fn ignored(Draft { config, .. }: &Draft) -> Vec<String> {
    let mut found = Vec::new();
    let mut note = |used: bool, path: &str| found.extend(used.then(|| path.to_owned()));
    note(config.response_cache.is_some_and(|cache| cache.enable), "response_cache");
    note(config.runtime.starts_with("libtriton_"), "runtime");
    note(config.model_metrics.is_some(), "model_metrics");
    note(!config.cc_model_filenames.is_empty(), "cc_model_filenames");
    if let Some(optimization) = &config.optimization {
        note(optimization.priority != 0, "optimization.priority");
        note(optimization.cuda.is_some(), "optimization.cuda");
        // The ONNX backend says which of them it can use.
        let is_onnx = config.backend.starts_with("onnx") || config.platform.starts_with("onnx");
        let may_be_onnx = is_onnx || (config.backend.is_empty() && config.platform.is_empty());
        note(
            optimization.execution_accelerators.is_some() && !may_be_onnx,
            "optimization.execution_accelerators",
        );
        note(
            optimization.input_pinned_memory.is_some_and(|memory| memory.enable),
            "optimization.input_pinned_memory",
        );
        note(
            optimization.output_pinned_memory.is_some_and(|memory| memory.enable),
            "optimization.output_pinned_memory",
        );
        note(
            optimization.gather_kernel_buffer_threshold != 0,
            "optimization.gather_kernel_buffer_threshold",
        );
        note(optimization.eager_batching, "optimization.eager_batching");
    }
    for (at, group) in config.instance_group.iter().enumerate() {
        let path = |field| format!("instance_group[{at}].{field}");
        note(group.rate_limiter.is_some(), &path("rate_limiter"));
        note(!group.secondary_devices.is_empty(), &path("secondary_devices"));
        note(!group.profile.is_empty(), &path("profile"));
        note(!group.host_policy.is_empty(), &path("host_policy"));
    }
    found
}
