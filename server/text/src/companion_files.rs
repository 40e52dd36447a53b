//! The companion files that change what a folder's weights are, though config.json does not show it.
//!
//! A backend that overlooked one of these files would load without an error and serve the wrong model.

use despina_tensor::Error;
use serde_json::Value;

/// The config of a PEFT adapter. `transformers` applies the adapter even if the base model's weights
/// are in the same folder.
pub const ADAPTER_FILE: &str = "adapter_config.json";
/// The list of the modules that sentence-transformers runs, in order.
pub const MODULES_FILE: &str = "modules.json";

/// Returns the error for a folder that has an [`ADAPTER_FILE`].
pub fn unmerged_adapter() -> Error {
    Error::unsupported(format!(
        "{ADAPTER_FILE} describes a LoRA or other adapter, which is not supported; merge it into \
         the weights with PEFT's merge_and_unload(), and save the result in a new folder"
    ))
}

/// Returns whether the content of a [`MODULES_FILE`] describes an embedding model. A reranker that only
/// reads a language model's logits is not one.
pub fn makes_embeddings(modules: &Value) -> bool {
    let modules = modules.as_array().into_iter().flatten();
    let mut classes = modules.filter_map(|module| module["type"].as_str());
    classes.any(|class| !class.ends_with(".Transformer") && !class.ends_with(".LogitScore"))
}
