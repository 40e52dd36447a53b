//! What a backend implements, from the outside in.
//!
//! A [`Backend`] reads a model's files and gives a [`Plan`]; starting the plan gives a
//! [`Scheduler`], which takes [`Job`]s. Most backends need no scheduler of their own: they hand
//! their instances to [`crate::scheduler::start`].

mod provider;
mod registry;
mod traits;

use std::{any::Any, path::Path, sync::Arc};

use despina_proto::{ModelConfig, ModelInstanceGroup};
use despina_tensor::{Error, Result};
use despina_text::TextInterface;

pub(crate) use self::registry::BackendChoice;
pub use self::{
    provider::{BackendList, BackendNames, BackendProvider, BackendQuery, Criterion, Provided},
    registry::BackendRegistry,
    traits::{BackendTraits, OptionalField},
};
use crate::{
    Reply, Request, Signature,
    config::Draft,
    labels::Labels,
    metrics::Metric,
    resume::Resumable,
    scheduler::{Handover, Limiter, QueueLimits},
    sequence::{SequenceKey, SequenceLanes, Statefulness},
};
pub use crate::{
    cancellation::{Cancellation, OnCancel},
    footprint::Alive,
};

pub trait Backend: Send + Sync {
    fn info(&self) -> BackendInfo;

    fn traits(&self) -> BackendTraits {
        BackendTraits::default()
    }

    /// Returns whether a config's `backend` or `platform` field refers to this backend.
    fn is_named_by(&self, config: &ModelConfig) -> bool {
        let BackendInfo { name, platform, .. } = self.info();
        config.backend == name || (!platform.is_empty() && config.platform == platform)
    }

    /// Whether a folder with no default file, for a config that names no backend, is this one's.
    fn recognises(&self, _config: &ModelConfig, _version_folder: &Path) -> bool {
        false
    }

    /// How many GPUs its instances can use, which is at least one, or why they can use none.
    fn gpus(&self) -> Result<u32> {
        Err(Error::unsupported(format!("backend '{}' has no instances on a GPU", self.info().name)))
    }

    /// Whether each of its models has a [`TextInterface`].
    fn has_text(&self) -> bool {
        false
    }

    /// Notes on the draft what this backend cannot do, as far as the config alone tells.
    fn check(&self, draft: &mut Draft);

    /// Checks the config against the files in `version_folder`, completes it where
    /// [`Draft::may_complete`], and notes each fault on the draft.
    ///
    /// Without `may_download`, it fetches nothing and runs none of the model, and gives `None` if it
    /// would have to.
    fn plan(
        &self,
        draft: &mut Draft,
        version_folder: &Path,
        may_download: bool,
    ) -> Result<Option<Box<dyn Plan>>>;
}

#[derive(Clone, Copy)]
pub struct BackendInfo {
    /// What `backend` says in a config.
    pub name: &'static str,
    /// What `platform` says in a config. If empty, it may say anything.
    pub platform: &'static str,
    pub default_file: &'static str,
    pub default_instances: i32,
    /// Whether an input may come with a batch dimension of 1 that the config does not have.
    pub takes_batch_of_one: bool,
}

impl BackendInfo {
    fn names(self) -> BackendNames {
        BackendNames { name: self.name, platform: self.platform, default_file: self.default_file }
    }
}

pub trait Plan {
    /// About what it will [count](Alive::count), so that room can be made first.
    fn likely_bytes(&self, _config: &ModelConfig) -> usize {
        0
    }

    /// Whether the model gets its inputs in the caller's order, and its outputs reach the caller in
    /// the model's order. Otherwise inputs are in the config's order, and outputs in the request's.
    fn keeps_order(&self) -> bool {
        false
    }

    /// Whether another server answers, for which it matters whether a caller named outputs or a version.
    fn is_proxy(&self) -> bool {
        false
    }

    /// Whether each batch must hold the requests of one tenant, because the model may pass something
    /// of one request, such as an error's text, to the others.
    fn separates_tenants(&self) -> bool {
        false
    }

