//! The HTTP port: its routes, and the statuses of errors.

mod admin;
mod call;
mod elements;
mod excerpt;
#[doc(hidden)]
pub mod fuzzing;
mod generate;
mod infer;
mod json;
mod request;
mod response;

use std::{borrow::Cow, sync::Arc};

use crate::principal::call_context;
use bytes::Bytes;
use despina_tensor::{Error, ErrorKind, Quoted, Result};
use despina_web::{
    Api, Body, Incoming, JSON, Key, Need, Peer, Received, Refusal,
    body::{self, Limit},
    coding, respond,
};
use http::{
    HeaderValue, Method, Request, Response, StatusCode,
    header::{ALLOW, CONTENT_ENCODING},
    request::Parts,
};

pub use self::elements::{tensor_from_json, tensor_to_json};
use self::{admin::Admin, call::Call, excerpt::Excerpt};
use crate::{Principal, Server};

/// How much of a body is JSON, where tensors follow it as bytes.
const HEADER_LENGTH: http::HeaderName =
    http::HeaderName::from_static("inference-header-content-length");

pub struct Http {
    server: Arc<Server>,
    limit: Limit,
}

enum Route<'a> {
    Infer { name: &'a str, version: &'a str },
    Generate { name: &'a str, version: &'a str, streamed: bool },
    Admin(Admin<'a>),
}

impl Http {
    pub fn new(server: Arc<Server>, max_body_bytes: usize) -> Self {
        let advice = "raise --http-max-input-size, or use shared memory";
        Self { server, limit: Limit { byte_size: max_body_bytes, advice } }
    }

    pub fn need(path: &str) -> Need {
        let segments = segments(path);
        match route(&Vec::from_iter(segments.iter().map(|segment| &**segment))) {
            Some((Route::Admin(call), _)) => call.need(),
            Some(_) => (Api::Inference, Key::Inference),
            None => (Api::Metadata, Key::Either),
        }
    }

    pub fn refusal(refusal: &Refusal) -> Response<Body> {
        failure(refusal.status(), &format!("{}: {}", refusal.code().name(), refusal.message()))
    }

    pub fn failure(error: &Error) -> Response<Body> {
        failure(status(error.kind()), error.message())
    }

    /// Dropping the future cancels the request.
    pub async fn handle(
        &self,
        request: Request<impl Incoming>,
        peer: &Arc<Peer>,
        principal: Principal,
    ) -> Response<Body> {
        let (head, body) = request.into_parts();
        let mut body = Excerpt::new(body, self.limit.byte_size);
        // So that the first tensor after the JSON needs no second copy.
        let aligned_at = || infer::header_length(&head.headers).ok().flatten().unwrap_or(0);
        // Read before any refusal, or the client would meet a reset while it is still sending.
        let outcome = match (
            body::read(&head.headers, &mut body, self.limit, aligned_at).await,
            plain_inference(&head),
        ) {
            (Ok(body), Some(name)) => {
                let call = Call::new(
                    &self.server,
                    principal,
                    call_context(&head.extensions),
                    (name, ""),
                    &body.bytes,
                );
                infer::infer(call, &head.headers, body).await
            }
            // Boxed, so that its size is not added to every inference.
            (Ok(body), None) => Box::pin(self.dispatch(&head, peer, principal, body)).await,
            (Err(error), _) => {
                self.miss_step(&head, principal, &body.into_bytes());
                Err(error)
            }
        };
        outcome.unwrap_or_else(|error| {
            tracing::debug!("{} {}: {error}", head.method, head.uri.path());
            Self::failure(&error)
        })
    }

    /// Ends the sequence of a request whose body was refused, if `excerpt` names one.
    fn miss_step(&self, head: &Parts, principal: Principal, excerpt: &Bytes) {
        let segments = segments(head.uri.path());
        let segments = Vec::from_iter(segments.iter().map(|segment| &**segment));
        if let Some((Route::Infer { name, version } | Route::Generate { name, version, .. }, _)) =
            route(&segments)
        {
            drop(Call::new(
                &self.server,
                principal,
                call_context(&head.extensions),
                (name, version),
                excerpt,
            ));
        }
    }

