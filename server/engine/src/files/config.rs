//! What `transformers` takes from the config.json of any architecture.

use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

use super::Metadata;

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

/// Refuses what changes any model's meaning, and counts as read what changes none.
pub fn screen(config: &Metadata) -> Result<()> {
    config.ignore(|key| {
        HARMLESS.contains(&key)
            || key.starts_with('_')
            || key.ends_with("_token_id")
            || key.contains("dropout")
    });
    for key in ["quantization_config", "quantization"] {
        if let Some(quantization) = config.get::<Value>(key)? {
            return Err(Error::unsupported(format!(
                "weights quantised with {} are not supported; use the original ones with \
                 'quantize' set to q8_0, or a GGUF file",
                Quoted(quantization["quant_method"].as_str().unwrap_or(key))
            )));
        }
    }
    let names_no_model = |classes: &Value| {
        let mut names = classes.as_object().into_iter().flat_map(|classes| classes.keys());
        !names.any(|name| name.starts_with("AutoModel"))
    };
    config.refuse_unless(
        "auto_map",
        names_no_model,
        "it names the model's own Python code, so use the Python backend, or remove the key if \
         that code computes what transformers does",
    )?;
    config.refuse_unless(
        "transformers_weights",
        |name| name == "model.safetensors" || name == "model.safetensors.index.json",
        "name the weights model.safetensors, and remove the key",
    )?;
    config.refuse_unless("configuration_files", is_off, "put the one to use in config.json")?;
    for key in ["per_layer_config", "pruned_heads"] {
        config.refuse_unless(key, is_off, "all layers must have the same shape")?;
    }
    for key in ["is_encoder_decoder", "add_cross_attention"] {
        config.refuse_unless(key, is_off, "the engine has no cross-attention")?;
    }
    config.ignore(|key| key == "cross_attention_hidden_size");
    Ok(())
}

/// Whether Python takes a value for false.
pub fn is_off(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(is_on) => !is_on,
        Value::Number(number) => number.as_f64() == Some(0.0),
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty(),
    }
}
