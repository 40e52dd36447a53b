//! Reports each field that a config sets and that the server, or the model's backend, does not honour.
//!
//! A field that would change the model's answers is an error. A field that only tunes is a warning.

use despina_proto::{ModelConfig, ModelOptimizationPolicy};

use super::ConfigDraft;
use crate::{
    backend::{Backend, OptionalField},
    ensemble,
};

/// The optional fields that one config may set, and what to advise if it sets others.
#[derive(Clone, Default)]
pub(crate) struct FieldSupport {
    pub honoured: Vec<OptionalField>,
    pub advice: RefusalAdvice,
}

/// The fixes that error messages suggest. The wiring supplies them, because good advice names
/// particular backends.
#[derive(Clone, Copy)]
pub struct RefusalAdvice {
    /// The advice for a `backend` or `platform` that resembles no known one.
    pub unknown_backend: &'static str,
    /// The advice for a `runtime` that is neither a script nor one of Triton's own libraries.
    pub custom_runtime: &'static str,
    /// The advice for [`OptionalField::ModelOperations`].
    pub model_operations: &'static str,
    /// The advice for [`OptionalField::TensorFormats`].
    pub tensor_formats: &'static str,
}

impl Default for RefusalAdvice {
    fn default() -> Self {
        Self {
            unknown_backend: "name another",
            custom_runtime: "remove it",
            model_operations: "remove it",
            tensor_formats: "remove it",
        }
    }
}

/// The shared services that the server's flags have switched on.
#[derive(Clone, Copy)]
pub struct ServerFeatures {
    pub has_response_cache: bool,
    pub has_rate_limiter: bool,
}

/// Reports the fields that can be judged even if the model's backend was not found.
pub fn check(draft: &mut ConfigDraft) {
    for (path, advice) in refused_fields(&draft.config, &draft.field_support) {
        draft.error(&path, format_args!("'{path}' is not supported; {advice}"));
    }
    for path in ignored_fields(&draft.config, &draft.field_support) {
        draft.warn(&path, format_args!("'{path}' is not supported, and has no effect"));
    }
}

/// Reports the fields whose messages name the backend, or a flag that the server needs.
pub fn check_for_backend(draft: &mut ConfigDraft, backend: &dyn Backend, server: ServerFeatures) {
    let config = draft.config.clone();
    let name = backend.info().name;
    let traits = backend.traits();
    let has_sequences = super::sequence_batching(&config).is_some();
    let is_ragged = config.input.iter().any(|input| input.allow_ragged_batch);
    let has_steps = !ensemble::steps(&config).is_empty();
    let fields = [
        ("sequence_batching", has_sequences, OptionalField::SequenceBatching),
        ("batch_input", !config.batch_input.is_empty(), OptionalField::RaggedBatching),
        ("batch_output", !config.batch_output.is_empty(), OptionalField::RaggedBatching),
        ("allow_ragged_batch", is_ragged, OptionalField::RaggedBatching),
        ("ensemble_scheduling", has_steps, OptionalField::EnsembleScheduling),
        ("runtime", is_script(&config.runtime), OptionalField::ScriptRuntime),
    ];
    for (path, is_set, field) in fields {
        if is_set && !traits.honours(field) {
            let message = format!("'{path}' is not supported by backend '{name}'; remove it");
            draft.error(path, message);
        }
    }
    if config.response_cache.is_some_and(|cache| cache.enable) && !server.has_response_cache {
        draft.warn(
            "response_cache",
            "'response_cache' has no effect without --cache-config local,size=BYTES",
        );
    }
    for (index, group) in config.instance_group.iter().enumerate() {
        if group.rate_limiter.is_none() {
            continue;
        }
        let path = format!("instance_group[{index}].rate_limiter");
        if !traits.honours(OptionalField::RateLimiter) {
            draft.warn(&path, format_args!("'{path}' has no effect on backend '{name}'"));
        } else if !server.has_rate_limiter {
            draft.warn(
                &path,
                format_args!("'{path}' has no effect without --rate-limit=execution_count"),
            );
        }
    }
}

