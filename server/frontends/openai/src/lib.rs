//! The connector: OpenAI's API over any model that has a [`Language`](despina_text::Language) or an
//! [`Encoding`](despina_text::Encoding).
//!
//! It renders the chat template, tokenises the prompt, and turns the model's stream of tensors into
//! JSON or events. It knows no backend, and owns no socket.

mod answer;
mod chunks;
mod dialect;
mod embedded;
mod error;
mod foreign;
#[doc(hidden)]
pub mod fuzzing;
mod generation;
mod heading;
mod logprobs;
mod messages;
mod models;
mod parser;
mod request;
mod responses;
mod sandbox;
mod text;
mod tools;
mod unknown;
mod vectors;

use std::sync::Arc;

use bytes::Bytes;
use despina_core::CallContext;
use despina_core::{Models, Tenant};
use despina_tensor::{Error, Quoted, Result};
use despina_text::Fields;
use despina_web::{
    Api, Body, Incoming, JSON, Key, Need, Offload, Received,
    body::{self, Limit},
    coding, respond,
};
use http::{HeaderValue, Method, Request, Response, StatusCode, header::ALLOW, request::Parts};

pub use self::{
    embedded::{Chat, Connector},
    error::{failure, refusal},
    sandbox::{Sandbox, render_for_parent},
};
use self::{generation::Generation, heading::Heading, request::Kind, unknown::Unknown};

const MAX_BODY_BYTES: usize = 16 << 20;
const BULKY_BODY_BYTES: usize = 256 << 10;
/// The least size that an [`Offload`] does not work on in place.
const APART_BYTES: usize = Offload::MIN_BYTES;
/// The routes that are not OpenAI's. They are served with and without `/v1`.
const TEXT_ROUTES: [&str; 3] = ["apply-template", "tokenize", "detokenize"];

pub struct OpenAi {
    shared: Arc<Shared>,
    offload: Arc<Offload>,
    /// One at a time, and apart from other work, since they may use all the time that they get.
    foreign_templates: Offload,
    /// For large bodies, so that they hold up none of the usual size.
    bulky: Offload,
    limit: Limit,
}

struct Shared {
    models: Arc<Models>,
    /// `None` if a request may not bring its own template.
    sandbox: Option<Sandbox>,
    unknown: Unknown,
    started: u64,
}

impl Shared {
    fn new(models: Arc<Models>, sandbox: Option<Sandbox>) -> Self {
        Self { models, sandbox, unknown: Unknown::default(), started: unix_seconds() }
    }
}

/// What came of a body. The body counts against the server's limit until it is dropped.
struct Prepared<T> {
    request: T,
    body: Received,
}

type Handler = fn(&Shared, &mut Fields) -> Result<String>;

enum Route<'a> {
    Models,
    Model(&'a str),
    Generate(Kind),
    Respond,
    Vectors(vectors::Kind),
    Text(Handler),
    Detokenize,
}

impl Route<'_> {
    /// The field of its body that may hold token ids.
    fn ids_field(&self) -> Option<&'static str> {
        match self {
            Self::Generate(Kind::Completion) => Some("prompt"),
            Self::Vectors(vectors::Kind::Embeddings) => Some("input"),
            Self::Detokenize => Some("tokens"),
            _ => None,
        }
    }
}

impl OpenAi {
    pub fn new(
        models: Arc<Models>,
        offload: Arc<Offload>,
        max_body_bytes: usize,
        sandbox: Option<Sandbox>,
    ) -> Self {
        let limit = match max_body_bytes < MAX_BODY_BYTES {
            true => Limit { byte_size: max_body_bytes, advice: "raise --http-max-input-size" },
            false => Limit { byte_size: MAX_BODY_BYTES, advice: "shorten the prompt" },
        };
        let shared = Arc::new(Shared::new(models, sandbox));
        Self { shared, offload, foreign_templates: Offload::new(1), bulky: Offload::new(2), limit }
    }

    pub fn owns(path: &str) -> bool {
        let first = path.trim_start_matches('/').split('/').next().unwrap_or_default();
        matches!(first, "v1" | "api") || TEXT_ROUTES.contains(&first)
    }

    pub fn need(path: &str) -> Need {
        match route(&percent_encoding::percent_decode_str(path).decode_utf8_lossy()) {
            Some(Route::Models | Route::Model(_)) | None => (Api::Metadata, Key::Either),
            Some(_) => (Api::Inference, Key::Inference),
        }
    }

    /// Dropping the future, or the response's body, cancels the request.
    pub async fn handle(&self, request: Request<impl Incoming>) -> Response<Body> {
        let (head, body) = request.into_parts();
        let outcome = match body::read(&head.headers, body, self.limit, || 0).await {
            Ok(body) => self.dispatch(&head, body).await,
            Err(error) => Err(error),
        };
        outcome.unwrap_or_else(|error| {
            tracing::debug!("{} {}: {}", head.method, head.uri.path(), error);
            error::failure(&error)
        })
    }

