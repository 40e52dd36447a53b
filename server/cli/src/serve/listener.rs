//! A port, from binding it to accepting its connections.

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
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::{
    connection::{self, Service},
    descriptors::Share,
    workers::Workers,
};

/// Beyond a port's limit, some connections are told why, for so long. Any more are closed.
const REFUSAL_TIME: Duration = Duration::from_secs(2);
const BACKLOG: i32 = 4096;
/// Finds clients that vanished without closing their connection.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));

pub struct Bound {
    /// Also the word in its flags.
    service: &'static str,
    socket: Socket,
    pub address: SocketAddr,
}

pub struct Port {
    bound: Bound,
    service: Arc<Service>,
    max_connections: usize,
}

impl Bound {
    pub fn new(service: &'static str, host: &str, number: u16, shared: bool) -> Result<Self> {
        let (socket, address) = bind(host, number, shared)
            .map_err(|error| cannot_listen(service, &format!("{host}:{number}"), &error))?;
        Ok(Self { service, socket, address })
    }

    pub fn serving(self, service: Service, max_connections: usize) -> Port {
        Port { bound: self, service: Arc::new(service), max_connections }
    }
}

impl Port {
    /// Starts accepting, and gives the service's name and address.
    pub fn listen(
        self,
        workers: &Arc<Workers>,
        descriptors: Share,
    ) -> Result<(&'static str, SocketAddr)> {
        let Self { bound: Bound { service, socket, address }, service: port, max_connections } =
            self;
        let listener = socket.listen(BACKLOG).and_then(|()| TcpListener::from_std(socket.into()));
        let listener =
            listener.map_err(|error| cannot_listen(service, &address.to_string(), &error))?;
        let (workers, mut closing) = (Arc::clone(workers), workers.closing());
        tokio::spawn(async move {
            tokio::select! {
                () = accept(&listener, &workers, &port, max_connections, &descriptors) => {}
                _ = closing.wait_for(|closing| *closing) => {}
            }
        });
        Ok((service, address))
    }
}

fn cannot_listen(service: &str, address: &str, error: &io::Error) -> Error {
    let flag = service.to_lowercase().replace(' ', "-");
    let place = if service == super::cluster::PLANE { "host" } else { "address" };
    Error::unavailable(format!(
        "cannot listen for {service} on {address}: {error}; change --{flag}-port or --{flag}-{place}"
    ))
}

fn bind(host: &str, port: u16, shared: bool) -> io::Result<(Socket, SocketAddr)> {
    let addresses = (host.trim_matches(['[', ']']), port).to_socket_addrs()?;
    // For a name such as localhost, which clients may resolve either way, IPv4 is the safer guess.
    let address = addresses
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or_else(|| io::Error::other("the name has no address"))?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    // With this set, two sockets that are not yet listening could be given the same free port.
    socket.set_reuse_address(port != 0)?;
    socket.set_reuse_port(shared)?;
    socket.set_nonblocking(true)?;
    // Its connections inherit these, which saves each of them three system calls.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&KEEPALIVE)?;
    socket.bind(&address.into())?;
    // Its connections inherit this, so that a later server can have the port while they linger.
    socket.set_reuse_address(true)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

async fn accept(
    listener: &TcpListener,
    workers: &Workers,
    port: &Arc<Service>,
    limit: usize,
    descriptors: &Share,
) {
    let places = Arc::new(Semaphore::new(limit));
    let admit = || {
        let place = Arc::clone(&places).try_acquire_owned().map_err(|_| {
            format!("the port has {limit} connections; close some, or raise --max-connections")
        })?;
        let descriptor = descriptors.for_connection().ok_or(
            "the server has no file descriptor for another connection; close some, or raise its limit on open files (ulimit -n)",
        )?;
        Ok::<_, String>((Some(place), descriptor))
    };
    let mut warned: Option<Instant> = None;
    loop {
        // The stream leaves this runtime, to be registered with its worker's.
        match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) => {
                let (place, refusal) = match admit() {
                    Ok(place) => (place, None),
                    Err(why) => {
                        if warned.is_none_or(|at| at.elapsed() > Duration::from_secs(10)) {
                            tracing::warn!("refusing connections: {why}");
                            warned = Some(Instant::now());
                        }
                        let Some(descriptor) = descriptors.for_refusal() else { continue };
                        ((None, descriptor), Some(Error::unavailable(why)))
                    }
                };
                let (port, closing) = (Arc::clone(port), workers.closing());
                workers.spawn(async move {
                    match refusal {
                        None => connection::serve(stream, &port, closing, None).await,
                        Some(why) => {
                            let refusing = connection::serve(stream, &port, closing, Some(&why));
                            let _ = Box::pin(timeout(REFUSAL_TIME, refusing)).await;
                        }
                    }
                    drop(place);
                });
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                // Out of descriptors, most likely, which trying again at once would not mend.
                tracing::warn!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        }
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
