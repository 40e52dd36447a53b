//! The rules that each tokenizer class of `transformers` writes over those of a tokenizer.json.

use despina_tensor::Result;
use serde_json::{Value, json};

use crate::{Fields, tokenizer::PreTokenizer};

pub fn apply_gpt2(settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
    let adds_space = settings.flag("add_prefix_space")?.unwrap_or(false);
    // RoBERTa and GPT-2 split a text only once, so that only its beginning gets the space.
    if adds_space {
        tokenizer_json["pre_tokenizer"] = json!({"type": "ByteLevel", "trim_offsets": true});
    }
    set_byte_level_prefix_space(tokenizer_json, adds_space);
    Ok(())
}

/// Qwen's classes keep only the file's vocabulary and merges, and split words by their own rules.
pub fn apply_qwen(
    pre_tokenizer: PreTokenizer,
    settings: &mut Fields,
    tokenizer_json: &mut Value,
) -> Result<()> {
    let adds_space = settings.flag("add_prefix_space")?.unwrap_or(false);
    tokenizer_json["normalizer"] = json!({"type": "NFC"});
    tokenizer_json["pre_tokenizer"] = pre_tokenizer.to_json();
    tokenizer_json["model"]["ignore_merges"] = false.into();
    set_byte_level_prefix_space(tokenizer_json, adds_space);
    Ok(())
}

fn set_byte_level_prefix_space(tokenizer_json: &mut Value, adds_space: bool) {
    for step in pre_tokenizer_steps_mut(tokenizer_json) {
        if step["type"] == "ByteLevel" {
            step["add_prefix_space"] = adds_space.into();
        }
    }
}

pub fn apply_llama(settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
    let adds_space = settings.flag("add_prefix_space")?.unwrap_or(true);
    // The legacy form puts a space after every special token, and not only at the start.
    let is_legacy = settings.flag("legacy")? == Some(true);
    let prepend_scheme = if !adds_space {
        "never"
    } else if is_legacy {
        "always"
    } else {
        "first"
    };
    let splits_words = false;
    tokenizer_json["normalizer"] = Value::Null;
    tokenizer_json["pre_tokenizer"] = metaspace(prepend_scheme, splits_words);
    tokenizer_json["decoder"] = sentence_piece_decoder(adds_space);
    Ok(())
}

/// Gemma's class puts no space before a text, and does not split it into words.
pub fn apply_gemma(tokenizer_json: &mut Value) {
    let strips_first_space = false;
    tokenizer_json["normalizer"] =
        json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    tokenizer_json["pre_tokenizer"] = Value::Null;
    tokenizer_json["decoder"] = sentence_piece_decoder(strips_first_space);
    tokenizer_json["model"]["byte_fallback"] = true.into();
    tokenizer_json["model"]["fuse_unk"] = true.into();
    tokenizer_json["model"]["ignore_merges"] = false.into();
}

fn sentence_piece_decoder(strips_first_space: bool) -> Value {
    let mut decoders = vec![
        json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "}),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if strips_first_space {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({"type": "Sequence", "decoders": decoders})
}

pub fn apply_bert(settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
    tokenizer_json["normalizer"] = json!({
        "type": "BertNormalizer",
        "clean_text": true,
        "handle_chinese_chars": settings.flag("tokenize_chinese_chars")?.unwrap_or(true),
        "strip_accents": settings.flag("strip_accents")?,
        "lowercase": settings.flag("do_lower_case")?.unwrap_or(true),
    });
    Ok(())
}

pub fn apply_xlm_roberta(settings: &mut Fields, tokenizer_json: &mut Value) -> Result<()> {
    let adds_space = settings.flag("add_prefix_space")?.unwrap_or(true);
    let prepend_scheme = if adds_space { "always" } else { "never" };
    let splits_words = true;
    let steps = [json!({"type": "WhitespaceSplit"}), metaspace(prepend_scheme, splits_words)];
    tokenizer_json["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": steps});
    Ok(())
}

/// Returns whether a tokenizer.json plainly does not do what a setting asks for when it is true.
pub fn contradicts(tokenizer_json: &Value, setting: &str) -> bool {
    match setting {
        "add_prefix_space" => pre_tokenizer_steps(tokenizer_json)
            .iter()
            .any(|step| step["add_prefix_space"] == false || step["prepend_scheme"] == "never"),
        "do_lower_case" => !steps(&tokenizer_json["normalizer"], "normalizers")
            .iter()
            .any(|step| step["type"] == "Lowercase" || step["lowercase"] == true),
        _ => false,
    }
}

/// Returns the pre-tokenizer that writes each space as `▁`, as SentencePiece does.
fn metaspace(prepend_scheme: &str, splits_words: bool) -> Value {
    json!({
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": prepend_scheme,
        "split": splits_words,
    })
}

/// Returns the steps of a stage, which is one step or a `Sequence` that lists them under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    stage[key].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice)
}

pub fn pre_tokenizer_steps(tokenizer_json: &Value) -> &[Value] {
    steps(&tokenizer_json["pre_tokenizer"], "pretokenizers")
}

pub fn pre_tokenizer_steps_mut(tokenizer_json: &mut Value) -> &mut [Value] {
    let pre_tokenizer = &mut tokenizer_json["pre_tokenizer"];
    if pre_tokenizer["pretokenizers"].is_array() {
        return pre_tokenizer["pretokenizers"].as_array_mut().expect("it is an array");
    }
    std::slice::from_mut(pre_tokenizer)
}
