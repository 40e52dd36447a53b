//! From the flags to what each port serves.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use despina_cluster::Member;
use despina_console::Console;
use despina_openai::OpenAi;
use despina_tensor::{Error, Result};
use despina_v2::{GrpcOptions, Http, Metrics, Server};
use despina_web::{Access, Intake};

use super::{
    Flags,
    activity::TimeLimits,
    connection::{Frontend, Service},
    exchange::Observer,
    listener::{Bound, Port},
    outgoing::Outgoing,
    site::Site,
    tls::Tls,
};

pub struct Ports<'a> {
    pub flags: &'a Flags,
    pub server: &'a Arc<Server>,
    pub grpc: GrpcOptions,
    pub observer: Arc<Observer>,
    pub member: Arc<OnceLock<Arc<Member>>>,
    http_access: Access,
    outgoing: Arc<Outgoing>,
}

impl<'a> Ports<'a> {
    pub fn new(
        flags @ Flags { network, limits, access, log, .. }: &'a Flags,
        server: &'a Arc<Server>,
    ) -> Result<Self> {
        let (http_access, grpc_access) = access.for_http_and_grpc()?;
        let grpc = GrpcOptions {
            max_message_bytes: limits.grpc_max_message_size,
            compress_responses: !network
                .grpc_infer_response_compression_level
                .eq_ignore_ascii_case("none"),
            access: Arc::new(grpc_access),
            intake: Intake::new(
                limits.max_incoming_bytes,
                Duration::from_secs(limits.client_timeout_secs),
            ),
        };
        let observer =
            Observer { traces: Arc::clone(&server.trace), logs_requests: log.logs_requests() };
        Ok(Self {
            flags,
            server,
            grpc,
            observer: observer.into(),
            member: Arc::default(),
            http_access,
            outgoing: Outgoing::new(limits.max_outgoing_bytes),
        })
    }

    /// Those that clients call.
    pub fn bind(&self) -> Result<Vec<Port>> {
        let (Flags { network, access, cluster, tls, .. }, server) = (self.flags, self.server);
        let host = |own: Option<&'a String>| own.unwrap_or(&network.host);
        let mut ports = Vec::new();
        if !network.allow_http && !network.allow_grpc {
            return Err(Error::invalid(
                "--allow-http and --allow-grpc are both false, so no client could call; allow one",
            ));
        }
        if network.allow_http {
            let bound = Bound::new(
                "HTTP",
                host(network.http_address.as_ref()),
                network.http_port,
                network.reuse_http_port,
            )?;
            ports.push(self.port(bound, Frontend::Http(self.site()?), tls.for_http()?));
        }
        if network.allow_grpc {
            let milliseconds = |count: u32| Duration::from_millis(count.into());
            let frontend = Frontend::Grpc {
                server: Arc::clone(server),
                options: self.grpc.clone(),
                is_gateway: cluster.is_gateway(),
                ping_after: network.grpc_keepalive_time.map(milliseconds),
                ping_timeout: milliseconds(network.grpc_keepalive_timeout),
            };
            let bound = Bound::new(
                "gRPC",
                host(network.grpc_address.as_ref()),
                network.grpc_port,
                network.reuse_grpc_port,
            )?;
            ports.push(self.port(bound, frontend, tls.for_grpc()?));
        }
        if network.allow_metrics {
            let metrics = Metrics::new(Arc::clone(server), network.allow_cpu_metrics);
            let host = host(network.metrics_address.as_ref().or(network.http_address.as_ref()));
            let (bound, cors) =
                (Bound::new("Metrics", host, network.metrics_port, false)?, access.cors()?);
            ports.push(self.port(bound, Frontend::Metrics(metrics, cors), tls.for_http()?));
        }
        Ok(ports)
    }

    pub fn port(&self, bound: Bound, frontend: Frontend, tls: Option<Tls>) -> Port {
        let (flags, observer) = (&self.flags.limits, Arc::clone(&self.observer));
        let idle =
            Some(Duration::from_secs(flags.idle_timeout_secs.into())).filter(|it| !it.is_zero());
        let limits = TimeLimits { slow: self.grpc.intake.patience, idle };
        let outgoing = Arc::clone(&self.outgoing);
        bound.serving(
            Service { frontend, tls, limits, observer, outgoing },
            flags.max_connections as usize,
        )
    }

    fn site(&self) -> Result<Site> {
        let (Flags { limits, access, cluster, .. }, server) = (self.flags, self.server);
        let (models, offload) = (Arc::clone(&server.models), Arc::clone(&server.offload));
        Ok(Site {
            v2: Http::new(Arc::clone(server), limits.http_max_input_size),
            openai: OpenAi::new(models, offload, limits.http_max_input_size, access.sandbox()),
            console: Console::new(&server.name, Arc::clone(&server.repository)),
            access: self.http_access.clone(),
            policy: server.policy,
            cors: access.cors()?,
            intake: Arc::clone(&self.grpc.intake),
            is_gateway: cluster.is_gateway(),
            member: Arc::clone(&self.member),
        })
    }
}
