//! Tells what kind of model a folder holds, mostly from the `transformers` class that its
//! config.json names under `architectures`.

use despina_models::encoder::EncoderSpec;
use despina_tensor::{Error, Quoted, Result};
use despina_text::companion_files;
use serde_json::Value;

use crate::files::EncoderFiles;

/// Returns whether a model whose config names no backend is an encoder, and not a language model.
pub fn is_encoder(files: &mut EncoderFiles) -> Result<bool> {
    let config = files.read_json("config.json")?;
    let class = class_name(&config);
    if class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel") {
        let modules = files.read_json(companion_files::MODULES_FILE)?;
        return Ok(companion_files::makes_embeddings(&modules));
    }
    if EncoderSpec::supports(config["model_type"].as_str().unwrap_or_default())
        || files.fetch(companion_files::MODULES_FILE)?.is_some()
        || is_sequence_classifier(class)
    {
        return Ok(true);
    }
    // On the hub, looking for an export downloads it, which is a waste if its head will be refused.
    let may_look_for_export = files.local_folder().is_some() || check_task_head(class).is_ok();
    Ok(may_look_for_export
        && files.fetch("tokenizer.json")?.is_some()
        && files.fetch("model.onnx")?.is_some())
}

/// Returns the model's class, such as `BertForMaskedLM`, or an empty string if config.json has
/// none.
pub fn class_name(config: &Value) -> &str {
    config["architectures"][0].as_str().unwrap_or_default()
}

/// Returns whether the class scores a whole input, as a cross-encoder does.
pub fn is_sequence_classifier(class: &str) -> bool {
    class.ends_with("ForSequenceClassification")
}

/// Refuses a class whose head is for a task that we do not serve, such as question answering. A
/// head from pre-training is accepted and never run, as in sentence-transformers.
pub fn check_task_head(class: &str) -> Result<()> {
    let task = class.rsplit_once("For").map(|(_, task)| task);
    // The "For" in a name such as `RoFormerModel` begins no task.
    match task.filter(|task| task.starts_with(char::is_uppercase)) {
        None | Some("MaskedLM" | "PreTraining" | "SequenceClassification") => Ok(()),
        Some(_) => Err(Error::unsupported(format!(
            "the head of {} is not supported; serve an ONNX export with backend \"onnxruntime\", or \
             set 'pooling' to get embeddings from the layers under the head",
            Quoted(class)
        ))),
    }
}
