//! One loaded version of a model. It never changes: a reload makes another.

use std::{sync::Arc, time::Duration};

use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};
use despina_text::{Encoding, Language, TextInterface};

use crate::{
    CallContext, Name, Reply, Request, Responses, Signature,
    backend::{Health, Job, ModelLease, Scheduler},
    cache::ModelCache,
    delivery::Delivery,
    files::LoadedFiles,
    metrics::Metric,
    resume::{Resumable, ResumeRequest},
    scheduler::SchedulerHandle,
    sequence::{SequenceKey, Statefulness},
    statistics::Statistics,
    trace::{CallTrace, RequestSpans, Trace},
};

/// One loaded version of a model.
///
/// Whoever holds a model can submit to it, even after it has been unloaded or replaced. That is why
/// a reload loses no request.
pub struct Model {
    pub(crate) version: u64,
    pub(crate) config: ModelConfig,
    pub(crate) signature: Arc<Signature>,
    pub(crate) statistics: Arc<Statistics>,
    /// What runs the model, in words for the log.
    pub(crate) engine: String,
    pub(crate) load_duration: Duration,
    /// A reload that leaves the scheduler running shares it between the old model and the new.
    pub(crate) scheduler: Arc<dyn Scheduler>,
    /// The instances behind the scheduler, if the backend uses [`crate::scheduler::start`].
    pub(crate) instances: Option<SchedulerHandle>,
    pub(crate) text: Option<TextInterface>,
    pub(crate) lease: ModelLease,
    pub(crate) cache: Option<Arc<ModelCache>>,
    /// The files that the model was loaded from, or `None` for a proxy model.
    pub(crate) files: Option<LoadedFiles>,
}

impl Model {
    /// Starts a request, without waiting and in the order of calls. Every outcome, a refusal
    /// included, comes through the result; dropping the result cancels the request.
    pub fn submit(&self, request: Request) -> Responses {
        // A scheduler may run other callers' requests here, whose lines must not get this one's id.
        CallTrace::outside_log_scope(|_| self.admit(request))
    }

    /// Is [`Self::submit`] for a frontend, whose request came in a client's call.
    pub fn submit_in(&self, context: &CallContext, mut request: Request) -> Responses {
        context.apply_to(&mut request, self.name());
        self.submit(request)
    }

    /// Takes over a generation from another process. Each response carries only its progress. Like
    /// any request, it is counted and traced, and dropping the result cancels it.
    pub fn resume(&self, mut request: ResumeRequest) -> Responses {
        let (reply, responses) = self.begin_reply(&request.id, &mut request.trace);
        match self.resumable() {
            Some(model) => model.resume(request, reply),
            None => reply.finish(Err(Error::unsupported("it cannot resume a generation"))),
        }
        responses
    }

    /// Counts a new request, and begins its span. `trace` then names the place inside that span.
    fn begin_reply(&self, id: &str, trace: &mut Option<Arc<Trace>>) -> (Reply, Responses) {
        let record = trace.as_mut().and_then(|trace| RequestSpans::begin(self, id, trace));
        let delivery = Delivery::new(Arc::clone(&self.signature));
        let (mut reply, responses) = Reply::new(delivery, Arc::clone(&self.statistics));
        reply.record = record;
        (reply, responses)
    }

    /// Checks a request, and passes it to the response cache or to the scheduler.
    fn admit(&self, mut request: Request) -> Responses {
        let (reply, responses) = self.begin_reply(&request.id, &mut request.trace);
        let sequence = SequenceKey::of(&request);
        match (Job::admit(&self.signature, request, reply), &self.cache) {
            (Some(job), Some(cache)) => cache.submit(job, &self.scheduler),
            (Some(job), None) => self.scheduler.submit(job),
            // The request was refused, so its sequence has missed a step.
            (None, _) => {
                if let Some(sequence) = &sequence {
                    self.abort_sequence(sequence);
                }
            }
        }
        responses
    }

    /// Returns another model with the same queue, instances, sequences and statistics.
    pub(crate) fn sharing_scheduler(&self) -> Self {
        Self {
            version: self.version,
            config: self.config.clone(),
            signature: Arc::clone(&self.signature),
            statistics: Arc::clone(&self.statistics),
            engine: self.engine.clone(),
            load_duration: self.load_duration,
            scheduler: Arc::clone(&self.scheduler),
            instances: self.instances.clone(),
            text: self.text.clone(),
            lease: self.lease.clone(),
            cache: self.cache.clone(),
            files: self.files.clone(),
        }
    }

