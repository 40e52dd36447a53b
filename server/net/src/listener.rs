//! Binds the ports, and accepts their connections within the limits.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use despina_tensor::{Error, Result};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::{
    net::TcpListener,
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};

use crate::{
    connection::{self, ConnectionSettings, PortService, PortState},
    descriptors::{DescriptorBudget, PortDescriptors},
    threads::NetworkThreads,
    tls::ServerTls,
};

/// How long a connection beyond a port's limit stays open, so that its calls can be told why they
/// are refused.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
/// The least time between two warnings that a port is refusing connections.
const WARNING_INTERVAL: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(200);
const LISTEN_BACKLOG: i32 = 4096;
/// TCP's keepalive finds clients that have vanished without closing their connections.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));

/// One of the ports that a server can have.
#[derive(Clone, Copy)]
pub enum PortKind {
    Http,
    Grpc,
    Metrics,
    DataPlane,
}

/// A socket that has its address, and does not listen yet.
pub struct BoundSocket {
    kind: PortKind,
    socket: Socket,
    pub address: SocketAddr,
}

/// A bound socket, together with what it will serve.
pub struct Port {
    socket: BoundSocket,
    state: Arc<PortState>,
}

impl PortKind {
    /// Returns the port's name, as start-up prints it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Http => "HTTP",
            Self::Grpc => "gRPC",
            Self::Metrics => "Metrics",
            Self::DataPlane => "Data plane",
        }
    }

    fn cannot_listen(self, address: &str, error: &io::Error) -> Error {
        let advice = match self {
            Self::Http => "change --http-port or --http-address",
            Self::Grpc => "change --grpc-port or --grpc-address",
            Self::Metrics => "change --metrics-port or --metrics-address",
            Self::DataPlane => "change --data-plane-port or --data-plane-host",
        };
        Error::unavailable(format!("cannot listen for {} on {address}: {error}", self.name()))
            .with_advice(advice)
    }
}

impl BoundSocket {
    /// Binds a socket. With `reuse_port`, other servers may bind the same port and share its clients.
    pub fn bind(kind: PortKind, host: &str, port: u16, reuse_port: bool) -> Result<Self> {
        let (socket, address) = bind(host, port, reuse_port)
            .map_err(|error| kind.cannot_listen(&format!("{host}:{port}"), &error))?;
        Ok(Self { kind, socket, address })
    }

    pub fn serving(
        self,
        service: PortService,
        tls: Option<ServerTls>,
        settings: ConnectionSettings,
    ) -> Port {
        Port { socket: self, state: Arc::new(PortState { service, tls, settings }) }
    }
}

/// Starts accepting connections on each port, and returns the ports' addresses. The accepting runs
/// on the caller's runtime, and the connections on `threads`.
pub fn listen(
    ports: Vec<Port>,
    threads: &Arc<NetworkThreads>,
) -> Result<Vec<(PortKind, SocketAddr)>> {
    let descriptors = DescriptorBudget::measure();
    let mut addresses = Vec::new();
    for Port { socket: BoundSocket { kind, socket, address }, state } in ports {
        let listener = socket
            .listen(LISTEN_BACKLOG)
            .and_then(|()| TcpListener::from_std(socket.into()))
            .map_err(|error| kind.cannot_listen(&address.to_string(), &error))?;
        let acceptor = Acceptor {
            listener,
            connections: Arc::new(Semaphore::new(state.settings.max_connections)),
            port: state,
            threads: Arc::clone(threads),
            descriptors: descriptors.for_port(),
            last_warning: None,
        };
        let mut shutdown = threads.shutdown_signal();
        tokio::spawn(async move {
            tokio::select! {
                () = acceptor.run() => {}
                () = shutdown.wait() => {}
            }
        });
        addresses.push((kind, address));
    }
    Ok(addresses)
}

fn bind(host: &str, port: u16, reuse_port: bool) -> io::Result<(Socket, SocketAddr)> {
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
    // For a name such as localhost, which clients may resolve either way, IPv4 is the safer choice.
    let address = addresses
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| io::Error::other("the name has no address"))?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // With `SO_REUSEADDR`, two sockets that are not yet listening could be given the same free port.
    socket.set_reuse_address(port != 0)?;
    socket.set_reuse_port(reuse_port)?;
    socket.set_nonblocking(true)?;
    // Connections inherit these two options, which saves each of them three system calls.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.bind(&address.into())?;
    // Connections inherit this too, so that a later server can bind the port while they linger.
    socket.set_reuse_address(true)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

/// Accepts the connections of one port, and hands them to the network threads.
struct Acceptor {
    listener: TcpListener,
    port: Arc<PortState>,
    threads: Arc<NetworkThreads>,
    /// This has a permit for each connection that `--max-connections` allows.
    connections: Arc<Semaphore>,
    descriptors: PortDescriptors,
    last_warning: Option<Instant>,
}

impl Acceptor {
    async fn run(mut self) {
        loop {
            // The socket leaves this runtime, to be registered with that of its network thread.
            match self.listener.accept().await.and_then(|(socket, _)| socket.into_std()) {
                Ok(socket) => match self.acquire_permits() {
                    Ok(permits) => self.serve(socket, permits),
                    Err(reason) => self.refuse(socket, reason),
                },
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // The process is most likely out of descriptors, so retrying at once would not help.
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
    }

    /// Takes a permit from the port's limit on connections, and one from its file descriptors.
    fn acquire_permits(&self) -> Result<[OwnedSemaphorePermit; 2], String> {
        let limit = self.port.settings.max_connections;
        let connection = Arc::clone(&self.connections).try_acquire_owned().map_err(|_| {
            format!("the port has {limit} connections; close some, or raise --max-connections")
        })?;
        let descriptor = self.descriptors.for_connection().ok_or(
            "the server has no file descriptor for another connection; close some, or raise its limit on open files (ulimit -n)",
        )?;
        Ok([connection, descriptor])
    }

    fn serve(&self, socket: std::net::TcpStream, permits: [OwnedSemaphorePermit; 2]) {
        let port = Arc::clone(&self.port);
        let shutdown = self.threads.shutdown_signal();
        self.threads.spawn(async move {
            connection::serve(socket, &port, shutdown, None).await;
            drop(permits);
        });
    }

    /// Answers a connection's calls with "unavailable" for a short time. If too many connections are
    /// being refused already, this one is closed at once.
    fn refuse(&mut self, socket: std::net::TcpStream, reason: String) {
        if self.last_warning.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
            tracing::warn!("refusing connections: {reason}");
            self.last_warning = Some(Instant::now());
        }
        let Some(descriptor) = self.descriptors.for_refusal() else { return };
        let port = Arc::clone(&self.port);
        let shutdown = self.threads.shutdown_signal();
        self.threads.spawn(async move {
            let overload = Error::unavailable(reason);
            let refusing = connection::serve(socket, &port, shutdown, Some(&overload));
            let _ = timeout(REFUSAL_TIME, refusing).await;
            drop(descriptor);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_inherits_the_options_of_its_port() {
        let (socket, address) = bind("127.0.0.1", 0, false).unwrap();
        socket.listen(1).and_then(|()| socket.set_nonblocking(false)).unwrap();
        let _client = std::net::TcpStream::connect(address).unwrap();
        let (accepted, _) = socket.accept().unwrap();
        assert!(accepted.tcp_nodelay().unwrap() && accepted.keepalive().unwrap());
        assert_eq!(accepted.tcp_keepalive_time().unwrap(), Duration::from_secs(120));
    }
}
