//! Connects to the address that an owner or a worker gave for itself.
//!
//! That is `HOST:PORT`, or for a port that takes TLS, `NAME@HOST:PORT` with a name in its certificate.
//! So a certificate need not list addresses that are known only once a process runs.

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

/// In PEM.
#[derive(Clone, Default)]
pub struct Credentials {
    /// Without any, the system's are trusted.
    pub authorities: Option<Vec<u8>>,
    /// A certificate and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone)]
pub struct Dialer {
    credentials: Arc<dyn Fn() -> Result<Credentials> + Send + Sync>,
    /// If it calls nobody in the clear, what it advises for a peer that has no TLS.
    advice_for_plain: Option<&'static str>,
}

/// Makes one channel's connections.
#[derive(Clone)]
struct Connector {
    dialer: Dialer,
    /// Without one the peer has no TLS, and each connection is refused.
    name: Option<ServerName<'static>>,
    place: String,
}

impl Dialer {
    /// `credentials` is asked for each connection, so that they can be renewed.
    pub fn new(credentials: impl Fn() -> Result<Credentials> + Send + Sync + 'static) -> Self {
        Self { credentials: Arc::new(credentials), advice_for_plain: None }
    }

    /// Makes it refuse a peer that has no TLS, with this advice.
    pub fn requiring_tls(self, advice: &'static str) -> Self {
        Self { advice_for_plain: Some(advice), ..self }
    }

    /// The channel connects when it is used, and again after a failure.
    pub fn dial(&self, address: &str, tune: impl FnOnce(Endpoint) -> Endpoint) -> Result<Channel> {
        let (name, place) = split(address);
        let malformed = || Error::invalid(format!("the address {address} is not HOST:PORT"));
        let endpoint =
            tune(Endpoint::from_shared(format!("http://{place}")).map_err(|_| malformed())?);
        if name.is_none() && self.advice_for_plain.is_none() {
            return Ok(endpoint.connect_lazy());
        }
        // A refusal waits for the first use, since a peer on this host may never need a connection.
        let name = name.map(|name| ServerName::try_from(name.to_owned()).map_err(|_| malformed()));
        let name = name.transpose()?;
        let connector = Connector { dialer: self.clone(), name, place: place.to_owned() };
        Ok(endpoint.connect_with_connector_lazy(connector))
    }
}

impl Connector {
    async fn connect(self) -> Result<TokioIo<TlsStream<TcpStream>>, StdError> {
        let Some(name) = self.name else {
            let (place, advice) = (self.place, self.dialer.advice_for_plain.unwrap_or_default());
            return Err(format!("{place} has no TLS, so it is not called; {advice}").into());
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
        let stream = TcpStream::connect(&self.place).await?;
        stream.set_nodelay(true)?;
        Ok(TokioIo::new(TlsConnector::from(Arc::new(config)).connect(name, stream).await?))
    }
}

impl Service<Uri> for Connector {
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

/// The certificate's name, if there is one, and `HOST:PORT`.
pub fn split(address: &str) -> (Option<&str>, &str) {
    address.rsplit_once('@').map_or((None, address), |(name, place)| (Some(name), place))
}

pub fn join(name: Option<&str>, place: impl std::fmt::Display) -> String {
    name.map_or_else(|| place.to_string(), |name| format!("{name}@{place}"))
}