    /// Returns whether the two are one running model, with at most another config.
    pub(crate) fn is_continued_by(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.lease.0, &other.lease.0)
    }

    pub fn statefulness(&self) -> Statefulness {
        self.scheduler.statefulness()
    }

    /// Returns whether a sequence is open and has no batch slot. `None` means that the model cannot tell.
    pub fn waits_for_slot(&self, sequence: &SequenceKey) -> Option<bool> {
        self.scheduler.waits_for_slot(sequence)
    }

    /// Ends a sequence, one of whose steps will never be submitted.
    pub fn abort_sequence(&self, sequence: &SequenceKey) {
        self.scheduler.abort_sequence(sequence);
    }

    /// Refuses a request early if the model is overloaded. A frontend calls this before it spends
    /// time on a request, since most of that time would be taken from the model for nothing.
    pub fn check_load(&self) -> Result<()> {
        if self.statistics.load_shedder.admits(self.statistics.pending()) {
            return Ok(());
        }
        Err(Error::unavailable(format!(
            "model '{}' is overloaded, and callers are giving up in its queue; try again later, or add a server",
            self.name()
        )))
    }

    pub fn name(&self) -> &Name {
        self.signature.name()
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    /// Returns the config, with every default filled in.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// Returns whether a request may get any number of responses, and not exactly one.
    pub fn is_decoupled(&self) -> bool {
        self.config.model_transaction_policy.is_some_and(|policy| policy.decoupled)
    }

    pub fn statistics(&self) -> &Statistics {
        &self.statistics
    }

    pub fn metrics(&self) -> Vec<Metric> {
        self.scheduler.metrics()
    }

    pub fn health(&self) -> Health {
        self.scheduler.health()
    }

    pub fn is_cached(&self) -> bool {
        self.cache.is_some()
    }

    /// Returns what a frontend needs in order to call the model with text, if it takes text.
    /// Holding a copy does not keep the model loaded.
    pub fn text(&self) -> Option<&TextInterface> {
        self.text.as_ref()
    }

    /// Returns the model's tokenizer, templates and limits, if it generates text.
    pub fn language(&self) -> Option<&Arc<Language>> {
        self.text()?.language()
    }

    /// Returns the model's tokenizer and limits, if it embeds or scores text.
    pub fn encoding(&self) -> Option<&Arc<Encoding>> {
        self.text()?.encoding()
    }

    /// Returns the means to move generations and KV memory, for a language model on a worker.
    pub fn resumable(&self) -> Option<&dyn Resumable> {
        self.scheduler.resumable()
    }

    pub fn engine(&self) -> &str {
        &self.engine
    }

    /// Returns the memory that the model's backend has reported.
    pub fn byte_size(&self) -> usize {
        self.lease.0.byte_size()
    }

    /// Returns whether only the table of models holds it, and unloading it would take nothing from a caller.
    pub(crate) fn is_idle(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) == 1
            && !self.statistics.is_busy()
            && !self.scheduler.has_open_sequences()
    }

    /// Returns a hash of the files that the model was loaded from, without its config.
    /// Equal copies on two machines have the same hash.
    ///
    /// Unless the loader [hashes files](crate::repository::Loader::hashes_files), the first call reads
    /// them all, and returns `None` if they have changed since the load. A proxy model has none.
    pub fn content_digest(&self) -> Option<[u8; 32]> {
        self.files.as_ref()?.digest().map(|digest| *digest.as_bytes())
    }

    /// Returns the models of an ensemble's steps. Any other model has none.
    pub fn steps(&self) -> &[Arc<Self>] {
        crate::ensemble::step_models(self)
    }

    pub fn may_call_models(&self) -> bool {
        self.scheduler.may_call_models()
    }

    /// Returns whether the model's code or config names another model, as one that it may call.
    pub fn names_model(&self, name: &str) -> bool {
        self.scheduler.names_model(name)
    }

    pub fn load_duration(&self) -> Duration {
        self.load_duration
    }
}
