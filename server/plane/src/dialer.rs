//! Opens gRPC channels to the addresses that tensors' owners and workers advertise.
//!
//! Such an address is `HOST:PORT`, or `NAME@HOST:PORT` for a port that uses TLS, where `NAME` is a
//! name in the peer's certificate. A certificate therefore need not list IP addresses that are
//! known only once a process runs.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use despina_tensor::{Error, Result};
use hyper_util::rt::TokioIo;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::net::TcpStream;
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{
    codegen::{BoxFuture, Service, StdError},
    transport::{Channel, Endpoint, Uri},
};

use crate::pem;

/// The certificates with which this process verifies its peers and proves itself to them, in PEM.
#[derive(Clone, Default)]
pub struct Credentials {
    /// The certificate authorities to trust, or `None` to trust the system's.
    pub authorities: Option<Vec<u8>>,
    /// This process's certificate and its private key, for mutual TLS.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

/// Opens channels to peers, with TLS for those whose address has a name.
#[derive(Clone)]
pub struct Dialer {
    credentials: Arc<dyn Fn() -> Result<Credentials> + Send + Sync>,
    /// If this is set, peers without TLS are refused, and the error ends with this advice.
    advice_for_plain: Option<&'static str>,
}

/// Makes the connections of one channel that must use TLS.
#[derive(Clone)]
struct TlsOnlyConnector {
    dialer: Dialer,
    /// The name to verify. `None` means that the peer has no TLS, so every connection is refused.
    name: Option<ServerName<'static>>,
    host_port: String,
}

impl Dialer {
    /// Makes a dialer that calls `credentials` for each connection, so that they can be renewed.
    pub fn new(credentials: impl Fn() -> Result<Credentials> + Send + Sync + 'static) -> Self {
        Self { credentials: Arc::new(credentials), advice_for_plain: None }
    }

    /// Makes the dialer refuse peers that have no TLS, with an error that ends in `advice`.
    pub fn requiring_tls(self, advice: &'static str) -> Self {
        Self { advice_for_plain: Some(advice), ..self }
    }

    /// Returns a channel that connects on first use, and again after a failure. `tune` sets the
    /// endpoint's timeouts and windows.
    pub fn dial(&self, address: &str, tune: impl FnOnce(Endpoint) -> Endpoint) -> Result<Channel> {
        let (name, host_port) = split(address);
        let malformed = || Error::invalid(format!("the address {address} is not HOST:PORT"));
        let endpoint =
            tune(Endpoint::from_shared(format!("http://{host_port}")).map_err(|_| malformed())?);
        if name.is_none() && self.advice_for_plain.is_none() {
            return Ok(endpoint.connect_lazy());
        }
        // A peer without TLS is refused on first use and not here, since a peer on this host may
        // hand its tensors over without any connection.
        let name = name.map(|name| ServerName::try_from(name.to_owned()).map_err(|_| malformed()));
        let name = name.transpose()?;
        let connector =
            TlsOnlyConnector { dialer: self.clone(), name, host_port: host_port.to_owned() };
        Ok(endpoint.connect_with_connector_lazy(connector))
    }
}

impl TlsOnlyConnector {
    async fn connect(self) -> Result<TokioIo<TlsStream<TcpStream>>, StdError> {
        let Some(name) = self.name else {
            let advice = self.dialer.advice_for_plain.unwrap_or_default();
            let message = format!("{} has no TLS, so it is not called; {advice}", self.host_port);
            return Err(message.into());
        };
        let Credentials { authorities, identity } = (self.dialer.credentials)()?;
        let builder = ClientConfig::builder_with_provider(pem::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(pem::roots(authorities.as_deref())?);
        let mut config = match identity {
            Some((chain, key)) => builder
                .with_client_auth_cert(pem::certificates(&chain)?, pem::private_key(&key)?)?,
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        let stream = TcpStream::connect(&self.host_port).await?;
        stream.set_nodelay(true)?;
        Ok(TokioIo::new(TlsConnector::from(Arc::new(config)).connect(name, stream).await?))
    }
}

impl Service<Uri> for TlsOnlyConnector {
    type Response = TokioIo<TlsStream<TcpStream>>;
    type Error = StdError;
    type Future = BoxFuture<Self::Response, StdError>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), StdError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().connect())
    }
}

/// Splits an advertised address into the certificate's name, if it has one, and `HOST:PORT`.
pub fn split(address: &str) -> (Option<&str>, &str) {
    match address.rsplit_once('@') {
        Some((name, host_port)) => (Some(name), host_port),
        None => (None, address),
    }
}

/// Writes the address that [`split`] takes apart.
pub fn join(name: Option<&str>, host_port: impl std::fmt::Display) -> String {
    match name {
        Some(name) => format!("{name}@{host_port}"),
        None => host_port.to_string(),
    }
}
