//! Collects a client's settings, checks them, and opens the connection.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use despina_bus::{DEFAULT_NAMESPACE, NatsOptions};
use despina_plane::{Connection, Credentials, Dialer};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::{Client, Error, ErrorKind, Result, cluster::Cluster, transport::Transport};

/// The settings of a [`Client`] that is not connected yet. [`Client::builder`] makes one, and
/// [`connect`](Self::connect) finishes it.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let client = despina_client::Client::builder("https://models.example:8001")
///     .api_key(std::env::var("API_KEY")?)
///     .ca_certificate(std::fs::read("ca.pem")?)
///     .timeout(std::time::Duration::from_secs(30))
///     .connect()
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    url: String,
    api_key: Option<String>,
    timeout: Option<Duration>,
    ca_certificate: Option<Vec<u8>>,
    /// The client's certificate and its private key, in PEM.
    identity: Option<(Vec<u8>, Vec<u8>)>,
    namespace: Option<String>,
    nats_credentials: Option<String>,
    data_plane: Option<SocketAddr>,
    allows_plain_peers: bool,
    has_slow_readers: bool,
}

impl Builder {
    pub(crate) fn new(url: &str) -> Self {
        let scheme = if url.contains("://") { "" } else { "http://" };
        Self { url: format!("{scheme}{url}"), ..Self::default() }
    }

