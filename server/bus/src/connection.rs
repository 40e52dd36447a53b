//! The connection to NATS, which reconnects by itself once it has been made.

use std::{
    collections::HashMap,
    fmt::Display,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_nats::{
    Client, ConnectError, ConnectErrorKind, Event, ServerAddr,
    jetstream::{self, ErrorCode, context::RequestErrorKind, response::Response},
};
use despina_tensor::{Error, Result};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::options::{NATS_TIMEOUT, NatsOptions};

/// How long to wait for JetStream's answer to a probe. JetStream answers at once if it refuses an
/// account, so a longer wait would tell no more.
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// A connection to a cluster's NATS. Clones share the connection.
#[derive(Clone)]
pub struct Bus {
    pub(crate) client: Client,
    pub(crate) namespace: String,
    servers: Arc<[ServerAddr]>,
    /// The time at which a lost connection was last restored.
    reconnected: watch::Receiver<Option<Instant>>,
    /// The time at which each bucket was last asked to take more replicas, by the bucket's name.
    pub(crate) replica_attempts: Arc<Mutex<HashMap<&'static str, Instant>>>,
}

impl NatsOptions {
    /// Connects to NATS, and checks that the account may use JetStream. The error's kind is
    /// `Unavailable` if another attempt may succeed.
    pub fn connect(&self) -> BoxFuture<'_, Result<Bus>> {
        Box::pin(async move {
            let (servers, options) = self.parse()?;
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
            let client =
                options.connect(&servers[..]).await.map_err(|error| self.connect_error(&error))?;
            if lacks_jetstream(&client).await {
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
        })
    }

    /// Tells failures that need the operator from those that may pass.
    fn connect_error(&self, error: &ConnectError) -> Error {
        use ConnectErrorKind::*;
        let message = format!("cannot connect to NATS at {self}: {error}");
        match error.kind() {
            Authentication | AuthorizationViolation => Error::invalid(format!(
                "{message}; give USER:PASSWORD@ or TOKEN@ in the URL, or credentials"
            )),
            // `async_nats` reports a failed TLS handshake like any other failure of the socket, so
            // only its text tells them apart.
            _ if error.to_string().contains("certificate") => Error::invalid(format!(
                "{message}; check the certificates, and the one that is to be trusted"
            )),
            Dns | Io | TimedOut | MaxReconnects => Error::unavailable(message),
            _ => Error::invalid(message),
        }
    }
}

impl Bus {
    /// Returns the address through which this machine reaches NATS. Other members can likely reach
    /// that address too.
    pub async fn local_address(&self) -> Option<IpAddr> {
        let resolved = self.servers[0].socket_addrs().await.ok()?;
        // This prefers IPv4, since `false` sorts first.
        let server = resolved.min_by_key(|address| address.is_ipv6())?;
        let any: IpAddr = if server.is_ipv4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        // Connecting a datagram socket sends nothing, but makes the kernel choose a route.
        let socket = UdpSocket::bind((any, 0)).ok()?;
        socket.connect(server).ok()?;
        Some(socket.local_addr().ok()?.ip())
    }

    /// Returns when a lost connection was last restored, or `None` if that has never happened.
    pub fn reconnected_at(&self) -> Option<Instant> {
        *self.reconnected.borrow()
    }

    /// Waits until the next time that a lost connection is restored.
    pub async fn reconnection(&self) {
        let mut reconnected = self.reconnected.clone();
        reconnected.mark_unchanged();
        if reconnected.changed().await.is_err() {
            std::future::pending().await
        }
    }

    /// Returns the size of the largest message that the NATS server accepts, in bytes.
    pub fn max_payload(&self) -> usize {
        self.client.max_payload()
    }

    /// Waits for at most half a second until everything that was published has been sent.
    pub async fn flush(&self) {
        let _ = timeout(Duration::from_millis(500), self.client.flush()).await;
    }

    /// Returns the full name of a subject in this cluster's namespace.
    pub(crate) fn subject(&self, tail: impl Display) -> String {
        format!("despina.{}.{tail}", self.namespace)
    }
}

/// Returns true only if it is certain that the account cannot use JetStream.
///
/// This asks JetStream itself. The server's greeting does not tell, since a leaf node may use its
/// hub's JetStream, and an account may be denied its server's.
async fn lacks_jetstream(client: &Client) -> bool {
    let jetstream = jetstream::new(client.clone());
    let deadline = Instant::now() + NATS_TIMEOUT;
    loop {
        let probe = jetstream.request::<_, _, Response<IgnoredAny>>("INFO", &());
        match timeout(PROBE_TIMEOUT, probe).await {
            Ok(Ok(Response::Err { error })) => {
                let not_enabled = [
                    ErrorCode::JETSTREAM_NOT_ENABLED,
                    ErrorCode::JETSTREAM_NOT_ENABLED_FOR_ACCOUNT,
                ];
                return not_enabled.contains(&error.error_code());
            }
            // A leaf node that has just started needs a moment to reach its hub.
            Ok(Err(error))
                if error.kind() == RequestErrorKind::NoResponders
                    && !client.server_info().jetstream =>
            {
                if Instant::now() > deadline {
                    return true;
                }
                sleep(Duration::from_millis(100)).await;
            }
            // JetStream has answered, or it is silent because its servers are electing a leader.
            _ => return false,
        }
    }
}

/// Awaits a call to NATS for at most [`NATS_TIMEOUT`], and reports any failure as `Unavailable`.
pub(crate) async fn with_timeout<T, E: Display>(
    call: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    match timeout(NATS_TIMEOUT, call).await {
        Ok(answer) => answer.map_err(|error| Error::unavailable(format!("NATS: {error}"))),
        Err(_) => Err(Error::unavailable(format!("NATS did not answer in {NATS_TIMEOUT:?}"))),
    }
}

#[cfg(test)]
mod tests {
    use despina_tensor::ErrorKind;

    use super::*;

    #[test]
    fn a_server_that_is_down_is_tried_again_whatever_its_name() {
        let options = NatsOptions {
            url: "nats://certificates.example".to_owned(),
            namespace: String::new(),
            credentials: None,
            ca_certificate: None,
            identity: None,
        };
        let error = options.connect_error(&ConnectErrorKind::Dns.into());
        assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
    }
}
