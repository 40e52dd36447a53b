//! The keys that `transformers` reads from the config.json of any model, decoder or encoder.

use despina_tensor::Result;
use serde_json::Value;

use crate::{
    Metadata,
    files::{StoredQuantization, stored_quantization},
    is_falsy,
};

/// Keys that bear only on training, on bookkeeping, or on how PyTorch runs the model.
const HARMLESS: [&str; 34] = [
    "architectures",
    "attn_implementation",
    "chunk_size_feed_forward",
    "custom_pipelines",
    "dtype",
    "finetuning_task",
    "gradient_checkpointing",
    "id2label",
    "initializer_range",
    "is_llama_config",
    "label2id",
    "model_type",
    "name_or_path",
    "num_labels",
    "output_attentions",
    "output_hidden_states",
    "output_past",
    "prefix",
    "pretraining_tp",
    "problem_type",
    "return_dict",
    "task_specific_params",
    "tf_legacy_loss",
    "tie_encoder_decoder",
    "tokenizer_class",
    "torch_dtype",
    "torchscript",
    "transformers.js_config",
    "transformers_version",
    "unsloth_fixed",
    "unsloth_version",
    "use_bfloat16",
    "use_cache",
    "use_flash_attention_2",
];

const SAME_SHAPE: &str = "all layers must have the same shape";

/// Refuses the keys that would change any model's meaning, and marks as read those that change
/// none.
///
/// `auto_map` may name the Python module `upstreamed_module`, whose code is now in `transformers`.
pub fn screen(config: &Metadata, upstreamed_module: Option<&str>) -> Result<()> {
    config.ignore(|key| {
        HARMLESS.contains(&key)
            || key.starts_with('_')
            || key.ends_with("_token_id")
            || key.ends_with("_token_index")
            || key.contains("dropout")
    });
    if let Some(quantization) = config.get::<Value>("quantization_config")? {
        StoredQuantization::from_config(&quantization)?;
    }
    // MLX writes this key.
    if let Some(quantization) = config.get::<Value>("quantization")? {
        let method = quantization["quant_method"].as_str().unwrap_or("quantization");
        return Err(stored_quantization::refusal(method));
    }
    let needs_no_custom_code = |auto_map: &Value| {
        let entries = auto_map.as_object().into_iter().flatten();
        let mut models = entries.filter(|(auto_class, _)| auto_class.starts_with("AutoModel"));
        models
            .all(|(_, class)| upstreamed_module.is_some_and(|name| module_of(class) == Some(name)))
    };
    config.refuse_unless(
        "auto_map",
        needs_no_custom_code,
        "it names the model's own Python code, so use the Python backend, or remove the key if \
         that code computes what transformers does",
    )?;
    config.refuse_unless(
        "transformers_weights",
        |name| name == "model.safetensors" || name == "model.safetensors.index.json",
        "name the weights model.safetensors, and remove the key",
    )?;
    config.refuse_unless("configuration_files", is_falsy, "put the one to use in config.json")?;
    config.refuse_unless("pruned_heads", is_falsy, SAME_SHAPE)?;
    for key in ["is_encoder_decoder", "add_cross_attention"] {
        config.refuse_unless(key, is_falsy, "the engine has no cross-attention")?;
    }
    config.ignore(|key| key == "cross_attention_hidden_size");
    Ok(())
}

/// Refuses settings for single layers, in a family that reads none.
pub fn refuse_per_layer_config(config: &Metadata) -> Result<()> {
    config.refuse_unless("per_layer_config", is_falsy, SAME_SHAPE)
}

/// Returns the module of a class that `auto_map` names, as `module.Class` or `repo--module.Class`.
fn module_of(class: &Value) -> Option<&str> {
    let path = class.as_str()?.rsplit("--").next()?;
    path.split_once('.').map(|(module, _)| module)
}
