//! Helpers for the codecs that write their JSON as text.
//!
//! Long arrays, such as log-probabilities, are written an item at a time, since a tree of all their
//! values would take ten times the memory.

use std::fmt::{Display, Write};

/// Writes a JSON array of items that each display as JSON.
pub fn write_array(out: &mut String, items: impl IntoIterator<Item: Display>) {
    out.push('[');
    for (index, item) in items.into_iter().enumerate() {
        let separator = if index > 0 { "," } else { "" };
        let _ = write!(out, "{separator}{item}");
    }
    out.push(']');
}

/// Returns a token's bytes as text. A token that is not whole characters is written in escapes, after
/// `escape_prefix`.
pub fn token_text(bytes: &[u8], escape_prefix: &str) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => format!("{escape_prefix}{}", bytes.escape_ascii()),
    }
}

/// Returns the present time in the form of OpenAI's `created` fields.
pub fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