    /// Sets the API key, which is sent with each call as `Authorization: Bearer KEY`.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into()), ..self }
    }

    /// Sets how long a call may take before it fails with [`ErrorKind::TimedOut`]. By default there
    /// is no limit. [`Request::timeout`](crate::Request::timeout) overrides this for one request.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Trusts the certificate authorities in `pem` instead of the system's.
    pub fn ca_certificate(self, pem: impl AsRef<[u8]>) -> Self {
        Self { ca_certificate: Some(pem.as_ref().to_vec()), ..self }
    }

    /// Sets the certificate and private key, both in PEM, that the client presents for mutual TLS.
    pub fn identity(self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some((certificate.as_ref().to_vec(), key.as_ref().to_vec())), ..self }
    }

    /// Chooses which cluster to call, where several share one NATS. The default namespace is
    /// `default`. This needs a NATS URL.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// Sets the credentials for NATS: the content of a `.creds` file, or an NKey's seed. A password
    /// or a token goes in the URL instead. This needs a NATS URL.
    pub fn nats_credentials(self, credentials: impl Into<String>) -> Self {
        Self { nats_credentials: Some(credentials.into()), ..self }
    }

    /// Sets the address on which this process offers inputs that are too large for a NATS message.
    /// The cluster's members must be able to reach it. This needs a NATS URL.
    ///
    /// The default is the address through which this machine reaches NATS, with any free port.
    pub fn data_plane(self, address: SocketAddr) -> Self {
        Self { data_plane: Some(address), ..self }
    }

    /// Lets large tensors travel to and from a cluster's members unencrypted, even though NATS is
    /// reached with TLS.
    ///
    /// Without this, such a client exchanges large tensors only with members that have TLS, and
    /// needs an [`identity`](Self::identity) to offer its own.
    pub fn allow_plain_peers(self) -> Self {
        Self { allows_plain_peers: true, ..self }
    }

    /// Shrinks each stream's flow-control window, for a caller that leaves many streams unread for
    /// a long time. Thousands of such streams then still leave room on the connection for other
    /// calls.
    #[doc(hidden)]
    pub fn slow_readers(self) -> Self {
        Self { has_slow_readers: true, ..self }
    }

    /// Connects to the server, or to the cluster's NATS. If the connection breaks later, the next
    /// call opens it again.
    ///
    /// # Errors
    /// Fails with [`ErrorKind::Invalid`] if a setting is wrong, with [`ErrorKind::Unavailable`] if
    /// the server or NATS cannot be reached, and with [`ErrorKind::Unsupported`] if NATS has no
    /// JetStream. A server has 10 seconds to accept the connection.
    pub async fn connect(self) -> Result<Client> {
        if let Some(cluster) = self.cluster()? {
            cluster.directory.bus().await.map_err(Error::from_internal)?;
            return self.build(Transport::Nats(cluster));
        }
        let message = format!("cannot connect to {}", self.url);
        let endpoint = self.endpoint()?;
        let connected = tokio::time::timeout(Duration::from_secs(10), endpoint.connect()).await;
        let channel = connected.map_err(|_| {
            Error::new(ErrorKind::Unavailable, format!("{message}: it does not answer"))
        })?;
        let channel = channel.map_err(|error| {
            Error::with_root_cause(ErrorKind::Unavailable, &message, Some(&error))
        })?;
        self.build(Transport::Direct(channel))
    }

    /// Checks the settings and returns a client that connects on its first call.
    ///
    /// # Panics
    /// Panics if it is called outside a tokio runtime.
    pub fn connect_lazily(self) -> Result<Client> {
        let transport = match self.cluster()? {
            Some(cluster) => Transport::Nats(cluster),
            None => Transport::Direct(self.endpoint()?.connect_lazy()),
        };
        self.build(transport)
    }

    fn build(self, transport: Transport) -> Result<Client> {
        let credentials = Credentials { authorities: self.ca_certificate, identity: self.identity };
        let mut dialer = Dialer::new(move || Ok(credentials.clone()));
        if matches!(&transport, Transport::Nats(cluster) if cluster.requires_tls) {
            dialer = dialer.requiring_tls("give it --tls-cert, or call allow_plain_peers()");
        }
        Client::new(transport, self.api_key, self.timeout, dialer)
    }

    /// Returns the cluster that a NATS URL names, or `None` if the URL names a single server.
    fn cluster(&self) -> Result<Option<Arc<Cluster>>> {
        let Self {
            url,
            ca_certificate,
            identity,
            namespace,
            nats_credentials: credentials,
            data_plane,
            ..
        } = self.clone();
        if !NatsOptions::is_nats(&url) {
            if namespace.is_some() || credentials.is_some() || data_plane.is_some() {
                return Err(Error::invalid(format!(
                    "a namespace, NATS credentials and a data plane need nats://, not {url}"
                )));
            }
            return Ok(None);
        }
        let namespace = namespace.unwrap_or(DEFAULT_NAMESPACE.to_owned());
        let options = NatsOptions { url, namespace, credentials, ca_certificate, identity };
        Ok(Some(Arc::new(Cluster::new(options, data_plane, self.allows_plain_peers)?)))
    }

    /// Returns the gRPC endpoint of a single server, with TLS if the URL is `https://`.
    fn endpoint(&self) -> Result<Endpoint> {
        let invalid = |what: &str, error: &tonic::transport::Error| {
            Error::with_root_cause(
                ErrorKind::Invalid,
                &format!("{what} of {} is not valid", self.url),
                Some(error),
            )
        };
        let endpoint =
            Endpoint::from_shared(self.url.clone()).map_err(|error| invalid("the form", &error))?;
        let mut endpoint = Connection::tune(endpoint);
        if self.has_slow_readers {
            endpoint = Connection::tune_for_slow_readers(endpoint);
        }
        let has_tls = self.ca_certificate.is_some() || self.identity.is_some();
        match endpoint.uri().scheme_str() {
            Some("http") if !has_tls => return Ok(endpoint),
            Some("https") => {}
            Some("http") => {
                return Err(Error::invalid(format!(
                    "certificates need https://, not {}",
                    self.url
                )));
            }
            _ => {
                return Err(Error::invalid(format!(
                    "{} must begin with http://, https://, nats:// or tls://",
                    self.url
                )));
            }
        }
        let mut tls = match self.ca_certificate.clone() {
            Some(certificate) => {
                ClientTlsConfig::new().ca_certificate(Certificate::from_pem(certificate))
            }
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = self.identity.clone() {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        endpoint.tls_config(tls).map_err(|error| invalid("a certificate", &error))
    }
}
