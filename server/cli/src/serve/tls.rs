//! The flags for TLS, and certificates that follow their files.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use clap::{ArgAction::Set, Args, builder::BoolishValueParser as Boolish};
use despina_core::config::read_text;
use despina_plane::{Credentials, Dialer, pem};
use despina_tensor::{Error, Result};
use parking_lot::Mutex;
use rustls::{ServerConfig, server::WebPkiClientVerifier};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(next_help_heading = "TLS")]
pub struct TlsFlags {
    /// The certificate and its chain, in PEM, for every port; it is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Admit only clients with a certificate from these authorities
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,

    /// The authorities of cluster members and of references' owners [default: --tls-client-ca, or the system's]
    #[arg(long, value_name = "FILE")]
    tls_peer_ca: Option<PathBuf>,

    /// With --tls-cert, still call members and references' owners that have no TLS, in the clear
    #[arg(long, value_name = "BOOL", action = Set, value_parser = Boolish::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    tls_allow_plain_peers: bool,

    /// Triton's TLS, for the gRPC port alone
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = Boolish::new())]
    grpc_use_ssl: bool,
    /// The same, and clients need a certificate from --grpc-root-cert
    #[arg(long, value_name = "BOOL", default_value = "false", action = Set, value_parser = Boolish::new())]
    grpc_use_ssl_mutual: bool,
    #[arg(long, value_name = "FILE")]
    grpc_server_cert: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    grpc_server_key: Option<PathBuf>,
    #[arg(long, value_name = "FILE")]
    grpc_root_cert: Option<PathBuf>,
}

/// One port's.
pub struct Tls {
    files: Files,
    /// For ALPN.
    protocol: &'static str,
    state: Mutex<State>,
}

#[derive(Clone)]
struct Files {
    certificate: PathBuf,
    key: PathBuf,
    client_authorities: Option<PathBuf>,
}

/// The files' content, in their order.
type Content = (Vec<u8>, Vec<u8>, Option<Vec<u8>>);

struct State {
    checked: Instant,
    /// As it was last read, whether or not it was valid.
    content: Result<Content>,
    identity: Identity,
}

#[derive(Clone)]
pub struct Identity {
    pub config: Arc<ServerConfig>,
    dns_name: Option<Arc<str>>,
}

impl TlsFlags {
    pub fn for_http(&self) -> Result<Option<Tls>> {
        self.files().map(|files| Tls::new(files, "http/1.1")).transpose()
    }

    pub fn for_data_plane(&self) -> Result<Option<Tls>> {
        self.files().map(|files| Tls::new(files, "h2")).transpose()
    }

    pub fn for_grpc(&self) -> Result<Option<Tls>> {
        let own = [&self.grpc_server_cert, &self.grpc_server_key, &self.grpc_root_cert];
        if !self.grpc_use_ssl && !self.grpc_use_ssl_mutual {
            if own.iter().any(|file| file.is_some()) {
                tracing::warn!(
                    "--grpc-server-cert, --grpc-server-key and --grpc-root-cert have no effect without --grpc-use-ssl=true"
                );
            }
            return self.for_data_plane();
        }
        let (Some(certificate), Some(key)) = (own[0].clone(), own[1].clone()) else {
            return Err(Error::invalid(
                "--grpc-use-ssl needs --grpc-server-cert and --grpc-server-key",
            ));
        };
        let client_authorities =
            match self.grpc_use_ssl_mutual {
                true => Some(own[2].clone().ok_or_else(|| {
                    Error::invalid("--grpc-use-ssl-mutual needs --grpc-root-cert")
                })?),
                false => self.tls_client_ca.clone(),
            };
        Tls::new(Files { certificate, key, client_authorities }, "h2").map(Some)
    }

    pub fn dialer(&self) -> Result<Dialer> {
        let (files, trusted) =
            (self.files(), self.tls_peer_ca.clone().or(self.tls_client_ca.clone()));
        trusted.iter().try_for_each(|file| {
            pem::roots(Some(&read_text(file)?)).map(drop).map_err(about(file))
        })?;
        let dialer = Dialer::new(move || {
            let identity = files.as_ref().map(Files::read).transpose()?.map(|it| (it.0, it.1));
            Ok(Credentials {
                authorities: trusted.as_deref().map(read_text).transpose()?,
                identity,
            })
        });
        Ok(match self.tls_cert.is_some() && !self.tls_allow_plain_peers {
            true => dialer.requiring_tls("give it --tls-cert, or pass --tls-allow-plain-peers"),
            false => dialer,
        })
    }

    fn files(&self) -> Option<Files> {
        let (certificate, key) = self.tls_cert.clone().zip(self.tls_key.clone())?;
        Some(Files { certificate, key, client_authorities: self.tls_client_ca.clone() })
    }
}

impl Tls {
    fn new(files: Files, protocol: &'static str) -> Result<Self> {
        let content = files.read()?;
        let (identity, checked) = (files.parse(&content, protocol)?, Instant::now());
        Ok(Self {
            files,
            protocol,
            state: Mutex::new(State { checked, content: Ok(content), identity }),
        })
    }

    /// For a new connection. While the files are broken or half replaced, the last good ones serve.
    pub fn identity(&self) -> Identity {
        let mut state = self.state.lock();
        if state.checked.elapsed() >= CHECK_INTERVAL {
            let content = self.files.read();
            if content != state.content {
                match content.clone().and_then(|it| self.files.parse(&it, self.protocol)) {
                    Ok(identity) => {
                        tracing::info!("reloaded {}", self.files.certificate.display());
                        state.identity = identity;
                    }
                    Err(error) => {
                        tracing::warn!("keeping the certificates that are in use: {error}")
                    }
                }
            }
            (state.content, state.checked) = (content, Instant::now());
        }
        state.identity.clone()
    }
}

impl Identity {
    /// What a peer that reaches us at `address` is to verify.
    pub fn name(&self, address: IpAddr) -> Arc<str> {
        self.dns_name.clone().unwrap_or_else(|| address.to_canonical().to_string().into())
    }
}

impl Files {
    fn read(&self) -> Result<Content> {
        let authorities = self.client_authorities.as_deref().map(read_text).transpose()?;
        Ok((read_text(&self.certificate)?, read_text(&self.key)?, authorities))
    }

    fn parse(&self, (chain, key, authorities): &Content, protocol: &str) -> Result<Identity> {
        let chain = pem::certificates(chain).map_err(about(&self.certificate))?;
        let key = pem::private_key(key).map_err(about(&self.key))?;
        let dns_name = pem::dns_name(&chain[0]).map(Arc::from);
        let verifier = match self.client_authorities.as_ref().zip(authorities.as_ref()) {
            None => WebPkiClientVerifier::no_client_auth(),
            Some((file, authorities)) => {
                let roots = pem::roots(Some(authorities)).map_err(about(file))?;
                let builder =
                    WebPkiClientVerifier::builder_with_provider(roots.into(), pem::provider());
                builder.build().map_err(|error| about(file)(Error::invalid(error.to_string())))?
            }
        };
        let config = ServerConfig::builder_with_provider(pem::provider())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        let mut config = config.map_err(|error| {
            let (certificate, key) = (self.certificate.display(), self.key.display());
            Error::invalid(format!(
                "{certificate} and {key} are not an X.509 v3 certificate and its key: {error}"
            ))
        })?;
        config.alpn_protocols = vec![protocol.into()];
        Ok(Identity { config: Arc::new(config), dns_name })
    }
}

fn about(file: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(file.display())
}
