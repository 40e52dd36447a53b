//! One file's download: resumed when it breaks, checked, and only then given its name.

use std::{
    fs::{self, File},
    io::{self, Error, IsTerminal, Result},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressStyle};
use sha2::{Digest, Sha256};
use ureq::{
    Agent, Body,
    http::{Method, Response, StatusCode},
    tls::{RootCerts, TlsConfig},
};

use crate::{Hub, HubFile, cache::RepoCache, is_plain_name};

const PATIENCE: Duration = Duration::from_secs(60);
const MAX_REDIRECTS: usize = 8;
/// Attempts in a row that get no further than an earlier one.
const MAX_FRUITLESS_ATTEMPTS: u32 = 3;

/// What the hub says of a file. It says so on the redirect, not on the storage that it leads to.
#[derive(Default)]
struct Identity {
    commit: Option<String>,
    etag: Option<String>,
}

pub fn fetch(hub: &Hub, file: &HubFile) -> Result<PathBuf> {
    let url = format!("{}/{}/resolve/{}/{}", hub.endpoint, file.repo, file.revision, file.path);
    let mut client = Client { agent: agent(), hub, url, identity: Identity::default() };
    let response = client.get(0, PATIENCE)?;
    if client.identity.commit.is_none() || client.identity.etag.is_none() {
        // A mirror may describe a file only to HEAD, which is how huggingface_hub asks.
        client.call(Method::HEAD, 0, PATIENCE)?;
    }
    let (Some(commit), Some(etag)) = (client.identity.commit.clone(), client.identity.etag.clone())
    else {
        return Err(Error::other(
            "the answer lacks X-Repo-Commit or ETag; check that HF_ENDPOINT is a hub",
        ));
    };
    let cache = RepoCache::new(&hub.cache, file);
    let in_cache = |error: Error| {
        Error::other(format!("cannot write to {}: {error}; set HF_HOME", hub.cache.display()))
    };
    let _lock = cache.lock(&etag).map_err(in_cache)?;
    let blob = cache.blob(&etag);
    if !blob.exists() {
        let byte_size = response.body().content_length();
        tracing::info!(
            "downloading {file} ({:.1} MB) into {}",
            byte_size.unwrap_or(0) as f64 / 1e6,
            hub.cache.display()
        );
        let partial = blob.with_added_extension("incomplete");
        let bar = progress_bar(file, byte_size);
        let outcome = client.save(response, &partial, &bar);
        bar.finish_and_clear();
        outcome?;
        verify(&partial, &etag)?;
        fs::rename(&partial, &blob).map_err(in_cache)?;
    }
    cache.publish(&etag, &commit).map_err(in_cache)
}

/// A small answer of the hub's API.
pub fn read(hub: &Hub, path: &str) -> Result<Vec<u8>> {
    let url = format!("{}/{path}", hub.endpoint);
    let mut client = Client { agent: agent(), hub, url, identity: Identity::default() };
    client.get(0, PATIENCE)?.body_mut().read_to_vec().map_err(Error::other)
}

/// With the system's certificates.
#[allow(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc can need CMake")]
fn tls() -> TlsConfig {
    TlsConfig::builder()
        .root_certs(RootCerts::PlatformVerifier)
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()))
        .build()
}

