//! Decides which web pages may call the server, and which may read its answers.

use std::net::Ipv4Addr;

use despina_tensor::{Error, Quoted, Result};
use despina_web::{Peer, Refusal};
use hyper::{HeaderMap, Method, header::*, http::request::Parts};

/// The origins that `--cors-origin` allows.
pub struct Cors {
    /// Each is in lower case, or is `*` for any origin.
    allowed_origins: Vec<String>,
}

impl Cors {
    pub fn new(origins: &[String]) -> Result<Self> {
        let normalized = origins.iter().map(|origin| normalize_origin(origin));
        Ok(Self { allowed_origins: normalized.collect::<Result<_>>()? })
    }

    /// Returns the CORS headers for a request's response, or `None` if no origin at all is allowed.
    /// They are boxed to keep the future of each request small.
    pub(crate) fn response_headers(&self, head: &Parts) -> Option<Box<HeaderMap>> {
        if self.allowed_origins.is_empty() {
            return None;
        }
        let mut headers = HeaderMap::from_iter([(VARY, HeaderValue::from_static("origin"))]);
        if let Some(origin) = head.headers.get(ORIGIN)
            && self.allowed_origins.iter().any(|allowed| allowed == "*" || allowed == origin)
        {
            headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
            headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
            if is_preflight(head) {
                headers.insert(ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
                headers.insert(ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
                if let Some(requested) = head.headers.get(ACCESS_CONTROL_REQUEST_HEADERS) {
                    headers.insert(ACCESS_CONTROL_ALLOW_HEADERS, requested.clone());
                }
            }
        }
        Some(Box::new(headers))
    }

    /// Refuses a request that another site's page has made. A server with no keys needs this check.
    ///
    /// CORS alone is not enough. A browser lets any page send a request, and hides only the answer
    /// (cross-site request forgery). A page whose host name is made to resolve to this machine can
    /// read the answer too (DNS rebinding).
    pub(crate) fn check_cross_site(&self, head: &Parts, peer: &Peer) -> Result<(), Refusal> {
        if !is_from_browser(head) || self.allowed_origins.iter().any(|allowed| allowed == "*") {
            return Ok(());
        }
        let origin = page_origin(&head.headers);
        let fetch_site = lowercase_header(&head.headers, "sec-fetch-site");
        let is_allowed =
            origin.as_ref().is_some_and(|origin| self.allowed_origins.contains(origin));
        // Browsers send `Sec-Fetch-Site` only over TLS and to localhost, where rebinding cannot work.
        if is_allowed || matches!(fetch_site.as_deref(), Some("same-origin" | "none")) {
            return Ok(());
        }

        let host = lowercase_header(&head.headers, "host").unwrap_or_default();
        let is_other_site = match &origin {
            Some(origin) => !has_host(origin, &host),
            None => fetch_site.is_some(),
        };
        let page = if is_other_site && !is_followed_link(head) {
            origin.unwrap_or("another site".to_owned())
        } else if self.may_be_rebound(&host, head, peer) {
            format!("http://{host}")
        } else {
            return Ok(());
        };
        Err(Refusal::Denied(format!(
            "a web page from {} may not call a server that has no keys; allow it with --cors-origin, or set --api-key",
            Quoted(&page)
        )))
    }

    /// Returns whether `host` may be a stranger's name that has been made to resolve to this server.
    fn may_be_rebound(&self, host: &str, head: &Parts, peer: &Peer) -> bool {
        // Away from loopback, servers usually have public names, so a plain GET is not refused for one.
        let is_name_suspect =
            head.headers.contains_key(ORIGIN) || peer.local.ip().to_canonical().is_loopback();
        is_name_suspect
            && !peer.is_tls()
            && !is_local_name(host)
            && !self.allowed_origins.iter().any(|allowed| has_host(allowed, host))
    }
}

/// Returns whether a request is a browser's question about which requests it may send.
pub fn is_preflight(head: &Parts) -> bool {
    head.method == Method::OPTIONS && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

fn normalize_origin(origin: &str) -> Result<String> {
    let origin = origin.trim_end_matches('/').to_ascii_lowercase();
    let host = origin.split_once("://").map(|(_, host)| host);
    if origin == "*" || host.is_some_and(|host| !host.contains(['/', '*', ',', ' '])) {
        return Ok(origin);
    }
    Err(Error::invalid(format!(
        "--cors-origin must be * or one origin, such as https://example.com:8443, not {}",
        Quoted(&origin)
    )))
}

/// A browser names its origin in every request but a GET or a HEAD. Those two are recognised by
/// their referrer or their user agent.
fn is_from_browser(head: &Parts) -> bool {
    let headers = &head.headers;
    let is_browser_agent = |agent: &HeaderValue| agent.as_bytes().starts_with(b"Mozilla/");
    headers.contains_key(ORIGIN)
        || (head.method.is_safe()
            && (headers.contains_key(REFERER)
                || headers.get(USER_AGENT).is_some_and(is_browser_agent)))
}

/// Returns whether a person has followed a link to one of the pages that are made to be read.
fn is_followed_link(head: &Parts) -> bool {
    matches!(head.uri.path(), "/metrics" | "/openapi.json")
        && lowercase_header(&head.headers, "accept")
            .is_some_and(|accept| accept.starts_with("text/html"))
}

/// Returns the origin of the page that made a request, from `Origin` or else from `Referer`.
fn page_origin(headers: &HeaderMap) -> Option<String> {
    lowercase_header(headers, "origin").or_else(|| {
        let referrer = lowercase_header(headers, "referer")?;
        let scheme_and_host: Vec<_> = referrer.split('/').take(3).collect();
        Some(scheme_and_host.join("/"))
    })
}

fn lowercase_header(headers: &HeaderMap, name: &str) -> Option<String> {
    Some(String::from_utf8_lossy(headers.get(name)?.as_bytes()).to_ascii_lowercase())
}

fn has_host(origin: &str, host: &str) -> bool {
    origin.split_once("://").is_some_and(|(_, origin_host)| origin_host == host)
}

/// Returns whether `host` is an address or a local name, which no stranger's DNS can redirect.
fn is_local_name(host: &str) -> bool {
    let name = host.split(':').next().unwrap_or_default();
    host.starts_with('[')
        || name.parse::<Ipv4Addr>().is_ok()
        || !name.contains('.')
        || [".localhost", ".local", ".internal"].iter().any(|zone| name.ends_with(zone))
}
