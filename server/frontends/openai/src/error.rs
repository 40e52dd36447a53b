//! Writes an error in OpenAI's envelope, with its HTTP status.

use despina_tensor::{Error, ErrorCode, ErrorKind};
use despina_web::{Body, JSON, Refusal, respond};
use http::{Response, StatusCode};
use serde_json::{Value, json};

/// Returns the response for a request that has failed.
pub fn failure(error: &Error) -> Response<Body> {
    respond(status(error), JSON, envelope(error).to_string().into_bytes())
}

/// Returns the response for a request whose key is missing, wrong, or not allowed to make it.
pub fn refusal(refusal: &Refusal) -> Response<Body> {
    let error = Error::invalid(refusal.message()).with_code(refusal.code());
    let mut response = failure(&error);
    *response.status_mut() = refusal.status();
    response
}

/// Returns the JSON of an error, which is a response's body or the last event of a stream.
pub fn envelope(error: &Error) -> Value {
    let kind =
        if status(error).is_client_error() { "invalid_request_error" } else { "server_error" };
    let code = error.code().map(ErrorCode::name);
    let details =
        json!({"message": error.message(), "type": kind, "param": error.field(), "code": code});
    json!({"error": details})
}

/// Returns the status of an error. Clients retry a 5xx, so whatever would fail again is a 4xx.
fn status(error: &Error) -> StatusCode {
    match error.kind() {
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        ErrorKind::Invalid
        | ErrorKind::Unsupported
        | ErrorKind::AlreadyExists
        | ErrorKind::Cancelled => StatusCode::BAD_REQUEST,
    }
}
