use std::time::Duration;

use despina_plane::Connection;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::{Client, Error, ErrorKind, Result};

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
    ca_certificate: Option<Certificate>,
    identity: Option<Identity>,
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
        Self { ca_certificate: Some(Certificate::from_pem(pem)), ..self }
    }

    /// The certificate and key, in PEM, to show to a server that asks for one.
    pub fn identity(self, certificate: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some(Identity::from_pem(certificate, key)), ..self }
    }

    /// Fails if the server cannot be reached in 10 seconds. A connection that breaks later is made
    /// again by the next call.
    pub async fn connect(self) -> Result<Client> {
        let message = format!("cannot connect to {}", self.url);
        let endpoint = self.endpoint()?;
        let connected = tokio::time::timeout(Duration::from_secs(10), endpoint.connect()).await;
        let channel = connected.map_err(|_| {
            Error::new(ErrorKind::Unavailable, format!("{message}: it does not answer"))
        })?;
        let channel = channel
            .map_err(|error| Error::caused(ErrorKind::Unavailable, &message, Some(&error)))?;
        Client::over(channel, self.api_key, self.timeout)
    }

    /// Leaves connecting to the first call.
    pub fn connect_lazily(self) -> Result<Client> {
        Client::over(self.endpoint()?.connect_lazy(), self.api_key, self.timeout)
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
                    "{} must begin with http:// or https://",
                    self.url
                )));
            }
        }
        let mut tls = match self.ca_certificate.clone() {
            Some(certificate) => ClientTlsConfig::new().ca_certificate(certificate),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some(identity) = self.identity.clone() {
            tls = tls.identity(identity);
        }
        endpoint.tls_config(tls).map_err(|error| invalid("a certificate", &error))
    }
}
