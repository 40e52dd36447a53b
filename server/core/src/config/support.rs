//! Names each feature that a config asks for and this server lacks.
//!
//! One that would change the answers is an error. One that only tunes is a warning.

use super::Draft;
use crate::{backend::Backend, ensemble, repository::Loader};

pub fn check(draft: &mut Draft) {
    for (path, advice) in refused(draft) {
        draft.error(&path, format_args!("'{path}' is not supported; {advice}"));
    }
    for path in ignored(draft) {
        draft.warn(&path, format_args!("'{path}' is not supported, and has no effect"));
    }
}

/// What depends on the backend, and on the server's flags.
pub fn check_for(draft: &mut Draft, backend: &dyn Backend, loader: &Loader) {
    let (config, name) = (draft.config.clone(), backend.info().name);
    let is_ragged = config.input.iter().any(|input| input.allow_ragged_batch);
    // An ensemble or another server only passes its requests on.
    let schedules = backend.has_instances() || [ensemble::PLATFORM, "remote"].contains(&name);
    let lacking = [
        ("sequence_batching", super::sequence_batching(&config).is_some() && !schedules),
        ("batch_input", !config.batch_input.is_empty() && !schedules),
        ("batch_output", !config.batch_output.is_empty() && !schedules),
        ("allow_ragged_batch", is_ragged && !schedules),
        ("ensemble_scheduling", !ensemble::steps(&config).is_empty() && name != ensemble::PLATFORM),
        ("runtime", config.runtime.ends_with(".py") && !backend.has_loose_outputs()),
    ];
    for (field, _) in lacking.into_iter().filter(|it| it.1) {
        draft.error(
            field,
            format_args!("'{field}' is not supported by backend '{name}'; remove it"),
        );
    }
    if config.response_cache.is_some_and(|cache| cache.enable) && loader.cache.is_none() {
        draft.warn(
            "response_cache",
            "'response_cache' has no effect without --cache-config local,size=BYTES",
        );
    }
    for (at, _) in config.instance_group.iter().enumerate().filter(|it| it.1.rate_limiter.is_some())
    {
        let path = format!("instance_group[{at}].rate_limiter");
        if !backend.has_instances() {
            draft.warn(&path, format_args!("'{path}' has no effect on backend '{name}'"));
        } else if loader.limiter.is_none() {
            draft.warn(
                &path,
                format_args!("'{path}' has no effect without --rate-limit=execution_count"),
            );
        }
    }
}

fn refused(Draft { config, .. }: &Draft) -> Vec<(String, &'static str)> {
    const TENSORRT: &str = "it applies to TensorRT alone, so remove it";
    let mut found = Vec::new();
    let mut note =
        |used: bool, path: &str, advice| found.extend(used.then(|| (path.to_owned(), advice)));
    // A library of Triton's own is the backend that `backend` names already.
    let is_custom = !config.runtime.is_empty()
        && !config.runtime.starts_with("libtriton_")
        && !config.runtime.ends_with(".py");
    note(is_custom, "runtime", "a backend is built in or is a Python file, so remove it");
    let has_agents =
        config.model_repository_agents.as_ref().is_some_and(|all| !all.agents.is_empty());
    note(has_agents, "model_repository_agents", "verify or decrypt the files before serving them");
    let has_libraries =
        config.model_operations.as_ref().is_some_and(|all| !all.op_library_filename.is_empty());
    let is_pytorch = config.backend == "pytorch"
        || ["pytorch_libtorch", "torch_aoti"].contains(&config.platform.as_str());
    note(
        has_libraries && !is_pytorch,
        "model_operations",
        "export the model without custom operators, unless its config names backend 'pytorch'",
    );
    for (at, input) in config.input.iter().enumerate() {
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
        note(!group.secondary_devices.is_empty(), &path("secondary_devices"));
        note(!group.profile.is_empty(), &path("profile"));
        note(!group.host_policy.is_empty(), &path("host_policy"));
    }
    found
}
