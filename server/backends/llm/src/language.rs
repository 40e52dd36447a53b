//! A model's tokenizer, templates, end tokens and sampling defaults, from its folder or its GGUF file.

use despina_core::config::{Draft, read_text};
use despina_engine::Metadata;
use despina_tensor::{ErrorKind, Result};
use despina_text::{
    GgufVocabulary, Language, Lexicon, Parts, Templates, Token, Tokenizer, template,
};
use serde_json::Map;

use crate::source::Files;

/// GGUF keeps no list of end tokens, so they are known by their names.
const END_TOKENS: [&str; 6] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"];

/// Templates' names for them, and GGUF's.
const SPECIAL_TOKENS: [(&str, &str); 7] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
    ("sep_token", "seperator"),
    ("cls_token", "cls"),
    ("mask_token", "mask"),
];

/// An engine's own `lexicon` knows its end tokens, and stands in for rules that we lack.
pub fn read(
    files: &Files,
    metadata: Option<&Metadata>,
    lexicon: Option<Box<dyn Lexicon>>,
) -> Result<Parts> {
    let mut parts = match (&files.text, metadata) {
        (None, Some(metadata)) => {
            from_gguf(metadata, lexicon).map_err(|error| error.context(files.weights.display()))?
        }
        (text, _) => {
            let folder = text.as_ref().unwrap_or(&files.weights);
            Parts::from_folder(
                folder,
                if files.weights.is_dir() { &files.weights } else { folder },
            )?
        }
    };
    if let Some(file) = &files.chat_template {
        let source = String::from_utf8_lossy(&read_text(file)?).into_owned();
        template::check(&source).map_err(|error| error.context(file.display()))?;
        parts.templates.sources = [("default".to_owned(), source)].into();
    }
    Ok(parts)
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

fn from_gguf(metadata: &Metadata, lexicon: Option<Box<dyn Lexicon>>) -> Result<Parts> {
    let key = |name: &str| format!("tokenizer.ggml.{name}");
    let id = |name: &str| metadata.get::<Token>(&key(&format!("{name}_token_id")));
    let model: String = metadata.require(&key("model"))?;
    let pre: String = metadata.get(&key("pre"))?.unwrap_or("default".to_owned());
    let opens = metadata
        .get(&key("add_bos_token"))?
        .unwrap_or(GgufVocabulary::opens_by_default(&model, &pre));
    let closes = metadata.get(&key("add_eos_token"))?.unwrap_or(false);
    let vocabulary = GgufVocabulary {
        tokens: metadata.require(&key("tokens"))?,
        types: metadata.get(&key("token_type"))?.unwrap_or_default(),
        merges: if model == "gpt2" { metadata.require(&key("merges"))? } else { Vec::new() },
        scores: if model == "llama" { metadata.require(&key("scores"))? } else { Vec::new() },
        unknown: id("unknown")?,
        opening: id("bos")?.filter(|_| opens),
        closing: id("eos")?.filter(|_| closes),
        add_space_prefix: metadata.get(&key("add_space_prefix"))?.unwrap_or(true),
        model,
        pre,
    };
    let known_ends = lexicon.as_ref().map(|lexicon| lexicon.end_tokens());
    let tokenizer = match (Tokenizer::from_gguf(&vocabulary), lexicon) {
        (Err(error), Some(lexicon)) if error.kind() == ErrorKind::Unsupported => {
            Tokenizer::from_lexicon(lexicon)
        }
        (rebuilt, _) => rebuilt?,
    };
    let mut templates = Templates::default();
    for (name, own) in SPECIAL_TOKENS {
        let token = id(own)?.and_then(|id| vocabulary.tokens.get(id as usize));
        templates
            .special_tokens
            .extend(token.map(|token| (name.to_owned(), token.as_str().into())));
    }
    for (name, key) in
        [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")]
    {
        templates.sources.extend(metadata.get(key)?.map(|source| (name.to_owned(), source)));
    }
    let named = known_ends.unwrap_or_else(|| {
        let found = END_TOKENS.into_iter().filter_map(|name| tokenizer.find(name));
        found.filter(|&token| tokenizer.is_special(token)).collect()
    });
    let end_tokens =
        [id("eos")?, id("eot")?, id("eom")?].into_iter().flatten().chain(named).collect();
    let mut generation = Map::new();
    let defaults = [
        ("temperature", "temp"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    for (name, own) in defaults {
        let value = metadata.get(&format!("general.sampling.{own}"))?;
        generation.extend(value.map(|value| (name.to_owned(), value)));
    }
    Ok(Parts { tokenizer, templates, end_tokens, generation })
}
