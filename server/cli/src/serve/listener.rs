//! The ports.

use std::{
    io,
    net::{SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use despina_openai::OpenAi;
use despina_tensor::{Error, Result};
use despina_v2::{GrpcOptions, Http, Metrics, Server};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::{net::TcpListener, sync::Semaphore};

use super::{
    Flags,
    connection::{self, Frontend},
    site::Site,
    workers::Workers,
};

/// On each port. Further clients wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 16_384;
const BACKLOG: i32 = 4096;
/// Finds clients that vanished without closing their connection.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(Duration::from_secs(120));

pub struct Bound {
    /// Also the word in its flags.
    service: &'static str,
    socket: Socket,
    pub address: SocketAddr,
}

pub struct Port(Bound, Arc<Frontend>);

impl Bound {
    pub fn new(service: &'static str, host: &str, number: u16, shared: bool) -> Result<Self> {
        let (socket, address) = bind(host, number, shared)
            .map_err(|error| cannot_listen(service, &format!("{host}:{number}"), &error))?;
        Ok(Self { service, socket, address })
    }

    pub fn serving(self, frontend: Frontend) -> Port {
        Port(self, Arc::new(frontend))
    }
}

pub fn grpc_options(Flags { network, limits, access, .. }: &Flags) -> Result<GrpcOptions> {
    Ok(GrpcOptions {
        max_message_bytes: limits.grpc_max_message_size,
        compress_responses: !network
            .grpc_infer_response_compression_level
            .eq_ignore_ascii_case("none"),
        keys: Arc::new(access.keys()?),
    })
}

impl Port {
    pub fn bind_all(
        flags @ Flags { network, limits, access, cluster, .. }: &Flags,
        server: &Arc<Server>,
    ) -> Result<Vec<Self>> {
        let mut ports = Vec::new();
        let mut bind = |service: &'static str, host: Option<&String>, number, shared, frontend| {
            let host = host.unwrap_or(&network.host);
            ports.push(Bound::new(service, host, number, shared)?.serving(frontend));
            Ok::<_, Error>(())
        };
        if !network.allow_http && !network.allow_grpc {
            return Err(Error::invalid(
                "--allow-http and --allow-grpc are both false, so no client could call; allow one",
            ));
        }
        if network.allow_http {
            let (models, offload) = (Arc::clone(&server.models), Arc::clone(&server.offload));
            let http = Site {
                v2: Http::new(Arc::clone(server), limits.http_max_input_size),
                openai: OpenAi::new(models, offload, limits.http_max_input_size, access.sandbox()),
                keys: Arc::new(access.keys()?),
                cors: access.cors()?,
                is_gateway: cluster.is_gateway(),
            };
            bind(
                "HTTP",
                network.http_address.as_ref(),
                network.http_port,
                network.reuse_http_port,
                Frontend::Http(http),
            )?;
        }
        if network.allow_grpc {
            let (options, is_gateway) = (grpc_options(flags)?, cluster.is_gateway());
            let milliseconds = |count: u32| Duration::from_millis(count.into());
            let ping_after = network.grpc_keepalive_time.map(milliseconds);
            let ping_timeout = milliseconds(network.grpc_keepalive_timeout);
            let frontend = Frontend::Grpc {
                server: Arc::clone(server),
                options,
                is_gateway,
                ping_after,
                ping_timeout,
            };
            bind(
                "gRPC",
                network.grpc_address.as_ref(),
                network.grpc_port,
                network.reuse_grpc_port,
                frontend,
            )?;
        }
        if network.allow_metrics {
            let metrics = Metrics::new(Arc::clone(server), network.allow_cpu_metrics);
            let host = network.metrics_address.as_ref().or(network.http_address.as_ref());
            bind("Metrics", host, network.metrics_port, false, Frontend::Metrics(metrics))?;
        }
        Ok(ports)
    }

    /// Starts accepting, and gives the service's name and address.
    pub fn listen(self, workers: &Arc<Workers>) -> Result<(&'static str, SocketAddr)> {
        let Self(Bound { service, socket, address }, frontend) = self;
        let listener = socket.listen(BACKLOG).and_then(|()| TcpListener::from_std(socket.into()));
        let listener =
            listener.map_err(|error| cannot_listen(service, &address.to_string(), &error))?;
        let (workers, mut closing) = (Arc::clone(workers), workers.closing());
        tokio::spawn(async move {
            tokio::select! {
                () = accept(&listener, &workers, &frontend) => {}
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
    socket.bind(&address.into())?;
    // Its connections inherit this, so that a later server can have the port while they linger.
    socket.set_reuse_address(true)?;
    let bound = socket.local_addr()?.as_socket().unwrap_or(address);
    Ok((socket, bound))
}

async fn accept(listener: &TcpListener, workers: &Workers, frontend: &Arc<Frontend>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = Arc::clone(&places).acquire_owned().await;
        // The stream leaves this runtime, to be registered with its worker's.
        match listener.accept().await.and_then(|(stream, _)| stream.into_std()) {
            Ok(stream) => {
                let _ = (
                    stream.set_nodelay(true),
                    SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE),
                );
                let (frontend, closing) = (Arc::clone(frontend), workers.closing());
                workers.spawn(async move {
                    connection::serve(stream, &frontend, closing).await;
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
