//! The flags that make a server a member of a cluster, and its wiring.

use std::{
    convert::Infallible, fmt::Display, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration,
};

use super::worker_header::{WorkerInTrailers, begin_routing, name_worker};
use clap::{Args, ValueEnum, builder::RangedU64ValueParser};
use despina_cluster::{
    Bus, Changes, DEFAULT_NAMESPACE, Member, Options, Role, Settings, router::Policy,
};
use despina_core::config::read_text;
use despina_tensor::{Error, Quoted, Result};
use despina_v2::Grpc;
use hyper::{Request, Response, body::Bytes};
use tonic::{
    body::Body,
    codegen::{BoxFuture, StdError},
};

use super::{
    Flags,
    connection::Frontend,
    exchange::Protocol,
    flags::Mode,
    listener::{Bound, Port},
    ports::Ports,
    tls::Tls,
};
use crate::logging::say;

pub const PLANE: &str = "Data plane";
const USUAL_THRESHOLD: usize = 128;
const USUAL_STALL_TIMEOUT_SECS: u32 = 120;

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// Join the cluster on this NATS: nats:// or tls://, [USER:PASSWORD@|TOKEN@]HOST:PORT[,...]
    #[arg(long, value_name = "URL")]
    nats_url: Option<String>,

    /// Which of the clusters on that NATS [default: default]
    #[arg(long, value_name = "NAME", requires = "nats_url")]
    namespace: Option<String>,

    /// [default: worker]
    #[arg(long, requires = "nats_url")]
    role: Option<RoleName>,

    /// How a gateway chooses a worker [default: kv]
    #[arg(long, requires = "nats_url")]
    router: Option<RouterName>,

    /// The fewest uncached tokens for which a gateway uses a prefill worker [default: 128]
    #[arg(long, value_name = "TOKENS", requires = "nats_url", value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    prefill_threshold: Option<usize>,

    /// How long a worker's model may answer none of its requests before gateways avoid it [default: 120]
    #[arg(long, value_name = "SECONDS", requires = "nats_url", value_parser = clap::value_parser!(u32).range(1..))]
    stall_timeout_secs: Option<u32>,

    /// What x-despina-worker calls this member [default: the host's name and a random ending]
    #[arg(long, value_name = "NAME", requires = "nats_url")]
    worker_name: Option<String>,

    /// Where other members reach this one; for 0.0.0.0, its address on the way to NATS [default: --host]
    #[arg(long, value_name = "ADDRESS", requires = "nats_url")]
    data_plane_host: Option<String>,

    /// [default: any free one]
    #[arg(long, value_name = "PORT", requires = "nats_url")]
    data_plane_port: Option<u16>,

    /// What members prove themselves with [default: a generated one, shared through NATS]
    #[arg(long, value_name = "SECRET", requires = "nats_url", allow_hyphen_values = true)]
    cluster_secret: Option<String>,

    /// A .creds file, or one with an NKey's seed
    #[arg(long, value_name = "FILE", requires = "nats_url")]
    nats_credentials: Option<PathBuf>,

    /// Certificates to trust for NATS, in PEM [default: the system's]
    #[arg(long, value_name = "FILE", requires = "nats_url")]
    nats_ca_certificate: Option<PathBuf>,

    /// A certificate to show to NATS, in PEM
    #[arg(long, value_name = "FILE", requires_all = ["nats_url", "nats_private_key"])]
    nats_certificate: Option<PathBuf>,

    /// Its key, in PEM
    #[arg(long, value_name = "FILE", requires = "nats_certificate")]
    nats_private_key: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum RoleName {
    /// Serve models
    Worker,
    /// Compute long prompts for decode workers
    Prefill,
    /// Generate from prompts that prefill workers have computed
    Decode,
    /// Serve the workers' models, and hold none
    Gateway,
}

#[derive(Clone, Copy, ValueEnum)]
enum RouterName {
    /// By cached prompt and load; for models with no prompt, by load
    Kv,
    RoundRobin,
    Random,
}