/// Returns the path of each field that stops the load, with the advice for it.
fn refused_fields(config: &ModelConfig, support: &FieldSupport) -> Vec<(String, &'static str)> {
    let FieldSupport { honoured, advice } = support;
    let mut refused = Vec::new();
    let runtime = &config.runtime;
    if !runtime.is_empty() && !is_triton_library(runtime) && !is_script(runtime) {
        refused.push(("runtime".to_owned(), advice.custom_runtime));
    }
    let agents = config.model_repository_agents.as_ref();
    if agents.is_some_and(|list| !list.agents.is_empty()) {
        let advice = "verify or decrypt the files before serving them";
        refused.push(("model_repository_agents".to_owned(), advice));
    }
    // Native libraries are loaded only for a config that names their backend, and never because
    // the backend was inferred from a file.
    let may_load_libraries =
        honoured.contains(&OptionalField::ModelOperations) && super::names_backend(config);
    let operations = config.model_operations.as_ref();
    if operations.is_some_and(|list| !list.op_library_filename.is_empty()) && !may_load_libraries {
        refused.push(("model_operations".to_owned(), advice.model_operations));
    }
    if !honoured.contains(&OptionalField::TensorFormats) {
        let paths = tensor_format_fields(config);
        refused.extend(paths.into_iter().map(|path| (path, advice.tensor_formats)));
    }
    refused
}

/// Returns the path of each field of [`OptionalField::TensorFormats`] that the config sets.
fn tensor_format_fields(config: &ModelConfig) -> Vec<String> {
    let mut paths = Vec::new();
    let mut add = |tensor: String, is_shape_tensor: bool, is_non_linear: bool| {
        if is_shape_tensor {
            paths.push(format!("{tensor}.is_shape_tensor"));
        }
        if is_non_linear {
            paths.push(format!("{tensor}.is_non_linear_format_io"));
        }
    };
    for (index, input) in config.input.iter().enumerate() {
        add(format!("input[{index}]"), input.is_shape_tensor, input.is_non_linear_format_io);
    }
    for (index, output) in config.output.iter().enumerate() {
        add(format!("output[{index}]"), output.is_shape_tensor, output.is_non_linear_format_io);
    }
    paths
}

/// Returns the path of each field that the config sets and that has no effect.
fn ignored_fields(config: &ModelConfig, support: &FieldSupport) -> Vec<String> {
    let mut ignored: Vec<String> = paths_that_are_set([
        ("runtime", is_triton_library(&config.runtime)),
        ("model_metrics", config.model_metrics.is_some()),
        ("cc_model_filenames", !config.cc_model_filenames.is_empty()),
    ])
    .map(str::to_owned)
    .collect();
    if let Some(optimization) = &config.optimization {
        // A config that names no backend may be meant for one that has accelerators.
        let may_accelerate = support.honoured.contains(&OptionalField::ExecutionAccelerators)
            || !super::names_backend(config);
        let fields = ignored_optimizations(optimization, may_accelerate);
        ignored.extend(fields.map(|field| format!("optimization.{field}")));
    }
    for (index, group) in config.instance_group.iter().enumerate() {
        let fields = paths_that_are_set([
            ("secondary_devices", !group.secondary_devices.is_empty()),
            ("profile", !group.profile.is_empty()),
            ("host_policy", !group.host_policy.is_empty()),
        ]);
        ignored.extend(fields.map(|field| format!("instance_group[{index}].{field}")));
    }
    ignored
}

fn ignored_optimizations(
    policy: &ModelOptimizationPolicy,
    may_accelerate: bool,
) -> impl Iterator<Item = &'static str> {
    paths_that_are_set([
        ("priority", policy.priority != 0),
        ("cuda", policy.cuda.is_some()),
        ("execution_accelerators", policy.execution_accelerators.is_some() && !may_accelerate),
        ("input_pinned_memory", policy.input_pinned_memory.is_some_and(|memory| memory.enable)),
        ("output_pinned_memory", policy.output_pinned_memory.is_some_and(|memory| memory.enable)),
        ("gather_kernel_buffer_threshold", policy.gather_kernel_buffer_threshold != 0),
        ("eager_batching", policy.eager_batching),
    ])
}

fn paths_that_are_set<const N: usize>(
    fields: [(&'static str, bool); N],
) -> impl Iterator<Item = &'static str> {
    fields.into_iter().filter_map(|(path, is_set)| is_set.then_some(path))
}

/// Returns whether a `runtime` is one of Triton's own libraries, which only repeats what `backend`
/// says.
fn is_triton_library(runtime: &str) -> bool {
    runtime.starts_with("libtriton_")
}

fn is_script(runtime: &str) -> bool {
    runtime.ends_with(".py")
}
