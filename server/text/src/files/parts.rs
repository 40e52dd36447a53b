//! Gathers a language model's tokenizer, chat templates, end tokens and sampling defaults.

use std::path::Path;

use despina_base::text_file;
use despina_tensor::{Error, Result};
use serde_json::{Map, Value};

use super::{
    chat_templates::read_templates,
    config_file::{read_object, unknown_keys},
    end_tokens::find_end_tokens,
    generation_config,
    tokenizer::{ConfiguredTokenizer, VOCABULARY_FILES, load_tokenizer},
};
use crate::{Fields, Language, SamplingParams, Templates, Token, Tokenizer, template};

/// The parts of a [`Language`] that are known before the model's weights are loaded.
pub struct LanguageParts {
    pub tokenizer: Tokenizer,
    pub templates: Templates,
    /// The tokens that end an answer.
    pub end_tokens: Vec<Token>,
    /// The sampling defaults, under the keys of generation_config.json.
    pub generation: Map<String, Value>,
    /// The warnings about the files that these parts were read from.
    pub warnings: Vec<String>,
}

impl LanguageParts {
    /// The files that can hold a folder's vocabulary. Only the first that exists is read.
    pub const VOCABULARY_FILES: [&str; 3] = VOCABULARY_FILES;
    /// The files that are read from a folder besides its vocabulary. A model may lack any of them.
    pub const OPTIONAL_FILES: [&str; 9] = [
        "config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "generation_config.json",
        "chat_template.jinja",
        "chat_template.json",
        "processor_config.json",
        "additional_chat_templates/tool_use.jinja",
    ];

    /// Reads the tokenizer and the chat templates from `tokenizer_folder`, and config.json and
    /// generation_config.json from `model_folder`. The two are usually the same folder.
    pub fn from_folder(tokenizer_folder: &Path, model_folder: &Path) -> Result<Self> {
        let lowercases = false;
        let ConfiguredTokenizer { tokenizer, special_tokens, warnings, .. } =
            load_tokenizer(tokenizer_folder, lowercases)?;
        let templates = Templates { sources: read_templates(tokenizer_folder)?, special_tokens };
        let config = read_object(model_folder, "config.json")?;
        let mut generation = read_object(model_folder, "generation_config.json")?;
        // A model from before there was a generation_config.json has those keys in config.json.
        if !model_folder.join("generation_config.json").exists() {
            generation = config.clone();
            generation.retain(|key, _| generation_config::is_known(key));
        }

        let eos_token = templates.special_tokens.get("eos_token").and_then(Value::as_str);
        let end_tokens =
            find_end_tokens(&[&generation, &config, text_config(&config)], &tokenizer, eos_token);
        Ok(Self { tokenizer, templates, end_tokens, generation, warnings })
    }

    /// Returns the ids in a value such as `eos_token_id`, which is one id or a list of them.
    pub fn listed_tokens(ids: &Value) -> impl Iterator<Item = Token> {
        let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
        ids.iter().filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// Refuses a generation config that asks for something that our sampler does not do. A backend
    /// calls this if it samples with that sampler, since nothing else could then apply the setting.
    pub fn refuse_unapplied_defaults(&self) -> Result<()> {
        let Some(name) = generation_config::unapplied_keys(&self.generation).next() else {
            return Ok(());
        };
        Err(Error::unsupported(format!(
            "'{name}' in the model's generation config is not supported"
        ))
        .with_advice(format_args!(
            "to serve the model without it, put \"override_generation_config\": \
                 {{\"{name}\": null}} in its model.json"
        )))
    }

    /// Returns the warning for the keys of config.json that an engine did not know. The keys of a
    /// generation config are left out, since older models keep those in config.json.
    pub fn unknown_config_keys(keys: &[String]) -> Option<String> {
        let keys = keys.iter().map(String::as_str);
        unknown_keys("config.json", keys.filter(|key| !generation_config::is_known(key)))
    }

    /// Reads a chat template's file, and turns its line ends into `\n` as Python does.
    pub fn read_template(file: &Path) -> Result<String> {
        let source = String::from_utf8(text_file::read(file)?).map_err(|error| {
            Error::invalid(format!("{} must be saved as UTF-8: {error}", file.display()))
        })?;
        Ok(source.replace("\r\n", "\n").replace('\r', "\n"))
    }

    /// Completes the [`Language`] with the model's vocabulary size and context length. Calls `warn`
    /// for each thing that will not work.
    pub fn finish(
        self,
        vocabulary: usize,
        context: usize,
        mut warn: impl FnMut(String),
    ) -> Result<Language> {
        let Self { tokenizer, templates, mut end_tokens, generation, warnings } = self;
        for warning in warnings {
            warn(warning);
        }
        let parsed = templates.sources.values().try_for_each(|source| template::check(source));
        if let Err(error) = parsed {
            warn(format!("{error}; chat will not work without another template"));
        }
        end_tokens.retain(|&token| (token as usize) < vocabulary);
        for name in generation_config::unapplied_keys(&generation) {
            warn(format!("'{name}' in generation_config.json is left to the model to apply"));
        }
        let mut fields = Fields::strict(generation);
        let unknown = fields.unknown().filter(|key| !generation_config::is_known(key));
        if let Some(warning) = unknown_keys("generation_config.json", unknown) {
            warn(warning);
        }
        let in_file = |error: Error| error.context("generation_config.json");
        let defaults = read_sampling_defaults(&mut fields).map_err(in_file)?;
        let default_max_tokens = fields.count("max_new_tokens", 1..=usize::MAX).map_err(in_file)?;
        Ok(Language {
            takes_token_ids: false,
            long_rope_after: None,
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

/// Returns the part of config.json that describes the text model. A checkpoint that wraps that model
/// with a vision tower keeps it under `text_config`.
fn text_config(config: &Map<String, Value>) -> &Map<String, Value> {
    config.get("text_config").and_then(Value::as_object).unwrap_or(config)
}

fn read_sampling_defaults(generation: &mut Fields) -> Result<SamplingParams> {
    let mut defaults = SamplingParams::default().read_distribution(generation)?;
    if generation.flag("do_sample")? == Some(false) {
        defaults.temperature = 0.0;
    }
    Ok(defaults)
}

/// Returns the context length and the vocabulary size, each if the folder's configs state it. This is
/// for a model whose weights the server does not load itself.
pub fn stated_sizes(folder: &Path) -> Result<(Option<usize>, Option<usize>)> {
    let config = read_object(folder, "config.json")?;
    let config = text_config(&config);
    let tokenizer_config = read_object(folder, "tokenizer_config.json")?;
    // `transformers` writes a huge number for "not known".
    let plausible_size = |value: Option<&Value>| {
        value?.as_u64().filter(|size| (2..1 << 24).contains(size)).map(|size| size as usize)
    };
    let context = plausible_size(config.get("max_position_embeddings"))
        .or(plausible_size(tokenizer_config.get("model_max_length")));
    Ok((context, plausible_size(config.get("vocab_size"))))
}
