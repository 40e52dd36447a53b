//! A model's tokenizer, templates, end tokens and sampling defaults, from its folder or its GGUF file.

use std::path::Path;

use despina_core::config::{Draft, read_text};
use despina_engine::Metadata;
use despina_tensor::{Error, ErrorKind, Result};
use despina_text::{
    Fields, GgufVocabulary, Language, Lexicon, Sampling, Templates, Token, Tokenizer, template,
};
use serde_json::{Map, Value};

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

pub struct Parts {
    tokenizer: Tokenizer,
    templates: Templates,
    end_tokens: Vec<Token>,
    /// As in generation_config.json.
    generation: Map<String, Value>,
}

impl Parts {
    /// An engine's own `lexicon` knows its end tokens, and stands in for rules that we lack.
    pub fn read(
        files: &Files,
        metadata: Option<&Metadata>,
        lexicon: Option<Box<dyn Lexicon>>,
    ) -> Result<Self> {
        match (&files.text, metadata) {
            (None, Some(metadata)) => {
                from_gguf(metadata, lexicon).map_err(|error| error.context(files.weights.display()))
            }
            (text, _) => from_folder(text.as_ref().unwrap_or(&files.weights), &files.weights),
        }
    }

    pub fn finish(
        self,
        files: &Files,
        vocabulary: usize,
        context: usize,
        draft: &mut Draft,
    ) -> Result<Language> {
        let Self { tokenizer, mut templates, mut end_tokens, generation } = self;
        if let Some(file) = &files.chat_template {
            let source = String::from_utf8_lossy(&read_text(file)?).into_owned();
            template::check(&source).map_err(|error| error.context(file.display()))?;
            templates.sources = [("default".to_owned(), source)].into();
        } else if let Err(error) =
            templates.sources.values().try_for_each(|source| template::check(source))
        {
            draft.warn(
                "",
                format_args!("{error}; chat will not work until 'chat_template' names another"),
            );
        }
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        let mut fields = Fields::new(generation, false);
        let mut read_defaults = || {
            let mut defaults = Sampling::default().read_distribution(&mut fields)?;
            if fields.flag("do_sample")? == Some(false) {
                defaults.temperature = 0.0;
            }
            Ok((defaults, fields.count("max_new_tokens", 1..=usize::MAX)?))
        };
        let (defaults, default_max_tokens) = read_defaults()
            .map_err(|fault: despina_text::Fault| fault.error.context("generation_config.json"))?;
        let aliases = files.aliases.clone();
        Ok(Language {
            tokenizer,
            templates,
            context,
            vocabulary,
            end_tokens,
            defaults,
            default_max_tokens,
            aliases,
        })
    }
}

fn from_folder(folder: &Path, weights: &Path) -> Result<Parts> {
    let file = folder.join("tokenizer.json");
    if !file.exists() {
        return Err(Error::invalid(format!(
            "{} does not exist; write it with AutoTokenizer.from_pretrained(...).save_pretrained(...)",
            file.display()
        )));
    }
    let tokenizer =
        Tokenizer::from_json(&read_text(&file)?).map_err(|error| error.context(file.display()))?;
    let (settings, older) =
        (object(folder, "tokenizer_config.json")?, object(folder, "special_tokens_map.json")?);
    let mut templates = Templates::default();
    for (name, _) in SPECIAL_TOKENS {
        let token = settings.get(name).or(older.get(name));
        let token = token.and_then(|token| token.as_str().or(token["content"].as_str()));
        templates.special_tokens.extend(token.map(|token| (name.to_owned(), token.into())));
    }
    match settings.get("chat_template") {
        Some(Value::Array(named)) => templates.sources.extend(named.iter().filter_map(|entry| {
            Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()))
        })),
        other => templates.sources.extend(
            other.and_then(Value::as_str).map(|source| ("default".to_owned(), source.to_owned())),
        ),
    }
    for (name, file) in [
        ("default", "chat_template.jinja"),
        ("tool_use", "additional_chat_templates/tool_use.jinja"),
    ] {
        if folder.join(file).exists() {
            let source = String::from_utf8_lossy(&read_text(&folder.join(file))?).into_owned();
            templates.sources.insert(name.to_owned(), source);
        }
    }
    let home = if weights.is_dir() { weights } else { folder };
    let (generation, config) =
        (object(home, "generation_config.json")?, object(home, "config.json")?);
    let listed = [&generation, &config].into_iter().filter_map(|file| file.get("eos_token_id"));
    let listed =
        listed.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
    let named =
        templates.special_tokens.get("eos_token").and_then(|name| tokenizer.find(name.as_str()?));
    let end_tokens = listed.filter_map(|id| id.as_u64()?.try_into().ok()).chain(named).collect();
    Ok(Parts { tokenizer, templates, end_tokens, generation })
}

/// A file that is not there is an empty object.
fn object(folder: &Path, name: &str) -> Result<Map<String, Value>> {
    match folder.join(name) {
        file if file.exists() => {
            Fields::parse_object(&file.display().to_string(), &read_text(&file)?)
        }
        _ => Ok(Map::new()),
    }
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
