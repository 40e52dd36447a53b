//! The failures of requests to the hub, classified by what the caller should do next.

use std::{fmt, io, time::Duration};

use ureq::http::{Response, StatusCode};

use crate::address::is_safe_name;

pub type Result<T> = std::result::Result<T, HubError>;

/// A failed request or download. It becomes an [`io::Error`] when it leaves this crate.
#[derive(Clone)]
pub struct HubError {
    pub kind: HubErrorKind,
    pub message: String,
}

/// The reason for a [`HubError`], which decides whether to retry.
#[derive(Clone, PartialEq)]
pub enum HubErrorKind {
    /// No response came, or the response broke off.
    Network,
    /// The hub asks for a retry, perhaps after a given delay.
    Busy(Option<Duration>),
    /// The repository is private, gated or unknown. The hub does not tell these apart for a caller
    /// without access.
    Denied,
    /// The file is not there. `commit` is set only if the hub itself named the commit that lacks
    /// the file, since a bare 404 may come from any proxy.
    FileNotFound {
        commit: Option<String>,
    },
    /// The repository has no such branch, tag or commit.
    RevisionNotFound,
    Other,
}

impl HubError {
    pub fn new(kind: HubErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    pub fn network(error: impl fmt::Display) -> Self {
        Self::new(
            HubErrorKind::Network,
            format_args!("{error}; check the network, HTTPS_PROXY and SSL_CERT_FILE"),
        )
    }

    /// Classifies a response that is not a success, and adds advice to its message.
    pub fn from_response<B>(response: &Response<B>) -> Self {
        let status = response.status();
        let (kind, advice) = match (status.as_u16(), header(response, "x-error-code")) {
            (_, Some("EntryNotFound")) => {
                let commit = header(response, "x-repo-commit").filter(|name| is_safe_name(name));
                (HubErrorKind::FileNotFound { commit: commit.map(str::to_owned) }, "check the path")
            }
            (_, Some("RevisionNotFound")) => (
                HubErrorKind::RevisionNotFound,
                "check the revision, and if it came from the cache's refs folder, delete it there",
            ),
            (_, Some("GatedRepo")) => (
                HubErrorKind::Denied,
                "accept the model's terms on its page, and set HF_TOKEN to a token of that account",
            ),
            (401 | 403, _) | (_, Some("RepoNotFound")) => (
                HubErrorKind::Denied,
                "check the name, and set HF_TOKEN if the model is private or gated",
            ),
            (404, _) => (
                HubErrorKind::FileNotFound { commit: None },
                "check the name, the revision and the path",
            ),
            (429, _) => (
                HubErrorKind::Busy(requested_delay(response)),
                "try again later, or set HF_TOKEN for a higher rate limit",
            ),
            (408 | 500 | 502..=504, _) => {
                (HubErrorKind::Busy(requested_delay(response)), "try again later")
            }
            _ => (HubErrorKind::Other, "check that HF_ENDPOINT is a hub"),
        };
        let explanation = response.headers().get("x-error-message").map(|message| {
            let text = String::from_utf8_lossy(message.as_bytes());
            format!(" ({})", text.chars().take(500).collect::<String>())
        });
        Self::new(kind, format_args!("{status}{}; {advice}", explanation.unwrap_or_default()))
    }

    /// Converts to the error that leaves this crate, whose kind is `NotFound` only if a file is
    /// missing.
    pub fn into_io_error(self, context: impl fmt::Display) -> io::Error {
        let kind = match self.kind {
            HubErrorKind::FileNotFound { .. } => io::ErrorKind::NotFound,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, format!("{context}: {self}"))
    }
}

impl fmt::Display for HubError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Returns a header's value, if the response has it and it is text.
pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Returns how long a response asks us to wait.
///
/// The hub's rate limiter writes `RateLimit: "resolvers";r=0;t=55`, which means that `r` requests
/// are left and more are allowed in `t` seconds. Other servers write `Retry-After`.
fn requested_delay<B>(response: &Response<B>) -> Option<Duration> {
    let rate_limit = |key: &str| {
        let fields = header(response, "ratelimit")?.split([';', ',']);
        let mut pairs = fields.filter_map(|field| field.split_once('='));
        let (_, value) = pairs.find(|(name, _)| name.trim() == key)?;
        value.trim().parse::<u32>().ok()
    };
    let is_used_up =
        response.status() == StatusCode::TOO_MANY_REQUESTS && rate_limit("r") == Some(0);
    let seconds = rate_limit("t")
        .filter(|_| is_used_up)
        .or_else(|| header(response, "retry-after")?.trim().parse().ok())?;
    Some(Duration::from_secs(seconds.into()))
}
