//! Finds the endpoint of an HTTP request, and reads its body.

use despina_tensor::{Error, Quoted, Result};
use despina_web::{Api, Body, Incoming, Key, Need, Received, body};
use http::{HeaderValue, Method, Request, Response, StatusCode, header::ALLOW, request::Parts};

use crate::{Endpoint, OpenAi, error};

/// The routes that are not OpenAI's. They are served with and without `/v1`.
const TEXT_ROUTES: [&str; 3] = ["apply-template", "tokenize", "detokenize"];

impl OpenAi {
    pub fn owns(path: &str) -> bool {
        let first = path.trim_start_matches('/').split('/').next().unwrap_or_default();
        matches!(first, "v1" | "api") || TEXT_ROUTES.contains(&first)
    }

    pub fn need(path: &str) -> Need {
        match route(&percent_encoding::percent_decode_str(path).decode_utf8_lossy()) {
            Some((Endpoint::ListModels | Endpoint::RetrieveModel, _)) | None => {
                (Api::Metadata, Key::Either)
            }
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
        let (endpoint, name) = route(&path).ok_or_else(|| {
            Error::not_found(format!(
                "there is no route {}; OpenAI's are /v1/models, /v1/chat/completions, /v1/completions, /v1/responses, /v1/embeddings and /v1/rerank",
                Quoted(&path)
            ))
        })?;
        let allowed = if matches!(endpoint, Endpoint::ListModels | Endpoint::RetrieveModel) {
            "GET"
        } else {
            "POST"
        };
        let method = if head.method == Method::HEAD { "GET" } else { head.method.as_str() };
        if method != allowed {
            let error = Error::invalid(format!("this route takes {allowed}, not {method}"));
            let mut response = error::failure(&error);
            *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
            return Ok(response);
        }
        self.serve(endpoint, name, head, body).await
    }
}

fn route(path: &str) -> Option<(Endpoint, &str)> {
    let path = path.trim_matches('/');
    let path = path.strip_prefix("api/").unwrap_or(path);
    let endpoint = match path.strip_prefix("v1/").unwrap_or(path).trim_start_matches('/') {
        "models" => Endpoint::ListModels,
        "chat/completions" => Endpoint::ChatCompletions,
        "completions" => Endpoint::Completions,
        "responses" => Endpoint::Responses,
        "embeddings" => Endpoint::Embeddings,
        "rerank" => Endpoint::Rerank,
        "beta/relevance" => Endpoint::Relevance,
        "apply-template" => Endpoint::ApplyTemplate,
        "tokenize" => Endpoint::Tokenize,
        "detokenize" => Endpoint::Detokenize,
        other => return Some((Endpoint::RetrieveModel, other.strip_prefix("models/")?)),
    };
    Some((endpoint, ""))
}
