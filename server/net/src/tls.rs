//! A port's TLS configuration, which is read again when its files change.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use despina_base::text_file;
use despina_plane::pem;
use despina_tensor::{Error, Result};
use parking_lot::Mutex;
use rustls::{
    ServerConfig,
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

/// The files are read again when a connection arrives, but at most this often.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

/// The PEM files that a port's TLS is made from.
#[derive(Clone)]
pub struct TlsFiles {
    /// The server's certificate, followed by its chain.
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// If this is given, each client needs a certificate from one of these authorities.
    pub client_authorities: Option<PathBuf>,
}

/// The content of [`TlsFiles`] at one moment.
#[derive(PartialEq)]
pub struct TlsPem {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
    client_authorities: Option<Vec<u8>>,
}

/// The protocol that a port offers in the TLS handshake.
#[derive(Clone, Copy)]
pub enum Alpn {
    Http1,
    Http2,
}

/// The TLS of one port.
pub struct ServerTls {
    files: TlsFiles,
    alpn: Alpn,
    state: Mutex<ReloadState>,
}

struct ReloadState {
    last_read: Instant,
    /// What the last reading found, whether or not that was valid.
    pem: Result<TlsPem>,
    /// The identity that was made from the last valid reading.
    identity: TlsIdentity,
}

/// The certificate and the configuration with which a connection is accepted.
#[derive(Clone)]
pub struct TlsIdentity {
    pub(crate) config: Arc<ServerConfig>,
    dns_name: Option<Arc<str>>,
}

impl ServerTls {
    pub fn new(files: TlsFiles, alpn: Alpn) -> Result<Self> {
        let pem = files.read()?;
        let identity = files.parse(&pem, alpn)?;
        let state = ReloadState { last_read: Instant::now(), pem: Ok(pem), identity };
        Ok(Self { files, alpn, state: Mutex::new(state) })
    }

    /// Returns the identity for a new connection. While the files are broken or half replaced, the
    /// last valid identity stays in use.
    pub fn identity(&self) -> TlsIdentity {
        let mut state = self.state.lock();
        if state.last_read.elapsed() >= RELOAD_INTERVAL {
            let pem = self.files.read();
            if pem != state.pem {
                let readable = pem.as_ref().map_err(Error::clone);
                match readable.and_then(|pem| self.files.parse(pem, self.alpn)) {
                    Ok(identity) => {
                        tracing::info!("reloaded {}", self.files.certificate.display());
                        state.identity = identity;
                    }
                    Err(error) => {
                        tracing::warn!("keeping the certificates that are in use: {error}")
                    }
                }
            }
            state.pem = pem;
            state.last_read = Instant::now();
        }
        state.identity.clone()
    }
}

impl TlsIdentity {
    /// Returns the name that a peer should verify when it reaches this server at `address`. That is
    /// a DNS name in the certificate, or else the address itself.
    pub fn name(&self, address: IpAddr) -> Arc<str> {
        self.dns_name.clone().unwrap_or_else(|| address.to_canonical().to_string().into())
    }
}

impl TlsFiles {
    pub fn read(&self) -> Result<TlsPem> {
        Ok(TlsPem {
            client_authorities: self
                .client_authorities
                .as_deref()
                .map(text_file::read)
                .transpose()?,
            certificate: text_file::read(&self.certificate)?,
            key: text_file::read(&self.key)?,
        })
    }

    fn parse(&self, content: &TlsPem, alpn: Alpn) -> Result<TlsIdentity> {
        let chain = pem::certificates(&content.certificate).map_err(in_file(&self.certificate))?;
        let key = pem::private_key(&content.key).map_err(in_file(&self.key))?;
        let dns_name = pem::dns_name(&chain[0]).map(Arc::from);
        let verifier = match (&self.client_authorities, &content.client_authorities) {
            (Some(file), Some(authorities)) => {
                client_verifier(authorities).map_err(in_file(file))?
            }
            _ => WebPkiClientVerifier::no_client_auth(),
        };
        let config = ServerConfig::builder_with_provider(pem::provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| {
                builder.with_client_cert_verifier(verifier).with_single_cert(chain, key)
            });
        let mut config = config.map_err(|error| {
            Error::invalid(format!(
                "{} and {} are not an X.509 v3 certificate and its key: {error}",
                self.certificate.display(),
                self.key.display()
            ))
        })?;
        let protocol = match alpn {
            Alpn::Http1 => "http/1.1",
            Alpn::Http2 => "h2",
        };
        config.alpn_protocols = vec![protocol.into()];
        Ok(TlsIdentity { config: Arc::new(config), dns_name })
    }
}

/// Makes a verifier that admits only clients with a certificate from these authorities.
fn client_verifier(authorities: &[u8]) -> Result<Arc<dyn ClientCertVerifier>> {
    let roots = pem::roots(Some(authorities))?;
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), pem::provider());
    builder.build().map_err(|error| Error::invalid(error.to_string()))
}

/// Returns a function that puts a file's name in front of an error.
fn in_file(file: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(file.display())
}
