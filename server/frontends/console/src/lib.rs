//! The web console: the page at `/ui`, and the state of the server that it shows.
//!
//! The page is three static files. It polls `/ui/state`, whose JSON is private to the page and may
//! change in any release. This crate must never know a backend or a socket.

mod state;

use std::sync::Arc;

use despina_core::repository::Repository;
use despina_tensor::Result;
use despina_web::{Body, JSON, offload::blocking, respond};
use http::{HeaderValue, Response, StatusCode, header};
use serde_json::Value;

const HTML: &str = include_str!("../page/index.html");
const SCRIPT: &str = include_str!("../page/page.js");
const STYLESHEET: &str = include_str!("../page/page.css");

/// The policy allows nothing inline and nothing from another origin. So even if a model's output
/// got into the page as markup, it could not run.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// What a request to one of the console's routes asks for.
#[derive(Clone, Copy)]
pub enum Endpoint {
    Page,
    Script,
    Stylesheet,
    /// A redirection from `/ui/` to `/ui`. The page's links are relative, so that it works behind a
    /// proxy's prefix, and they would be wrong after a trailing slash.
    RedirectToPage,
    State,
    /// The OpenAPI description of the HTTP port.
    OpenApi,
}

/// The frontend that answers the console's routes.
pub struct Console {
    server_name: String,
    repository: Arc<Repository>,
    describe_api: fn() -> Value,
}

impl Console {
    /// Makes the console. `describe_api` returns the OpenAPI description of the server's routes.
    pub fn new(
        server_name: &str,
        repository: Arc<Repository>,
        describe_api: fn() -> Value,
    ) -> Self {
        Self { server_name: server_name.to_owned(), repository, describe_api }
    }

    /// Answers a request. `members` lists the members of the server's cluster, or returns `None` if
    /// the server is not in one. Only [`Endpoint::State`] awaits it.
    pub async fn handle(
        &self,
        endpoint: Endpoint,
        members: impl Future<Output = Option<Result<Value>>>,
    ) -> Result<Response<Body>> {
        let mut response = match endpoint {
            Endpoint::Page => file_response("text/html; charset=utf-8", HTML),
            Endpoint::Script => file_response("text/javascript; charset=utf-8", SCRIPT),
            Endpoint::Stylesheet => file_response("text/css; charset=utf-8", STYLESHEET),
            Endpoint::RedirectToPage => {
                let mut response = respond(StatusCode::PERMANENT_REDIRECT, JSON, Vec::new());
                response.headers_mut().insert(header::LOCATION, HeaderValue::from_static("../ui"));
                response
            }
            Endpoint::OpenApi => json_response(&(self.describe_api)()),
            Endpoint::State => {
                let members = members.await;
                let server_name = self.server_name.clone();
                let repository = Arc::clone(&self.repository);
                // Listing a repository reads folders, or calls an object store.
                let read =
                    move || Ok(json_response(&state::read(&server_name, &repository, members)));
                blocking(read).await?
            }
        };
        add_security_headers(&mut response);
        Ok(response)
    }
}

/// Adds the headers that keep a browser from caching a response, from guessing its type, and from
/// running anything but the page's own script.
pub fn add_security_headers(response: &mut Response<Body>) {
    for (name, value) in [
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ] {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
}

fn file_response(content_type: &'static str, text: &str) -> Response<Body> {
    respond(StatusCode::OK, HeaderValue::from_static(content_type), text.as_bytes().to_vec())
}

fn json_response(value: &Value) -> Response<Body> {
    respond(StatusCode::OK, JSON, value.to_string().into_bytes())
}
