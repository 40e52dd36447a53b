//! OpenAI's API, over any model that generates or encodes text.
//!
//! Each endpoint has a codec, which reads a JSON body into a typed request and writes the answer as
//! JSON or as server-sent events: `chat`, `completions`, `responses`, `embeddings`, `rerank` and
//! `tokenize`. Templates, tool calls and reasoning are the job of [`despina_chat`].
//!
//! This crate must never know a backend, and owns no socket.

mod chat;
mod choices;
mod completions;
mod context;
mod conversation;
mod embeddings;
mod encoder;
mod entry;
mod error;
mod foreign_options;
mod in_process;
mod json_text;
mod models;
mod options;
mod peek;
mod rerank;
mod responses;
mod tokenize;
mod tools;

use std::sync::Arc;

use bytes::Bytes;
pub use despina_chat::{Sandbox, render_for_parent};
use despina_core::{CallContext, Models, Tenant};
use despina_tensor::Result;
use despina_text::Fields;
use despina_web::{Body, JSON, Offload, ReceivedBody, body::BodyLimit, coding, respond};
use http::{Response, StatusCode, request::Parts};

use self::{
    choices::{ChoiceFormat, ChoicesRequest, ChoicesWriter},
    context::{ApiState, DecodeContext},
    encoder::{EncoderRequest, VectorFormat},
    peek::BodyPeek,
};
pub use self::{
    error::{failure, refusal},
    in_process::{ChatChunks, InProcessChat},
};

const MAX_BODY_BYTES: usize = 16 << 20;
/// A body over this size is parsed on the threads for large bodies.
const LARGE_BODY_BYTES: usize = 256 << 10;

/// The frontend that serves OpenAI's endpoints.
pub struct OpenAi {
    state: Arc<ApiState>,
    offload: Arc<Offload>,
    /// Runs the requests that bring their own chat template. They run one at a time and apart from
    /// other work, since such a template may use all the time that it is given.
    custom_template_offload: Offload,
    /// Runs the requests with large bodies, so that those delay no request of the usual size.
    large_body_offload: Offload,
    /// The limit on a request's body.
    limit: BodyLimit,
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
    /// Returns the field of the endpoint's body that may hold token ids, which are parsed compactly.
    fn token_ids_field(self) -> Option<&'static str> {
        match self {
            Self::Completions => Some("prompt"),
            Self::Embeddings => Some("input"),
            Self::Detokenize => Some("tokens"),
            _ => None,
        }
    }
}

/// A codec's function that reads a request's fields, and does all the work that needs no waiting.
type Decode<T> = fn(&DecodeContext, &mut Fields) -> Result<T>;

/// One HTTP request to an endpoint that takes a JSON body.
struct JsonCall<'a> {
    endpoint: Endpoint,
    head: &'a Parts,
    tenant: Tenant,
    context: &'a CallContext,
    body: ReceivedBody,
}

/// A decoded request, with the body that it came from. In the server's count of memory, the body
/// stands for what was decoded from it, and so must be held for as long as that is.
struct Decoded<T> {
    request: T,
    body: ReceivedBody,
}

impl OpenAi {
    /// Makes the frontend. Without a `sandbox`, a request may not bring its own chat template.
    pub fn new(
        models: Arc<Models>,
        offload: Arc<Offload>,
        max_body_bytes: usize,
        sandbox: Option<Sandbox>,
    ) -> Self {
        let limit = if max_body_bytes < MAX_BODY_BYTES {
            BodyLimit { byte_size: max_body_bytes, advice: "raise --http-max-input-size" }
        } else {
            BodyLimit { byte_size: MAX_BODY_BYTES, advice: "shorten the prompt" }
        };
        Self {
            state: Arc::new(ApiState::new(models, sandbox)),
            offload,
            custom_template_offload: Offload::new(1),
            large_body_offload: Offload::new(2),
            limit,
        }
    }

    /// Answers a request whose body has been read. `name` is the model that the path names, if any.
    async fn serve(
        &self,
        endpoint: Endpoint,
        name: &str,
        head: &Parts,
        tenant: Tenant,
        context: &CallContext,
        body: ReceivedBody,
    ) -> Result<Response<Body>> {
        let call = JsonCall { endpoint, head, tenant, context, body };
        let json = match endpoint {
            Endpoint::ChatCompletions => return self.generate_choices(call, chat::read).await,
            Endpoint::Completions => return self.generate_choices(call, completions::read).await,
            Endpoint::Responses => return self.generate_response(call).await,
            Endpoint::Embeddings => self.encode(call, embeddings::read).await?,
            Endpoint::Rerank => self.encode(call, rerank::read_rerank).await?,
            Endpoint::Relevance => self.encode(call, rerank::read_relevance).await?,
            Endpoint::ApplyTemplate => self.decode(call, tokenize::apply_template).await?.request,
            Endpoint::Tokenize => self.decode(call, tokenize::tokenize).await?.request,
            Endpoint::Detokenize => self.decode(call, tokenize::detokenize).await?.request,
            Endpoint::ListModels => self.list_models().await?,
            Endpoint::RetrieveModel => {
                let model = self.state.catalog.get(name, 0, context).await?;
                self.state.catalog.describe(&model, name)?.to_string()
            }
        };
        Ok(respond(StatusCode::OK, JSON, json.into_bytes()))
    }

