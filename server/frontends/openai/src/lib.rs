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
mod routes;
mod sandbox;
mod text;
mod tools;
mod unknown;
mod vectors;

use std::sync::Arc;

use bytes::Bytes;
use despina_core::CallContext;
use despina_core::{Models, Tenant};
use despina_tensor::Result;
use despina_text::Fields;
use despina_web::{Body, JSON, Offload, Received, body::Limit, coding, respond};
use http::{Response, StatusCode, request::Parts};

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

/// What a request to one of this frontend's routes asks for.
#[derive(Clone, Copy)]
pub enum Endpoint {
    ListModels,
    RetrieveModel,
    ChatCompletions,
    Completions,
    Responses,
    Embeddings,
    Rerank,
    Relevance,
    ApplyTemplate,
    Tokenize,
    Detokenize,
}

impl Endpoint {
    /// The field of its body that may hold token ids.
    fn ids_field(&self) -> Option<&'static str> {
        match self {
            Self::Completions => Some("prompt"),
            Self::Embeddings => Some("input"),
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

    /// Answers a request whose body has been read. `name` is the model that the path names, if any.
    async fn serve(
        &self,
        endpoint: Endpoint,
        name: &str,
        head: &Parts,
        body: Received,
    ) -> Result<Response<Body>> {
        let tenant = head.extensions.get::<Tenant>().copied().unwrap_or_default();
        let context = head.extensions.get::<CallContext>().cloned().unwrap_or_default();
        let ids = endpoint.ids_field();
        let json = match endpoint {
            Endpoint::ListModels => {
                let shared = Arc::clone(&self.shared);
                let cost = if shared.models.is_on_demand() { APART_BYTES } else { 0 };
                self.bulky.run(cost, move || Ok(models::list(&shared).to_string())).await?
            }
            Endpoint::RetrieveModel => {
                let _held = models::ensure_loaded(&self.shared, name, 0, &context).await?;
                models::retrieve(&self.shared, name)?.to_string()
            }
            Endpoint::ApplyTemplate => {
                self.prepare(head, body, ids, text::apply_template).await?.request
            }
            Endpoint::Tokenize => self.prepare(head, body, ids, text::tokenize).await?.request,
            Endpoint::Detokenize => self.prepare(head, body, ids, text::detokenize).await?.request,
            Endpoint::ChatCompletions | Endpoint::Completions => {
                let kind = if let Endpoint::Completions = endpoint {
                    Kind::Completion
                } else {
                    Kind::Chat
                };
                let read = move |shared: &Shared, fields: &mut Fields| {
                    request::read(shared, kind, fields)?.begin_compiling(tenant)
                };
                let Prepared { request, body } = self.prepare(head, body, ids, read).await?;
                let generation =
                    Generation::start(request.compiled().await?, tenant, context, Some(body))?;
                return answer::answer(generation, &self.offload).await;
            }
            Endpoint::Responses => {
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
            Endpoint::Embeddings | Endpoint::Rerank | Endpoint::Relevance => {
                let kind = match endpoint {
                    Endpoint::Embeddings => vectors::Kind::Embeddings,
                    Endpoint::Rerank => vectors::Kind::Rerank,
                    _ => vectors::Kind::Relevance,
                };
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

fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