    /// The labels of an output that has no file of its own.
    fn inherited_labels(&self, _output: &str) -> Option<Labels> {
        None
    }

    /// Loads and warms the model. It serves as soon as this returns.
    fn start(self: Box<Self>, context: &Context<'_>) -> Result<Started>;
}

pub struct Context<'a> {
    pub config: &'a ModelConfig,
    pub signature: &'a Arc<Signature>,
    /// The model's folder, which holds the version folders.
    pub folder: &'a Path,
    pub version: u64,
    pub limits: QueueLimits,
    pub limiter: Option<&'a Arc<Limiter>>,
    pub alive: &'a Alive,
    pub lanes: &'a Arc<SequenceLanes>,
    /// The same as the draft's, from which the plan was made.
    pub cancellation: &'a Cancellation,
    pub(crate) handover: &'a Handover,
}

impl Context<'_> {
    /// Whether the instance at this place among the config's [`places`] is running already, and must
    /// not be started. That is never so unless the backend [keeps instances](BackendTraits::keeps_instances).
    pub fn is_kept(&self, at: usize) -> bool {
        self.handover.is_kept(at)
    }

    /// The scheduler that the backend gave for the instances that are running, if they go on beside
    /// the new ones and it is a `T`.
    pub fn earlier_scheduler<T: Any>(&self) -> Option<&T> {
        self.handover.earlier.as_ref()?.scheduler()
    }

    /// For each instance, its GPU if it has one.
    pub fn instances(&self) -> Vec<Option<u32>> {
        places(self.config).into_iter().map(|(_, gpu)| gpu).collect()
    }
}

/// For each instance, its group, and its GPU if it has one.
pub fn places(config: &ModelConfig) -> Vec<(&ModelInstanceGroup, Option<u32>)> {
    let groups = config.instance_group.iter().filter(|group| !group.passive);
    Vec::from_iter(groups.flat_map(|group| {
        let gpus = group.gpus.iter().map(|gpu| Some(gpu.unsigned_abs()));
        let gpus = gpus.chain(group.gpus.is_empty().then_some(None));
        gpus.flat_map(move |gpu| vec![(group, gpu); group.count.max(0) as usize])
    }))
}

pub struct Started {
    /// What runs the model, for the log.
    pub engine: String,
    pub scheduler: Box<dyn Scheduler>,
    /// What a frontend needs in order to call the model with text, such as its tokenizer.
    pub text: Option<TextInterface>,
}

/// Dropping a scheduler must not block. It finishes the jobs that it has, and then frees the model.
pub trait Scheduler: Any + Send + Sync {
    /// Does not wait, and keeps the order of calls.
    fn submit(&self, job: Job);

    /// Stops waiting for batches to fill, because no more work is coming.
    fn stop_delaying(&self);

    fn metrics(&self) -> Vec<Metric> {
        Vec::new()
    }

    fn health(&self) -> Health {
        Health::Ready
    }

    /// Whether it keeps state for callers between their requests. A stopping server waits until no
    /// model does, and meanwhile takes the later steps of sequences that have begun.
    fn has_open_sequences(&self) -> bool {
        false
    }

    /// Whether a sequence is open and has no slot. `None` means that it cannot tell.
    fn waits_for_slot(&self, _sequence: &SequenceKey) -> Option<bool> {
        None
    }

    fn statefulness(&self) -> Statefulness {
        Statefulness::Stateless
    }

    /// A step of this sequence was lost on its way here. The steps that were submitted before it still
    /// run, and later ones are refused up to the next start.
    fn abort_sequence(&self, _sequence: &SequenceKey) {}

    /// Returns the means to move its generations between workers, if it has them.
    fn resumable(&self) -> Option<&dyn Resumable> {
        None
    }

    /// Whether its code or config names this model, as one that it may call.
    fn names_model(&self, _name: &str) -> bool {
        false
    }

