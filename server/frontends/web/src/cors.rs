//! Which web pages may read our answers.

use despina_tensor::{Error, Quoted, Result};
use http::{HeaderMap, HeaderValue, Method, Request, header::*};

pub struct Cors(Vec<String>);

impl Cors {
    pub fn new(origins: &[String]) -> Result<Self> {
        let check = |origin: &String| {
            let origin = origin.trim_end_matches('/').to_ascii_lowercase();
            let host = origin.split_once("://").map(|(_, host)| host);
            match origin == "*" || host.is_some_and(|host| !host.contains(['/', '*', ',', ' '])) {
                true => Ok(origin),
                false => Err(Error::invalid(format!(
                    "--cors-origin must be * or one origin, such as https://example.com:8443, not {}",
                    Quoted(&origin)
                ))),
            }
        };
        origins.iter().map(check).collect::<Result<_>>().map(Self)
    }

    /// The headers to add to the response, if any origin is allowed. A preflight gets nothing else.
    pub fn headers<B>(&self, request: &Request<B>) -> Option<Box<HeaderMap>> {
        if self.0.is_empty() {
            return None;
        }
        let mut headers = HeaderMap::from_iter([(VARY, HeaderValue::from_static("origin"))]);
        let is_allowed =
            |origin: &&HeaderValue| self.0.iter().any(|ours| ours == "*" || ours == *origin);
        if let Some(origin) = request.headers().get(ORIGIN).filter(is_allowed) {
            headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
            headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
            if Self::is_preflight(request) {
                headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
                headers.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
                let asked = request.headers().get(ACCESS_CONTROL_REQUEST_HEADERS);
                headers.extend(asked.map(|asked| (ACCESS_CONTROL_ALLOW_HEADERS, asked.clone())));
            }
        }
        Some(Box::new(headers))
    }

    pub fn is_preflight<B>(request: &Request<B>) -> bool {
        request.method() == Method::OPTIONS
            && request.headers().contains_key(ACCESS_CONTROL_REQUEST_METHOD)
    }
}
