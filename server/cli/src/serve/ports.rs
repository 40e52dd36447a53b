//! Wires the frontends to their ports, as the flags say.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use despina_cluster::ClusterMember;
use despina_console::Console;
use despina_net::{
    AccessControl, BoundSocket, CallObserver, ConnectionSettings, ConnectionTimeouts, GrpcService,
    Http2Keepalive, HttpService, OutgoingBudget, Port, PortKind, PortService,
};
use despina_openai::OpenAi;
use despina_tensor::{Error, Result};
use despina_v2::{GrpcOptions, HttpFrontend, MetricsFrontend, Server};
use despina_web::IncomingBudget;

use super::flags::ServeFlags;
use crate::allocator;

/// What the server's ports share, from which each of them is made.
pub struct PortWiring<'a> {
    flags: &'a ServeFlags,
    pub server: &'a Arc<Server>,
    pub grpc: Arc<GrpcService>,
    pub observer: Arc<CallObserver>,
    pub connections: ConnectionSettings,
    /// This is set once the server has joined a cluster, so that the console can list the members.
    pub member: Arc<OnceLock<Arc<ClusterMember>>>,
    http_access: AccessControl,
    incoming: Arc<IncomingBudget>,
}

impl<'a> PortWiring<'a> {
    pub fn new(flags: &'a ServeFlags, server: &'a Arc<Server>) -> Result<Self> {
        let ServeFlags { network, limits, access, cluster, log, .. } = flags;
        let (http_access, grpc_access) = access.for_http_and_grpc()?;
        let client_timeout = Duration::from_secs(limits.client_timeout_secs);
        let idle_timeout = Duration::from_secs(limits.idle_timeout_secs.into());
        let incoming = IncomingBudget::new(limits.max_incoming_bytes, client_timeout);
        let observer = Arc::new(CallObserver {
            traces: Arc::clone(&server.trace),
            logs_requests: log.logs_requests(),
        });
        let compression = &network.grpc_infer_response_compression_level;
        let grpc = Arc::new(GrpcService {
            server: Arc::clone(server),
            options: GrpcOptions {
                max_message_bytes: limits.grpc_max_message_size,
                compress_responses: !compression.eq_ignore_ascii_case("none"),
                incoming: Arc::clone(&incoming),
            },
            access: grpc_access,
            observer: Arc::clone(&observer),
            is_gateway: cluster.is_gateway(),
        });
        let connections = ConnectionSettings {
            max_connections: limits.max_connections as usize,
            timeouts: ConnectionTimeouts {
                client: client_timeout,
                idle: (!idle_timeout.is_zero()).then_some(idle_timeout),
            },
            outgoing: OutgoingBudget::new(limits.max_outgoing_bytes, allocator::return_memory_soon),
        };
        let member = Arc::default();
        Ok(Self { flags, server, grpc, observer, connections, member, http_access, incoming })
    }

    /// Binds the ports that clients call, which are all but a cluster's data plane.
    pub fn bind_client_ports(&self) -> Result<Vec<Port>> {
        let network = &self.flags.network;
        if !network.allow_http && !network.allow_grpc {
            return Err(Error::invalid(
                "--allow-http and --allow-grpc are both false, so no client could call; allow one",
            ));
        }
        let mut ports = Vec::new();
        if network.allow_http {
            ports.push(self.bind_http()?);
        }
        if network.allow_grpc {
            ports.push(self.bind_grpc()?);
        }
        if network.allow_metrics {
            ports.push(self.bind_metrics()?);
        }
        Ok(ports)
    }

    fn bind_http(&self) -> Result<Port> {
        let ServeFlags { network, limits, access, cluster, tls, .. } = self.flags;
        let host = network.http_address.as_ref().unwrap_or(&network.host);
        let socket =
            BoundSocket::bind(PortKind::Http, host, network.http_port, network.reuse_http_port)?;
        let server = self.server;
        let max_body_bytes = limits.http_max_input_size;
        let models = Arc::clone(&server.models);
        let repository = Arc::clone(&server.repository);
        let service = PortService::Http(Box::new(HttpService {
            v2: HttpFrontend::new(Arc::clone(server), max_body_bytes),
            openai: OpenAi::new(
                models,
                Arc::clone(&server.offload),
                max_body_bytes,
                access.sandbox(),
            ),
            console: Console::new(&server.name, repository, despina_net::describe_api),
            access: self.http_access.clone(),
            policy: server.policy,
            cors: access.cors()?,
            incoming: Arc::clone(&self.incoming),
            observer: Arc::clone(&self.observer),
            is_gateway: cluster.is_gateway(),
            member: Arc::clone(&self.member),
        }));
        Ok(socket.serving(service, tls.for_http()?, self.connections.clone()))
    }

    fn bind_grpc(&self) -> Result<Port> {
        let ServeFlags { network, tls, .. } = self.flags;
        let host = network.grpc_address.as_ref().unwrap_or(&network.host);
        let socket =
            BoundSocket::bind(PortKind::Grpc, host, network.grpc_port, network.reuse_grpc_port)?;
        let milliseconds = |count: u32| Duration::from_millis(count.into());
        let keepalive = Http2Keepalive {
            interval: network.grpc_keepalive_time.map(milliseconds),
            timeout: milliseconds(network.grpc_keepalive_timeout),
        };
        let service = PortService::Grpc { service: Arc::clone(&self.grpc), keepalive };
        Ok(socket.serving(service, tls.for_grpc()?, self.connections.clone()))
    }

    fn bind_metrics(&self) -> Result<Port> {
        let ServeFlags { network, access, tls, .. } = self.flags;
        let address = network.metrics_address.as_ref().or(network.http_address.as_ref());
        let host = address.unwrap_or(&network.host);
        let reuse_port = false;
        let socket = BoundSocket::bind(PortKind::Metrics, host, network.metrics_port, reuse_port)?;
        let metrics = MetricsFrontend::new(Arc::clone(self.server), network.allow_cpu_metrics);
        let service = PortService::Metrics { metrics, cors: access.cors()? };
        Ok(socket.serving(service, tls.for_http()?, self.connections.clone()))
    }
}
