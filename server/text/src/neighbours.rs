//! The files that make the weights beside them into another model than config.json describes.

use despina_tensor::Error;
use serde_json::Value;

/// `transformers` applies the PEFT adapter that this describes, even if the base is in the folder.
pub const ADAPTER_FILE: &str = "adapter_config.json";
/// What sentence-transformers runs, in order.
pub const MODULES_FILE: &str = "modules.json";

pub fn unmerged_adapter() -> Error {
    Error::unsupported(format!(
        "{ADAPTER_FILE} describes a LoRA or other adapter, which is not supported; merge it into \
         the weights with PEFT's merge_and_unload(), and save the result in a new folder"
    ))
}

/// Takes the content of modules.json. A reranker that only reads a generator's logits makes none.
pub fn makes_embeddings(modules: &Value) -> bool {
    let mut classes = modules.as_array().into_iter().flatten().filter_map(|it| it["type"].as_str());
    classes.any(|class| !class.ends_with(".Transformer") && !class.ends_with(".LogitScore"))
}