    /// Whether its requests may look up other models, which a stopping server then keeps for them.
    fn may_call_models(&self) -> bool {
        false
    }
}

/// From best to worst, each with its reason.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Ready,
    /// It is not ready, but some of its instances serve.
    Weakened(String),
    Down(String),
}

impl Health {
    pub fn is_down(&self) -> bool {
        matches!(self, Self::Down(_))
    }

    pub fn problem(self) -> Option<String> {
        match self {
            Self::Ready => None,
            Self::Weakened(why) | Self::Down(why) => Some(why),
        }
    }

    pub fn about(mut self, model: &str) -> Self {
        if let Self::Weakened(why) | Self::Down(why) = &mut self {
            *why = format!("model '{model}' is not ready: {why}");
        }
        self
    }
}

/// A request that fits the model's signature.
pub struct Job {
    /// Its inputs are in the model's shapes, and in the config's order unless the plan
    /// [keeps the caller's](Plan::keeps_order). Its list of outputs has moved to [`Reply::outputs`].
    pub request: Request,
    /// The size of its batch dimension, or 1 if the model has none.
    pub rows: usize,
    pub reply: Reply,
}

impl Job {
    /// Checks a request. One that does not fit has been answered by the time this returns.
    pub(crate) fn admit(
        signature: &Signature,
        mut request: Request,
        mut reply: Reply,
    ) -> Option<Self> {
        request.names_outputs = !request.outputs.is_empty();
        let rows = match signature.admit(&mut request) {
            Ok(rows) => rows,
            Err(error) => {
                reply.finish(Err(error));
                return None;
            }
        };
        let delivery = reply.delivery_mut();
        delivery.rows = rows;
        delivery.outputs = std::mem::take(&mut request.outputs);
        if let Some(outbox) = request.outbox.take() {
            let unplaced =
                delivery.outputs.iter_mut().filter(|output| output.destination.is_none());
            unplaced.for_each(|output| output.outbox = Some(Arc::clone(&outbox)));
        }
        for input in &request.inputs {
            if let despina_tensor::Buffer::Shared(lease) = input.tensor.buffer() {
                delivery.sources.push(lease.clone());
            }
        }
        Some(Self { request, rows, reply })
    }

    /// The size of its inputs and destinations that are on a GPU.
    pub fn device_bytes(&self) -> usize {
        let inputs = self.request.inputs.iter().map(|input| input.tensor.buffer());
        let outputs = self.reply.outputs().iter().filter_map(|output| output.destination.as_ref());
        (inputs.filter_map(|buffer| buffer.device().map(|_| buffer.len())))
            .chain(outputs.filter_map(|lease| lease.device().map(|_| lease.byte_size())))
            .sum()
    }
}

/// Returns whether a model that runs elsewhere lists the inputs of our own language models, and so
/// [takes token ids](despina_text::Language::takes_token_ids).
pub fn lists_token_inputs(config: &ModelConfig) -> bool {
    let is_listed = |name| config.input.iter().any(|input| input.name == name);
    is_listed("input_ids") && is_listed("return_num_cached_tokens")
}

/// The config, in JSON, of a model that has no folder and is only a source, such as a hub id.
pub fn config_for(source: &str) -> String {
    serde_json::json!({"parameters": {"model": {"string_value": source}}}).to_string()
}

/// Undoes [`config_for`].
pub fn source_of<'a>(config: &'a ModelConfig, version_folder: &Path) -> Option<&'a str> {
    let source = config.parameters.get("model").filter(|_| version_folder.as_os_str().is_empty());
    source.map(|source| source.string_value.as_str())
}

/// A file with this after its name stands for the model file, and holds the address to get it from.
pub const REFERENCE_SUFFIX: &str = ".ref";

fn has_model_file(version_folder: &Path, file: &str) -> bool {
    let has =
        |name: &str| !version_folder.as_os_str().is_empty() && version_folder.join(name).exists();
    has(file) || has(&format!("{file}{REFERENCE_SUFFIX}"))
}
