//! Turns llguidance's errors and panics into errors that a client can act on.

use std::panic::AssertUnwindSafe;

use despina_tensor::{Error, Result};

const MAX_MESSAGE_BYTES: usize = 600;

/// Calls llguidance, which may panic on a grammar.
pub fn catch_panic<T>(work: impl FnOnce() -> anyhow::Result<T>) -> Result<T> {
    llguidance::panic_utils::catch_unwind(AssertUnwindSafe(work))
        .map_err(|error| from_llguidance(&format!("{error:#}")))
}

/// Shortens one of llguidance's messages, which names the fault and may then quote the whole grammar.
pub fn from_llguidance(message: &str) -> Error {
    let lines: Vec<&str> =
        message.lines().filter(|line| !quotes_grammar(line)).map(str::trim).collect();
    let message =
        lines.join(" ").replace("Unimplemented keys", "these keywords are not supported").replace(
            "Enable 'coerce_one_of' option to approximate oneOf with anyOf",
            "Use anyOf, or make the cases exclusive",
        );
    Error::invalid(message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].trim().to_owned())
}

/// Returns whether a line of a message is part of a listing, such as `  12 | start: value`.
fn quotes_grammar(line: &str) -> bool {
    let after_number = line.trim_start().trim_start_matches(|letter: char| letter.is_ascii_digit());
    after_number.trim_start().starts_with('|')
}
