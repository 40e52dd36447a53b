//! OpenAI's error envelope.

use despina_tensor::{Error, ErrorKind};
use despina_text::Fault;
use despina_web::{Body, JSON, Refusal, respond};
use http::{Response, StatusCode};
use serde_json::{Value, json};

pub fn failure(fault: &Fault) -> Response<Body> {
    respond(status(fault), JSON, envelope(fault).to_string().into_bytes())
}

pub fn refusal(refusal: &Refusal) -> Response<Body> {
    let error = Error::invalid(refusal.message());
    let mut response = failure(&Fault { error, field: None, code: Some(refusal.code()) });
    *response.status_mut() = refusal.status();
    response
}

pub fn envelope(fault: &Fault) -> Value {
    let kind =
        if status(fault).is_client_error() { "invalid_request_error" } else { "server_error" };
    json!({"error": {"message": fault.error.message(), "type": kind, "param": fault.field, "code": fault.code}})
}

/// Clients retry a 5xx, so what would fail again is a 4xx.
fn status(fault: &Fault) -> StatusCode {
    match fault.error.kind() {
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        ErrorKind::Invalid
        | ErrorKind::Unsupported
        | ErrorKind::AlreadyExists
        | ErrorKind::Cancelled => StatusCode::BAD_REQUEST,
    }
}
