//! A folder's tokenizer, as `transformers` makes it from tokenizer.json and the files beside it.

use std::path::Path;

use crate::mismatch;
use despina_tensor::{Error, Result};
use serde_json::{Map, Value, json};

use super::{
    added::{AddedTokens, content},
    class::{Class, steps_mut},
    object, unknown_keys,
};
use crate::{Fields, GgufVocabulary, Tokenizer};

const EXTRA: &str = "additional_special_tokens";
const STANDARD_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// The keys of tokenizer_config.json that change no token where there is a tokenizer.json. They are
/// about padding, paths, decoding or a slow tokenizer, or they are read elsewhere.
const HARMLESS: [&str; 37] = [
    "add_bos_token",
    "add_eos_token",
    "backend",
    "chat_template",
    "clean_up_tokenization_spaces",
    "do_basic_tokenize",
    "errors",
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
pub struct Configured {
    pub tokenizer: Tokenizer,
    /// By the names that templates use, such as `bos_token`.
    pub special_tokens: Map<String, Value>,
    /// Whether a text that is too long loses its beginning.
    pub truncates_left: bool,
    /// Whether the model is told which text of a pair each token is from.
    pub has_segments: bool,
    pub warnings: Vec<String>,
}

/// With `lowercases`, all of a text but its special tokens is first made lower case.
pub fn tokenizer_in(folder: &Path, lowercases: bool) -> Result<Configured> {
    let file = folder.join("tokenizer.json");
    if !file.exists() {
        return Err(Error::invalid(format!(
            "{} does not exist; write it with AutoTokenizer.from_pretrained(...).save_pretrained(...)",
            file.display()
        )));
    }
    let mut spec = Value::Object(object(folder, "tokenizer.json")?);
    let config = Value::Object(object(folder, "config.json")?);
    let mut stated = object(folder, "tokenizer_config.json")?;
    // Only a folder that was saved before there was such a list has its tokens in the older files.
    let mut older_tokens = Map::new();
    if !stated.contains_key("added_tokens_decoder") {
        let mut older = object(folder, "special_tokens_map.json")?;
        if stated.contains_key(EXTRA) {
            older.remove(EXTRA);
        }
        stated.extend(older);
        older_tokens = object(folder, "added_tokens.json")?;
    }
    let class = stated.get("tokenizer_class").and_then(Value::as_str);
    let model_type = config["model_type"].as_str().unwrap_or_default();
    let class = Class::choose(class.or(config["tokenizer_class"].as_str()), model_type, &spec);

    let in_settings = |error: Error| error.context(folder.join("tokenizer_config.json").display());
    let special_tokens =
        add_tokens(&mut spec, &mut stated, older_tokens, class).map_err(in_settings)?;
    stated.retain(|key, _| !HARMLESS.contains(&key.as_str()) && key != "tokenizer_class");
    let mut settings = Fields::new(stated, false);
    set_rules(&mut spec, &mut settings, class, model_type).map_err(in_settings)?;
    if lowercases && !has_lowercase_step(&spec["normalizer"]) {
        let steps = [json!({"type": "Lowercase"}), spec["normalizer"].take()];
        let steps = Vec::from_iter(steps.into_iter().filter(|step| !step.is_null()));
        spec["normalizer"] = json!({"type": "Sequence", "normalizers": steps});
    }
    let truncates_left = truncates_left(&spec, &mut settings).map_err(in_settings)?;
    let has_segments = match settings.array("model_input_names").map_err(in_settings)? {
        Some(names) => names.iter().any(|name| name == "token_type_ids"),
        None => class != Class::Plain,
    };
    let tokenizer = Tokenizer::from_json(spec.to_string().as_bytes());
    Ok(Configured {
        tokenizer: tokenizer.map_err(|error| error.context(file.display()))?,
        special_tokens,
        truncates_left,
        has_segments,
        warnings: Vec::from_iter(unknown_keys("tokenizer_config.json", settings.unknown())),
    })
}

fn has_lowercase_step(normalizer: &Value) -> bool {
    let mut steps = normalizer["normalizers"].as_array().into_iter().flatten().chain([normalizer]);
    steps.any(|step| step["type"] == "Lowercase")
}

/// Takes the keys about tokens out of `stated`, and gives the special tokens that have names.
fn add_tokens(
    spec: &mut Value,
    stated: &mut Map<String, Value>,
    older_tokens: Map<String, Value>,
    class: Class,
) -> Result<Map<String, Value>> {
    let mut added = AddedTokens::of(spec);
    if let Some(Value::Object(by_id)) = stated.shift_remove("added_tokens_decoder") {
        added.replace_all(by_id)?;
    }
    for (name, token) in class.default_tokens() {
        if !stated.contains_key(*name) {
            stated.insert((*name).to_owned(), (*token).into());
        }
    }
    let (named, extra) = take_special_tokens(stated);
    let is_special = |text: &str| named.values().chain(&extra).any(|it| content(it) == Some(text));
    let mut older_tokens = Vec::from_iter(older_tokens);
    older_tokens.sort_by_key(|(_, id)| id.as_u64());
    for (text, _) in older_tokens {
        added.add(&text.as_str().into(), is_special(&text));
    }
    for token in named.values() {
        // A token that is also listed without a name has the flags that it has there.
        let listed = extra.iter().find(|other| content(other) == content(token));
        added.add(listed.unwrap_or(token), true);
    }
    for token in &extra {
        added.add(token, token["__type"].is_null() || token["special"] == true);
    }
    // A token that was added as an ordinary one stays so, but for these.
    if class != Class::Plain {
        named.values().for_each(|token| added.mark_special(token));
    }
    if class == Class::Qwen2 {
        named.values().chain(&extra).for_each(|token| added.reset_as_special(token));
    }
    let frame = class.frame().and_then(|(kind, names)| {
        let [opening, closing] = names.map(|name| {
            let text = content(named.get(name)?)?;
            Some(json!([text, added.id(text)?]))
        });
        let mut frame = json!({"type": kind, "cls": opening?, "sep": closing?});
        if kind == "RobertaProcessing" {
            frame["trim_offsets"] = false.into();
            frame["add_prefix_space"] = false.into();
        }
        Some(frame)
    });
    spec["added_tokens"] = added.into_json();
    if let Some(frame) = frame {
        spec["post_processor"] = frame;
    }
    let texts = named.iter().filter_map(|(name, it)| Some((name.clone(), content(it)?.into())));
    Ok(texts.collect())
}

/// Gives those with names, and those without, each in the order in which they get new ids.
fn take_special_tokens(stated: &mut Map<String, Value>) -> (Map<String, Value>, Vec<Value>) {
    let is_token = |(key, value): &(&String, &Value)| {
        key.ends_with("_token") && (value.is_string() || value.is_object())
    };
    let own = Vec::from_iter(stated.iter().filter(is_token).map(|(key, _)| key.clone()));
    let mut named = Map::new();
    for name in STANDARD_TOKENS.map(str::to_owned).into_iter().chain(own) {
        named.extend(stated.shift_remove(&name).map(|token| (name, token)));
    }
    let mut extra = Vec::new();
    for key in ["extra_special_tokens", EXTRA, "model_specific_special_tokens"] {
        match stated.shift_remove(key) {
            Some(Value::Object(tokens)) => named.extend(tokens),
            Some(Value::Array(tokens)) if extra.is_empty() => extra = tokens,
            _ => {}
        }
    }
    (named, extra)
}

fn set_rules(
    spec: &mut Value,
    settings: &mut Fields,
    class: Class,
    model_type: &str,
) -> Result<()> {
    class.apply(settings, spec)?;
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
    let is_mistral = ["mistral", "ministral"].contains(&model_type);
    if settings.flag("fix_mistral_regex")? == Some(true)
        && is_mistral
        && let [first, ..] = steps_mut(&mut spec["pre_tokenizer"])
        && first["type"] == "Split"
    {
        first["pattern"] = json!({"Regex": GgufVocabulary::tekken_pattern()});
    }
    // Dropout is for training. It would give one text different tokens each time.
    if let Some(dropout) = spec.pointer_mut("/model/dropout") {
        *dropout = Value::Null;
    }
    Ok(())
}

fn truncates_left(spec: &Value, settings: &mut Fields) -> Result<bool> {
    match settings.text("truncation_side")?.as_deref() {
        None => Ok(spec["truncation"]["direction"] == "Left"),
        Some(side @ ("left" | "right")) => Ok(side == "left"),
        Some(other) => Err(mismatch("truncation_side", "left or right", &other.into())),
    }
}
