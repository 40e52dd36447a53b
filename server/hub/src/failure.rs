//! Why the hub did not give a file.

use std::{fmt, io, time::Duration};

use ureq::http::{Response, StatusCode};

use crate::is_plain_name;

pub type Result<T> = std::result::Result<T, Failure>;

#[derive(Clone)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

#[derive(Clone, PartialEq)]
pub enum Cause {
    /// No answer came, or it broke off.
    Network,
    /// The hub asks for another try, perhaps after a given time.
    Busy(Option<Duration>),
    /// The repository is private, gated or unknown, which the hub does not tell apart for a stranger.
    Denied,
    /// The file is not there. Only the hub itself names the commit that lacks it, while a bare 404
    /// may come from any proxy.
    NoFile {
        commit: Option<String>,
    },
    NoRevision,
    Other,
}

impl Failure {
    pub fn new(cause: Cause, message: impl fmt::Display) -> Self {
        Self { cause, message: message.to_string() }
    }

    pub fn network(error: impl fmt::Display) -> Self {
        Self::new(
            Cause::Network,
            format_args!("{error}; check the network, HTTPS_PROXY and SSL_CERT_FILE"),
        )
    }

    pub fn of_response<B>(response: &Response<B>) -> Self {
        let status = response.status();
        let (cause, advice) = match (status.as_u16(), header(response, "x-error-code")) {
            (_, Some("EntryNotFound")) => {
                let commit = header(response, "x-repo-commit").filter(|name| is_plain_name(name));
                (Cause::NoFile { commit: commit.map(str::to_owned) }, "check the path")
            }
            (_, Some("RevisionNotFound")) => (
                Cause::NoRevision,
                "check the revision, and if it came from the cache's refs folder, delete it there",
            ),
            (_, Some("GatedRepo")) => (
                Cause::Denied,
                "accept the model's terms on its page, and set HF_TOKEN to a token of that account",
            ),
            (401 | 403, _) | (_, Some("RepoNotFound")) => {
                (Cause::Denied, "check the name, and set HF_TOKEN if the model is private or gated")
            }
            (404, _) => {
                (Cause::NoFile { commit: None }, "check the name, the revision and the path")
            }
            (429, _) => (
                Cause::Busy(requested_delay(response)),
                "try again later, or set HF_TOKEN for a higher rate limit",
            ),
            (408 | 500 | 502..=504, _) => {
                (Cause::Busy(requested_delay(response)), "try again later")
            }
            _ => (Cause::Other, "check that HF_ENDPOINT is a hub"),
        };
        let explanation = response.headers().get("x-error-message").map(|message| {
            let text = String::from_utf8_lossy(message.as_bytes());
            format!(" ({})", String::from_iter(text.chars().take(500)))
        });
        Self::new(cause, format_args!("{status}{}; {advice}", explanation.unwrap_or_default()))
    }

    /// The error that leaves this crate. Its kind is `NotFound` only if a file is missing.
    pub fn into_error(self, context: impl fmt::Display) -> io::Error {
        let kind = match self.cause {
            Cause::NoFile { .. } => io::ErrorKind::NotFound,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, format!("{context}: {self}"))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

pub fn header<'a, B>(response: &'a Response<B>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The hub's rate limiter writes `RateLimit: "resolvers";r=0;t=55`, where `r` requests are left and
/// more are allowed in `t` seconds. Others write `Retry-After`.
fn requested_delay<B>(response: &Response<B>) -> Option<Duration> {
    let rate_limit = |key: &str| {
        let fields = header(response, "ratelimit")?.split([';', ',']);
        let mut pairs = fields.filter_map(|field| field.split_once('='));
        pairs.find(|(name, _)| name.trim() == key)?.1.trim().parse::<u32>().ok()
    };
    let is_used_up =
        response.status() == StatusCode::TOO_MANY_REQUESTS && rate_limit("r") == Some(0);
    let seconds = rate_limit("t")
        .filter(|_| is_used_up)
        .or_else(|| header(response, "retry-after")?.trim().parse().ok())?;
    Some(Duration::from_secs(seconds.into()))
}
