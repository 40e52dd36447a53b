//! What a GGUF file's metadata says about a model's text, read as llama.cpp reads it.

mod special;

use despina_models::{Metadata, is_falsy};
use despina_tensor::{Error, ErrorKind, Quoted, Result};
use despina_text::{GgufVocabulary, Lexicon, Parts, Templates, Token, Tokenizer};
use serde_json::{Map, Value};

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

/// The names in a generation config, and those after `general.sampling.`.
const SAMPLING: [(&str, &str); 9] = [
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

/// The beginnings of keys that change no answer of a model that we take.
const HARMLESS: [&str; 14] = [
    "quantize.",
    "split.",
    // These only tune samplers that are refused.
    "general.sampling.mirostat_",
    "general.sampling.xtc_threshold",
    // Templates for other uses than chat.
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

/// `given` is from a folder whose tokenizer and templates replace those of the file.
pub fn read(
    metadata: &Metadata,
    given: Option<Parts>,
    lexicon: Option<Box<dyn Lexicon>>,
) -> Result<Parts> {
    refuse_other_kinds(metadata)?;
    let mut generation = generation(metadata)?;
    let Some(mut parts) = given else {
        return Ok(Parts { generation, ..own_parts(metadata, lexicon)? });
    };
    metadata.ignore(|key| key.starts_with("tokenizer."));
    generation.extend(parts.generation);
    parts.generation = generation;
    Ok(parts)
}

/// The warning for the keys that neither the native engine nor this module has read.
pub fn unknown_keys(metadata: &Metadata) -> Option<String> {
    metadata.ignore(|key| {
        let describes = key.starts_with("general.") && !key.starts_with("general.sampling.");
        describes || HARMLESS.iter().any(|start| key.starts_with(start))
    });
    despina_text::unknown_keys("the GGUF file", metadata.unread().iter().map(String::as_str))
}

/// These errors are `invalid`, since no other engine would do better.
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

fn generation(metadata: &Metadata) -> Result<Map<String, Value>> {
    let mut generation = Map::new();
    for (name, own) in SAMPLING {
        let value = metadata.get(&format!("general.sampling.{own}"))?;
        generation.extend(value.map(|value| (name.to_owned(), value)));
    }
    if generation.get("repetition_penalty").is_none_or(|penalty| *penalty == 1.0) {
        generation.remove("penalty_last_n");
    }
    let suppressed = metadata.get(&key("suppress_tokens"))?;
    generation.extend(suppressed.map(|tokens| ("suppress_tokens".to_owned(), tokens)));
    Ok(generation)
}

fn own_parts(metadata: &Metadata, lexicon: Option<Box<dyn Lexicon>>) -> Result<Parts> {
    let mut vocabulary = vocabulary(metadata)?;
    let found_ends = special::mark(metadata, &mut vocabulary)?;
    let end_tokens = lexicon.as_ref().map_or(found_ends, |lexicon| lexicon.end_tokens());
    let rebuilt =
        refuse_other_rules(metadata, &vocabulary).and_then(|()| Tokenizer::from_gguf(&vocabulary));
    let tokenizer = match (rebuilt, lexicon) {
        (Err(error), Some(lexicon)) if error.kind() == ErrorKind::Unsupported => {
            Tokenizer::from_lexicon(lexicon)
        }
        (rebuilt, _) => rebuilt?,
    };
    let mut templates = Templates::default();
    for (name, own) in SPECIAL_TOKENS {
        let token = token_id(metadata, own)?.and_then(|id| vocabulary.tokens.get(id as usize));
        templates
            .special_tokens
            .extend(token.map(|token| (name.to_owned(), token.as_str().into())));
    }
    for (name, key) in
        [("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")]
    {
        templates.sources.extend(metadata.get(key)?.map(|source| (name.to_owned(), source)));
    }
    Ok(Parts { tokenizer, templates, end_tokens, generation: Map::new(), warnings: Vec::new() })
}

fn vocabulary(metadata: &Metadata) -> Result<GgufVocabulary> {
    let model: String = metadata.require(&key("model"))?;
    let pre: String = metadata.get(&key("pre"))?.unwrap_or("default".to_owned());
    let opens = metadata.get(&key("add_bos_token"))?;
    let opens = opens.unwrap_or(GgufVocabulary::opens_by_default(&model, &pre));
    let closes = metadata.get(&key("add_eos_token"))?.unwrap_or(false);
    let name = metadata.get::<String>("general.name")?.unwrap_or_default().to_lowercase();
    Ok(GgufVocabulary {
        tokens: metadata.require(&key("tokens"))?,
        types: metadata.get(&key("token_type"))?.unwrap_or_default(),
        merges: if model == "gpt2" { metadata.require(&key("merges"))? } else { Vec::new() },
        scores: if model == "llama" { metadata.require(&key("scores"))? } else { Vec::new() },
        unknown: token_id(metadata, "unknown")?,
        opening: token_id(metadata, "bos")?.filter(|_| opens),
        closing: token_id(metadata, "eos")?.filter(|_| closes),
        add_space_prefix: metadata.get(&key("add_space_prefix"))?.unwrap_or(true),
        is_nfc: metadata.get(&key("normalizer.nfc"))?,
        strips_after_special: name.contains("phi-3") || name.contains("phi3"),
        model,
        pre,
    })
}

/// Refuses the rules that only llama.cpp's own tokenizer has.
fn refuse_other_rules(metadata: &Metadata, vocabulary: &GgufVocabulary) -> Result<()> {
    const ADVICE: &str = "set 'tokenizer' to a folder with the model's tokenizer.json";
    for name in metadata.unread().iter().filter(|name| name.starts_with(&key("normalizer."))) {
        metadata.refuse_unless(name, is_falsy, ADVICE)?;
    }
    let is_applied = |value: &Value| is_falsy(value) || vocabulary.model == "gpt2";
    metadata.refuse_unless(&key("normalizer.nfc"), is_applied, ADVICE)?;
    metadata.refuse_unless(&key("metaspace.prepend_scheme"), |scheme| scheme == "never", ADVICE)
}

/// A SentencePiece vocabulary has its first three tokens unless the file names others.
fn token_id(metadata: &Metadata, role: &str) -> Result<Option<Token>> {
    let is_sentence_piece = metadata.require::<String>(&key("model"))? == "llama";
    let usual = (0..).zip(["unknown", "bos", "eos"]).find(|(_, name)| *name == role);
    let usual = usual.map(|(id, _)| id).filter(|_| is_sentence_piece);
    Ok(metadata.get(&key(&format!("{role}_token_id")))?.or(usual))
}

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}
