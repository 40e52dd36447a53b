//! The backends that Triton has and this server lacks, and what to tell a user who needs one.

use despina_core::{
    backend::{BackendNames, BackendProvider, BackendQuery, ProviderAnswer},
    config::RefusalAdvice,
};

/// The advice for configs that no backend of the server accepts.
pub const REFUSAL_ADVICE: RefusalAdvice = RefusalAdvice {
    unknown_backend: "export the model to ONNX",
    custom_runtime: "a backend is built in or is a Python file, so remove it",
    model_operations: "export the model without custom operators, unless its config names backend 'pytorch'",
    tensor_formats: "it applies to TensorRT alone, so remove it",
};

/// Each backend that the server lacks, with the advice for its models.
const BACKENDS: [(BackendNames, &str); 4] = [
    (
        BackendNames { name: "tensorrt", platform: "tensorrt_plan", default_file: "model.plan" },
        "serve the ONNX file that the plan was built from",
    ),
    (
        BackendNames {
            name: "tensorflow",
            platform: "tensorflow_savedmodel",
            default_file: "model.savedmodel",
        },
        "convert the model with tf2onnx",
    ),
    (
        BackendNames {
            name: "tensorflow",
            platform: "tensorflow_graphdef",
            default_file: "model.graphdef",
        },
        "convert the model with tf2onnx",
    ),
    (
        BackendNames { name: "openvino", platform: "openvino", default_file: "model.xml" },
        "serve the ONNX file that it was converted from",
    ),
];

/// A provider that recognises these backends' models only to refuse them with advice. It is asked
/// last, so that any provider that can run such a model wins.
pub struct UnsupportedBackends;

impl BackendProvider for UnsupportedBackends {
    fn find(&self, query: &BackendQuery<'_>) -> Option<ProviderAnswer> {
        let index = query.best_match(BACKENDS.iter().map(|(names, _)| *names))?;
        let (names, advice) = BACKENDS[index];
        Some(ProviderAnswer::Unsupported { names, advice: advice.to_owned() })
    }
}