impl ClusterFlags {
    pub fn is_on(&self) -> bool {
        self.nats_url.is_some()
    }

    pub fn is_gateway(&self) -> bool {
        self.role == Some(RoleName::Gateway)
    }

    fn options(&self, url: &str) -> Result<Options> {
        let read = |file: &Option<PathBuf>| file.as_deref().map(read_text).transpose();
        let credentials = read(&self.nats_credentials)?;
        Ok(Options {
            url: url.to_owned(),
            namespace: self.namespace.clone().unwrap_or(DEFAULT_NAMESPACE.to_owned()),
            credentials: credentials.map(|text| String::from_utf8_lossy(&text).into_owned()),
            ca_certificate: read(&self.nats_ca_certificate)?,
            identity: read(&self.nats_certificate)?.zip(read(&self.nats_private_key)?),
        })
    }

    fn name(&self) -> Result<String> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        match &self.worker_name {
            Some(name) if (1..=253).contains(&name.len()) && name.chars().all(is_plain) => {
                Ok(name.clone())
            }
            Some(name) => Err(Error::invalid(format!(
                "--worker-name takes 1 to 253 letters, digits, dots, - and _, unlike {}",
                Quoted(name)
            ))),
            None => {
                let host = rustix::system::uname()
                    .nodename()
                    .to_string_lossy()
                    .replace(|it| !is_plain(it), "");
                Ok(format!("{host}-{:08x}", despina_plane::random_id() as u32))
            }
        }
    }
}

/// Flags that have been checked.
pub struct Plan {
    options: Options,
    settings: Settings,
}

pub struct Connected {
    bus: Bus,
    settings: Settings,
    plane: Bound,
    tls: Option<Tls>,
    /// What other members are told.
    address: String,
}

impl Plan {
    /// `None` for a server that is on its own.
    pub fn read(flags @ Flags { cluster, .. }: &Flags, threads: usize) -> Result<Option<Self>> {
        let Some(url) = &cluster.nats_url else { return Ok(None) };
        cluster.cluster_secret.iter().try_for_each(|it| super::access::check_secret(it))?;
        let has_models = !(flags.sources.is_empty() && flags.model_repository.is_empty());
        let problem = match cluster.is_gateway() {
            true if has_models || flags.control.model_control_mode != Mode::None => Some(
                "a gateway holds no models; give them, and --model-control-mode, to the workers",
            ),
            false if flags.control.model_control_mode == Mode::OnDemand => Some(
                "a gateway knows only the models that are loaded, so a worker cannot load on demand; use explicit mode",
            ),
            false if !has_models => Some("a worker needs a model or --model-repository"),
            false if flags.access.guards_inference() && cluster.cluster_secret.is_none() => Some(
                "this worker asks its callers for a key, but anyone who can read its NATS could call it as a gateway; give every member the same --cluster-secret",
            ),
            _ if cluster.cluster_secret.as_deref() == Some("") => Some("--cluster-secret is empty"),
            _ => None,
        };
        problem.map_or(Ok(()), |problem| Err(Error::invalid(problem)))?;
        if !cluster.is_gateway()
            && (cluster.router.is_some() || cluster.prefill_threshold.is_some())
        {
            tracing::warn!(
                "--router and --prefill-threshold have no effect on a worker; give them to the gateways"
            );
        }
        if cluster.is_gateway() && cluster.stall_timeout_secs.is_some() {
            tracing::warn!(
                "--stall-timeout-secs has no effect on a gateway; give it to the workers"
            );
        }
        let stall_timeout_secs = cluster.stall_timeout_secs.unwrap_or(USUAL_STALL_TIMEOUT_SECS);
        let settings = Settings {
            name: cluster.name()?,
            role: match cluster.role {
                None | Some(RoleName::Worker) => Role::Worker,
                Some(RoleName::Prefill) => Role::Prefill,
                Some(RoleName::Decode) => Role::Decode,
                Some(RoleName::Gateway) => Role::Gateway,
            },
            secret: cluster.cluster_secret.clone().map(String::into_bytes),
            policy: match cluster.router {
                None | Some(RouterName::Kv) => Policy::Kv,
                Some(RouterName::RoundRobin) => Policy::RoundRobin,
                Some(RouterName::Random) => Policy::Random,
            },
            prefill_threshold: cluster.prefill_threshold.unwrap_or(USUAL_THRESHOLD),
            stall_timeout: Duration::from_secs(stall_timeout_secs.into()),
            limits: flags.limits.queue(),
            threads,
        };
        Ok(Some(Self { options: cluster.options(url)?, settings }))
    }

