//! The v2 protocol over HTTP: its endpoints, and the statuses of its errors.
//!
//! [`HttpFrontend::handle`] reads a call's body, and passes it to [`infer`], [`generate`] or [`admin`].
//! Inference bodies are parsed by [`request`] and written by [`response`], on top of [`json`] and,
//! for a tensor's `data`, [`elements`].

mod admin;
mod elements;
mod excerpt;
#[doc(hidden)]
pub mod fuzzing;
mod generate;
mod infer;
mod json;
mod pending;
mod request;
mod response;
mod response_charge;

use std::sync::Arc;

use bytes::Bytes;
use despina_core::CallContext;
use despina_tensor::{Error, ErrorKind, Result};
use despina_web::{
    Body, JSON, Peer, ReceivedBody, Refusal, RequestBody,
    body::{self, BodyLimit},
    coding, respond,
};
use http::{Method, Response, StatusCode, header::CONTENT_ENCODING, request::Parts};

pub use self::{
    admin::AdminEndpoint,
    elements::{tensor_from_json, tensor_to_json},
};
use self::{excerpt::ExcerptedBody, pending::PendingRequest};
use crate::{Principal, Server};

/// The header that says how many bytes of a body are JSON, when tensors follow the JSON as bytes.
const HEADER_LENGTH: http::HeaderName =
    http::HeaderName::from_static("inference-header-content-length");

/// The frontend that answers the v2 protocol's HTTP routes.
pub struct HttpFrontend {
    server: Arc<Server>,
    limit: BodyLimit,
}

/// What a request to one of this frontend's routes asks for.
#[derive(Clone, Copy)]
pub enum HttpEndpoint {
    Infer,
    Generate,
    GenerateStream,
    Admin(AdminEndpoint),
}

/// An HTTP request that has been routed and admitted, without its body.
pub struct HttpCall<'a> {
    pub endpoint: HttpEndpoint,
    /// The model or the region that the path names. It is empty if the path names neither.
    pub name: &'a str,
    /// The model's version in the path. It is empty if the path has none.
    pub version: &'a str,
    pub head: &'a Parts,
    pub peer: &'a Arc<Peer>,
    pub principal: Principal,
    pub context: &'a CallContext,
}

impl HttpFrontend {
    pub fn new(server: Arc<Server>, max_body_bytes: usize) -> Self {
        let advice = "raise --http-max-input-size, or use shared memory";
        Self { server, limit: BodyLimit { byte_size: max_body_bytes, advice } }
    }

    /// Returns the limit on the size of a request's body.
    pub fn body_limit(&self) -> BodyLimit {
        self.limit
    }

    /// Returns the response to a call that its caller may not make.
    pub fn refusal(refusal: &Refusal) -> Response<Body> {
        failure(refusal.status(), &format!("{}: {}", refusal.code().name(), refusal.message()))
    }

    /// Returns the response to a call that has failed.
    pub fn failure(error: &Error) -> Response<Body> {
        failure(status_of(error.kind()), error.message())
    }

    /// Reads a request's body and answers it. Dropping the future cancels the request.
    pub async fn handle(&self, call: &HttpCall<'_>, body: impl RequestBody) -> Response<Body> {
        let headers = &call.head.headers;
        let mut body = ExcerptedBody::new(body, self.limit.byte_size);
        // The first tensor after the JSON is aligned, so that it needs no second copy.
        let aligned_at = || infer::header_length(headers).ok().flatten().unwrap_or(0);
        let is_plain_inference =
            matches!(call.endpoint, HttpEndpoint::Infer) && !headers.contains_key(CONTENT_ENCODING);
        // The body is read before any refusal, or a client that is still sending would get a reset.
        let outcome = match body::read(headers, &mut body, self.limit, aligned_at).await {
            Ok(body) if is_plain_inference => {
                infer::infer(self.pending_request(call, &body.bytes), headers, body).await
            }
            // This future is boxed, so that its size is not added to every inference.
            Ok(body) => Box::pin(self.dispatch(call, body)).await,
            Err(error) => {
                if !matches!(call.endpoint, HttpEndpoint::Admin(_)) {
                    // Dropping the request aborts its sequence, if the excerpt of its body names
                    // any.
                    drop(self.pending_request(call, &body.into_bytes()));
                }
                Err(error)
            }
        };
        outcome.unwrap_or_else(|error| {
            tracing::debug!("{} {}: {error}", call.head.method, call.head.uri.path());
            Self::failure(&error)
        })
    }

    fn pending_request<'a>(&'a self, call: &HttpCall<'a>, body: &Bytes) -> PendingRequest<'a> {
        PendingRequest::new(&self.server, call, body)
    }

    /// Decompresses a body and answers its call. Only uncompressed inference takes a shorter path.
    async fn dispatch(&self, call: &HttpCall<'_>, body: ReceivedBody) -> Result<Response<Body>> {
        let headers = &call.head.headers;
        let body = coding::decompress(&self.server.offload, headers, body, self.limit).await?;
        match call.endpoint {
            HttpEndpoint::Infer => {
                infer::infer(self.pending_request(call, &body.bytes), headers, body).await
            }
            HttpEndpoint::Generate | HttpEndpoint::GenerateStream => {
                let is_streamed = matches!(call.endpoint, HttpEndpoint::GenerateStream);
                generate::generate(self.pending_request(call, &body.bytes), is_streamed, body).await
            }
            HttpEndpoint::Admin(endpoint) => {
                // The body stays counted until the answer, since a load keeps the files in it.
                let ReceivedBody { bytes, charge: _charge } = body;
                let bytes = if call.head.method == Method::POST { bytes } else { Bytes::new() };
                endpoint.answer(&self.server, call, bytes).await
            }
        }
    }
}

fn status_of(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Invalid | ErrorKind::AlreadyExists | ErrorKind::Cancelled => {
            StatusCode::BAD_REQUEST
        }
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::Unsupported => StatusCode::NOT_IMPLEMENTED,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

fn failure(status: StatusCode, message: &str) -> Response<Body> {
    respond(status, JSON, error_json(message))
}

fn error_json(message: &str) -> Vec<u8> {
    serde_json::json!({ "error": message }).to_string().into_bytes()
}
