//! Reads a model's tokenizer, templates, end tokens and sampling defaults, from its folder or its
//! GGUF file.

use despina_core::config::ConfigDraft;
use despina_models::Metadata;
use despina_tensor::Result;
use despina_text::{ExternalTokenizer, Language, LanguageParts, template};

use crate::{gguf, settings::Settings, source::ModelFiles};

/// Reads the parts of a model's language. `metadata` is that of the weights, if they are a GGUF file.
///
/// `external_tokenizer` is the engine's own tokenizer, if it has one. It then supplies the end
/// tokens, and also tokenises if we lack the model's rules.
pub fn read(
    files: &ModelFiles,
    settings: &Settings,
    metadata: Option<&Metadata>,
    external_tokenizer: Option<Box<dyn ExternalTokenizer>>,
) -> Result<LanguageParts> {
    let tokenizer_folder = files.tokenizer_folder.as_ref();
    let mut parts = match metadata {
        Some(metadata) => {
            let from_folder =
                tokenizer_folder.map(|folder| LanguageParts::from_folder(folder, folder));
            gguf::read(metadata, from_folder.transpose()?, external_tokenizer)
                .map_err(|error| error.context(files.weights.display()))?
        }
        None => {
            LanguageParts::from_folder(tokenizer_folder.unwrap_or(&files.weights), &files.weights)?
        }
    };
    if let Some(file) = &files.chat_template {
        let source = LanguageParts::read_template(file)?;
        template::check(&source).map_err(|error| error.context(file.display()))?;
        parts.templates.sources = [("default".to_owned(), source)].into();
    }
    settings.apply_generation_overrides(&mut parts)?;
    Ok(parts)
}

/// Completes the language once the engine's sizes are known, and notes its warnings on the draft.
pub fn finish(
    parts: LanguageParts,
    files: &ModelFiles,
    vocab_size: usize,
    context: usize,
    draft: &mut ConfigDraft,
) -> Result<Language> {
    let language = parts.finish(vocab_size, context, |warning| draft.warn("", warning))?;
    Ok(Language { aliases: files.aliases.clone(), ..language })
}
