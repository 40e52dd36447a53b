//! JSON as people and programs save it: in UTF-8 or UTF-16, and with the bare `NaN` and `Infinity`
//! that Python and the server write.
//!
//! A `serde_json::Value` has no such numbers, so it holds each as a string with a mark in front.

use despina_base::text_file;
use despina_tensor::{Error, Result};
use serde_json::Value;

const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
/// As JSON spells it. Nothing else has a NUL in front of these words.
const MARK: &str = "\\u0000";

/// `what` names the file, for errors.
pub fn read_object(what: &str, bytes: &[u8]) -> Result<Value> {
    let text = String::from_utf8(text_file::to_utf8(bytes)).ok();
    let Some(text) = text.filter(|text| !text.contains('\0')) else {
        return Err(Error::invalid(format!(
            "{what} is neither UTF-8 nor UTF-16 with a byte-order mark; save it as UTF-8"
        )));
    };
    match parse(&text) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(Error::invalid(format!("{what} must be a JSON object"))),
        Err(error) => Err(Error::invalid(format!("{what} is not valid JSON: {error}"))),
    }
}

pub fn parse(text: &str) -> serde_json::Result<Value> {
    let marked = replace_words(text, |word| format!("\"{MARK}{word}\""));
    // Marks would shift the column in an error, so that comes from a text of the same length.
    serde_json::from_str(&marked).map_err(|error| {
        let zeros = replace_words(text, |word| format!("{:1$}", 0, word.len()));
        serde_json::from_str::<Value>(&zeros).err().unwrap_or(error)
    })
}

/// Undoes [`parse`].
pub fn to_string(value: &Value) -> String {
    let unmark = |json: String, word: &str| json.replace(&format!("\"{MARK}{word}\""), word);
    WORDS.into_iter().fold(value.to_string(), unmark)
}

/// Whether [`parse`] met one of the words within this value.
pub fn has_non_finite(value: &Value) -> bool {
    let json = value.to_string();
    WORDS.iter().any(|word| json.contains(&format!("\"{MARK}{word}\"")))
}

/// Replaces each of [`WORDS`] that is not inside a string.
fn replace_words(text: &str, replacement: impl Fn(&str) -> String) -> String {
    let mut replaced = String::with_capacity(text.len());
    let mut rest = text;
    let mut is_in_string = false;
    let mut is_escaped = false;
    while let Some(letter) = rest.chars().next() {
        if !is_in_string && let Some(word) = WORDS.into_iter().find(|word| rest.starts_with(word)) {
            replaced.push_str(&replacement(word));
            rest = &rest[word.len()..];
            continue;
        }
        is_in_string ^= letter == '"' && !is_escaped;
        is_escaped = is_in_string && letter == '\\' && !is_escaped;
        replaced.push(letter);
        rest = &rest[letter.len_utf8()..];
    }
    replaced
}
