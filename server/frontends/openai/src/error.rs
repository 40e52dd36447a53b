//! OpenAI's error envelope.

use despina_tensor::{Error, ErrorCode, ErrorKind};
use despina_web::{Body, JSON, Refusal, respond};
use http::{Response, StatusCode};
use serde_json::{Value, json};

pub fn failure(error: &Error) -> Response<Body> {
    respond(status(error), JSON, envelope(error).to_string().into_bytes())
}

pub fn refusal(refusal: &Refusal) -> Response<Body> {
    let error = Error::invalid(refusal.message()).with_code(refusal.code());
    let mut response = failure(&error);
    *response.status_mut() = refusal.status();
    response
}

pub fn envelope(error: &Error) -> Value {
    let kind =
        if status(error).is_client_error() { "invalid_request_error" } else { "server_error" };
    let code = error.code().map(ErrorCode::name);
    json!({"error": {"message": error.message(), "type": kind, "param": error.field(), "code": code}})
}

/// Clients retry a 5xx, so what would fail again is a 4xx.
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
