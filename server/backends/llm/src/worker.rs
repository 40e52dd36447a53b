//! A model's queue and its threads. One reads and tokenises requests, one compiles their constraints,
//! and one runs the engine, so that neither a long prompt nor a large grammar stalls a stream.

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use despina_core::{
    Reply,
    backend::{Context, Job, Scheduler},
    metrics::Metric,
    scheduler::{Backlog, Place},
};
use despina_engine::{Cache, PAGE_TOKENS};
use despina_tensor::{Error, Result};
use despina_text::Language;
use parking_lot::Mutex;

use crate::{generator::Generator, ledger::Ledger, metrics::Metrics, order::Order, relay};

/// How often to look again when every running request waits for its reader.
const READER_POLL: Duration = Duration::from_millis(10);

/// Compiled grammars are large, so only this many may wait for the engine.
const MAX_COMPILED: usize = 64;

/// The threads of a backend's models, for a host that must see them end.
#[derive(Clone, Default)]
pub struct Threads(Arc<Mutex<Vec<JoinHandle<()>>>>);

impl Threads {
    /// Waits until every model has been dropped and has ended its requests.
    pub fn join(&self) {
        let threads = std::mem::take(&mut *self.0.lock());
        threads.into_iter().for_each(|thread| _ = thread.join());
    }

    fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut threads = self.0.lock();
        threads.extract_if(.., |thread| thread.is_finished()).for_each(|thread| _ = thread.join());
        let started = thread::Builder::new().name(name.to_owned()).spawn(work);
        threads.push(
            started
                .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?,
        );
        Ok(())
    }
}

pub struct Worker {
    jobs: mpsc::Sender<(Job, Place)>,
    /// The requests that have not started, wherever they are. This is what bounds the channels.
    backlog: Backlog,
    metrics: Arc<Mutex<Metrics>>,
    engine: mpsc::Sender<Arrival>,
    ledger: Option<Arc<Ledger>>,
}

pub type Errand = Box<dyn FnOnce(&mut dyn Cache) + Send>;

enum Arrival {
    Request(Box<Ready>),
    Errand(Errand),
}

struct Ready {
    order: Order,
    salt: Arc<[u8]>,
    reply: Reply,
    place: Place,
    /// Counts it among the compiled ones.
    compiled: Option<Arc<()>>,
}

impl Worker {
    pub(crate) fn start(
        context: &Context<'_>,
        generator: Generator,
        shares_prefixes: bool,
        threads: &Threads,
    ) -> Result<Self> {
        let ((jobs, unread), (ready, arrivals)) = (mpsc::channel(), mpsc::channel());
        let (language, metrics) = (Arc::clone(&generator.language), Arc::clone(&generator.metrics));
        let (name, alive) = (context.signature.name(), context.alive.clone());
        let ((constrained, uncompiled), own) =
            (mpsc::channel(), (ready.clone(), Arc::clone(&language)));
        let (engine, ledger) = (ready.clone(), generator.ledger.clone());
        threads.spawn("grammar", move || compile(&uncompiled, &own.0, &own.1))?;
        threads.spawn("tokenizer", move || {
            read(&unread, &ready, &constrained, &language, shares_prefixes)
        })?;
        threads.spawn(name, move || {
            generate(generator, &arrivals);
            drop(alive);
        })?;
        Ok(Self { jobs, backlog: Backlog::new(context.limits), metrics, engine, ledger })
    }

    /// `None` outside a cluster.
    pub fn ledger(&self) -> Option<Arc<Ledger>> {
        self.ledger.clone()
    }

    /// Runs on the engine's thread, or is dropped if it cannot. The caller bounds their number.
    pub fn between_steps(&self, errand: Errand) {
        let _ = self.engine.send(Arrival::Errand(errand));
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
        match self.backlog.enter(job.request.byte_size()) {
            // If the threads have gone, dropping the job answers it.
            Ok(place) => drop(self.jobs.send((job, place))),
            Err(full) => job.reply.finish(Err(full)),
        }
    }

    /// Nothing ever waits for a batch to fill.
    fn hurry(&self) {}

    fn metrics(&self) -> Vec<Metric> {
        self.metrics.lock().read(self.backlog.requests())
    }
}

fn read(
    jobs: &mpsc::Receiver<(Job, Place)>,
    ready: &mpsc::Sender<Arrival>,
    constrained: &mpsc::Sender<Ready>,
    language: &Language,
    shares_prefixes: bool,
) {
    for (number, (Job { request, reply, .. }, place)) in jobs.iter().enumerate() {
        if reply.is_cancelled() {
            reply.abandon();
            continue;
        }
        let order = match request.is_relayed {
            true => relay::order(&request, language),
            false => Order::read(request, reply.outputs(), language).map_err(Error::from),
        };
        match order {
            Ok(order) => {
                // A salt of its own still lets a request's choices share, and lets it resume.
                let salt = match shares_prefixes {
                    true => order.prefix_salt().into(),
                    false => number.to_le_bytes().into(),
                };
                let next = Ready { order, salt, reply, place, compiled: None };
                match next.order.sampling.constraint {
                    Some(_) => drop(constrained.send(next)),
                    None => drop(ready.send(Arrival::Request(Box::new(next)))),
                }
            }
            Err(error) => {
                drop(place);
                reply.finish(Err(error));
            }
        }
    }
}

fn compile(uncompiled: &mpsc::Receiver<Ready>, ready: &mpsc::Sender<Arrival>, language: &Language) {
    let compiled = Arc::new(());
    for mut next in uncompiled {
        while Arc::strong_count(&compiled) > MAX_COMPILED && !next.reply.is_cancelled() {
            thread::sleep(READER_POLL);
        }
        let constraint =
            next.order.sampling.constraint.as_ref().filter(|_| !next.reply.is_cancelled());
        match constraint.map(|constraint| language.guide(constraint, next.order.tenant)) {
            Some(Ok(guide)) => {
                (next.order.guide, next.compiled) = (Some(guide), Some(Arc::clone(&compiled)));
                let _ = ready.send(Arrival::Request(Box::new(next)));
            }
            Some(Err(error)) => {
                drop(next.place);
                next.reply.finish(Err(error.context("the constraint cannot be used")));
            }
            None => next.reply.abandon(),
        }
    }
}

/// Runs until the model has been dropped and its last request has ended.
fn generate(mut generator: Generator, arrivals: &mpsc::Receiver<Arrival>) {
    let mut queued = VecDeque::new();
    loop {
        let is_idle = generator.is_idle() && queued.is_empty();
        let Ok(first) = is_idle.then(|| arrivals.recv()).transpose() else { return };
        for arrival in Vec::from_iter(first.into_iter().chain(arrivals.try_iter())) {
            match arrival {
                Arrival::Request(ready) => queued.push_back(*ready),
                Arrival::Errand(errand) => generator.with_cache(errand),
            }
        }
        if queued.iter().any(|ready| ready.reply.is_cancelled()) {
            let (gone, staying) = queued.drain(..).partition(|ready| ready.reply.is_cancelled());
            queued = staying;
            VecDeque::into_iter(gone).for_each(|ready| ready.reply.abandon());
        }
        while generator.wants_more()
            && let Some(Ready { order, salt, reply, place, .. }) =
                queued.remove(queued.iter().position(|it| !it.reply.is_hopeless()).unwrap_or(0))
        {
            generator.add(order, salt, reply, place);
        }
        if !generator.step() && !generator.is_idle() {
            thread::sleep(READER_POLL);
        }
    }
}
