//! The second half of a version's load: a backend's plan, what it is started with, and what it returns.

use std::{
    any::Any,
    iter,
    path::Path,
    sync::{Arc, OnceLock},
};

use despina_proto::{ModelConfig, ModelInstanceGroup};
use despina_tensor::Result;
use despina_text::TextInterface;

use super::{Cancellation, ModelLease, Scheduler};
use crate::{
    Signature,
    labels::Labels,
    scheduler::{QueueLimits, RateLimiter, SchedulerHandover},
    sequence::SequenceLanes,
};

/// A version whose files a backend has read and checked, and that is not running yet.
pub trait LoadPlan {
    /// Estimates the memory that the model will [report](ModelLease::add_bytes), so that room can be made first.
    fn estimated_bytes(&self, _config: &ModelConfig) -> usize {
        0
    }

    /// Returns whether the model gets its inputs in the caller's order, and its outputs reach the caller
    /// in the model's order. Otherwise inputs are in the config's order, and outputs in the request's.
    fn keeps_order(&self) -> bool {
        false
    }

    /// Returns whether another server answers the requests. That server must learn whether the caller
    /// named any outputs, or a version.
    fn is_proxy(&self) -> bool {
        false
    }

    /// Returns whether each batch must hold the requests of one tenant, because the model may pass
    /// something of one request, such as an error's text, to the others.
    fn separates_tenants(&self) -> bool {
        false
    }

    /// Returns the labels of an output that has no label file of its own.
    fn inherited_labels(&self, _output: &str) -> Option<Labels> {
        None
    }

    /// Loads the model and warms it up. The model serves as soon as this returns.
    fn start(self: Box<Self>, context: &StartContext<'_>) -> Result<StartedModel>;
}

/// Everything that a plan is given when it starts.
pub struct StartContext<'a> {
    /// The completed config.
    pub config: &'a ModelConfig,
    pub signature: &'a Arc<Signature>,
    /// The model's folder, which holds the version folders.
    pub folder: &'a Path,
    pub version: u64,
    /// The limits of the model's queue.
    pub limits: QueueLimits,
    /// The rate limiter, if the server has one.
    pub limiter: Option<&'a Arc<RateLimiter>>,
    /// The scheduler keeps a clone of this for as long as it holds work or memory.
    pub lease: &'a ModelLease,
    /// The server's state of the sequences that models pass on to others.
    pub sequence_lanes: &'a Arc<SequenceLanes>,
    /// The same cancellation as that of the draft from which the plan was made.
    pub cancellation: &'a Cancellation,
    pub(crate) handover: &'a SchedulerHandover,
    pub(crate) actual_groups: OnceLock<Vec<ModelInstanceGroup>>,
}

impl StartContext<'_> {
    /// Returns whether the instance with this index among the config's [placements](super::instance_placements) is running
    /// already, and must not be started. That is never so unless the backend
    /// [keeps instances](super::BackendTraits::keeps_instances).
    pub fn is_kept(&self, index: usize) -> bool {
        self.handover.is_kept(index)
    }

    /// Returns the scheduler that the backend made for the running instances, if those go on beside the
    /// new ones and it is a `T`.
    pub fn earlier_scheduler<T: Any>(&self) -> Option<&T> {
        self.handover.earlier.as_ref()?.scheduler()
    }

    /// Replaces the instance groups of the config that clients are shown. It is for a backend that
    /// learns only as it starts where the model runs.
    pub fn report_instance_groups(&self, groups: Vec<ModelInstanceGroup>) {
        self.actual_groups.get_or_init(|| groups);
    }

    /// Returns, for each instance, its GPU if it has one.
    pub fn instances(&self) -> Vec<Option<u32>> {
        instance_placements(self.config).into_iter().map(|(_, gpu)| gpu).collect()
    }
}

/// Returns the placement of each instance: its group, and its GPU if it has one. A group has `count`
/// instances on each of its GPUs, and a passive group has none.
pub fn instance_placements(config: &ModelConfig) -> Vec<(&ModelInstanceGroup, Option<u32>)> {
    let mut placements = Vec::new();
    for group in config.instance_group.iter().filter(|group| !group.passive) {
        let count = group.count.max(0) as usize;
        if group.gpus.is_empty() {
            placements.extend(iter::repeat_n((group, None), count));
        }
        for gpu in &group.gpus {
            placements.extend(iter::repeat_n((group, Some(gpu.unsigned_abs())), count));
        }
    }
    placements
}

/// A model that is ready to serve.
pub struct StartedModel {
    /// A description of what runs the model, for the log.
    pub engine: String,
    pub scheduler: Box<dyn Scheduler>,
    /// What a frontend needs in order to call the model with text, such as its tokenizer.
    pub text: Option<TextInterface>,
}
