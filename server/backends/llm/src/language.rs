//! A model's tokenizer, templates, end tokens and sampling defaults, from its folder or its GGUF file.

use despina_core::config::Draft;
use despina_models::Metadata;
use despina_tensor::Result;
use despina_text::{Language, Lexicon, Parts, template};

use crate::{Settings, gguf, source::Files};

/// An engine's own `lexicon` knows its end tokens, and stands in for rules that we lack.
pub fn read(
    files: &Files,
    settings: &Settings,
    metadata: Option<&Metadata>,
    lexicon: Option<Box<dyn Lexicon>>,
) -> Result<Parts> {
    let folder = files.text.as_ref().unwrap_or(&files.weights);
    let mut parts = match metadata {
        Some(metadata) => {
            let given = files.text.as_ref().map(|folder| Parts::from_folder(folder, folder));
            gguf::read(metadata, given.transpose()?, lexicon)
                .map_err(|error| error.context(files.weights.display()))?
        }
        None => Parts::from_folder(folder, &files.weights)?,
    };
    if let Some(file) = &files.chat_template {
        let source = Parts::read_template(file)?;
        template::check(&source).map_err(|error| error.context(file.display()))?;
        parts.templates.sources = [("default".to_owned(), source)].into();
    }
    settle_defaults(&mut parts, settings)?;
    Ok(parts)
}

/// Puts the settings over the model's generation config, and refuses what the sampler cannot do.
pub fn settle_defaults(parts: &mut Parts, settings: &Settings) -> Result<()> {
    let overrides = settings.override_generation_config.clone().unwrap_or_default();
    if let Some(ids) = overrides.get("eos_token_id") {
        parts.end_tokens.extend(Parts::listed_tokens(ids));
    }
    parts.generation.extend(overrides);
    parts.refuse_unapplied_defaults()
}

pub fn finish(
    parts: Parts,
    files: &Files,
    vocabulary: usize,
    context: usize,
    draft: &mut Draft,
) -> Result<Language> {
    let language = parts.finish(vocabulary, context, |warning| draft.warn("", warning))?;
    Ok(Language { aliases: files.aliases.clone(), ..language })
}
