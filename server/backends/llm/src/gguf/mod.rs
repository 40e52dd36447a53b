//! Reads a model's tokenizer, templates and sampling defaults from a GGUF file's metadata, as
//! llama.cpp reads them.

mod keys;
mod special;
mod vocabulary;

use despina_models::{Metadata, is_falsy};
use despina_tensor::{Error, ErrorKind, Quoted, Result};
use despina_text::{ExternalTokenizer, GgufVocabulary, LanguageParts, Templates, Tokenizer};
use serde_json::{Map, Value};

use self::keys::{token_id, tokenizer_key};

/// The name of each special token in a chat template, and its role in GGUF's keys. GGUF itself
/// misspells `seperator`.
const SPECIAL_TOKENS: [(&str, &str); 7] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
    ("sep_token", "seperator"),
    ("cls_token", "cls"),
    ("mask_token", "mask"),
];

/// The name of each sampling default in a generation config, and its name after `general.sampling.`.
const SAMPLING_DEFAULTS: [(&str, &str); 9] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
    ("penalty_last_n", "penalty_last_n"),
    ("mirostat", "mirostat"),
    ("sequence", "sequence"),
    ("xtc_probability", "xtc_probability"),
];

/// The prefixes of keys that need no warning, since they change no answer of a model that we accept.
const HARMLESS_PREFIXES: [&str; 14] = [
    "quantize.",
    "split.",
    // These only tune samplers that are refused.
    "general.sampling.mirostat_",
    "general.sampling.xtc_threshold",
    // These are templates for other uses than chat.
    "tokenizer.chat_template.",
    "tokenizer.chat_templates",
    "tokenizer.huggingface.",
    "tokenizer.ggml.clean_spaces",
    // Each of these is read only for some kinds of vocabulary.
    "tokenizer.ggml.add_sep_token",
    "tokenizer.ggml.merges",
    "tokenizer.ggml.precompiled_charsmap",
    "tokenizer.ggml.remove_extra_whitespaces",
    "tokenizer.ggml.scores",
    "tokenizer.ggml.token_type_count",
];

/// Reads the parts of a model's language. `from_folder` holds the parts of a folder whose tokenizer
/// and templates replace those of the file.
pub fn read(
    metadata: &Metadata,
    from_folder: Option<LanguageParts>,
    external_tokenizer: Option<Box<dyn ExternalTokenizer>>,
) -> Result<LanguageParts> {
    refuse_other_kinds(metadata)?;
    let mut generation = generation_config(metadata)?;
    let Some(mut parts) = from_folder else {
        return Ok(LanguageParts { generation, ..parts_in_file(metadata, external_tokenizer)? });
    };
    metadata.ignore(|key| key.starts_with("tokenizer."));
    generation.extend(parts.generation);
    parts.generation = generation;
    Ok(parts)
}

/// Returns a warning about the keys that neither the native engine nor this module has read.
pub fn unknown_keys(metadata: &Metadata) -> Option<String> {
    metadata.ignore(|key| {
        let is_descriptive = key.starts_with("general.") && !key.starts_with("general.sampling.");
        is_descriptive || HARMLESS_PREFIXES.iter().any(|start| key.starts_with(start))
    });
    despina_text::unknown_keys("the GGUF file", metadata.unread().iter().map(String::as_str))
}

/// Refuses an adapter, an embedding model or a reranker. These errors are `invalid` and not
/// `unsupported`, since no other engine would do better.
fn refuse_other_kinds(metadata: &Metadata) -> Result<()> {
    let kind: Option<String> = metadata.get("general.type")?;
    if let Some(kind) = kind.filter(|kind| kind != "model") {
        return Err(Error::invalid(format!(
            "'general.type' is {}, so the file is no whole model; merge an adapter into its base \
             with llama-export-lora",
            Quoted(&kind)
        )));
    }
    let architecture: String = metadata.require("general.architecture")?;
    let pooling = format!("{architecture}.pooling_type");
    let causal = format!("{architecture}.attention.causal");
    let pools = metadata.get::<i64>(&pooling)?.is_some_and(|kind| kind > 0);
    if pools || metadata.get(&causal)? == Some(false) {
        return Err(Error::invalid(format!(
            "{} makes this an embedding model or a reranker, which generates no text; use backend \
             \"encoder\" with its safetensors or an ONNX export",
            Quoted(if pools { &pooling } else { &causal })
        )));
    }
    Ok(())
}

