//! The handle through which the rest of the server reaches a running language model.

use std::sync::{Arc, mpsc};

use bytemuck::must_cast_slice;
use despina_core::{
    Reply,
    backend::{Health, Job, Scheduler, StartContext},
    kv_events::KvEventLog,
    metrics::Metric,
    resume::{CacheTask, PageKey, Resumable, ResumeRequest, TransferCount},
    scheduler::QueueQuota,
};
use despina_placement::InstanceHealth;
use despina_tensor::Result;
use parking_lot::Mutex;

use crate::{
    engine_core::{EngineCore, InstanceSetup},
    engine_loop::{self, EngineInbox, EngineMessage},
    input_processor::{InputProcessor, Submission, UnreadRequest},
    instances::Instances,
    metrics::Metrics,
    threads::ModelThreads,
};

/// A request of this size or more counts as large. A smaller one is tokenised in a few milliseconds.
const LARGE_REQUEST_BYTES: usize = 32 << 10;

/// Passes requests to a model's threads, which end after it is dropped.
///
/// Each instance has a thread that runs its engine. One more tokenises small requests, and another
/// large ones. So a long prompt stalls no stream, and holds up no short prompt.
pub struct EngineClient {
    small_requests: mpsc::Sender<UnreadRequest>,
    large_requests: mpsc::Sender<UnreadRequest>,
    /// Counts the requests that have not started, wherever they are. This bounds the channels.
    backlog: QueueQuota,
    /// The metrics of each instance. Transfers between workers are counted with the first.
    metrics: Vec<Arc<Mutex<Metrics>>>,
    instances: Arc<Instances>,
    kv_events: Option<Arc<KvEventLog>>,
}

impl EngineClient {
    /// Starts the model's threads.
    pub fn start(
        context: &StartContext<'_>,
        cores: Vec<EngineCore>,
        setup: &InstanceSetup,
        shares_prefixes: bool,
    ) -> Result<Self> {
        let InstanceSetup { language, kv_events, threads, .. } = setup;
        let metrics = cores.iter().map(|core| Arc::clone(&core.metrics)).collect();
        let health = cores.iter().map(EngineCore::health).collect();
        let inboxes = cores.into_iter().map(|core| start_engine_loop(context, core, threads));
        let instances = Arc::new(Instances::new(inboxes.collect::<Result<_>>()?, health));
        let processor =
            InputProcessor::new(Arc::clone(language), Arc::clone(&instances), shares_prefixes);
        Ok(Self {
            small_requests: processor.clone().start(threads)?,
            large_requests: processor.start(threads)?,
            backlog: QueueQuota::new(context.limits),
            metrics,
            instances,
            kv_events: kv_events.clone(),
        })
    }

    /// Passes a request to the input processor for its size, or refuses it if the backlog is full.
    fn enqueue(&self, submission: Submission, byte_size: usize, reply: Reply) {
        if let Some(failure) = InstanceHealth::failure_of_all(&self.instances.health) {
            return reply.finish(Err(failure.clone()));
        }
        let is_small = byte_size < LARGE_REQUEST_BYTES;
        let processor = if is_small { &self.small_requests } else { &self.large_requests };
        match self.backlog.enter(byte_size) {
            // If the threads have gone, dropping the reply answers the request.
            Ok(permit) => drop(processor.send(UnreadRequest { submission, reply, permit })),
            Err(full) => reply.finish(Err(full)),
        }
    }
}

fn start_engine_loop(
    context: &StartContext<'_>,
    core: EngineCore,
    threads: &ModelThreads,
) -> Result<EngineInbox> {
    let (sender, messages) = mpsc::channel();
    let sender = Arc::new(sender);
    if let Some(gpu_lease) = core.gpu_lease() {
        // The waker lives as long as the loop, and so must not keep its channel open.
        let sender = Arc::downgrade(&sender);
        gpu_lease.set_waker(move || {
            if let Some(sender) = sender.upgrade() {
                let _ = sender.send(EngineMessage::GpuChanged);
            }
        });
    }
    let model_lease = context.lease.clone();
    let thread = threads.spawn(context.signature.name(), move || {
        engine_loop::run(core, &messages);
        drop(model_lease);
    })?;
    Ok(EngineInbox::new(sender, thread))
}

impl Scheduler for EngineClient {
    fn submit(&self, Job { request, reply, .. }: Job) {
        // Inputs in a client's shared memory count too, since they are copied as they are read.
        let input_bytes = request.inputs.iter().map(|input| input.tensor.buffer().len());
        let byte_size = request.byte_size().max(input_bytes.sum());
        self.enqueue(Submission::Inputs(request), byte_size, reply);
    }

    fn resumable(&self) -> Option<&dyn Resumable> {
        self.kv_events.is_some().then_some(self)
    }

    /// Does nothing, since no request ever waits for a batch to fill.
    fn stop_delaying(&self) {}

    fn metrics(&self) -> Vec<Metric> {
        let instances = self.metrics.iter().map(|metrics| metrics.lock().clone());
        Metrics::of_model(instances).read(self.backlog.requests())
    }

    fn health(&self) -> Health {
        InstanceHealth::of_model(&self.instances.health)
    }
}

impl Resumable for EngineClient {
    fn resume(&self, request: ResumeRequest, reply: Reply) {
        let byte_size = request.byte_size;
        self.enqueue(Submission::Resumed(Box::new(request)), byte_size, reply);
    }

    fn kv_events(&self) -> &Arc<KvEventLog> {
        self.kv_events.as_ref().expect("only a model that has a log is offered as resumable")
    }

    fn with_cache(&self, keys: &[PageKey], task: CacheTask) {
        self.instances.holder_of(must_cast_slice(keys)).send(EngineMessage::CacheTask(task));
    }

    fn count_transfer(&self, count: TransferCount) {
        let mut metrics = self.metrics[0].lock();
        metrics.imported_tokens += count.tokens as u64;
        metrics.streamed_bytes += count.streamed_bytes as u64;
        metrics.cuda_ipc_bytes += count.cuda_ipc_bytes as u64;
    }

    fn count_failed_transfer(&self) -> u64 {
        let mut metrics = self.metrics[0].lock();
        metrics.failed_transfers += 1;
        metrics.failed_transfers
    }
}
