//! Builds a folder's tokenizer as `transformers` does, by amending tokenizer.json with what the
//! files beside it say.

use std::path::{Path, PathBuf};

use despina_tensor::{Error, Result};
use serde_json::{Map, Value, json};

use super::{
    added_tokens::{AddedTokens, token_text},
    class_rules::pre_tokenizer_steps_mut,
    config_file::{read_object, unknown_keys},
    tiktoken,
    tokenizer_class::TokenizerClass,
};
use crate::{Fields, Tokenizer, mismatch, tokenizer::PreTokenizer};

/// The files that can hold a vocabulary. The first that exists is read.
pub const VOCABULARY_FILES: [&str; 3] =
    ["tokenizer.json", tiktoken::KIMI_FILE, tiktoken::TEKKEN_FILE];

const ADDITIONAL_TOKENS_KEY: &str = "additional_special_tokens";
/// The names of the special tokens that every class knows, in the order in which they get new ids.
const STANDARD_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The keys of tokenizer_config.json that change no token where there is a tokenizer.json. They are
/// about padding, paths, decoding or a slow tokenizer, or they are read elsewhere.
const HARMLESS_KEYS: [&str; 39] = [
    "add_bos_token",
    "add_eos_token",
    "backend",
    "chat_template",
    "clean_up_tokenization_spaces",
    "do_basic_tokenize",
    "errors",
    "fast",
    "from_slow",
    "full_tokenizer_file",
    "is_local",
    "local_files_only",
    "max_len",
    "max_length",
    "merges_file",
    "model_max_length",
    "name_or_path",
    "never_split",
    "pad_to_multiple_of",
    "pad_token_type_id",
    "padding",
    "padding_side",
    "pretokenize_regex",
    "processor_class",
    "response_schema",
    "response_template",
    "sp_model_kwargs",
    "spaces_between_special_tokens",
    "special_tokens_map_file",
    "stride",
    "tokenizer_file",
    "trim_offsets",
    "truncation",
    "truncation_strategy",
    "use_default_system_prompt",
    "use_fast",
    "verbose",
    "vocab_file",
    "vocab_size",
];

/// A tokenizer, and what its files say about how to use it.
pub struct ConfiguredTokenizer {
    pub tokenizer: Tokenizer,
    /// The text of each special token, under the name that templates use, such as `bos_token`.
    pub special_tokens: Map<String, Value>,
    /// Whether a text that is too long loses its beginning, and not its end.
    pub truncates_left: bool,
    /// Whether the model takes `token_type_ids`, which say which text of a pair a token is from.
    pub has_segments: bool,
    /// The warnings about keys that are not known.
    pub warnings: Vec<String>,
}

/// The special tokens that tokenizer_config.json lists, in the order in which they get new ids.
struct SpecialTokens {
    /// The tokens that have names, such as `bos_token`.
    named: Map<String, Value>,
    unnamed: Vec<Value>,
}

