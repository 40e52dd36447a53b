//! A model's queue and its threads. One runs the engine, one reads and tokenises small requests, and
//! one large ones, so that a long prompt stalls no stream and holds up no short prompt.

use std::{
    hash::RandomState,
    sync::{Arc, mpsc},
    thread::{self, Thread},
    time::Duration,
};

use despina_core::{
    backend::{Context, Job, Scheduler},
    metrics::Metric,
    scheduler::{Backlog, Place},
};
use despina_engine::{Cache, PAGE_TOKENS, Reservation};
use despina_tensor::{Error, Result};
use despina_text::Language;
use parking_lot::Mutex;

use crate::{
    Threads, generator::Generator, ledger::Ledger, metrics::Metrics, order::Order, queue::Ready,
    relay,
};

/// How often to look again when every request waits for its reader or for its grammar.
const POLL: Duration = Duration::from_millis(10);
/// A smaller request takes a few milliseconds to read.
const LARGE_REQUEST_BYTES: usize = 32 << 10;

pub struct Worker {
    small_jobs: mpsc::Sender<(Job, Place)>,
    large_jobs: mpsc::Sender<(Job, Place)>,
    /// The requests that have not started, wherever they are. This is what bounds the channels.
    backlog: Backlog,
    metrics: Arc<Mutex<Metrics>>,
    engine: Inbox,
    ledger: Option<Arc<Ledger>>,
}

pub type Errand = Box<dyn FnOnce(&mut dyn Cache) + Send>;

enum Arrival {
    Request(Box<Ready>),
    Errand(Errand),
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
        reservation: Option<Reservation>,
        shares_prefixes: bool,
        threads: &Threads,
    ) -> Result<Self> {
        let language = Arc::clone(&generator.language);
        let metrics = Arc::clone(&generator.metrics);
        let ledger = generator.ledger.clone();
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
            ledger,
        })
    }

    /// `None` outside a cluster.
    pub fn ledger(&self) -> Option<Arc<Ledger>> {
        self.ledger.clone()
    }

    /// Runs on the engine's thread, or is dropped if it cannot. The caller bounds their number.
    pub fn between_steps(&self, errand: Errand) {
        self.engine.send(Arrival::Errand(errand));
    }

    pub fn count_transfer(&self, pages: usize, streamed_bytes: usize) {
        let mut metrics = self.metrics.lock();
        metrics.imported_tokens += (pages * PAGE_TOKENS) as u64;
        metrics.streamed_bytes += streamed_bytes as u64;
    }

    /// Gives how many there have been.
    pub fn count_failed_transfer(&self) -> u64 {
        let mut metrics = self.metrics.lock();
        metrics.failed_transfers += 1;
        metrics.failed_transfers
    }
}

impl Scheduler for Worker {
    fn submit(&self, job: Job) {
        // Inputs in a client's shared memory are copied as they are read.
        let inputs = job.request.inputs.iter().map(|input| input.tensor.buffer().len());
        let byte_size = job.request.byte_size().max(inputs.sum());
        let jobs =
            if byte_size < LARGE_REQUEST_BYTES { &self.small_jobs } else { &self.large_jobs };
        match self.backlog.enter(byte_size) {
            // If the threads have gone, dropping the job answers it.
            Ok(place) => drop(jobs.send((job, place))),
            Err(full) => job.reply.finish(Err(full)),
        }
    }

    /// Nothing ever waits for a batch to fill.
    fn hurry(&self) {}

    fn metrics(&self) -> Vec<Metric> {
        self.metrics.lock().read(self.backlog.requests())
    }
}

impl Reader {
    fn start(self, threads: &Threads) -> Result<mpsc::Sender<(Job, Place)>> {
        let (jobs, unread) = mpsc::channel();
        let read = move || unread.into_iter().for_each(|(job, place)| self.read(job, place));
        threads.spawn("tokenizer", read).map(|_| jobs)
    }

    fn read(&self, Job { request, reply, .. }: Job, place: Place) {
        if reply.is_cancelled() {
            return reply.abandon();
        }
        let order = match request.is_relayed {
            true => relay::order(&request, &self.language),
            false => Order::read(request, reply.outputs(), &self.language).map_err(Error::from),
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
                Arrival::Errand(errand) => generator.with_cache(errand),
            }
        }
        if !generator.step() && !generator.is_idle() {
            thread::park_timeout(POLL);
        }
    }
}