    /// Before the models load, so that a fault here is reported early.
    pub async fn connect(self, Flags { cluster, network, tls, .. }: &Flags) -> Result<Connected> {
        let tls = tls.for_data_plane()?;
        let host = cluster.data_plane_host.as_ref().unwrap_or(&network.host);
        let plane = Bound::new(PLANE, host, cluster.data_plane_port.unwrap_or(0), false)?;
        let bus = Member::connect(&self.options).await?;
        let (mut address, outward): (SocketAddr, _) = (plane.address, bus.local_address().await);
        if address.ip().is_unspecified() {
            address.set_ip(outward.ok_or_else(|| {
                Error::invalid("cannot tell this machine's address; give --data-plane-host")
            })?);
        } else if address.ip().is_loopback() && outward.is_some_and(|ip| !ip.is_loopback()) {
            tracing::warn!(
                "only members on this machine can reach {address}; for others, set --data-plane-host"
            );
        }
        let name = tls.as_ref().map(|tls| tls.identity().name(address.ip()));
        let address = despina_plane::dialer::join(name.as_deref(), address);
        Ok(Connected { bus, settings: self.settings, plane, tls, address })
    }
}

impl Connected {
    /// Gives its data plane too, with the address that others have for it.
    pub async fn start(
        self,
        ports: &Ports<'_>,
        changes: Changes,
    ) -> Result<(Arc<Member>, (Port, String))> {
        let (Self { bus, settings, plane, tls, address }, server) = (self, ports.server);
        let models = Arc::clone(&server.models);
        let member =
            Member::new(bus, settings, address.clone(), models, server.references.ends(), changes)
                .await?;
        let settling = Arc::clone(&member);
        let _ = server.after_change.set(Box::new(move || {
            let member = Arc::clone(&settling);
            Box::pin(async move { member.settle().await })
        }));
        ports.member.get_or_init(|| Arc::clone(&member));
        Ok((Arc::clone(&member), (ports.port(plane, Frontend::Plane(member), tls), address)))
    }
}

pub async fn announce(ports: &Ports<'_>, member: &Arc<Member>, address: String) -> Result<()> {
    let (server, options) = (Arc::clone(ports.server), ports.grpc.clone());
    let (observer, is_gateway) = (Arc::clone(&ports.observer), ports.flags.cluster.is_gateway());
    let handle = move |mut request| {
        let grpc = Grpc::detached(Arc::clone(&server), &options, &address);
        let exchange = observer.begin(&mut request, Protocol::Grpc);
        let response = exchange.answer(call(&grpc, request, is_gateway));
        async { response.await.unwrap_or_else(|never| match never {}).map(Body::new) }
    };
    member.announce(handle).await?;
    say(format_args!("Joined the cluster as {}", member.name()));
    Ok(())
}

/// A gRPC call, which on a gateway may pick its worker and is told of it.
pub fn call<B>(
    grpc: &Grpc,
    mut request: Request<B>,
    is_gateway: bool,
) -> BoxFuture<Response<Body>, Infallible>
where
    B: hyper::body::Body<Data = Bytes, Error: Into<StdError> + Display + Send>
        + Unpin
        + Send
        + 'static,
{
    if !is_gateway {
        return grpc.handle(request);
    }
    let routing = begin_routing(&mut request);
    let response = grpc.handle(request);
    Box::pin(async move {
        let mut response = response.await?;
        name_worker(&routing, response.headers_mut());
        Ok(response.map(|body| Body::new(WorkerInTrailers { routing, body })))
    })
}
