//! Checks a config's `optimization.execution_accelerators`, and translates Triton's names in it to
//! the options of ONNX Runtime's execution providers.

use std::collections::BTreeMap;

use despina_core::config::ConfigDraft;
use despina_proto::{ModelConfig, model_optimization_policy::ExecutionAccelerators};

const FIELD_PATH: &str = "optimization.execution_accelerators";

/// The options of the CUDA provider that older configs give as model `parameters`. Where such a
/// parameter is a number, it indexes the list of names beside it.
const CUDA_PARAMETERS: [(&str, &[&str]); 4] = [
    ("cudnn_conv_algo_search", &["EXHAUSTIVE", "HEURISTIC", "DEFAULT"]),
    ("arena_extend_strategy", &["kNextPowerOfTwo", "kSameAsRequested"]),
    ("gpu_mem_limit", &[]),
    ("do_copy_in_default_stream", &[]),
];

/// The options that a config may not switch on. They choose a device, take a memory address, or tie
/// a session to the buffers of its first request.
const REFUSED_OPTIONS: [&str; 7] = [
    "device_id",
    "user_compute_stream",
    "gpu_external_alloc",
    "gpu_external_free",
    "gpu_external_empty_cache",
    "enable_cuda_graph",
    "trt_cuda_graph_enable",
];

/// An execution provider with its options.
#[derive(Debug, PartialEq)]
pub struct Accelerator {
    pub provider: ExecutionProvider,
    /// The options under ONNX Runtime's names. ONNX Runtime refuses any that it does not know.
    pub options: BTreeMap<String, String>,
}

/// The execution providers that can run a session on a GPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ExecutionProvider {
    TensorRt,
    Cuda,
}

/// Whether any of the config's instance groups is on a GPU.
pub fn has_gpu(config: &ModelConfig) -> bool {
    config.instance_group.iter().any(|group| !group.gpus.is_empty())
}

/// Whether a key of a model's `parameters` is an option of the CUDA provider.
pub fn is_cuda_parameter(key: &str) -> bool {
    CUDA_PARAMETERS.iter().any(|(name, _)| *name == key)
}

/// Reports the accelerators that are unsupported or have no effect.
pub fn check(draft: &mut ConfigDraft) {
    let listed = listed_accelerators(&draft.config);
    for (index, accelerator) in listed.cpu_execution_accelerator.iter().enumerate() {
        let path = format!("{FIELD_PATH}.cpu_execution_accelerator[{index}]");
        let name = &accelerator.name;
        draft.warn(
            &path,
            format_args!("CPU accelerator '{name}' is not supported, and has no effect"),
        );
    }
    for (index, accelerator) in listed.gpu_execution_accelerator.iter().enumerate() {
        let path = format!("{FIELD_PATH}.gpu_execution_accelerator[{index}]");
        let name = &accelerator.name;
        let parameters = &accelerator.parameters;
        let is_switched_on = |key: &&str| {
            parameters.get(*key).is_some_and(|value| !matches!(value.as_str(), "0" | "false"))
        };
        let unknown_precision = parameters
            .get("precision_mode")
            .filter(|mode| !matches!(mode.as_str(), "FP32" | "FP16" | "INT8"));
        if !has_gpu(&draft.config) {
            draft.warn(
                &path,
                format_args!("'{FIELD_PATH}' has no effect, because no instance is on a GPU"),
            );
        } else if name != "tensorrt" && name != "cuda" {
            draft.error(
                &path,
                format_args!(
                    "GPU accelerator '{name}' is not supported; 'tensorrt' and 'cuda' are"
                ),
            );
        } else if let Some(key) = REFUSED_OPTIONS.into_iter().find(is_switched_on) {
            draft.error(
                &path,
                format_args!("the accelerator's parameter '{key}' is not supported; remove it"),
            );
        } else if let Some(mode) = unknown_precision {
            draft.error(
                &path,
                format_args!("precision_mode must be FP32, FP16 or INT8, not '{mode}'"),
            );
        } else if parameters.contains_key("device_id") {
            draft.warn(&path, "'device_id' has no effect; 'instance_group' chooses the GPUs");
        }
    }
}

/// Returns the providers for an instance on a GPU, in order of preference: TensorRT if the config
/// lists it, and then always CUDA, for the nodes that TensorRT leaves.
pub fn read(config: &ModelConfig) -> Vec<Accelerator> {
    let mut cuda_options = BTreeMap::new();
    for (key, value_names) in CUDA_PARAMETERS {
        let Some(parameter) = config.parameters.get(key) else { continue };
        let value = parameter.string_value.as_str();
        let name = value.parse().ok().and_then(|index: usize| value_names.get(index).copied());
        cuda_options.insert(key.to_owned(), name.unwrap_or(value).to_owned());
    }
    let mut tensorrt_options: Option<BTreeMap<_, _>> = None;
    for accelerator in listed_accelerators(config).gpu_execution_accelerator {
        if accelerator.name == "tensorrt" {
            let options = accelerator.parameters.into_iter().filter_map(to_tensorrt_option);
            tensorrt_options.get_or_insert_default().extend(options);
        } else {
            cuda_options.extend(accelerator.parameters);
        }
    }
    let mut accelerators = Vec::new();
    if let Some(options) = tensorrt_options {
        accelerators.push(Accelerator { provider: ExecutionProvider::TensorRt, options });
    }
    accelerators.push(Accelerator { provider: ExecutionProvider::Cuda, options: cuda_options });
    accelerators
}

/// Translates one of Triton's parameters for TensorRT. Returns `None` for FP32, which is the default
/// and has no option.
fn to_tensorrt_option((key, value): (String, String)) -> Option<(String, String)> {
    Some(match key.as_str() {
        "precision_mode" if value == "FP32" => return None,
        "precision_mode" => (format!("trt_{}_enable", value.to_lowercase()), "1".to_owned()),
        "max_workspace_size_bytes" => ("trt_max_workspace_size".to_owned(), value),
        _ if key.starts_with("int8_") => (format!("trt_{key}"), value),
        _ => (key, value),
    })
}

fn listed_accelerators(config: &ModelConfig) -> ExecutionAccelerators {
    let policy = config.optimization.as_ref();
    policy.and_then(|policy| policy.execution_accelerators.clone()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tritons_names_become_onnx_runtimes() {
        let text = r#"
            parameters { key: "cudnn_conv_algo_search" value { string_value: "1" } }
            optimization { execution_accelerators { gpu_execution_accelerator [
              { name: "cuda" parameters { key: "use_tf32" value: "0" } },
              { name: "tensorrt"
                parameters { key: "precision_mode" value: "FP16" }
                parameters { key: "max_workspace_size_bytes" value: "9" } } ] } }"#;
        let accelerators = read(&ConfigDraft::from_text("", text.as_bytes()).unwrap().config);
        let show = |Accelerator { provider, options }| format!("{provider:?} {options:?}");
        let shown: Vec<_> = accelerators.into_iter().map(show).collect();
        assert_eq!(
            shown,
            [
                r#"TensorRt {"trt_fp16_enable": "1", "trt_max_workspace_size": "9"}"#,
                r#"Cuda {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}"#
            ]
        );
    }
}
