//! The flags that make a server a member of a cluster.

use std::{path::PathBuf, time::Duration};

use clap::{Args, ValueEnum, builder::RangedU64ValueParser};
use despina_base::text_file;
use despina_cluster::{
    DEFAULT_NAMESPACE, MemberSettings, NatsOptions, Role, router::RoutingPolicy,
};
use despina_core::scheduler::QueueLimits;
use despina_tensor::{Error, Quoted, Result};

const DEFAULT_PREFILL_THRESHOLD: usize = 128;
const DEFAULT_STALL_TIMEOUT_SECS: u32 = 120;

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// Join the cluster on this NATS: nats:// or tls://, [USER:PASSWORD@|TOKEN@]HOST:PORT[,...]
    #[arg(long, value_name = "URL")]
    pub nats_url: Option<String>,

    /// Which of the clusters on that NATS [default: default]
    #[arg(long, value_name = "NAME", requires = "nats_url")]
    namespace: Option<String>,

    /// [default: worker]
    #[arg(long, requires = "nats_url")]
    role: Option<RoleFlag>,

    /// How a gateway chooses a worker [default: kv]
    #[arg(long, requires = "nats_url")]
    router: Option<RouterFlag>,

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
    pub data_plane_host: Option<String>,

    /// [default: any free one]
    #[arg(long, value_name = "PORT", requires = "nats_url")]
    pub data_plane_port: Option<u16>,

    /// What members prove themselves with [default: a generated one, shared through NATS]
    #[arg(long, value_name = "SECRET", requires = "nats_url", allow_hyphen_values = true)]
    pub cluster_secret: Option<String>,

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
enum RoleFlag {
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
enum RouterFlag {
    /// By cached prompt and load; for models with no prompt, by load
    Kv,
    RoundRobin,
    Random,
}

impl ClusterFlags {
    /// Returns whether the server is to join a cluster.
    pub fn is_on(&self) -> bool {
        self.nats_url.is_some()
    }

    pub fn is_gateway(&self) -> bool {
        self.role == Some(RoleFlag::Gateway)
    }

    /// Warns of each flag that is meant for another role than this server's.
    pub fn warn_of_misplaced_flags(&self) {
        if !self.is_gateway() && (self.router.is_some() || self.prefill_threshold.is_some()) {
            tracing::warn!(
                "--router and --prefill-threshold have no effect on a worker; give them to the gateways"
            );
        }
        if self.is_gateway() && self.stall_timeout_secs.is_some() {
            tracing::warn!(
                "--stall-timeout-secs has no effect on a gateway; give it to the workers"
            );
        }
    }

    /// Returns the options of the connection to NATS, with their files read.
    pub fn nats_options(&self, url: &str) -> Result<NatsOptions> {
        let read = |file: &Option<PathBuf>| file.as_deref().map(text_file::read).transpose();
        let credentials = read(&self.nats_credentials)?;
        Ok(NatsOptions {
            url: url.to_owned(),
            namespace: self.namespace.clone().unwrap_or(DEFAULT_NAMESPACE.to_owned()),
            credentials: credentials.map(|text| String::from_utf8_lossy(&text).into_owned()),
            ca_certificate: read(&self.nats_ca_certificate)?,
            identity: read(&self.nats_certificate)?.zip(read(&self.nats_private_key)?),
        })
    }

    pub fn member_settings(
        &self,
        limits: QueueLimits,
        cpu_budget: usize,
    ) -> Result<MemberSettings> {
        let stall_timeout_secs = self.stall_timeout_secs.unwrap_or(DEFAULT_STALL_TIMEOUT_SECS);
        Ok(MemberSettings {
            name: self.member_name()?,
            role: match self.role {
                None | Some(RoleFlag::Worker) => Role::Worker,
                Some(RoleFlag::Prefill) => Role::Prefill,
                Some(RoleFlag::Decode) => Role::Decode,
                Some(RoleFlag::Gateway) => Role::Gateway,
            },
            secret: self.cluster_secret.clone().map(String::into_bytes),
            policy: match self.router {
                None | Some(RouterFlag::Kv) => RoutingPolicy::Kv,
                Some(RouterFlag::RoundRobin) => RoutingPolicy::RoundRobin,
                Some(RouterFlag::Random) => RoutingPolicy::Random,
            },
            prefill_threshold: self.prefill_threshold.unwrap_or(DEFAULT_PREFILL_THRESHOLD),
            stall_timeout: Duration::from_secs(stall_timeout_secs.into()),
            limits,
            threads: cpu_budget,
        })
    }

    /// Returns `--worker-name` if that is valid, or by default the host's name with a random ending.
    fn member_name(&self) -> Result<String> {
        let is_allowed = |letter: char| letter.is_ascii_alphanumeric() || "-_.".contains(letter);
        match &self.worker_name {
            Some(name) if (1..=253).contains(&name.len()) && name.chars().all(is_allowed) => {
                Ok(name.clone())
            }
            Some(name) => Err(Error::invalid(format!(
                "--worker-name takes 1 to 253 letters, digits, dots, - and _, unlike {}",
                Quoted(name)
            ))),
            None => {
                let mut host = rustix::system::uname().nodename().to_string_lossy().into_owned();
                host.retain(is_allowed);
                Ok(format!("{host}-{:08x}", despina_plane::random_id() as u32))
            }
        }
    }
}