/// Takes its proxy from the environment.
fn agent() -> Agent {
    Agent::config_builder()
        .tls_config(tls())
        .user_agent(concat!("despina/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        .timeout_connect(Some(PATIENCE / 4))
        .timeout_recv_response(Some(PATIENCE))
        .build()
        .into()
}

struct Client<'a> {
    agent: Agent,
    hub: &'a Hub,
    url: String,
    identity: Identity,
}

impl Client<'_> {
    fn get(&mut self, offset: u64, time_limit: Duration) -> Result<Response<Body>> {
        self.call(Method::GET, offset, time_limit)
    }

    fn call(
        &mut self,
        method: Method,
        offset: u64,
        time_limit: Duration,
    ) -> Result<Response<Body>> {
        let mut url = self.url.clone();
        for _ in 0..MAX_REDIRECTS {
            let request =
                if method == Method::HEAD { self.agent.head(&url) } else { self.agent.get(&url) };
            let mut request = request.config().timeout_recv_body(Some(time_limit)).build();
            // The token is for the hub, not for wherever it sends us.
            if let Some(token) =
                self.hub.token.as_ref().filter(|_| origin(&url) == origin(&self.url))
            {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            let response = request.call().map_err(|error| {
                Error::other(format!("{error}; check the network, HTTPS_PROXY and SSL_CERT_FILE"))
            })?;
            let header =
                |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            let name = |header: &str| {
                Some(header.trim_start_matches("W/").trim_matches('"').to_owned())
                    .filter(|name| is_plain_name(name))
            };
            let Identity { commit, etag } = &mut self.identity;
            *commit = commit.take().or_else(|| header("x-repo-commit").and_then(name));
            *etag = etag.take().or_else(|| header("x-linked-etag").and_then(name));
            let advice = match (response.status().as_u16(), header("location")) {
                (200 | 206, _) => {
                    *etag = etag.take().or_else(|| header("etag").and_then(name));
                    return Ok(response);
                }
                (300..=399, Some(target)) => {
                    url = if target.starts_with('/') {
                        format!("{}{target}", origin(&url))
                    } else {
                        target.to_owned()
                    };
                    continue;
                }
                (401 | 403, _) => {
                    "check the name, and set HF_TOKEN if the model is private or gated"
                }
                (404, _) => "check the name, the revision and the path",
                _ => "try again later",
            };
            let is_absent = response.status() == StatusCode::NOT_FOUND;
            let kind = if is_absent { io::ErrorKind::NotFound } else { io::ErrorKind::Other };
            return Err(Error::new(kind, format!("{}; {advice}", response.status())));
        }
        Err(Error::other(format!("more than {MAX_REDIRECTS} redirects")))
    }

    /// The client can limit only a whole body's time, not a silence. So each attempt has a time
    /// limit, and the next carries on from where it stopped.
    fn save(&mut self, first: Response<Body>, partial: &Path, bar: &ProgressBar) -> Result<()> {
        let mut file = File::options().create(true).append(true).open(partial)?;
        let mut saved = file.metadata()?.len();
        let resumable = saved > 0 && bar.length().is_some_and(|byte_size| saved < byte_size);
        let mut response = if resumable { self.get(saved, PATIENCE) } else { Ok(first) };
        let (mut fruitless, mut furthest) = (0, saved);
        loop {
            let outcome = response.and_then(|response| {
                if response.status() != StatusCode::PARTIAL_CONTENT {
                    file.set_len(0)?;
                }
                bar.set_position(file.metadata()?.len());
                io::copy(&mut bar.wrap_read(response.into_body().into_reader()), &mut file)
            });
            saved = file.metadata()?.len();
            fruitless = if saved > furthest { 0 } else { fruitless + 1 };
            furthest = furthest.max(saved);
            match outcome {
                Ok(_) => return file.sync_all(),
                Err(error) if fruitless == MAX_FRUITLESS_ATTEMPTS => return Err(error),
                // A server that cannot resume needs longer to get further.
                Err(_) => response = self.get(saved, PATIENCE * 4u32.pow(fruitless)),
            }
        }
    }
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(path, _)| &url[..path])
}

/// A large file's ETag is its SHA-256.
fn verify(partial: &Path, etag: &str) -> Result<()> {
    if etag.len() != 64 {
        return Ok(());
    }
    let mut hasher = Sha256::new();
    io::copy(&mut File::open(partial)?, &mut hasher)?;
    let digest = format!("{:x}", hasher.finalize());
    if digest == etag {
        return Ok(());
    }
    fs::remove_file(partial)?;
    Err(Error::other(format!(
        "the content has SHA-256 {digest}, but the hub says {etag}; try again"
    )))
}

fn progress_bar(file: &HubFile, byte_size: Option<u64>) -> ProgressBar {
    let bar =
        if io::stderr().is_terminal() { ProgressBar::no_length() } else { ProgressBar::hidden() };
    byte_size.inspect(|&byte_size| bar.set_length(byte_size));
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
    bar.with_style(style.expect("the template is valid")).with_message(file.repo.clone())
}
