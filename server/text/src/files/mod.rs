//! What a Hugging Face folder says about a model's text.

mod added;
mod class;
mod generation;
mod tokenizer;

use std::{collections::BTreeMap, path::Path};

use despina_base::{spelling, text_file};
use despina_tensor::{Error, Result};
use serde_json::{Map, Value};

pub use self::tokenizer::{Configured, tokenizer_in};
use crate::{Fields, Language, Sampling, Templates, Token, Tokenizer, template};

/// A [`Language`], but for what only the model's weights tell.
pub struct Parts {
    pub tokenizer: Tokenizer,
    pub templates: Templates,
    pub end_tokens: Vec<Token>,
    /// As in generation_config.json.
    pub generation: Map<String, Value>,
    /// About the files that it was read from.
    pub warnings: Vec<String>,
}

impl Parts {
    /// All that is read from a folder but tokenizer.json. A model may lack any.
    pub const OPTIONAL_FILES: [&str; 7] = [
        "config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "generation_config.json",
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
    ];

    /// `home` has config.json and generation_config.json, if there are any.
    pub fn from_folder(folder: &Path, home: &Path) -> Result<Self> {
        let Configured { tokenizer, special_tokens, warnings, .. } = tokenizer_in(folder, false)?;
        let mut templates = Templates { sources: sources(folder)?, ..Templates::default() };
        templates.special_tokens.extend(special_tokens);
        let config = object(home, "config.json")?;
        let mut generation = object(home, "generation_config.json")?;
        // Models from before there was such a file have its keys in config.json.
        if !home.join("generation_config.json").exists() {
            generation = config.clone();
            generation.retain(|key, _| generation::is_known(key));
        }
        let listed = [&generation, &config].into_iter().filter_map(|file| file.get("eos_token_id"));
        let named = templates
            .special_tokens
            .get("eos_token")
            .and_then(|name| tokenizer.find(name.as_str()?));
        let end_tokens = listed.flat_map(Self::listed_tokens).chain(named).collect();
        Ok(Self { tokenizer, templates, end_tokens, generation, warnings })
    }

    /// From one id, or from a list of them.
    pub fn listed_tokens(ids: &Value) -> impl Iterator<Item = Token> {
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        ids.iter().filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// For a backend that does the sampling itself, and so is the only one that could apply them.
    pub fn refuse_unapplied_defaults(&self) -> Result<()> {
        let Some(name) = generation::unapplied(&self.generation).next() else { return Ok(()) };
        Err(Error::unsupported(format!(
            "'{name}' in the model's generation config is not supported; to serve the model \
             without it, put \"override_generation_config\": {{\"{name}\": null}} in its model.json"
        )))
    }

    /// The warning for the keys of config.json that an engine did not know, if any is not one of
    /// generation_config.json's either.
    pub fn unknown_config_keys(keys: &[String]) -> Option<String> {
        let keys = keys.iter().map(String::as_str);
        unknown_keys("config.json", keys.filter(|key| !generation::is_known(key)))
    }

    /// A template's file, with its line ends as Python reads them.
    pub fn read_template(file: &Path) -> Result<String> {
        let source = String::from_utf8(text_file::read(file)?).map_err(|error| {
            Error::invalid(format!("{} must be saved as UTF-8: {error}", file.display()))
        })?;
        Ok(source.replace("\r\n", "\n").replace('\r', "\n"))
    }

    /// Tells `warn` of each thing that will not work.
    pub fn finish(
        self,
        vocabulary: usize,
        context: usize,
        mut warn: impl FnMut(String),
    ) -> Result<Language> {
        let Self { tokenizer, templates, mut end_tokens, generation, warnings } = self;
        warnings.into_iter().for_each(&mut warn);
        if let Err(error) =
            templates.sources.values().try_for_each(|source| template::check(source))
        {
            warn(format!("{error}; chat will not work without another template"));
        }
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        for name in generation::unapplied(&generation) {
            warn(format!("'{name}' in generation_config.json is left to the model to apply"));
        }
        let mut fields = Fields::new(generation, false);
        let unknown = fields.unknown().filter(|key| !generation::is_known(key));
        if let Some(warning) = unknown_keys("generation_config.json", unknown) {
            warn(warning);
        }
        let mut read_defaults = || {
            let mut defaults = Sampling::default().read_distribution(&mut fields)?;
            if fields.flag("do_sample")? == Some(false) {
                defaults.temperature = 0.0;
            }
            Ok((defaults, fields.count("max_new_tokens", 1..=usize::MAX)?))
        };
        let (defaults, default_max_tokens) =
            read_defaults().map_err(|error: Error| error.context("generation_config.json"))?;
        Ok(Language {
            takes_token_ids: false,
            tokenizer,
            templates,
            context,
            vocabulary,
            end_tokens,
            defaults,
            default_max_tokens,
            aliases: Vec::new(),
            grammars: Default::default(),
            identity: None,
        })
    }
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

/// The warning for the keys of a file that nothing has read, if there are any.
pub fn unknown_keys<'a>(file: &str, keys: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let mut keys = keys.into_iter().peekable();
    keys.peek()?;
    Some(format!(
        "{file} has keys that are not known, and have no effect: {}",
        spelling::list(keys)
    ))
}

/// The templates by their names. A chat_template.jinja replaces all of the config's.
fn sources(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut sources = BTreeMap::new();
    for (name, file) in [
        ("default", "chat_template.jinja"),
        ("tool_use", "additional_chat_templates/tool_use.jinja"),
    ] {
        if folder.join(file).exists() {
            sources.insert(name.to_owned(), Parts::read_template(&folder.join(file))?);
        }
    }
    if sources.contains_key("default") {
        return Ok(sources);
    }
    let stated: BTreeMap<_, _> = match object(folder, "tokenizer_config.json")?.get("chat_template")
    {
        Some(Value::String(source)) => [("default".to_owned(), source.clone())].into(),
        Some(Value::Array(named)) => (named.iter())
            .filter_map(|entry| {
                Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()))
            })
            .collect(),
        _ => BTreeMap::new(),
    };
    Ok(stated.into_iter().chain(sources).collect())
}

/// A file that is not there is an empty object.
fn object(folder: &Path, name: &str) -> Result<Map<String, Value>> {
    match folder.join(name) {
        file if file.exists() => {
            Fields::parse_object(&file.display().to_string(), &text_file::read(&file)?)
        }
        _ => Ok(Map::new()),
    }
}