    async fn list_models(&self) -> Result<String> {
        let state = Arc::clone(&self.state);
        // Where models load on demand, listing them reads their configs from disk.
        let cost = if state.catalog.loads_on_demand() { Offload::MIN_BYTES } else { 0 };
        self.large_body_offload.run(cost, move || Ok(state.catalog.list().to_string())).await
    }

    /// Answers a chat or a completion.
    async fn generate_choices<F: ChoiceFormat>(
        &self,
        call: JsonCall<'_>,
        read: Decode<ChoicesRequest<F>>,
    ) -> Result<Response<Body>> {
        let context = call.context;
        let Decoded { request, body } = self.decode(call, read).await?;
        let ChoicesRequest { prepared, include_usage, format } = request;
        let stream = prepared.compiled().await?.submit(context)?;
        let id = format!("{}-{:032x}", F::ID_PREFIX, fastrand::u128(..));
        let writer = ChoicesWriter::new(stream, format, id, include_usage, Some(body));
        writer.respond(&self.offload).await
    }

    async fn generate_response(&self, call: JsonCall<'_>) -> Result<Response<Body>> {
        let context = call.context;
        let Decoded { request, body } = self.decode(call, responses::read).await?;
        let stream = request.prepared.compiled().await?.submit(context)?;
        responses::ResponseWriter::new(stream, request.settings, body).respond(&self.offload).await
    }

    /// Runs an encoder, and returns the answer's JSON.
    async fn encode<F: VectorFormat>(
        &self,
        call: JsonCall<'_>,
        read: Decode<EncoderRequest<F>>,
    ) -> Result<String> {
        let context = call.context;
        let Decoded { request, body } = self.decode(call, read).await?;
        let EncoderRequest { model, request, writer } = request;
        // From here on the model's queue counts the inputs, so the body is needed only to stand for
        // documents that the answer repeats.
        let body = writer.holds_documents().then_some(body);
        let responses = model.submit_in(context, request);
        drop(model);
        let response = responses.single().await?;
        let byte_size = response.byte_size() + body.as_ref().map_or(0, |body| body.len());
        self.offload.run(byte_size, move || writer.write(&response)).await
    }

    /// Parses a body and runs `read` on it. Templates and tokenizers take milliseconds, so this never
    /// happens on a connection's thread.
    ///
    /// A body takes far more memory once it is parsed, so it is parsed only when nothing is left to
    /// wait for: neither a model that loads on demand, nor a free thread.
    async fn decode<T: Send + 'static>(
        &self,
        call: JsonCall<'_>,
        read: Decode<T>,
    ) -> Result<Decoded<T>> {
        let JsonCall { endpoint, head, tenant, context, body } = call;
        let body = coding::decompress(&self.offload, &head.headers, body, self.limit).await?;
        let byte_size = body.len();
        let peek = self.peek(body.bytes.clone()).await?;
        let catalog = &self.state.catalog;
        let loaded_model = match &peek.model {
            Some(name) if catalog.loads_on_demand() => {
                Some(catalog.get(name, byte_size, context).await?)
            }
            _ => None,
        };
        let offload = if peek.has_template {
            &self.custom_template_offload
        } else if byte_size > LARGE_BODY_BYTES {
            &self.large_body_offload
        } else {
            &*self.offload
        };
        let context = DecodeContext { state: Arc::clone(&self.state), tenant, loaded_model };
        let work = move || {
            let mut fields = Fields::parse_request("the body", &body, endpoint.token_ids_field())?;
            let request = read(&context, &mut fields)?;
            Ok(Decoded { request, body })
        };
        // An offload does smaller work in place.
        offload.run(byte_size.max(Offload::MIN_BYTES), work).await
    }

    /// Scans a body for what must be known before it is parsed, unless this server needs none of that.
    async fn peek(&self, body: Bytes) -> Result<BodyPeek> {
        if !self.state.catalog.loads_on_demand() && self.state.sandbox.is_none() {
            return Ok(BodyPeek::default());
        }
        self.offload.run(body.len(), move || Ok(BodyPeek::of(&body))).await
    }
}
