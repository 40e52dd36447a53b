//! Which web pages may call us, and read our answers.

use despina_tensor::{Error, Quoted, Result};
use http::{HeaderMap, HeaderValue, Method, Request, header::*};

use crate::{Peer, Refusal};

#[derive(Clone)]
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

    /// For a server with no keys. A browser lets any page send to it, if not read the answer; and a page
    /// whose name is made to resolve to this machine can do both.
    pub fn check_page<B>(&self, request: &Request<B>, peer: &Peer) -> Result<(), Refusal> {
        let headers = request.headers();
        // A browser names its origin in all but a GET or a HEAD.
        let is_browser = headers.contains_key(ORIGIN)
            || (request.method().is_safe()
                && (headers.contains_key(REFERER)
                    || headers
                        .get(USER_AGENT)
                        .is_some_and(|it| it.as_bytes().starts_with(b"Mozilla/"))));
        if !is_browser || self.0.iter().any(|ours| ours == "*") {
            return Ok(());
        }
        let text = |name: &str| {
            Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).to_ascii_lowercase())
        };
        let (host, site) = (text("host").unwrap_or_default(), text("sec-fetch-site"));
        let referrer = || Some(Vec::from_iter(text("referer")?.split('/').take(3)).join("/"));
        let origin = text("origin").or_else(referrer);
        let is_followed_link = matches!(request.uri().path(), "/metrics" | "/openapi.json")
            && text("accept").is_some_and(|it| it.starts_with("text/html"));
        let is_host_of = |origin: &str| origin.split_once("://").is_some_and(|it| it.1 == host);
        let is_foreign = match (&origin, site.as_deref()) {
            (Some(origin), _) if self.0.contains(origin) => return Ok(()),
            // Browsers send this only over TLS and to localhost, where a name cannot be borrowed.
            (_, Some("same-origin" | "none")) => return Ok(()),
            _ if is_followed_link => false,
            (Some(origin), _) => !is_host_of(origin),
            (None, site) => site.is_some(),
        };
        // Elsewhere than on loopback, a name is too usual to be held against a GET.
        let is_borrowed = (headers.contains_key(ORIGIN)
            || peer.local.ip().to_canonical().is_loopback())
            && peer.tls_name.is_none()
            && !is_local_name(&host)
            && !self.0.iter().any(|ours| is_host_of(ours));
        let page = match (is_foreign, is_borrowed) {
            (true, _) => origin.unwrap_or("another site".to_owned()),
            (_, true) => format!("http://{host}"),
            _ => return Ok(()),
        };
        Err(Refusal::Denied(format!(
            "a web page from {} may not call a server that has no keys; allow it with --cors-origin, or set --api-key",
            Quoted(&page)
        )))
    }

    pub fn is_preflight<B>(request: &Request<B>) -> bool {
        request.method() == Method::OPTIONS
            && request.headers().contains_key(ACCESS_CONTROL_REQUEST_METHOD)
    }
}

/// Whether no stranger's DNS has a say in where `host` is.
fn is_local_name(host: &str) -> bool {
    let name = host.split(':').next().unwrap_or_default();
    host.starts_with('[')
        || name.parse::<std::net::Ipv4Addr>().is_ok()
        || !name.contains('.')
        || [".localhost", ".local", ".internal"].iter().any(|zone| name.ends_with(zone))
}