/// Loads the tokenizer in a folder. With `lowercases`, all of a text but its special tokens is first
/// made lower case, as `do_lower_case` of sentence-transformers asks.
pub fn load_tokenizer(folder: &Path, lowercases: bool) -> Result<ConfiguredTokenizer> {
    let model_config = Value::Object(read_object(folder, "config.json")?);
    let mut config = read_object(folder, "tokenizer_config.json")?;
    let (file, mut tokenizer_json) = read_tokenizer_json(folder, &mut config)?;
    // Only a folder from before there was an `added_tokens_decoder` has its tokens in other files.
    let mut legacy_added_tokens = Map::new();
    if !config.contains_key("added_tokens_decoder") {
        let mut special_tokens_map = read_object(folder, "special_tokens_map.json")?;
        if config.contains_key(ADDITIONAL_TOKENS_KEY) {
            special_tokens_map.remove(ADDITIONAL_TOKENS_KEY);
        }
        config.extend(special_tokens_map);
        legacy_added_tokens = read_object(folder, "added_tokens.json")?;
    }
    let class_name = config.get("tokenizer_class").and_then(Value::as_str);
    let class_name = class_name.or(model_config["tokenizer_class"].as_str());
    let model_type = model_config["model_type"].as_str().unwrap_or_default();
    let class = TokenizerClass::choose(class_name, model_type, &tokenizer_json);

    let in_config = |error: Error| error.context(folder.join("tokenizer_config.json").display());
    let special_tokens = add_tokens(&mut tokenizer_json, &mut config, legacy_added_tokens, class)
        .map_err(in_config)?;
    config.retain(|key, _| !HARMLESS_KEYS.contains(&key.as_str()) && key != "tokenizer_class");
    let mut settings = Fields::strict(config);
    apply_settings(&mut tokenizer_json, &mut settings, class, model_type).map_err(in_config)?;
    if lowercases {
        ensure_lowercase_step(&mut tokenizer_json["normalizer"]);
    }
    let truncates_left = truncates_left(&tokenizer_json, &mut settings).map_err(in_config)?;
    let has_segments = match settings.array("model_input_names").map_err(in_config)? {
        Some(names) => names.iter().any(|name| name == "token_type_ids"),
        None => class != TokenizerClass::Plain,
    };
    let tokenizer =
        Tokenizer::from_value(tokenizer_json).map_err(|error| error.context(file.display()))?;
    let warnings = unknown_keys("tokenizer_config.json", settings.unknown()).into_iter().collect();
    Ok(ConfiguredTokenizer { tokenizer, special_tokens, truncates_left, has_segments, warnings })
}

/// Returns the file that holds the folder's vocabulary, and its content as a tokenizer.json. `config`
/// is the content of tokenizer_config.json.
fn read_tokenizer_json(folder: &Path, config: &mut Map<String, Value>) -> Result<(PathBuf, Value)> {
    let Some(name) = VOCABULARY_FILES.into_iter().find(|name| folder.join(name).exists()) else {
        return Err(Error::invalid(format!(
            "{} does not exist; write it with AutoTokenizer.from_pretrained(...).save_pretrained(...)",
            folder.join("tokenizer.json").display()
        )));
    };
    let file = folder.join(name);
    let in_file = |error: Error| error.context(file.display());
    let tokenizer_json = match name {
        tiktoken::KIMI_FILE => tiktoken::read_kimi(&file, config).map_err(in_file)?,
        tiktoken::TEKKEN_FILE => tiktoken::read_tekken(&file, config).map_err(in_file)?,
        _ => Value::Object(read_object(folder, name)?),
    };
    Ok((file, tokenizer_json))
}

/// Puts a `Lowercase` step first in a normalizer that has none.
fn ensure_lowercase_step(normalizer: &mut Value) {
    let listed = normalizer["normalizers"].as_array().into_iter().flatten();
    if listed.chain([&*normalizer]).any(|step| step["type"] == "Lowercase") {
        return;
    }
    let mut steps = vec![json!({"type": "Lowercase"})];
    if !normalizer.is_null() {
        steps.push(normalizer.take());
    }
    *normalizer = json!({"type": "Sequence", "normalizers": steps});
}

