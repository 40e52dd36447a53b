//! From a URL and credentials to a connection, which mends itself.

use std::{
    fmt::{self, Display},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_nats::{Client, ConnectErrorKind, ConnectOptions, Event, ServerAddr};
use despina_tensor::{Error, Quoted, Result};
use percent_encoding::percent_decode_str;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{sync::watch, time::Instant};

use crate::buckets;

pub const DEFAULT_NAMESPACE: &str = "default";
/// How long an answer from NATS itself may take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Options {
    /// With commas between several servers.
    pub url: String,
    pub namespace: String,
    /// The content of a `.creds` file, or an NKey's seed.
    pub credentials: Option<String>,
    /// These are in PEM.
    pub ca_certificate: Option<Vec<u8>>,
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

#[derive(Clone)]
pub struct Bus {
    pub(crate) client: Client,
    pub(crate) namespace: String,
    servers: Arc<[ServerAddr]>,
    /// When a lost connection was last made again.
    reconnected: watch::Receiver<Option<Instant>>,
    /// For each bucket, when it was last tried whether it can have more replicas.
    pub(crate) replica_attempts: Arc<buckets::Attempts>,
}

impl Options {
    pub fn is_nats(url: &str) -> bool {
        url.starts_with("nats://") || url.starts_with("tls://")
    }

    pub fn has_tls(&self) -> bool {
        self.ca_certificate.is_some()
            || self.identity.is_some()
            || self.url.split(',').any(|url| url.trim().starts_with("tls://"))
    }

    /// Finds what no later attempt could mend.
    pub fn check(&self) -> Result<()> {
        self.read().map(drop)
    }

    /// Fails as "unavailable" if it is worth trying again.
    pub async fn connect(&self) -> Result<Bus> {
        let (servers, options) = self.read()?;
        let (reconnections, reconnected) = watch::channel(None);
        let was_lost = AtomicBool::new(false);
        let options = options.event_callback(move |event| {
            match event {
                Event::Connected => {
                    tracing::info!("connected to NATS");
                    if was_lost.load(Relaxed) {
                        reconnections.send_replace(Some(Instant::now()));
                    }
                }
                Event::Disconnected => {
                    tracing::warn!("lost NATS; going on with the known members");
                    was_lost.store(true, Relaxed);
                }
                Event::ServerError(error) => tracing::warn!("NATS says: {error}"),
                other => tracing::debug!("NATS: {other}"),
            }
            std::future::ready(())
        });
        let client = options.connect(&servers[..]).await.map_err(|error| {
            use ConnectErrorKind::*;
            let message = format!("cannot connect to NATS at {self}: {error}");
            match error.kind() {
                Authentication | AuthorizationViolation => Error::invalid(format!(
                    "{message}; give USER:PASSWORD@ or TOKEN@ in the URL, or credentials"
                )),
                // A handshake's failure comes as any other on the socket would.
                _ if message.contains("certificate") => Error::invalid(format!(
                    "{message}; check the certificates, and the one that is to be trusted"
                )),
                Dns | Io | TimedOut | MaxReconnects => Error::unavailable(message),
                _ => Error::invalid(message),
            }
        })?;
        if buckets::lacks_jetstream(&client).await {
            return Err(Error::unsupported(format!(
                "NATS at {self} has no JetStream for this account; start nats-server with --jetstream, enable it for the account, or give a leaf node the default_js_domain of a hub that has it"
            )));
        }
        Ok(Bus {
            client,
            namespace: self.namespace.clone(),
            servers: servers.into(),
            reconnected,
            replica_attempts: Arc::default(),
        })
    }

    fn read(&self) -> Result<(Vec<ServerAddr>, ConnectOptions)> {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        if !(1..=64).contains(&self.namespace.len()) || !self.namespace.bytes().all(is_plain) {
            return Err(Error::invalid(format!(
                "a namespace has 1 to 64 letters, digits, - and _, unlike {}",
                Quoted(&self.namespace)
            )));
        }
        let server = |url: &str| {
            let url = Some(url.trim()).filter(|url| Self::is_nats(url) || !url.contains("://"));
            url?.parse().ok().filter(|server: &ServerAddr| !server.host().is_empty())
        };
        let servers: Option<Vec<_>> = self.url.split(',').map(server).collect();
        let servers = servers.ok_or_else(|| {
            Error::invalid(format!("{self} is not nats://HOST:PORT or tls://HOST:PORT"))
        })?;
        let mut options = ConnectOptions::new()
            .name("despina")
            .ping_interval(Duration::from_secs(5))
            .request_timeout(Some(PATIENCE))
            .reconnect_delay_callback(|tries| {
                Duration::from_millis(100) * (tries.clamp(1, 6) as u32 - 1)
            });
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        options = match (servers[0].username().map(decode), servers[0].password().map(decode)) {
            (Some(user), Some(password)) => options.user_and_password(user, password),
            (Some(token), None) => options.token(token),
            _ => options,
        };
        options = match self.credentials.as_deref().map(str::trim) {
            Some(seed) if seed.starts_with("SU") => options.nkey(seed.to_owned()),
            Some(file) => options.credentials(file).map_err(|_| {
                Error::invalid("the NATS credentials are neither a .creds file nor an NKey's seed")
            })?,
            None => options,
        };
        // Servers that NATS itself names later must have TLS too.
        if self.has_tls() {
            options = options.require_tls(true).tls_client_config(self.tls()?);
        }
        // The library logs its addresses.
        let bare = |server: ServerAddr| {
            let mut url = server.clone().into_inner();
            let _ = (url.set_username(""), url.set_password(None));
            ServerAddr::from_url(url).unwrap_or(server)
        };
        Ok((servers.into_iter().map(bare).collect(), options))
    }

    fn tls(&self) -> Result<ClientConfig> {
        let invalid = |cause: &dyn Display| {
            Error::invalid(format!("a certificate or key for NATS is not valid PEM: {cause}"))
        };
        let certificates = |pem| {
            let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>();
            let all = all.map_err(|error| invalid(&error))?;
            if all.is_empty() { Err(invalid(&"it holds no certificate")) } else { Ok(all) }
        };
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.ca_certificate {
            Some(pem) => certificates(pem)?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        #[allow(deprecated, reason = "the other provider takes CMake to build")]
        let builder =
            ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
        let builder = builder.with_safe_default_protocol_versions().expect("ring has them all");
        let builder = builder.with_root_certificates(roots);
        let Some((chain, key)) = &self.identity else { return Ok(builder.with_no_client_auth()) };
        let key = PrivateKeyDer::from_pem_slice(key).map_err(|error| invalid(&error))?;
        builder.with_client_auth_cert(certificates(chain)?, key).map_err(|error| invalid(&error))
    }
}

/// The URL without what comes before an `@`.
impl Display for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url.rsplit('@').next().unwrap_or_default())
    }
}

