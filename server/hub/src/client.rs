//! One HTTP request to the hub, with its redirects and its further tries.

use std::{sync::Arc, time::Duration};

use ureq::{
    Agent, Body,
    http::{Method, Response},
    tls::{RootCerts, TlsConfig},
};
use url::Url;

use crate::{
    environment::Settings,
    failure::{Cause, Failure, Result, header},
    is_plain_name,
};

const MAX_REDIRECTS: usize = 20;
/// Further tries when the hub says that it is busy.
const MAX_BUSY_RETRIES: u32 = 5;
/// Further tries when the hub does not answer.
const MAX_NETWORK_RETRIES: u32 = 2;
/// The delay before the first further try. It doubles for each one after that.
const FIRST_DELAY: Duration = Duration::from_millis(500);
/// The hub counts requests over five minutes, so its rate limiter never asks for more.
const MAX_DELAY: Duration = Duration::from_secs(300);
/// A mirror may send its callers on to these, which then need the token.
const HUB_ORIGINS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];

pub struct Client<'a> {
    agent: Agent,
    settings: &'a Settings,
    network_retries: u32,
    busy_retries: u32,
}

pub struct Answer {
    pub response: Response<Body>,
    pub metadata: Metadata,
}

/// What the hub says of a file. It says so on the redirect, not on the storage that it leads to.
#[derive(Default)]
pub struct Metadata {
    pub commit: Option<String>,
    pub etag: Option<String>,
    pub byte_size: Option<u64>,
}

impl<'a> Client<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        let agent = agent(settings.download_timeout);
        Self {
            agent,
            settings,
            network_retries: MAX_NETWORK_RETRIES,
            busy_retries: MAX_BUSY_RETRIES,
        }
    }

    /// A client that soon gives up on a hub that does not answer, and at once on one that is busy.
    pub fn for_probe(settings: &'a Settings) -> Self {
        Self { agent: agent(settings.probe_timeout), settings, network_retries: 0, busy_retries: 0 }
    }

    /// Asks for `path` below the endpoint, from byte `offset` on.
    pub fn call(&self, method: &Method, path: &str, offset: u64) -> Result<Answer> {
        let mut retries = 0;
        loop {
            self.settings.interrupt.check()?;
            let failure = match self.call_once(method, path, offset) {
                Ok(answer) => return Ok(answer),
                Err(failure) => failure,
            };
            let backoff = FIRST_DELAY * 2u32.pow(retries);
            let delay = match failure.cause {
                Cause::Busy(Some(delay)) if delay > MAX_DELAY => {
                    let message = format!("the hub asks for a wait of {delay:?}: {failure}");
                    return Err(Failure::new(failure.cause, message));
                }
                Cause::Busy(delay) if retries < self.busy_retries => delay.unwrap_or(backoff),
                Cause::Network if retries < self.network_retries => backoff,
                _ => return Err(failure),
            };
            tracing::warn!("asking the hub for {path} again in {delay:?}, after {failure}");
            self.settings.interrupt.sleep(delay)?;
            retries += 1;
        }
    }

    fn call_once(&self, method: &Method, path: &str, offset: u64) -> Result<Answer> {
        let mut url = Url::parse(&format!("{}/{path}", self.settings.endpoint))
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .ok_or_else(|| {
                Failure::new(Cause::Other, "HF_ENDPOINT must be an HTTP or HTTPS URL")
            })?;
        let endpoint = url.origin();
        let is_hub = |url: &Url| {
            url.origin() == endpoint || HUB_ORIGINS.contains(&&*url.origin().ascii_serialization())
        };
        let mut metadata = Metadata::default();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = match *method {
                Method::HEAD => self.agent.head(url.as_str()),
                _ => self.agent.get(url.as_str()),
            };
            // The token is for the hub, not for the storage that it sends us to.
            if let Some(token) = self.settings.token.as_ref().filter(|_| is_hub(&url)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let response =
                request.header("accept-encoding", "identity").call().map_err(Failure::network)?;
            let location = header(&response, "location").and_then(|target| url.join(target).ok());
            match (response.status().as_u16(), location) {
                (200 | 206, _) => {
                    metadata.fill_from(&response, true);
                    return Ok(Answer { response, metadata });
                }
                (300..=399, Some(target)) => {
                    metadata.fill_from(&response, !is_hub(&target));
                    url = target;
                }
                _ => return Err(Failure::of_response(&response)),
            }
        }
        Err(Failure::new(Cause::Other, format_args!("more than {MAX_REDIRECTS} redirects")))
    }
}

impl Metadata {
    /// Takes what no earlier response has said. A plain `ETag` is the file's only in the hub's last
    /// response.
    fn fill_from(&mut self, response: &Response<Body>, is_last_of_hub: bool) {
        let name = |key: &str| {
            let value = header(response, key)?.trim_start_matches("W/").trim_matches('"');
            is_plain_name(value).then(|| value.to_owned())
        };
        let etag = name("x-linked-etag").or_else(|| name("etag").filter(|_| is_last_of_hub));
        self.etag = self.etag.take().or(etag);
        self.commit = self.commit.take().or_else(|| name("x-repo-commit"));
        self.byte_size = self.byte_size.or_else(|| header(response, "x-linked-size")?.parse().ok());
    }
}

/// An agent with the system's certificates and the environment's proxy.
fn agent(silence: Duration) -> Agent {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but aws-lc can need CMake"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider)
        .build();
    let connecting = Some(silence.min(Duration::from_secs(15)));
    Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("despina/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(connecting)
        .timeout_connect(connecting)
        .timeout_send_request(Some(silence))
        .timeout_recv_response(Some(silence))
        .timeout_per_read(Some(silence))
        .build()
        .into()
}