/// Returns the file's sampling defaults in the form of a `generation_config.json`.
fn generation_config(metadata: &Metadata) -> Result<Map<String, Value>> {
    let mut generation = Map::new();
    for (name, gguf_name) in SAMPLING_DEFAULTS {
        if let Some(value) = metadata.get(&format!("general.sampling.{gguf_name}"))? {
            generation.insert(name.to_owned(), value);
        }
    }
    // The penalty's window means nothing without a penalty.
    if generation.get("repetition_penalty").is_none_or(|penalty| *penalty == 1.0) {
        generation.remove("penalty_last_n");
    }
    if let Some(tokens) = metadata.get(&tokenizer_key("suppress_tokens"))? {
        generation.insert("suppress_tokens".to_owned(), tokens);
    }
    Ok(generation)
}

/// Builds the tokenizer and the templates from the file itself.
fn parts_in_file(
    metadata: &Metadata,
    external_tokenizer: Option<Box<dyn ExternalTokenizer>>,
) -> Result<LanguageParts> {
    let mut vocabulary = vocabulary::read(metadata)?;
    special::restore_marker_types(&mut vocabulary);
    let known_end_tokens = special::mark_control_tokens(metadata, &mut vocabulary)?;
    let end_tokens = external_tokenizer
        .as_ref()
        .map_or(known_end_tokens, |external_tokenizer| external_tokenizer.end_tokens());
    let rebuilt =
        refuse_other_rules(metadata, &vocabulary).and_then(|()| Tokenizer::from_gguf(&vocabulary));
    let tokenizer = match (rebuilt, external_tokenizer) {
        (Err(error), Some(external_tokenizer)) if error.kind() == ErrorKind::Unsupported => {
            Tokenizer::from_external(external_tokenizer)
        }
        (rebuilt, _) => rebuilt?,
    };
    let mut templates = Templates::default();
    for (name, role) in SPECIAL_TOKENS {
        let token = token_id(metadata, role)?.and_then(|id| vocabulary.tokens.get(id as usize));
        if let Some(token) = token {
            templates.special_tokens.insert(name.to_owned(), token.as_str().into());
        }
    }
    for (name, key) in
        [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")]
    {
        templates.sources.extend(metadata.get(key)?.map(|source| (name.to_owned(), source)));
    }
    Ok(LanguageParts {
        tokenizer,
        templates,
        end_tokens,
        generation: Map::new(),
        warnings: Vec::new(),
    })
}

/// Refuses the rules that only llama.cpp's own tokenizer has.
fn refuse_other_rules(metadata: &Metadata, vocabulary: &GgufVocabulary) -> Result<()> {
    const ADVICE: &str = "set 'tokenizer' to a folder with the model's tokenizer.json";
    let normalizer_prefix = tokenizer_key("normalizer.");
    for name in metadata.unread().iter().filter(|name| name.starts_with(&normalizer_prefix)) {
        metadata.refuse_unless(name, is_falsy, ADVICE)?;
    }
    let is_applied = |value: &Value| is_falsy(value) || vocabulary.model == "gpt2";
    metadata.refuse_unless(&tokenizer_key("normalizer.nfc"), is_applied, ADVICE)?;
    metadata.refuse_unless(
        &tokenizer_key("metaspace.prepend_scheme"),
        |scheme| scheme == "never",
        ADVICE,
    )
}