impl Bus {
    /// This machine's address on its way to NATS, which other members can likely reach too.
    pub async fn local_address(&self) -> Option<IpAddr> {
        let far = self.servers[0].socket_addrs().await.ok()?.min_by_key(|far| far.is_ipv6())?;
        let any: IpAddr =
            if far.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        // Connecting a datagram socket sends nothing.
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(far).and_then(|()| socket.local_addr()).ok().map(|near| near.ip())
    }

    /// When a lost connection was last made again.
    pub fn reconnected_at(&self) -> Option<Instant> {
        *self.reconnected.borrow()
    }

    /// Finishes when a lost connection is next made again.
    pub async fn reconnection(&self) {
        let mut reconnected = self.reconnected.clone();
        reconnected.mark_unchanged();
        if reconnected.changed().await.is_err() {
            std::future::pending().await
        }
    }

    pub fn max_payload(&self) -> usize {
        self.client.max_payload()
    }

    /// Waits, for a moment at most, until what was published has been sent.
    pub async fn flush(&self) {
        let _ = tokio::time::timeout(Duration::from_millis(500), self.client.flush()).await;
    }

    pub(crate) fn subject(&self, tail: impl Display) -> String {
        format!("despina.{}.{tail}", self.namespace)
    }
}

pub(crate) async fn ask<T, E: Display>(call: impl Future<Output = Result<T, E>>) -> Result<T> {
    match tokio::time::timeout(PATIENCE, call).await {
        Ok(answer) => answer.map_err(|error| Error::unavailable(format!("NATS: {error}"))),
        Err(_) => Err(Error::unavailable(format!("NATS did not answer in {PATIENCE:?}"))),
    }
}
