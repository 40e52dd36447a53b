//! Makes one HTTP request to the hub, following its redirects and retrying where that may help.

use std::{ops::Range, sync::Arc, time::Duration};

use ureq::{
    Agent, Body,
    http::{Method, Response},
    tls::{RootCerts, TlsConfig},
};
use url::Url;

use crate::{
    address::is_safe_name,
    error::{HubError, HubErrorKind, Result, header},
    settings::HubSettings,
};

const MAX_REDIRECTS: usize = 20;
/// The number of retries when the hub says that it is busy.
const MAX_BUSY_RETRIES: u32 = 5;
/// The number of retries when the hub does not answer.
const MAX_NETWORK_RETRIES: u32 = 2;
/// The delay before the first retry. It doubles for each later one.
const FIRST_DELAY: Duration = Duration::from_millis(500);
/// The longest wait that the hub may ask for. Its rate limiter counts requests over five minutes,
/// so it never asks for more.
const MAX_DELAY: Duration = Duration::from_secs(300);
/// The hub's own origins. A mirror may redirect to them, and they then need the token.
const HUB_ORIGINS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];

/// A blocking HTTP client for the hub, or for the mirror that `HF_ENDPOINT` names.
pub struct HubClient<'a> {
    agent: Agent,
    settings: &'a HubSettings,
    network_retries: u32,
    busy_retries: u32,
}

/// The successful response at the end of a chain of redirects.
pub struct HubResponse {
    pub response: Response<Body>,
    pub metadata: FileMetadata,
}

/// What the hub's headers say about a file. They are on the hub's redirect, and not on the response
/// of the storage that it leads to.
#[derive(Default)]
pub struct FileMetadata {
    pub commit: Option<String>,
    pub etag: Option<String>,
    pub byte_size: Option<u64>,
}

impl<'a> HubClient<'a> {
    pub fn new(settings: &'a HubSettings) -> Self {
        let agent = agent(settings.download_timeout);
        Self {
            agent,
            settings,
            network_retries: MAX_NETWORK_RETRIES,
            busy_retries: MAX_BUSY_RETRIES,
        }
    }

    /// Returns a client that never retries and has the shorter timeout, for a request whose answer
    /// the cache could do without.
    pub fn for_probe(settings: &'a HubSettings) -> Self {
        Self { agent: agent(settings.probe_timeout), settings, network_retries: 0, busy_retries: 0 }
    }

    /// Requests `path`, which is relative to the endpoint, from the byte `offset` on.
    pub fn call(&self, method: &Method, path: &str, offset: u64) -> Result<HubResponse> {
        let range = (offset > 0).then(|| format!("bytes={offset}-"));
        self.call_with_retries(method, path, range.as_deref())
    }

    /// Requests some bytes of `path`. `range` must not be empty.
    pub fn get_range(&self, path: &str, range: &Range<u64>) -> Result<HubResponse> {
        let range = format!("bytes={}-{}", range.start, range.end - 1);
        self.call_with_retries(&Method::GET, path, Some(&range))
    }

    fn call_with_retries(
        &self,
        method: &Method,
        path: &str,
        range: Option<&str>,
    ) -> Result<HubResponse> {
        let mut retries = 0;
        loop {
            self.settings.cancellation.check()?;
            let error = match self.call_once(method, path, range) {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let backoff = FIRST_DELAY * 2u32.pow(retries);
            let delay = match error.kind {
                HubErrorKind::Busy(Some(delay)) if delay > MAX_DELAY => {
                    let message = format!("the hub asks for a wait of {delay:?}: {error}");
                    return Err(HubError::new(error.kind, message));
                }
                HubErrorKind::Busy(delay) if retries < self.busy_retries => {
                    delay.unwrap_or(backoff)
                }
                HubErrorKind::Network if retries < self.network_retries => backoff,
                _ => return Err(error),
            };
            tracing::warn!("asking the hub for {path} again in {delay:?}, after {error}");
            self.settings.cancellation.sleep(delay)?;
            retries += 1;
        }
    }

    /// Follows redirects itself, so that it can read their headers and choose who gets the token.
    fn call_once(&self, method: &Method, path: &str, range: Option<&str>) -> Result<HubResponse> {
        let mut url = Url::parse(&format!("{}/{path}", self.settings.endpoint))
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .ok_or_else(|| {
                HubError::new(HubErrorKind::Other, "HF_ENDPOINT must be an HTTP or HTTPS URL")
            })?;
        let endpoint = url.origin();
        let is_hub = |url: &Url| {
            url.origin() == endpoint || HUB_ORIGINS.contains(&&*url.origin().ascii_serialization())
        };
        let mut metadata = FileMetadata::default();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = match *method {
                Method::HEAD => self.agent.head(url.as_str()),
                _ => self.agent.get(url.as_str()),
            };
            // The token is for the hub, and must not reach the storage that the hub redirects to.
            if let Some(token) = self.settings.token.as_ref().filter(|_| is_hub(&url)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", range);
            }
            let response =
                request.header("accept-encoding", "identity").call().map_err(HubError::network)?;
            let location = header(&response, "location").and_then(|target| url.join(target).ok());
            match (response.status().as_u16(), location) {
                (200 | 206, _) => {
                    let is_last_of_hub = true;
                    metadata.merge_headers(&response, is_last_of_hub);
                    return Ok(HubResponse { response, metadata });
                }
                (300..=399, Some(target)) => {
                    let is_last_of_hub = !is_hub(&target);
                    metadata.merge_headers(&response, is_last_of_hub);
                    url = target;
                }
                _ => return Err(HubError::from_response(&response)),
            }
        }
        Err(HubError::new(HubErrorKind::Other, format_args!("more than {MAX_REDIRECTS} redirects")))
    }
}

impl FileMetadata {
    /// Fills in the fields that no earlier response has given. A plain `ETag` header describes the
    /// file only in the hub's last response; before that, it describes a redirect.
    fn merge_headers(&mut self, response: &Response<Body>, is_last_of_hub: bool) {
        let name = |key: &str| {
            let value = header(response, key)?.trim_start_matches("W/").trim_matches('"');
            is_safe_name(value).then(|| value.to_owned())
        };
        let etag = name("x-linked-etag").or_else(|| name("etag").filter(|_| is_last_of_hub));
        self.etag = self.etag.take().or(etag);
        self.commit = self.commit.take().or_else(|| name("x-repo-commit"));
        self.byte_size = self.byte_size.or_else(|| header(response, "x-linked-size")?.parse().ok());
    }
}

/// Returns an agent that uses the system's certificates and the environment's proxy.
fn agent(idle_timeout: Duration) -> Agent {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but aws-lc can need CMake"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(provider)
        .build();
    let connect_timeout = Some(idle_timeout.min(Duration::from_secs(15)));
    Agent::config_builder()
        .tls_config(tls)
        .user_agent(concat!("despina/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_resolve(connect_timeout)
        .timeout_connect(connect_timeout)
        .timeout_send_request(Some(idle_timeout))
        .timeout_recv_response(Some(idle_timeout))
        .timeout_per_read(Some(idle_timeout))
        .build()
        .into()
}
