use std::{net::SocketAddr, sync::Arc, time::Duration};

use despina_bus::{DEFAULT_NAMESPACE, Options};
use despina_plane::{Connection, Credentials, Dialer};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::{Client, Error, ErrorKind, Result, cluster::Cluster, transport::Transport};

/// A connection's settings.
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

    /// Sent with each call as `Authorization: Bearer KEY`.
    pub fn api_key(self, key: impl Into<String>) -> Self {
        Self { api_key: Some(key.into()), ..self }
    }

    /// The deadline of each call that has none of its own. By default there is none.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Trusts these certificates, in PEM, in place of the system's.
    pub fn ca_certificate(self, pem: impl AsRef<[u8]>) -> Self {
        Self { ca_certificate: Some(pem.as_ref().to_vec()), ..self }
    }

    /// The certificate and key, in PEM, to show to a server that asks for one.
    pub fn identity(self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some((certificate.as_ref().to_vec(), key.as_ref().to_vec())), ..self }
    }

    /// Over NATS, which of its clusters to call. By default it is the one named `default`.
    pub fn namespace(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// The content of a NATS `.creds` file, or an NKey's seed. A password or a token goes in the URL.
    pub fn nats_credentials(self, credentials: impl Into<String>) -> Self {
        Self { nats_credentials: Some(credentials.into()), ..self }
    }

    /// Over NATS, where this process offers its large inputs. By default that is its address on the
    /// way to NATS, with any free port.
    pub fn data_plane(self, address: SocketAddr) -> Self {
        Self { data_plane: Some(address), ..self }
    }

    /// Over NATS with TLS, lets large tensors go to and from members in the clear. By default they go
    /// only to members that have TLS, and offering them takes an [`identity`](Self::identity).
    pub fn allow_plain_peers(self) -> Self {
        Self { allows_plain_peers: true, ..self }
    }

    /// For a caller that leaves many streams unread for a long time. Each then holds less, and thousands
    /// of them still leave room on the connection for the other calls.
    #[doc(hidden)]
    pub fn slow_readers(self) -> Self {
        Self { has_slow_readers: true, ..self }
    }

    /// Fails if the server cannot be reached in 10 seconds. A connection that breaks later is made
    /// again by the next call.
    pub async fn connect(self) -> Result<Client> {
        if let Some(cluster) = self.cluster()? {
            cluster.directory.bus().await.map_err(Error::of)?;
            return self.over(Transport::Nats(cluster));
        }
        let message = format!("cannot connect to {}", self.url);
        let endpoint = self.endpoint()?;
        let connected = tokio::time::timeout(Duration::from_secs(10), endpoint.connect()).await;
        let channel = connected.map_err(|_| {
            Error::new(ErrorKind::Unavailable, format!("{message}: it does not answer"))
        })?;
        let channel = channel
            .map_err(|error| Error::caused(ErrorKind::Unavailable, &message, Some(&error)))?;
        self.over(Transport::Direct(channel))
    }

    /// Leaves connecting to the first call.
    pub fn connect_lazily(self) -> Result<Client> {
        let transport = match self.cluster()? {
            Some(cluster) => Transport::Nats(cluster),
            None => Transport::Direct(self.endpoint()?.connect_lazy()),
        };
        self.over(transport)
    }

    fn over(self, transport: Transport) -> Result<Client> {
        let credentials = Credentials { authorities: self.ca_certificate, identity: self.identity };
        let mut dialer = Dialer::new(move || Ok(credentials.clone()));
        if matches!(&transport, Transport::Nats(cluster) if cluster.requires_tls) {
            dialer = dialer.requiring_tls("give it --tls-cert, or call allow_plain_peers()");
        }
        Client::over(transport, self.api_key, self.timeout, dialer)
    }

    /// `None` if the URL is a server's.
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
        if !Options::is_nats(&url) {
            return match namespace.or(credentials).is_some() || data_plane.is_some() {
                true => Err(Error::invalid(format!(
                    "a namespace, NATS credentials and a data plane need nats://, not {url}"
                ))),
                false => Ok(None),
            };
        }
        let namespace = namespace.unwrap_or(DEFAULT_NAMESPACE.to_owned());
        let options = Options { url, namespace, credentials, ca_certificate, identity };
        Ok(Some(Arc::new(Cluster::new(options, data_plane, self.allows_plain_peers)?)))
    }

    fn endpoint(&self) -> Result<Endpoint> {
        let invalid = |what: &str, error: &tonic::transport::Error| {
            Error::caused(
                ErrorKind::Invalid,
                &format!("{what} of {} is not valid", self.url),
                Some(error),
            )
        };
        let endpoint = Connection::tune(
            Endpoint::from_shared(self.url.clone()).map_err(|error| invalid("the form", &error))?,
        );
        let endpoint = match self.has_slow_readers {
            true => Connection::tune_for_slow_readers(endpoint),
            false => endpoint,
        };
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
