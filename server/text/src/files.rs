//! What a Hugging Face folder says about a model's text.

use std::path::Path;

use despina_core::config::read_text;
use despina_tensor::{Error, Result};
use serde_json::{Map, Value};

use crate::{Fault, Fields, Language, Sampling, Templates, Token, Tokenizer, template};

const SPECIAL_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token"];

/// The keys of generation_config.json that would change an answer, and that we do not apply.
const UNAPPLIED: [&str; 10] = [
    "min_new_tokens",
    "min_length",
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "no_repeat_ngram_size",
    "stop_strings",
    "typical_p",
    "sequence_bias",
    "forced_eos_token_id",
];

/// A [`Language`], but for what only the model's weights tell.
pub struct Parts {
    pub tokenizer: Tokenizer,
    pub templates: Templates,
    pub end_tokens: Vec<Token>,
    /// As in generation_config.json.
    pub generation: Map<String, Value>,
}

impl Parts {
    /// `home` has config.json and generation_config.json, if there are any.
    pub fn from_folder(folder: &Path, home: &Path) -> Result<Self> {
        let file = folder.join("tokenizer.json");
        if !file.exists() {
            return Err(Error::invalid(format!(
                "{} does not exist; write it with AutoTokenizer.from_pretrained(...).save_pretrained(...)",
                file.display()
            )));
        }
        let (settings, older) =
            (object(folder, "tokenizer_config.json")?, object(folder, "special_tokens_map.json")?);
        let tokenizer = tokenizer_in(&file, &settings.clone().into())?;
        let mut templates =
            Templates { sources: sources(folder, &settings)?, ..Templates::default() };
        for name in SPECIAL_TOKENS {
            let token = settings.get(name).or(older.get(name));
            let token = token.and_then(|token| token.as_str().or(token["content"].as_str()));
            templates.special_tokens.extend(token.map(|token| (name.to_owned(), token.into())));
        }
        let (generation, config) =
            (object(home, "generation_config.json")?, object(home, "config.json")?);
        let listed = [&generation, &config].into_iter().filter_map(|file| file.get("eos_token_id"));
        let listed =
            listed.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice));
        let named = templates
            .special_tokens
            .get("eos_token")
            .and_then(|name| tokenizer.find(name.as_str()?));
        let end_tokens =
            listed.filter_map(|id| id.as_u64()?.try_into().ok()).chain(named).collect();
        Ok(Self { tokenizer, templates, end_tokens, generation })
    }

    /// Tells `warn` of each thing that will not work.
    pub fn finish(
        self,
        vocabulary: usize,
        context: usize,
        mut warn: impl FnMut(String),
    ) -> Result<Language> {
        let Self { tokenizer, templates, mut end_tokens, generation } = self;
        if let Err(error) =
            templates.sources.values().try_for_each(|source| template::check(source))
        {
            warn(format!("{error}; chat will not work without another template"));
        }
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        let mut fields = Fields::new(generation, false);
        let is_set = |name: &&str| {
            fields
                .peek(name)
                .is_some_and(|value| *value != 0 && *value != 1.0 && *value != Value::Array(vec![]))
        };
        UNAPPLIED.into_iter().filter(is_set).for_each(|name| {
            warn(format!("'{name}' in generation_config.json is not supported, and has no effect"))
        });
        let mut read_defaults = || {
            let mut defaults = Sampling::default().read_distribution(&mut fields)?;
            if fields.flag("do_sample")? == Some(false) {
                defaults.temperature = 0.0;
            }
            Ok((defaults, fields.count("max_new_tokens", 1..=usize::MAX)?))
        };
        let (defaults, default_max_tokens) = read_defaults()
            .map_err(|fault: Fault| fault.error.context("generation_config.json"))?;
        Ok(Language {
            tokenizer,
            templates,
            context,
            vocabulary,
            end_tokens,
            defaults,
            default_max_tokens,
            aliases: Vec::new(),
            grammars: Default::default(),
        })
    }
}

/// From a tokenizer.json, with the content of the tokenizer_config.json beside it.
pub fn tokenizer_in(file: &Path, settings: &Value) -> Result<Tokenizer> {
    Tokenizer::from_json(&amended(read_text(file)?, settings))
        .map_err(|error| error.context(file.display()))
}

/// The context and the vocabulary that a folder with no weights states, where it does.
pub fn stated_sizes(folder: &Path) -> Result<(Option<usize>, Option<usize>)> {
    let (config, settings) =
        (object(folder, "config.json")?, object(folder, "tokenizer_config.json")?);
    // transformers writes a huge number for "not known".
    let size = |value: Option<&Value>| {
        value?.as_u64().filter(|size| (2..1 << 24).contains(size)).map(|size| size as usize)
    };
    let context =
        size(config.get("max_position_embeddings")).or(size(settings.get("model_max_length")));
    Ok((context, size(config.get("vocab_size"))))
}

/// Applies what `transformers` takes from tokenizer_config.json over tokenizer.json.
fn amended(json: Vec<u8>, settings: &Value) -> Vec<u8> {
    let listed = settings.get("added_tokens_decoder").and_then(Value::as_object);
    let is_modern = settings.get("legacy") == Some(&Value::Bool(false));
    let parsed =
        (is_modern || listed.is_some()).then(|| serde_json::from_slice::<Value>(&json).ok());
    let Some(mut spec) = parsed.flatten().filter(Value::is_object) else { return json };
    // The older form puts a space after every special token, and not only at the start.
    if is_modern
        && spec["normalizer"]["normalizers"][0]["type"] == "Prepend"
        && spec["pre_tokenizer"].is_null()
    {
        spec["normalizer"] = Value::Null;
        spec["pre_tokenizer"] = serde_json::json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false});
    }
    if let Some(added) = spec["added_tokens"].as_array_mut() {
        let known: std::collections::HashSet<_> =
            added.iter().filter_map(|token| token["id"].as_u64()).collect();
        for (id, token) in
            listed.into_iter().flatten().filter(|(_, token)| token["content"].is_string())
        {
            let Some(id) = id.parse().ok().filter(|id| !known.contains(id)) else { continue };
            let mut entry = serde_json::json!({"id": id, "content": token["content"]});
            for flag in ["single_word", "lstrip", "rstrip", "normalized", "special"] {
                entry[flag] = (token[flag] == true).into();
            }
            added.push(entry);
        }
        added.sort_by_key(|token| token["id"].as_u64());
    }
    spec.to_string().into_bytes()
}

fn sources(
    folder: &Path,
    settings: &Map<String, Value>,
) -> Result<std::collections::BTreeMap<String, String>> {
    let mut sources: std::collections::BTreeMap<_, _> = match settings.get("chat_template") {
        Some(Value::String(source)) => [("default".to_owned(), source.clone())].into(),
        Some(Value::Array(named)) => (named.iter())
            .filter_map(|entry| {
                Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()))
            })
            .collect(),
        _ => Default::default(),
    };
    for (name, file) in [
        ("default", "chat_template.jinja"),
        ("tool_use", "additional_chat_templates/tool_use.jinja"),
    ] {
        if folder.join(file).exists() {
            sources.insert(
                name.to_owned(),
                String::from_utf8_lossy(&read_text(&folder.join(file))?).into_owned(),
            );
        }
    }
    Ok(sources)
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
