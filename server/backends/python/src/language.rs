//! Finds the tokenizer and chat template with which a Python model is served over OpenAI's API.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use despina_core::backend;
use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};
use despina_text::{Language, LanguageParts, TextInterface};
use serde::Deserialize;

/// What the `vllm` backend reports from `initialize`, as an array of these fields.
#[derive(Deserialize)]
pub struct ReportedTokenizer {
    folder: PathBuf,
    max_model_len: usize,
    vocabulary_size: usize,
}

/// Returns the text interface of a model that has reported a tokenizer, or that has `text_input`,
/// `text_output` and a `tokenizer.json`. Returns `None` for any other model.
pub fn text_interface(
    config: &ModelConfig,
    version_folder: &Path,
    reported: Option<ReportedTokenizer>,
) -> Result<Option<TextInterface>> {
    let has_text_tensors = config.input.iter().any(|input| input.name == "text_input")
        && config.output.iter().any(|output| output.name == "text_output");
    let (folder, (max_model_len, vocabulary_size)) = match reported {
        Some(ReportedTokenizer { folder, max_model_len, vocabulary_size }) => {
            (folder, (Some(max_model_len), Some(vocabulary_size)))
        }
        None if has_text_tensors && version_folder.join("tokenizer.json").exists() => {
            (version_folder.to_owned(), despina_text::stated_sizes(version_folder)?)
        }
        None => return Ok(None),
    };
    let max_model_len = max_model_len.ok_or_else(|| {
        Error::invalid("no file states its context; set model_max_length in tokenizer_config.json")
    })?;
    let parts = LanguageParts::from_folder(&folder, &folder)?;
    let vocabulary_size = vocabulary_size.unwrap_or(parts.tokenizer.size());
    let language = parts.finish(vocabulary_size, max_model_len, |warning| {
        tracing::warn!("model '{}': {warning}", config.name)
    })?;
    let takes_token_ids = backend::lists_token_inputs(config);
    Ok(Some(TextInterface::Language(Arc::new(Language { takes_token_ids, ..language }))))
}
