//! Calls ONNX Runtime's C API, and turns its errors into the server's.

use despina_tensor::{Error, ErrorKind};

use crate::limits;

/// ONNX Runtime wraps a node's error in text of its own. A guard starts its message with this
/// prefix, so that [`from_ort_error`] can find the message again.
pub const REFUSAL_PREFIX: &str = "despina refuses: ";

/// Calls a function of the C API that returns a status, and converts that to a `Result<()>`. It must
/// be used in an `unsafe` block.
macro_rules! ort_call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        ort::Error::result_from_status((ort::api().$function)($($argument),*))
            .map_err($crate::runtime::api::from_ort_error)
    };
}
pub(super) use ort_call;

/// Chooses the kind and the message for an error of ONNX Runtime. Its status codes do not tell the
/// first three cases from other failures, so those are recognised by their text.
pub fn from_ort_error<R>(error: ort::Error<R>) -> Error {
    if let Some((_, refusal)) = error.message().split_once(REFUSAL_PREFIX) {
        return Error::invalid(refusal.trim_end());
    }
    if error.message().contains("std::bad_alloc") {
        return Error::unavailable(format!(
            "ONNX Runtime ran out of memory; ask for less, or see {}",
            limits::backend_flag(limits::WORKING_BYTES_KEY)
        ));
    }
    if error.message().contains("terminate flag") {
        return Error::new(
            ErrorKind::Cancelled,
            "the run was stopped, because its caller has gone",
        );
    }
    let kind = if error.code() == ort::ErrorCode::InvalidArgument {
        ErrorKind::Invalid
    } else {
        ErrorKind::Internal
    };
    Error::new(kind, format!("ONNX Runtime: {}", error.message().trim_end()))
}
