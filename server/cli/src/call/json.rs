//! Reads JSON as people and programs save it: in UTF-8 or UTF-16, and with the bare `NaN` and `Infinity`
//! that Python and the server write.
//!
//! A `serde_json::Value` has no such numbers, so it holds each as a string with a mark in front.

use despina_base::text_file;
use despina_tensor::{Error, Result};
use serde_json::Value;

const NON_FINITE_WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
/// The mark is a NUL, as JSON spells it. No real string has a NUL in front of one of those words.
const MARK: &str = "\\u0000";

/// Parses a file that must hold a JSON object. `what` names the file in errors.
pub fn read_object(what: &str, bytes: &[u8]) -> Result<Value> {
    let Some(text) = text_file::decode(bytes).filter(|text| !text.contains('\0')) else {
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

/// Parses JSON, in which each non-finite number becomes a marked string.
pub fn parse(text: &str) -> serde_json::Result<Value> {
    let marked = replace_words(text, |word| format!("\"{MARK}{word}\""));
    // Marks would shift the column in an error, so the error comes from a second text, in which
    // each word is replaced by a zero that is padded to the word's length.
    serde_json::from_str(&marked).map_err(|error| {
        let zeros = replace_words(text, |word| format!("{:1$}", 0, word.len()));
        serde_json::from_str::<Value>(&zeros).err().unwrap_or(error)
    })
}

/// Writes JSON, in which each string that [`parse`] has marked becomes a bare word again.
pub fn to_string(value: &Value) -> String {
    let unmark = |json: String, word: &str| json.replace(&format!("\"{MARK}{word}\""), word);
    NON_FINITE_WORDS.into_iter().fold(value.to_string(), unmark)
}

/// Returns whether [`parse`] found a non-finite number within this value.
pub fn has_non_finite(value: &Value) -> bool {
    let json = value.to_string();
    NON_FINITE_WORDS.iter().any(|word| json.contains(&format!("\"{MARK}{word}\"")))
}

/// Replaces each of [`NON_FINITE_WORDS`] that is not inside a string.
fn replace_words(text: &str, replacement: impl Fn(&str) -> String) -> String {
    let mut replaced = String::with_capacity(text.len());
    let mut rest = text;
    let mut is_in_string = false;
    let mut is_escaped = false;
    while let Some(letter) = rest.chars().next() {
        if !is_in_string
            && let Some(word) = NON_FINITE_WORDS.into_iter().find(|word| rest.starts_with(word))
        {
            replaced.push_str(&replacement(word));
            rest = &rest[word.len()..];
            continue;
        }
        if letter == '"' && !is_escaped {
            is_in_string = !is_in_string;
        }
        is_escaped = is_in_string && letter == '\\' && !is_escaped;
        replaced.push(letter);
        rest = &rest[letter.len_utf8()..];
    }
    replaced
}
