//! The handle through which the rest of the server reaches a running language model.

use std::sync::{Arc, mpsc};

use despina_core::{
    Reply,
    backend::{Job, Scheduler, StartContext},
    kv_events::KvEventLog,
    metrics::Metric,
    resume::{CacheTask, PageKey, Resumable, ResumeRequest, TransferCount},
    scheduler::QueueQuota,
};
use despina_engine::MemoryReservation;
use despina_tensor::Result;
use parking_lot::Mutex;

use crate::{
    engine_core::EngineCore,
    engine_loop::{self, EngineInbox, EngineMessage},
    input_processor::{InputProcessor, Submission, UnreadRequest},
    metrics::Metrics,
    threads::ModelThreads,
};

/// A request of this size or more counts as large. A smaller one is tokenised in a few milliseconds.
const LARGE_REQUEST_BYTES: usize = 32 << 10;

/// Passes requests to a model's three threads, which end after it is dropped.
///
/// One thread runs the engine, one tokenises small requests and one tokenises large ones. So a long
/// prompt stalls no stream, and holds up no short prompt.
pub struct EngineClient {
    small_requests: mpsc::Sender<UnreadRequest>,
    large_requests: mpsc::Sender<UnreadRequest>,
    /// Counts the requests that have not started, wherever they are. This bounds the channels.
    backlog: QueueQuota,
    metrics: Arc<Mutex<Metrics>>,
    engine: EngineInbox,
    kv_events: Option<Arc<KvEventLog>>,
}

impl EngineClient {
    /// Starts the model's threads. The memory `reservation` lasts until the engine has been dropped.
    pub fn start(
        context: &StartContext<'_>,
        core: EngineCore,
        reservation: Option<MemoryReservation>,
        shares_prefixes: bool,
        threads: &ModelThreads,
    ) -> Result<Self> {
        let language = Arc::clone(&core.language);
        let metrics = Arc::clone(&core.metrics);
        let kv_events = core.kv_events.clone();
        let lease = context.lease.clone();
        let (sender, messages) = mpsc::channel();
        let thread = threads.spawn(context.signature.name(), move || {
            engine_loop::run(core, &messages);
            drop(reservation);
            drop(lease);
        })?;
        let engine = EngineInbox::new(sender, thread);
        let processor = InputProcessor::new(language, engine.clone(), shares_prefixes);
        Ok(Self {
            small_requests: processor.clone().start(threads)?,
            large_requests: processor.start(threads)?,
            backlog: QueueQuota::new(context.limits),
            metrics,
            engine,
            kv_events,
        })
    }

    /// Passes a request to the input processor for its size, or refuses it if the backlog is full.
    fn enqueue(&self, submission: Submission, byte_size: usize, reply: Reply) {
        let is_small = byte_size < LARGE_REQUEST_BYTES;
        let processor = if is_small { &self.small_requests } else { &self.large_requests };
        match self.backlog.enter(byte_size) {
            // If the threads have gone, dropping the reply answers the request.
            Ok(permit) => drop(processor.send(UnreadRequest { submission, reply, permit })),
            Err(full) => reply.finish(Err(full)),
        }
    }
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
        self.metrics.lock().read(self.backlog.requests())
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

    fn with_cache(&self, _keys: &[PageKey], task: CacheTask) {
        self.engine.send(EngineMessage::CacheTask(task));
    }

    fn count_transfer(&self, count: TransferCount) {
        let mut metrics = self.metrics.lock();
        metrics.imported_tokens += count.tokens as u64;
        metrics.streamed_bytes += count.streamed_bytes as u64;
        metrics.cuda_ipc_bytes += count.cuda_ipc_bytes as u64;
    }

    fn count_failed_transfer(&self) -> u64 {
        let mut metrics = self.metrics.lock();
        metrics.failed_transfers += 1;
        metrics.failed_transfers
    }
}
