//! A model's queue and its threads. One runs the engine, one reads and tokenises small requests, and
//! one large ones, so that a long prompt stalls no stream and holds up no short prompt.

use std::{
    hash::RandomState,
    sync::{Arc, mpsc},
    thread::{self, Thread},
    time::Duration,
};

use despina_core::{
    Reply, Request,
    backend::{Context, Job, Scheduler},
    kv_events::KvEventLog,
    metrics::Metric,
    resume::{CacheTask, KvCache, PageKey, Resumable, ResumeRequest},
    scheduler::{Backlog, QueuePermit},
};
use despina_engine::{MemoryReservation, PAGE_TOKENS, PrefixCache};
use despina_generation::GenerateRequest;
use despina_tensor::Result;
use despina_text::Language;
use parking_lot::Mutex;

use crate::{Threads, generator::Generator, metrics::Metrics, queue::Ready};

/// How often to look again when every request waits for its reader or for its grammar.
const POLL: Duration = Duration::from_millis(10);
/// A smaller request takes a few milliseconds to read.
const LARGE_REQUEST_BYTES: usize = 32 << 10;

pub struct Worker {
    small_jobs: mpsc::Sender<Unread>,
    large_jobs: mpsc::Sender<Unread>,
    /// The requests that have not started, wherever they are. This is what bounds the channels.
    backlog: Backlog,
    metrics: Arc<Mutex<Metrics>>,
    engine: Inbox,
    kv_events: Option<Arc<KvEventLog>>,
}

/// A request that has a place in the backlog, and that no reader has looked at yet.
struct Unread {
    submission: Submission,
    reply: Reply,
    place: QueuePermit,
}

enum Submission {
    /// A caller's input tensors.
    Inputs(Request),
    /// A generation that a gateway hands over.
    Resumed(Box<ResumeRequest>),
}

/// Presents the engine's cache in the terms of `core`, which knows no engine.
struct PageCache<'a>(&'a mut dyn PrefixCache);

impl KvCache for PageCache<'_> {
    fn count(&self, chain: &[PageKey]) -> usize {
        self.0.count_cached(bytemuck::must_cast_slice(chain))
    }

    fn export(&self, chain: &[PageKey]) -> Vec<u8> {
        self.0.export_pages(bytemuck::must_cast_slice(chain))
    }

    fn import(&mut self, chain: &[PageKey], first: usize, pages: &[u8]) -> usize {
        self.0.import_pages(bytemuck::must_cast_slice(chain), first, pages)
    }
}

enum Arrival {
    Request(Box<Ready>),
    CacheTask(CacheTask),
}

/// The way to the engine's thread.
#[derive(Clone)]
struct Inbox {
    arrivals: mpsc::Sender<Arrival>,
    thread: Thread,
}

impl Inbox {
    fn send(&self, arrival: Arrival) {
        // If the thread has gone, dropping a request answers it.
        let _ = self.arrivals.send(arrival);
        self.thread.unpark();
    }
}

/// Turns jobs into requests for the engine.
#[derive(Clone)]
struct Reader {
    language: Arc<Language>,
    engine: Inbox,
    groups: RandomState,
    shares_prefixes: bool,
}

impl Worker {
    pub(crate) fn start(
        context: &Context<'_>,
        generator: Generator,
        reservation: Option<MemoryReservation>,
        shares_prefixes: bool,
        threads: &Threads,
    ) -> Result<Self> {
        let language = Arc::clone(&generator.language);
        let metrics = Arc::clone(&generator.metrics);
        let kv_events = generator.kv_events.clone();
        let alive = context.alive.clone();
        let (sender, arrivals) = mpsc::channel();
        let thread = threads.spawn(context.signature.name(), move || {
            generate(generator, &arrivals);
            drop(reservation);
            drop(alive);
        })?;
        let engine = Inbox { arrivals: sender, thread };
        let reader = Reader {
            language,
            engine: engine.clone(),
            groups: RandomState::new(),
            shares_prefixes,
        };
        Ok(Self {
            small_jobs: reader.clone().start(threads)?,
            large_jobs: reader.start(threads)?,
            backlog: Backlog::new(context.limits),
            metrics,
            engine,
            kv_events,
        })
    }

