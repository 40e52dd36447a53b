//! A model's `dynamic_batching`, in the batcher's terms.

use std::{collections::BTreeMap, time::Duration};

use despina_proto::{
    ModelConfig, ModelDynamicBatching, ModelQueuePolicy, model_config::SchedulingChoice,
    model_queue_policy::TimeoutAction,
};

/// The bounds on each model's queue, whatever its config says or omits.
#[derive(Clone, Copy)]
pub struct QueueLimits {
    /// Applies unless the config has a `max_queue_size`.
    pub requests: usize,
    pub bytes: usize,
}

impl QueueLimits {
    pub const DEFAULT: Self = Self { requests: 4096, bytes: 512 << 20 };
}

pub(super) struct Policy {
    /// 1 sends each request alone, whatever its own rows.
    pub max_rows: usize,
    pub preferred_rows: Vec<usize>,
    pub max_delay: Duration,
    pub preserve_ordering: bool,
    pub limits: QueueLimits,
    priority_levels: u64,
    default_priority: u64,
    default_level: Level,
    levels: BTreeMap<u64, Level>,
}

/// The rules for one priority.
#[derive(Clone, Copy)]
pub(super) struct Level {
    pub max_requests: Option<usize>,
    /// Whether a request that times out goes behind the others in place of failing.
    pub delays: bool,
    timeout: Option<Duration>,
    allows_override: bool,
}

impl Policy {
    pub fn new(config: &ModelConfig, limits: QueueLimits) -> Self {
        let unbatched = ModelDynamicBatching::default();
        let (batching, max_rows) = match &config.scheduling_choice {
            Some(SchedulingChoice::DynamicBatching(batching)) => {
                (batching, config.max_batch_size.max(1))
            }
            _ => (&unbatched, 1),
        };
        let mut preferred_rows: Vec<_> =
            batching.preferred_batch_size.iter().map(|&rows| rows as usize).collect();
        if preferred_rows.is_empty() {
            preferred_rows.push(max_rows as usize);
        }
        preferred_rows.sort_unstable();
        Self {
            max_rows: max_rows as usize,
            preferred_rows,
            max_delay: micros(batching.max_queue_delay_microseconds),
            preserve_ordering: batching.preserve_ordering,
            limits,
            priority_levels: batching.priority_levels,
            default_priority: batching.default_priority_level,
            default_level: Level::new(&batching.default_queue_policy.unwrap_or_default()),
            levels: batching
                .priority_queue_policy
                .iter()
                .map(|(&at, policy)| (at, Level::new(policy)))
                .collect(),
        }
    }

    /// As in Triton, a priority that the model lacks means its default.
    pub fn priority(&self, requested: u64) -> u64 {
        if (1..=self.priority_levels).contains(&requested) {
            requested
        } else {
            self.default_priority
        }
    }

    pub fn level(&self, priority: u64) -> Level {
        *self.levels.get(&priority).unwrap_or(&self.default_level)
    }

    pub fn has_timeouts(&self) -> bool {
        let mut levels = self.levels.values().chain([&self.default_level]);
        levels.any(|level| level.timeout.is_some() || level.allows_override)
    }
}

impl Level {
    fn new(policy: &ModelQueuePolicy) -> Self {
        Self {
            max_requests: (policy.max_queue_size > 0).then_some(policy.max_queue_size as usize),
            delays: policy.timeout_action() == TimeoutAction::Delay,
            timeout: Some(micros(policy.default_timeout_microseconds))
                .filter(|timeout| !timeout.is_zero()),
            allows_override: policy.allow_timeout_override,
        }
    }

    /// A request may shorten its wait, and never lengthen it.
    pub fn timeout(&self, requested: Option<Duration>) -> Option<Duration> {
        let requested =
            requested.filter(|_| self.allows_override).map(|timeout| timeout.min(FOREVER));
        requested.into_iter().chain(self.timeout).min()
    }
}

/// Long enough to mean never, and short enough to add to an `Instant`.
const FOREVER: Duration = Duration::from_secs(1 << 30);

pub(super) fn micros(count: u64) -> Duration {
    Duration::from_micros(count).min(FOREVER)
}
