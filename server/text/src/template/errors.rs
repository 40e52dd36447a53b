//! The errors that a template can cause, and the limits that some of them enforce.

use std::fmt;

use minijinja::{Error, ErrorKind};

/// The most instructions that one rendering may run, which minijinja calls its fuel. Long
/// conversations with many tools take a few hundred thousand.
pub const MAX_INSTRUCTIONS: u64 = 5_000_000;
/// The most bytes in a rendered prompt, and in a string that one of our filters builds.
pub const MAX_PROMPT_BYTES: usize = 32 << 20;
/// A template chooses its own error messages, so they are cut to this length.
const MAX_DETAIL_BYTES: usize = 1000;

/// Marks an error as one that the template raised on purpose.
#[derive(Debug)]
struct RaisedByTemplate;

impl fmt::Display for RaisedByTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("raised by the template")
    }
}

impl std::error::Error for RaisedByTemplate {}

/// Returns the error for an operation on which Python would raise an exception.
pub fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Returns the error for a template's own call to `raise_exception`.
pub fn raised(message: String) -> Error {
    invalid(message).with_source(RaisedByTemplate)
}

/// TokenizedText a template's error for the client.
pub fn to_client_error(error: Error) -> despina_tensor::Error {
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let detail = error.detail().unwrap_or_default();
    let detail = &detail[..detail.floor_char_boundary(MAX_DETAIL_BYTES)];
    let is_raised =
        std::error::Error::source(&error).is_some_and(|source| source.is::<RaisedByTemplate>());
    despina_tensor::Error::invalid(match error.kind() {
        _ if is_raised => format!("the chat template refused the request: {detail}"),
        ErrorKind::OutOfFuel => {
            format!("the chat template went over its limit of {MAX_INSTRUCTIONS} steps")
        }
        ErrorKind::WriteFailure => {
            format!("the chat template went over its limit of {MAX_PROMPT_BYTES} bytes")
        }
        kind => format!("the chat template failed{line}: {kind}: {detail}"),
    })
}
