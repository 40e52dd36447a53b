//! What is for people and their tools: the page at `/ui`, and the OpenAPI description.
//!
//! The page is three static files, and reads `/ui/state`, whose form is no part of our public surface.

mod openapi;
mod state;

use std::sync::Arc;

use despina_core::repository::Repository;
use despina_tensor::{Error, Quoted, Result};
use despina_web::{Api, Body, JSON, Key, Need, offload::blocking, respond};
use http::{HeaderValue, Method, Response, StatusCode, header};
use serde_json::Value;

const FILES: [(&str, &str, &str); 3] = [
    ("/ui", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/ui/page.js", "text/javascript; charset=utf-8", include_str!("../page/page.js")),
    ("/ui/page.css", "text/css; charset=utf-8", include_str!("../page/page.css")),
];
/// Nothing inline and nothing from elsewhere, so text that got into the page as markup could not run.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
    img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

pub struct Console {
    name: String,
    repository: Arc<Repository>,
}

impl Console {
    pub fn new(name: &str, repository: Arc<Repository>) -> Self {
        Self { name: name.to_owned(), repository }
    }

    pub fn owns(path: &str) -> bool {
        matches!(path, "/ui" | "/openapi.json") || path.starts_with("/ui/")
    }

    /// A caller must meet them all.
    pub fn needs(path: &str) -> &'static [Need] {
        match path {
            _ if path == "/ui/" || FILES.iter().any(|file| file.0 == path) => &[],
            "/ui/state" => &[(Api::Statistics, Key::Either), (Api::ModelRepository, Key::Either)],
            _ => &[(Api::Metadata, Key::Either)],
        }
    }

    /// `members` gives those of the server's cluster, if it is in one.
    pub async fn handle(
        &self,
        method: &Method,
        path: &str,
        members: impl Future<Output = Option<Result<Value>>>,
    ) -> Result<Response<Body>> {
        let json = |value: Value| respond(StatusCode::OK, JSON, value.to_string().into_bytes());
        let mut response = match (path, FILES.iter().find(|file| file.0 == path)) {
            _ if method != Method::GET && method != Method::HEAD => {
                let mut response = json(serde_json::json!({"error": "this route takes GET"}));
                *response.status_mut() = StatusCode::METHOD_NOT_ALLOWED;
                response.headers_mut().insert(header::ALLOW, HeaderValue::from_static("GET"));
                response
            }
            (_, Some((_, kind, text))) => {
                respond(StatusCode::OK, HeaderValue::from_static(kind), text.as_bytes().to_vec())
            }
            // The page's links are relative, so that it works behind a proxy's prefix.
            ("/ui/", _) => {
                let mut response = respond(StatusCode::PERMANENT_REDIRECT, JSON, Vec::new());
                response.headers_mut().insert(header::LOCATION, HeaderValue::from_static("../ui"));
                response
            }
            ("/openapi.json", _) => json(openapi::describe()),
            ("/ui/state", _) => {
                let (members, name, repository) =
                    (members.await, self.name.clone(), Arc::clone(&self.repository));
                blocking(move || Ok(json(state::read(&name, &repository, members)))).await?
            }
            _ => {
                return Err(Error::not_found(format!(
                    "there is no route {}; the page is /ui",
                    Quoted(path)
                )));
            }
        };
        let headers = [
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        response
            .headers_mut()
            .extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
        Ok(response)
    }
}
