//! The commands that call a running v2 server through the client crate.

mod connection;
pub mod infer;
mod inputs;
mod json;
pub mod models;
mod npy;

use despina_tensor::Error;

/// Converts an error of the client crate. A command only prints its error, so the kind is not kept.
fn client_error(error: despina_client::Error) -> Error {
    Error::unavailable(error.to_string())
}
