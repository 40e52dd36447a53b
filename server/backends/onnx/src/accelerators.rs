//! A config's `execution_accelerators`, as options for ONNX Runtime's providers.

use std::collections::BTreeMap;

use despina_core::config::Draft;
use despina_proto::{ModelConfig, model_optimization_policy::ExecutionAccelerators};

const PATH: &str = "optimization.execution_accelerators";

/// The older place for these options of the CUDA provider, with the names that its numbers stand for.
const PARAMETERS: [(&str, &[&str]); 4] = [
    ("cudnn_conv_algo_search", &["EXHAUSTIVE", "HEURISTIC", "DEFAULT"]),
    ("arena_extend_strategy", &["kNextPowerOfTwo", "kSameAsRequested"]),
    ("gpu_mem_limit", &[]),
    ("do_copy_in_default_stream", &[]),
];

/// These take addresses, or tie a session to the buffers of its first request.
const REFUSED: [&str; 7] = [
    "device_id",
    "user_compute_stream",
    "gpu_external_alloc",
    "gpu_external_free",
    "gpu_external_empty_cache",
    "enable_cuda_graph",
    "trt_cuda_graph_enable",
];

#[derive(Debug, PartialEq)]
pub struct Accelerator {
    pub is_tensorrt: bool,
    /// Under ONNX Runtime's names. It refuses those that it does not know.
    pub options: BTreeMap<String, String>,
}

pub fn has_gpu(config: &ModelConfig) -> bool {
    config.instance_group.iter().any(|group| !group.gpus.is_empty())
}

pub fn is_parameter(key: &str) -> bool {
    PARAMETERS.iter().any(|(name, _)| *name == key)
}

pub fn check(draft: &mut Draft) {
    let ExecutionAccelerators { gpu_execution_accelerator: gpu, cpu_execution_accelerator: cpu } =
        listed(&draft.config);
    for (at, one) in cpu.iter().enumerate() {
        let path = format!("{PATH}.cpu_execution_accelerator[{at}]");
        draft.warn(
            &path,
            format_args!("CPU accelerator '{}' is not supported, and has no effect", one.name),
        );
    }
    for (at, one) in gpu.iter().enumerate() {
        let (path, name) = (format!("{PATH}.gpu_execution_accelerator[{at}]"), &one.name);
        let is_set = |key: &&str| {
            one.parameters.get(*key).is_some_and(|value| !["0", "false"].contains(&&**value))
        };
        let precision = one
            .parameters
            .get("precision_mode")
            .filter(|mode| !["FP32", "FP16", "INT8"].contains(&mode.as_str()));
        if !has_gpu(&draft.config) {
            draft.warn(
                &path,
                format_args!("'{PATH}' has no effect, because no instance is on a GPU"),
            );
        } else if name != "tensorrt" && name != "cuda" {
            draft.error(
                &path,
                format_args!(
                    "GPU accelerator '{name}' is not supported; 'tensorrt' and 'cuda' are"
                ),
            );
        } else if let Some(key) = REFUSED.into_iter().find(is_set) {
            draft.error(
                &path,
                format_args!("the accelerator's parameter '{key}' is not supported; remove it"),
            );
        } else if let Some(mode) = precision {
            draft.error(
                &path,
                format_args!("precision_mode must be FP32, FP16 or INT8, not '{mode}'"),
            );
        } else if one.parameters.contains_key("device_id") {
            draft.warn(&path, "'device_id' has no effect; 'instance_group' chooses the GPUs");
        }
    }
}

/// TensorRT if it is listed, and then CUDA for whatever that leaves.
pub fn read(config: &ModelConfig) -> Vec<Accelerator> {
    let (mut tensorrt, mut cuda) = (None::<BTreeMap<_, _>>, BTreeMap::new());
    for (key, names) in PARAMETERS {
        if let Some(value) = config.parameters.get(key).map(|parameter| &*parameter.string_value) {
            let name = value.parse().ok().and_then(|number: usize| names.get(number));
            cuda.insert(key.to_owned(), name.map_or(value, |name| name).to_owned());
        }
    }
    for one in listed(config).gpu_execution_accelerator {
        match one.name.as_str() {
            "tensorrt" => tensorrt
                .get_or_insert_default()
                .extend(one.parameters.into_iter().filter_map(for_tensorrt)),
            _ => cuda.extend(one.parameters),
        }
    }
    let tensorrt = tensorrt.map(|options| Accelerator { is_tensorrt: true, options });
    tensorrt.into_iter().chain([Accelerator { is_tensorrt: false, options: cuda }]).collect()
}

fn for_tensorrt((key, value): (String, String)) -> Option<(String, String)> {
    Some(match key.as_str() {
        "precision_mode" if value == "FP32" => return None,
        "precision_mode" => (format!("trt_{}_enable", value.to_lowercase()), "1".to_owned()),
        "max_workspace_size_bytes" => ("trt_max_workspace_size".to_owned(), value),
        _ if key.starts_with("int8_") => (format!("trt_{key}"), value),
        _ => (key, value),
    })
}

fn listed(config: &ModelConfig) -> ExecutionAccelerators {
    config
        .optimization
        .as_ref()
        .and_then(|all| all.execution_accelerators.clone())
        .unwrap_or_default()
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
        let all = read(&Draft::from_text("", text.as_bytes()).unwrap().config);
        let shown = all.iter().map(|one| format!("{} {:?}", one.is_tensorrt, one.options));
        assert_eq!(
            Vec::from_iter(shown),
            [
                r#"true {"trt_fp16_enable": "1", "trt_max_workspace_size": "9"}"#,
                r#"false {"cudnn_conv_algo_search": "HEURISTIC", "use_tf32": "0"}"#
            ]
        );
    }
}