    /// Passes a request to the reader for its size, or refuses it if the backlog is full.
    fn enqueue(&self, submission: Submission, byte_size: usize, reply: Reply) {
        let reader =
            if byte_size < LARGE_REQUEST_BYTES { &self.small_jobs } else { &self.large_jobs };
        match self.backlog.enter(byte_size) {
            // If the threads have gone, dropping the reply answers the request.
            Ok(place) => drop(reader.send(Unread { submission, reply, place })),
            Err(full) => reply.finish(Err(full)),
        }
    }
}

impl Resumable for Worker {
    fn resume(&self, request: ResumeRequest, reply: Reply) {
        let byte_size = request.byte_size;
        self.enqueue(Submission::Resumed(Box::new(request)), byte_size, reply);
    }

    fn kv_events(&self) -> &Arc<KvEventLog> {
        self.kv_events.as_ref().expect("only a model that has a log is offered as resumable")
    }

    fn with_cache(&self, task: CacheTask) {
        self.engine.send(Arrival::CacheTask(task));
    }

    fn count_transfer(&self, pages: usize, streamed_bytes: usize) {
        let mut metrics = self.metrics.lock();
        metrics.imported_tokens += (pages * PAGE_TOKENS) as u64;
        metrics.streamed_bytes += streamed_bytes as u64;
    }

    fn count_failed_transfer(&self) -> u64 {
        let mut metrics = self.metrics.lock();
        metrics.failed_transfers += 1;
        metrics.failed_transfers
    }
}

impl Scheduler for Worker {
    fn submit(&self, Job { request, reply, .. }: Job) {
        // Inputs in a client's shared memory are copied as they are read.
        let inputs = request.inputs.iter().map(|input| input.tensor.buffer().len());
        let byte_size = request.byte_size().max(inputs.sum());
        self.enqueue(Submission::Inputs(request), byte_size, reply);
    }

    fn resumable(&self) -> Option<&dyn Resumable> {
        self.kv_events.is_some().then_some(self)
    }

    /// Nothing ever waits for a batch to fill.
    fn stop_delaying(&self) {}

    fn metrics(&self) -> Vec<Metric> {
        self.metrics.lock().read(self.backlog.requests())
    }
}

impl Reader {
    fn start(self, threads: &Threads) -> Result<mpsc::Sender<Unread>> {
        let (jobs, unread) = mpsc::channel();
        let read = move || unread.into_iter().for_each(|unread| self.read(unread));
        threads.spawn("tokenizer", read).map(|_| jobs)
    }

    fn read(&self, Unread { submission, reply, place }: Unread) {
        if reply.is_cancelled() {
            return reply.abandon();
        }
        let order = match submission {
            Submission::Resumed(request) => GenerateRequest::resume(*request, &self.language),
            Submission::Inputs(request) => {
                GenerateRequest::read(request, reply.outputs(), &self.language)
            }
        };
        match order.and_then(|order| order.begin(&self.language, &self.groups)) {
            Ok(order) => {
                // A salt of its own still lets a request's choices share, and lets it resume.
                let salt = match self.shares_prefixes {
                    true => order.prefix_salt().into(),
                    false => fastrand::u128(..).to_le_bytes().into(),
                };
                self.engine.send(Arrival::Request(Box::new(Ready { order, salt, reply, place })));
            }
            Err(error) => {
                drop(place);
                reply.finish(Err(error));
            }
        }
    }
}

/// Runs until the model has been dropped and its last request has ended.
fn generate(mut generator: Generator, arrivals: &mpsc::Receiver<Arrival>) {
    loop {
        let Ok(first) = generator.is_idle().then(|| arrivals.recv()).transpose() else { return };
        for arrival in Vec::from_iter(first.into_iter().chain(arrivals.try_iter())) {
            match arrival {
                Arrival::Request(ready) => generator.add(*ready),
                Arrival::CacheTask(task) => {
                    generator.with_cache(|cache| task(&mut PageCache(cache)))
                }
            }
        }
        if !generator.step() && !generator.is_idle() {
            thread::park_timeout(POLL);
        }
    }
}
