//! Converts the failures of the object store and of the local disk into our errors.

use std::io;

use despina_tensor::Error;

/// Converts an error of `object_store`, with its root cause and without anything secret.
pub fn store_error(error: object_store::Error) -> Error {
    if let object_store::Error::InvalidPath { source } = &error {
        return Error::invalid(format!(
            "an object's key cannot be a file's path; rename or delete it: {source}"
        ));
    }
    let sources = std::iter::successors(std::error::Error::source(&error), |cause| cause.source());
    let root_cause = sources.last().map(ToString::to_string);
    let mut text = error.to_string();
    if let Some(root_cause) = root_cause
        && !text.contains(&root_cause)
    {
        text = format!("{text}: {root_cause}");
    }
    // A URL's query may hold a signature. So may the store's XML account of the request, which
    // follows its message.
    let text = text.split_whitespace().map(without_query).collect::<Vec<_>>().join(" ");
    let text = text.split("</Message>").next().unwrap_or_default();
    Error::unavailable(format!("{text}; check the address, the credentials and the network"))
}

/// Removes the query from a word that is a URL. Any other word stays as it is.
fn without_query(word: &str) -> &str {
    match word.split_once('?') {
        Some((url, _query)) if url.contains("://") => url,
        _ => word,
    }
}

/// Converts a failure to write a model's copy.
pub fn disk_error(error: io::Error) -> Error {
    Error::unavailable(format!("cannot store the copy: {error}; set TMPDIR to a folder with room"))
}