    async fn dispatch(
        &self,
        head: &Parts,
        peer: &Arc<Peer>,
        principal: Principal,
        body: Received,
    ) -> Result<Response<Body>> {
        let path = head.uri.path();
        let segments = segments(path);
        let segments: Vec<_> = segments.iter().map(|segment| &**segment).collect();
        let (route, methods) = route(&segments).ok_or_else(|| {
            Error::not_found(format!(
                "there is no route {}; inference is POST /v2/models/NAME/infer",
                Quoted(path)
            ))
        })?;
        let method = if head.method == Method::HEAD { "GET" } else { head.method.as_str() };
        if !methods.split(", ").any(|allowed| allowed == method) {
            let mut response = failure(
                StatusCode::METHOD_NOT_ALLOWED,
                &format!("this route takes {methods}, not {method}"),
            );
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(methods));
            return Ok(response);
        }
        let body =
            coding::decompress(&self.server.offload, &head.headers, body, self.limit).await?;
        match route {
            Route::Infer { name, version } => {
                let call = Call::new(
                    &self.server,
                    principal,
                    call_context(&head.extensions),
                    (name, version),
                    &body.bytes,
                );
                infer::infer(call, &head.headers, body).await
            }
            Route::Generate { name, version, streamed } => {
                let call = Call::new(
                    &self.server,
                    principal,
                    call_context(&head.extensions),
                    (name, version),
                    &body.bytes,
                );
                generate::generate(call, streamed, body).await
            }
            Route::Admin(call) => {
                // It stays counted until the answer, since a load keeps the files in it.
                let Received { bytes, charge: _charge } = body;
                let bytes = if method == "GET" { Bytes::new() } else { bytes };
                call.answer(&self.server, peer, principal, call_context(&head.extensions), bytes)
                    .await
            }
        }
    }
}

/// The model's name, for the usual request: one that [`route`] would send to inference with
/// nothing to decode first.
fn plain_inference(head: &Parts) -> Option<&str> {
    let name = head.uri.path().strip_prefix("/v2/models/")?.strip_suffix("/infer")?;
    let is_plain = !name.is_empty() && !name.bytes().any(|byte| byte == b'/' || byte == b'%');
    (is_plain && head.method == Method::POST && !head.headers.contains_key(CONTENT_ENCODING))
        .then_some(name)
}

fn segments(path: &str) -> Vec<Cow<'_, str>> {
    let segments = path.split('/').filter(|segment| !segment.is_empty()).take(8);
    segments.map(|it| percent_encoding::percent_decode_str(it).decode_utf8_lossy()).collect()
}

/// The route, and the methods that it takes.
fn route<'a>(segments: &[&'a str]) -> Option<(Route<'a>, &'static str)> {
    const GET: &str = "GET";
    const POST: &str = "POST";
    const BOTH: &str = "GET, POST";
    let ["v2", segments @ ..] = segments else { return None };
    let (call, methods) = match *segments {
        ["models", "stats"] => (Admin::Statistics { name: "", version: "" }, GET),
        ["models", name, ref rest @ ..] => {
            let (version, rest) = if let ["versions", version, rest @ ..] = rest {
                (*version, rest)
            } else {
                ("", rest)
            };
            match rest {
                ["infer"] => return Some((Route::Infer { name, version }, POST)),
                [verb @ ("generate" | "generate_stream")] => {
                    let streamed = *verb != "generate";
                    return Some((Route::Generate { name, version, streamed }, POST));
                }
                [] => (Admin::ModelMetadata { name, version }, GET),
                ["ready"] => (Admin::ModelReady { name, version }, GET),
                ["config"] => (Admin::ModelConfig { name, version }, GET),
                ["stats"] => (Admin::Statistics { name, version }, GET),
                ["trace", "setting"] => (Admin::Trace { name }, BOTH),
                _ => return None,
            }
        }
        [] => (Admin::ServerMetadata, GET),
        ["health", "live"] => (Admin::Live, GET),
        ["health", "ready"] => (Admin::Ready, GET),
        ["logging"] => (Admin::Log, BOTH),
        ["trace", "setting"] => (Admin::Trace { name: "" }, BOTH),
        ["repository", "index"] => (Admin::Index, POST),
        ["repository", "models", name, "load"] => (Admin::Load { name }, POST),
        ["repository", "models", name, "unload"] => (Admin::Unload { name }, POST),
        [memory @ ("systemsharedmemory" | "cudasharedmemory"), ref rest @ ..] => {
            let cuda = memory == "cudasharedmemory";
            let (name, rest) =
                if let ["region", name, rest @ ..] = rest { (*name, rest) } else { ("", rest) };
            match rest {
                ["status"] => (Admin::RegionStatus { name, cuda }, GET),
                ["register"] => (Admin::Register { name, cuda }, POST),
                ["unregister"] => (Admin::Unregister { name, cuda }, POST),
                _ => return None,
            }
        }
        _ => return None,
    };
    Some((Route::Admin(call), methods))
}

fn status(kind: ErrorKind) -> StatusCode {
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
