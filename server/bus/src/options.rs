//! The settings of a connection to NATS, and their translation for the `async_nats` client.

use std::{
    fmt::{self, Display},
    time::Duration,
};

use async_nats::{ConnectOptions, ServerAddr};
use despina_tensor::{Error, Quoted, Result};
use percent_encoding::percent_decode_str;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

/// The namespace of a cluster whose operator has not chosen one.
pub const DEFAULT_NAMESPACE: &str = "default";
/// How long NATS itself may take to answer.
pub(crate) const NATS_TIMEOUT: Duration = Duration::from_secs(3);

/// Where a cluster's NATS is, and how to authenticate to it.
#[derive(Clone)]
pub struct NatsOptions {
    /// The URL of a NATS server, or several with commas between them. The first may hold
    /// `USER:PASSWORD@` or `TOKEN@`.
    pub url: String,
    /// The cluster's name, which keeps apart clusters that share one NATS.
    pub namespace: String,
    /// The content of a `.creds` file, or an NKey's seed.
    pub credentials: Option<String>,
    /// The certificate authorities to trust instead of the system's, in PEM.
    pub ca_certificate: Option<Vec<u8>>,
    /// The certificate and private key for mutual TLS, in PEM.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl NatsOptions {
    /// Returns whether a URL names a NATS server rather than a gRPC port.
    pub fn is_nats(url: &str) -> bool {
        url.starts_with("nats://") || url.starts_with("tls://")
    }

    /// Returns whether a URL or a certificate calls for TLS.
    pub fn has_tls(&self) -> bool {
        self.ca_certificate.is_some()
            || self.identity.is_some()
            || self.url.split(',').any(|url| url.trim().starts_with("tls://"))
    }

    /// Checks the settings without connecting. No retry can mend an error that this returns.
    pub fn check(&self) -> Result<()> {
        self.parse().map(drop)
    }

    /// Returns the servers' addresses without their credentials, and the client's settings.
    pub(crate) fn parse(&self) -> Result<(Vec<ServerAddr>, ConnectOptions)> {
        self.check_namespace()?;
        let servers: Option<Vec<_>> = self.url.split(',').map(parse_server).collect();
        let servers = servers.ok_or_else(|| {
            Error::invalid(format!("{self} is not nats://HOST:PORT or tls://HOST:PORT"))
        })?;
        let options = ConnectOptions::new()
            .name("despina")
            .ping_interval(Duration::from_secs(5))
            .request_timeout(Some(NATS_TIMEOUT))
            .reconnect_delay_callback(|attempts| {
                Duration::from_millis(100) * (attempts.clamp(1, 6) as u32 - 1)
            });
        let mut options = self.add_credentials(options, &servers[0])?;
        // TLS is required, since the servers that NATS announces later must have it too.
        if self.has_tls() {
            options = options.require_tls(true).tls_client_config(self.tls_config()?);
        }
        Ok((servers.into_iter().map(without_credentials).collect(), options))
    }

    /// The namespace becomes a part of subjects and of bucket names, which limits its characters.
    fn check_namespace(&self) -> Result<()> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=64).contains(&self.namespace.len()) || !self.namespace.bytes().all(is_allowed) {
            return Err(Error::invalid(format!(
                "a namespace has 1 to 64 letters, digits, - and _, unlike {}",
                Quoted(&self.namespace)
            )));
        }
        Ok(())
    }

    /// Adds the password or token in the server's URL, and then [`Self::credentials`].
    fn add_credentials(
        &self,
        options: ConnectOptions,
        server: &ServerAddr,
    ) -> Result<ConnectOptions> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let options = match (server.username().map(decode), server.password().map(decode)) {
            (Some(user), Some(password)) => options.user_and_password(user, password),
            (Some(token), None) => options.token(token),
            _ => options,
        };
        match self.credentials.as_deref().map(str::trim) {
            // The seed of a user's NKey begins with these two letters.
            Some(seed) if seed.starts_with("SU") => Ok(options.nkey(seed.to_owned())),
            Some(file) => options.credentials(file).map_err(|_| {
                Error::invalid("the NATS credentials are neither a .creds file nor an NKey's seed")
            }),
            None => Ok(options),
        }
    }

    fn tls_config(&self) -> Result<ClientConfig> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca_certificate {
            Some(pem) => parse_certificates(pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[allow(deprecated, reason = "the other provider takes CMake to build")]
        let provider = rustls::crypto::ring::default_provider();
        let builder = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .expect("ring has them all")
            .with_root_certificates(roots);
        let Some((chain, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let key = PrivateKeyDer::from_pem_slice(key).map_err(invalid_pem)?;
        builder.with_client_auth_cert(parse_certificates(chain)?, key).map_err(invalid_pem)
    }
}

/// Writes the URL without anything that comes before an `@`, so that no message holds a password.
impl Display for NatsOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url.rsplit('@').next().unwrap_or_default())
    }
}

/// Parses one server's URL, whose scheme may be left out.
fn parse_server(url: &str) -> Option<ServerAddr> {
    let url = url.trim();
    if url.contains("://") && !NatsOptions::is_nats(url) {
        return None;
    }
    let server: ServerAddr = url.parse().ok()?;
    (!server.host().is_empty()).then_some(server)
}

/// Removes the user and password from an address, since `async_nats` logs its addresses.
fn without_credentials(server: ServerAddr) -> ServerAddr {
    let mut url = server.clone().into_inner();
    let _ = url.set_username("");
    let _ = url.set_password(None);
    ServerAddr::from_url(url).unwrap_or(server)
}

fn parse_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let certificates: Vec<_> =
        CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>().map_err(invalid_pem)?;
    if certificates.is_empty() {
        return Err(invalid_pem("it holds no certificate"));
    }
    Ok(certificates)
}

fn invalid_pem(cause: impl Display) -> Error {
    Error::invalid(format!("a certificate or key for NATS is not valid PEM: {cause}"))
}