/// Takes the keys about tokens out of `config`, and adds those tokens to `tokenizer_json`. Returns
/// the text of each special token that has a name.
fn add_tokens(
    tokenizer_json: &mut Value,
    config: &mut Map<String, Value>,
    legacy_added_tokens: Map<String, Value>,
    class: TokenizerClass,
) -> Result<Map<String, Value>> {
    let mut added = AddedTokens::new(tokenizer_json);
    if let Some(Value::Object(tokens_by_id)) = config.shift_remove("added_tokens_decoder") {
        added.apply_decoder(tokens_by_id)?;
    }
    for &(name, token) in class.default_special_tokens() {
        config.entry(name).or_insert_with(|| token.into());
    }
    let SpecialTokens { named, unnamed } = take_special_tokens(config);
    let all_special = || named.values().chain(&unnamed);

    let mut legacy_added_tokens: Vec<_> = legacy_added_tokens.into_iter().collect();
    legacy_added_tokens.sort_by_key(|(_, id)| id.as_u64());
    for (text, _) in legacy_added_tokens {
        let is_special = all_special().any(|token| token_text(token) == Some(&text));
        added.add(&text.into(), is_special);
    }
    for token in named.values() {
        // A token that is also listed without a name has the flags that it has there.
        let listed = unnamed.iter().find(|other| token_text(other) == token_text(token));
        let is_special = true;
        added.add(listed.unwrap_or(token), is_special);
    }
    for token in &unnamed {
        // Only a serialised `AddedToken`, which has a `__type`, can say that it is not special.
        let is_special = token["__type"].is_null() || token["special"] == true;
        added.add(token, is_special);
    }
    // A token that was already added as an ordinary one stays so, except in these two cases.
    if class != TokenizerClass::Plain {
        for token in named.values() {
            added.mark_special(token);
        }
    }
    if class == TokenizerClass::Qwen2 {
        for token in all_special() {
            added.reset_as_special(token);
        }
    }

    let post_processor = class.post_processor(|name| {
        let text = token_text(named.get(name)?)?;
        Some(json!([text, added.id(text)?]))
    });
    tokenizer_json["added_tokens"] = added.into_json();
    if let Some(post_processor) = post_processor {
        tokenizer_json["post_processor"] = post_processor;
    }
    let texts =
        named.iter().filter_map(|(name, token)| Some((name.clone(), token_text(token)?.into())));
    Ok(texts.collect())
}

fn take_special_tokens(config: &mut Map<String, Value>) -> SpecialTokens {
    // A model may name tokens of its own, such as `image_token`.
    let mut names: Vec<String> = STANDARD_TOKENS.map(str::to_owned).into();
    for (key, value) in &*config {
        if key.ends_with("_token") && (value.is_string() || value.is_object()) {
            names.push(key.clone());
        }
    }
    let mut named = Map::new();
    for name in names {
        if let Some(token) = config.shift_remove(&name) {
            named.insert(name, token);
        }
    }
    let mut unnamed = Vec::new();
    for key in ["extra_special_tokens", ADDITIONAL_TOKENS_KEY, "model_specific_special_tokens"] {
        match config.shift_remove(key) {
            Some(Value::Object(tokens)) => named.extend(tokens),
            Some(Value::Array(tokens)) if unnamed.is_empty() => unnamed = tokens,
            _ => {}
        }
    }
    SpecialTokens { named, unnamed }
}

/// Applies or refuses the settings of tokenizer_config.json that change how a text is tokenised.
fn apply_settings(
    tokenizer_json: &mut Value,
    settings: &mut Fields,
    class: TokenizerClass,
    model_type: &str,
) -> Result<()> {
    class.apply(settings, tokenizer_json)?;
    settings.refuse_unless(
        "split_special_tokens",
        |splits| splits == false,
        "set it to false, since templates need their special tokens",
    )?;
    settings.refuse_unless(
        "fast_tokenizer_files",
        |_| false,
        "name the file to use tokenizer.json, and remove the key",
    )?;
    // Some of Mistral's models were published with the wrong pattern for words.
    let is_mistral = ["mistral", "ministral", "mistral3"].contains(&model_type);
    if settings.flag("fix_mistral_regex")? == Some(true)
        && is_mistral
        && let [first, ..] = pre_tokenizer_steps_mut(tokenizer_json)
        && first["type"] == "Split"
    {
        first["pattern"] = json!({"Regex": PreTokenizer::Tekken.patterns()[0]});
    }
    // Dropout is for training. It would give one text different tokens each time.
    if let Some(dropout) = tokenizer_json.pointer_mut("/model/dropout") {
        *dropout = Value::Null;
    }
    Ok(())
}

fn truncates_left(tokenizer_json: &Value, settings: &mut Fields) -> Result<bool> {
    match settings.text("truncation_side")?.as_deref() {
        None => Ok(tokenizer_json["truncation"]["direction"] == "Left"),
        Some("left") => Ok(true),
        Some("right") => Ok(false),
        Some(other) => Err(mismatch("truncation_side", "left or right", &other.into())),
    }
}
