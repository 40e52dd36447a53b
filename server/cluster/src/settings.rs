//! What a member is told on its command line.

use std::time::Duration;

use despina_bus::Role;
use despina_core::scheduler::QueueLimits;

use crate::router::RoutingPolicy;

/// The settings of one member of a cluster.
pub struct MemberSettings {
    pub name: String,
    pub role: Role,
    /// The cluster's secret. If it is `None`, members share a generated secret through NATS.
    pub secret: Option<Vec<u8>>,
    pub policy: RoutingPolicy,
    /// The fewest uncached tokens for which a prompt goes to a prefill worker.
    pub prefill_threshold: usize,
    /// How long a worker's model may leave all its requests unanswered before gateways avoid it.
    pub stall_timeout: Duration,
    /// The limits on a gateway's in-flight requests for each model.
    pub limits: QueueLimits,
    /// How many of one model's requests a gateway tokenizes or encodes at once.
    pub threads: usize,
}