    async fn dispatch(&self, head: &Parts, body: Received) -> Result<Response<Body>> {
        let path = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy();
        let route = route(&path).ok_or_else(|| {
            Error::not_found(format!(
                "there is no route {}; OpenAI's are /v1/models, /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings and /v1/rerank",
                Quoted(&path)
            ))
        })?;
        let allowed = if matches!(route, Route::Models | Route::Model(_)) { "GET" } else { "POST" };
        let method = if head.method == Method::HEAD { "GET" } else { head.method.as_str() };
        if method != allowed {
            let error = Error::invalid(format!("this route takes {allowed}, not {method}"));
            let mut response = error::failure(&error);
            *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
            return Ok(response);
        }
        let tenant = head.extensions.get::<Tenant>().copied().unwrap_or_default();
        let context = head.extensions.get::<CallContext>().cloned().unwrap_or_default();
        let ids = route.ids_field();
        let json = match route {
            Route::Models => {
                let shared = Arc::clone(&self.shared);
                let cost = if shared.models.is_on_demand() { APART_BYTES } else { 0 };
                self.bulky.run(cost, move || Ok(models::list(&shared).to_string())).await?
            }
            Route::Model(name) => {
                let _held = models::ensure_loaded(&self.shared, name, 0, &context).await?;
                models::retrieve(&self.shared, name)?.to_string()
            }
            Route::Text(handler) => self.prepare(head, body, ids, handler).await?.request,
            Route::Detokenize => self.prepare(head, body, ids, text::detokenize).await?.request,
            Route::Generate(kind) => {
                let read = move |shared: &Shared, fields: &mut Fields| {
                    request::read(shared, kind, fields)?.begin_compiling(tenant)
                };
                let Prepared { request, body } = self.prepare(head, body, ids, read).await?;
                let generation =
                    Generation::start(request.compiled().await?, tenant, context, Some(body))?;
                return answer::answer(generation, &self.offload).await;
            }
            Route::Respond => {
                let read = move |shared: &Shared, fields: &mut Fields| {
                    let (asked, settings) = responses::read(shared, fields)?;
                    Ok((asked.begin_compiling(tenant)?, settings))
                };
                let Prepared { request: (asked, settings), body } =
                    self.prepare(head, body, ids, read).await?;
                let generation =
                    Generation::start(asked.compiled().await?, tenant, context, Some(body))?;
                return responses::answer(generation, settings, &self.offload).await;
            }
            Route::Vectors(kind) => {
                let read =
                    move |shared: &Shared, fields: &mut Fields| vectors::read(shared, kind, fields);
                let Prepared { request: (pending, model, request), body } =
                    self.prepare(head, body, ids, read).await?;
                // The model's queue counts the inputs from here on.
                let body = pending.holds_documents().then_some(body);
                let responses =
                    model.submit_in(&context, despina_core::Request { tenant, ..request });
                drop(model);
                let response = responses.single().await?;
                let byte_size = response.byte_size() + body.as_ref().map_or(0, |body| body.len());
                self.offload.run(byte_size, move || pending.finish(&response)).await?
            }
        };
        Ok(respond(StatusCode::OK, JSON, json.into_bytes()))
    }

    /// Templates and tokenizers take milliseconds, so they never run on a connection's thread. A body
    /// takes far more memory once it is parsed, so it is parsed only when nothing is left to wait for.
    async fn prepare<T: Send + 'static>(
        &self,
        head: &Parts,
        body: Received,
        ids: Option<&'static str>,
        work: impl FnOnce(&Shared, &mut Fields) -> Result<T> + Send + 'static,
    ) -> Result<Prepared<T>> {
        let body = coding::decompress(&self.offload, &head.headers, body, self.limit).await?;
        let byte_size = body.len();
        let heading = self.heading(body.bytes.clone()).await?;
        let context = head.extensions.get::<CallContext>().cloned().unwrap_or_default();
        let _held = match &heading.model {
            Some(name) => models::ensure_loaded(&self.shared, name, byte_size, &context).await?,
            None => None,
        };
        let offload = match heading.has_template {
            true => &self.foreign_templates,
            false if byte_size > BULKY_BODY_BYTES => &self.bulky,
            false => &*self.offload,
        };
        let shared = Arc::clone(&self.shared);
        let read = move || {
            let mut fields = Fields::parse_request("the body", &body, ids)?;
            Ok(work(&shared, &mut fields).map(|request| Prepared { request, body }))
        };
        offload.run(byte_size.max(APART_BYTES), read).await?
    }

    async fn heading(&self, body: Bytes) -> Result<Heading> {
        if !self.shared.models.is_on_demand() && self.shared.sandbox.is_none() {
            return Ok(Heading::default());
        }
        self.offload.run(body.len(), move || Ok(Heading::of(&body))).await
    }
}

fn route(path: &str) -> Option<Route<'_>> {
    let path = path.trim_matches('/');
    let path = path.strip_prefix("api/").unwrap_or(path);
    Some(match path.strip_prefix("v1/").unwrap_or(path).trim_start_matches('/') {
        "models" => Route::Models,
        "chat/completions" => Route::Generate(Kind::Chat),
        "completions" => Route::Generate(Kind::Completion),
        "responses" => Route::Respond,
        "embeddings" => Route::Vectors(vectors::Kind::Embeddings),
        "rerank" => Route::Vectors(vectors::Kind::Rerank),
        "beta/relevance" => Route::Vectors(vectors::Kind::Relevance),
        "apply-template" => Route::Text(text::apply_template),
        "tokenize" => Route::Text(text::tokenize),
        "detokenize" => Route::Detokenize,
        other => Route::Model(other.strip_prefix("models/")?),
    })
}

fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
