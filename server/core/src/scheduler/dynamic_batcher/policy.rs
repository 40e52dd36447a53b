//! Reads a config's `dynamic_batching` into the rules that the queue follows.

use std::{collections::BTreeMap, time::Duration};

use despina_proto::{
    ModelConfig, ModelDynamicBatching, ModelQueuePolicy, model_config::SchedulingChoice,
    model_queue_policy::TimeoutAction,
};

use crate::scheduler::{
    duration::{FOREVER, capped_micros},
    quota::QueueLimits,
};

/// The rules for a model's queue and batches.
pub(super) struct BatchPolicy {
    /// The most rows in a batch of several requests. It is 1 without `dynamic_batching`, so that
    /// each request runs alone, however many rows it has.
    pub max_batch_size: usize,
    /// The preferred batch sizes, in rising order. If the config lists none, the maximum is
    /// preferred.
    pub preferred_batch_sizes: Vec<usize>,
    /// How long a request may wait for its batch to grow.
    pub max_queue_delay: Duration,
    pub preserve_ordering: bool,
    pub limits: QueueLimits,
    priority_levels: u64,
    default_priority: u64,
    default_queue_policy: QueuePolicy,
    priority_queue_policies: BTreeMap<u64, QueuePolicy>,
}

/// The rules for the requests of one priority level.
#[derive(Clone, Copy)]
pub(super) struct QueuePolicy {
    pub max_queue_size: Option<usize>,
    /// Whether a request that times out goes behind the others instead of being rejected.
    pub delays_on_timeout: bool,
    default_timeout: Option<Duration>,
    allows_timeout_override: bool,
}

impl BatchPolicy {
    pub fn new(config: &ModelConfig, limits: QueueLimits) -> Self {
        let unbatched = ModelDynamicBatching::default();
        let (batching, max_batch_size) = match &config.scheduling_choice {
            Some(SchedulingChoice::DynamicBatching(batching)) => {
                (batching, config.max_batch_size.max(1) as usize)
            }
            _ => (&unbatched, 1),
        };
        let mut preferred_batch_sizes: Vec<_> =
            batching.preferred_batch_size.iter().map(|&rows| rows as usize).collect();
        if preferred_batch_sizes.is_empty() {
            preferred_batch_sizes.push(max_batch_size);
        }
        preferred_batch_sizes.sort_unstable();
        let default_queue_policy = batching.default_queue_policy.unwrap_or_default();
        Self {
            max_batch_size,
            preferred_batch_sizes,
            max_queue_delay: capped_micros(batching.max_queue_delay_microseconds),
            preserve_ordering: batching.preserve_ordering,
            limits,
            priority_levels: batching.priority_levels,
            default_priority: batching.default_priority_level,
            default_queue_policy: QueuePolicy::new(&default_queue_policy),
            priority_queue_policies: batching
                .priority_queue_policy
                .iter()
                .map(|(&priority, policy)| (priority, QueuePolicy::new(policy)))
                .collect(),
        }
    }

    /// Returns a request's priority level. As in Triton, a level that the model lacks means its
    /// default.
    pub fn priority(&self, requested: u64) -> u64 {
        if (1..=self.priority_levels).contains(&requested) {
            requested
        } else {
            self.default_priority
        }
    }

    pub fn queue_policy(&self, priority: u64) -> QueuePolicy {
        *self.priority_queue_policies.get(&priority).unwrap_or(&self.default_queue_policy)
    }

    /// Returns whether any request can have a timeout.
    pub fn has_timeouts(&self) -> bool {
        let mut policies =
            self.priority_queue_policies.values().chain([&self.default_queue_policy]);
        policies.any(|policy| policy.default_timeout.is_some() || policy.allows_timeout_override)
    }

    pub fn is_preferred(&self, rows: usize) -> bool {
        self.preferred_batch_sizes.contains(&rows)
    }

    pub fn largest_preferred_size(&self) -> usize {
        self.preferred_batch_sizes.last().copied().unwrap_or(1)
    }
}

impl QueuePolicy {
    fn new(policy: &ModelQueuePolicy) -> Self {
        let default_timeout = capped_micros(policy.default_timeout_microseconds);
        Self {
            max_queue_size: (policy.max_queue_size > 0).then_some(policy.max_queue_size as usize),
            delays_on_timeout: policy.timeout_action() == TimeoutAction::Delay,
            default_timeout: (!default_timeout.is_zero()).then_some(default_timeout),
            allows_timeout_override: policy.allow_timeout_override,
        }
    }

    /// Returns a request's timeout. The request may shorten the default, and never lengthen it.
    pub fn timeout(&self, requested: Option<Duration>) -> Option<Duration> {
        match requested {
            Some(requested) if self.allows_timeout_override => {
                Some(requested.min(self.default_timeout.unwrap_or(FOREVER)))
            }
            _ => self.default_timeout,
        }
    }
}
