//! Joins a cluster, in the stages that start-up needs.
//!
//! A [`ClusterConfig`] is checked before anything else happens. It becomes a [`ClusterConnection`]
//! before the models load, and a [`ClusterMembership`] after. The member is announced once its ports
//! listen.

use std::{net::SocketAddr, sync::Arc};

use despina_cluster::{Bus, ChangeNotifier, ClusterMember, MemberSettings, NatsOptions};
use despina_net::{BoundSocket, GrpcService, Port, PortKind, PortService, ServerTls};
use despina_telemetry::log::print_line;
use despina_tensor::{Error, Result};

use super::{
    flags::{ControlModeFlag, ServeFlags, check_secret},
    ports::PortWiring,
};

/// The cluster's flags, once they have been checked.
pub struct ClusterConfig {
    nats: NatsOptions,
    settings: MemberSettings,
}

/// A server that has reached NATS and bound its data plane, and is not a member yet.
pub struct ClusterConnection {
    bus: Bus,
    settings: MemberSettings,
    data_plane: BoundSocket,
    tls: Option<ServerTls>,
    /// The address at which other members are to reach the data plane.
    advertised_address: String,
}

/// A member of a cluster, which the others hear of once it is [announced](Self::announce).
pub struct ClusterMembership {
    pub member: Arc<ClusterMember>,
    advertised_address: String,
}

impl ClusterConfig {
    /// Checks the flags. Returns `None` for a server that is not to join a cluster.
    pub fn from_flags(flags: &ServeFlags, cpu_budget: usize) -> Result<Option<Self>> {
        let cluster = &flags.cluster;
        let Some(url) = &cluster.nats_url else { return Ok(None) };
        if let Some(secret) = &cluster.cluster_secret {
            check_secret(secret)?;
        }
        if cluster.is_gateway() {
            check_gateway_flags(flags)?;
        } else {
            check_worker_flags(flags)?;
        }
        if cluster.cluster_secret.as_deref() == Some("") {
            return Err(Error::invalid("--cluster-secret is empty"));
        }
        cluster.warn_of_misplaced_flags();
        let settings = cluster.member_settings(flags.limits.queue(), cpu_budget)?;
        Ok(Some(Self { nats: cluster.nats_options(url)?, settings }))
    }

    /// Binds the data plane, and connects to NATS.
    pub async fn connect(self, flags: &ServeFlags) -> Result<ClusterConnection> {
        let tls = flags.tls.for_data_plane()?;
        let host = flags.cluster.data_plane_host.as_ref().unwrap_or(&flags.network.host);
        let port = flags.cluster.data_plane_port.unwrap_or(0);
        let reuse_port = false;
        let data_plane = BoundSocket::bind(PortKind::DataPlane, host, port, reuse_port)?;
        let bus = ClusterMember::connect(&self.nats).await?;
        let address = reachable_address(data_plane.address, &bus).await?;
        let tls_name = tls.as_ref().map(|tls| tls.identity().name(address.ip()));
        let advertised_address = despina_plane::dialer::join(tls_name.as_deref(), address);
        Ok(ClusterConnection { bus, settings: self.settings, data_plane, tls, advertised_address })
    }
}

impl ClusterConnection {
    /// Makes the server a member, and returns its data plane's port too.
    pub async fn join(
        self,
        wiring: &PortWiring<'_>,
        changes: ChangeNotifier,
    ) -> Result<(ClusterMembership, Port)> {
        let Self { bus, settings, data_plane, tls, advertised_address } = self;
        let server = wiring.server;
        let models = Arc::clone(&server.models);
        let references = server.references.owner_and_receiver();
        let member = ClusterMember::new(
            bus,
            settings,
            advertised_address.clone(),
            models,
            references,
            changes,
        )
        .await?;

        // A load or an unload call is answered only once the gateways know of the change.
        let hook_member = Arc::clone(&member);
        let _ = server.after_change.set(Box::new(move || {
            let member = Arc::clone(&hook_member);
            Box::pin(async move { member.wait_until_unloads_apply().await })
        }));
        wiring.member.get_or_init(|| Arc::clone(&member));

        let observer = Arc::clone(&wiring.observer);
        let service = PortService::DataPlane { member: Arc::clone(&member), observer };
        let port = data_plane.serving(service, tls, wiring.connections.clone());
        Ok((ClusterMembership { member, advertised_address }, port))
    }
}

impl ClusterMembership {
    /// Tells the cluster of this member, and begins to answer gRPC calls over NATS.
    pub async fn announce(&self, grpc: Arc<GrpcService>) -> Result<()> {
        let address = self.advertised_address.clone();
        let handle = move |request| grpc.handle_from_nats(&address, request);
        self.member.announce(Box::new(handle)).await?;
        print_line(format_args!("Joined the cluster as {}", self.member.name()));
        Ok(())
    }
}

fn check_gateway_flags(flags: &ServeFlags) -> Result<()> {
    if flags.has_models() || flags.control.model_control_mode != ControlModeFlag::None {
        return Err(Error::invalid(
            "a gateway holds no models; give them, and --model-control-mode, to the workers",
        ));
    }
    Ok(())
}

fn check_worker_flags(flags: &ServeFlags) -> Result<()> {
    if flags.control.model_control_mode == ControlModeFlag::OnDemand {
        return Err(Error::invalid(
            "a gateway knows only the models that are loaded, so a worker cannot load on demand; use explicit mode",
        ));
    }
    if !flags.has_models() {
        return Err(Error::invalid("a worker needs a model or --model-repository"));
    }
    if flags.access.guards_inference() && flags.cluster.cluster_secret.is_none() {
        return Err(Error::invalid(
            "this worker asks its callers for a key, but anyone who can read its NATS could call it as a gateway; give every member the same --cluster-secret",
        ));
    }
    Ok(())
}

/// Returns the address at which other members can reach a bound socket. For a socket on every
/// interface, that is this machine's address on its way to NATS.
async fn reachable_address(mut address: SocketAddr, bus: &Bus) -> Result<SocketAddr> {
    let towards_nats = bus.local_address().await;
    if address.ip().is_unspecified() {
        let unknown =
            || Error::invalid("cannot tell this machine's address; give --data-plane-host");
        address.set_ip(towards_nats.ok_or_else(unknown)?);
    } else if address.ip().is_loopback() && towards_nats.is_some_and(|ip| !ip.is_loopback()) {
        tracing::warn!(
            "only members on this machine can reach {address}; for others, set --data-plane-host"
        );
    }
    Ok(address)
}
