//! Turns rten's errors into the server's.

use std::fmt::Display;

use despina_tensor::Error;

/// The remedy for whatever rten cannot do, with which error messages end.
pub const INSTALL_ADVICE: &str = "run `despina install onnxruntime`";

/// Chooses the kind and the message for a failure of rten.
pub fn from_rten_error(error: impl Display) -> Error {
    let message = error.to_string();
    // As on ONNX Runtime, a bad index or divisor is the request's fault.
    if message.contains("out of range") || message.contains("Divisor contains zero") {
        Error::invalid(format!("rten: {message}"))
    } else {
        Error::internal(format!(
            "rten: {message}; if ONNX Runtime runs this model, {INSTALL_ADVICE}"
        ))
    }
}
