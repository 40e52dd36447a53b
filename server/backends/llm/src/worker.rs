//! A model's queue and its two threads: one reads and tokenises requests, so that a long prompt
//! stalls no stream, and one runs the engine.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use despina_core::{
    Reply,
    backend::{Context, Job, Scheduler},
    metrics::Metric,
    scheduler::QueueLimits,
};
use despina_tensor::{Error, Result};
use despina_text::Language;
use parking_lot::Mutex;

use crate::{generator::Generator, metrics::Metrics, order::Order};

/// How often to look again when every running request waits for its reader.
const READER_POLL: Duration = Duration::from_millis(10);

pub struct Worker {
    jobs: mpsc::Sender<(Job, Place)>,
    queue: Arc<Queue>,
    limits: QueueLimits,
    metrics: Arc<Mutex<Metrics>>,
}

/// The requests that have not started, wherever they are. This is what bounds both channels.
#[derive(Default)]
struct Queue {
    requests: AtomicUsize,
    bytes: AtomicUsize,
}

/// A request's part of the queue's limits.
pub struct Place {
    queue: Arc<Queue>,
    bytes: usize,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.queue.requests.fetch_sub(1, Relaxed);
        self.queue.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

struct Ready {
    order: Order,
    salt: Arc<[u8]>,
    reply: Reply,
    place: Place,
}

impl Worker {
    pub fn start(
        context: &Context<'_>,
        generator: Generator,
        shares_prefixes: bool,
    ) -> Result<Self> {
        let ((jobs, unread), (ready, arrivals)) = (mpsc::channel(), mpsc::channel());
        let (language, metrics) = (Arc::clone(&generator.language), Arc::clone(&generator.metrics));
        let (name, alive) = (context.signature.name(), context.alive.clone());
        let spawn = |name: String, work: Box<dyn FnOnce() + Send>| {
            let started = thread::Builder::new().name(name).spawn(work);
            started.map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))
        };
        spawn(
            "tokenizer".to_owned(),
            Box::new(move || read(&unread, &ready, &language, shares_prefixes)),
        )?;
        let generate = move || {
            generate(generator, &arrivals);
            drop(alive);
        };
        spawn(name.to_string(), Box::new(generate))?;
        Ok(Self { jobs, queue: Arc::default(), limits: context.limits, metrics })
    }
}

impl Scheduler for Worker {
    fn submit(&self, job: Job) {
        let place = Place { queue: Arc::clone(&self.queue), bytes: job.request.byte_size() };
        let requests = self.queue.requests.fetch_add(1, Relaxed);
        let bytes = self.queue.bytes.fetch_add(place.bytes, Relaxed);
        let full = if requests >= self.limits.requests {
            format!("{requests} requests; try again later, or raise --max-queue-size")
        } else if requests > 0 && bytes + place.bytes > self.limits.bytes {
            format!("{bytes} bytes; try again later, or raise --max-queue-bytes")
        } else {
            // If the threads have gone, dropping the job answers it.
            return drop(self.jobs.send((job, place)));
        };
        drop(place);
        job.reply.finish(Err(Error::unavailable(format!("the queue is full, with {full}"))));
    }

    /// Nothing ever waits for a batch to fill.
    fn hurry(&self) {}

    fn metrics(&self) -> Vec<Metric> {
        self.metrics.lock().read(self.queue.requests.load(Relaxed))
    }
}

fn read(
    jobs: &mpsc::Receiver<(Job, Place)>,
    ready: &mpsc::Sender<Ready>,
    language: &Language,
    shares_prefixes: bool,
) {
    for (number, (Job { request, reply, .. }, place)) in jobs.iter().enumerate() {
        if reply.is_cancelled() {
            reply.abandon();
            continue;
        }
        match Order::read(request, language) {
            Ok(order) => {
                // A salt of its own still lets a request's choices share, and lets it resume.
                let salt = match shares_prefixes {
                    true => order.sampling.cache_salt.as_bytes().into(),
                    false => number.to_le_bytes().into(),
                };
                let _ = ready.send(Ready { order, salt, reply, place });
            }
            Err(fault) => {
                drop(place);
                reply.finish(Err(fault.into()));
            }
        }
    }
}

/// Runs until the model has been dropped and its last request has ended.
fn generate(mut generator: Generator, arrivals: &mpsc::Receiver<Ready>) {
    let mut queued = VecDeque::new();
    loop {
        if generator.is_idle() && queued.is_empty() {
            let Ok(first) = arrivals.recv() else { return };
            queued.push_back(first);
        }
        queued.extend(arrivals.try_iter());
        if queued.iter().any(|ready| ready.reply.is_cancelled()) {
            let (gone, staying) = queued.drain(..).partition(|ready| ready.reply.is_cancelled());
            queued = staying;
            VecDeque::into_iter(gone).for_each(|ready| ready.reply.abandon());
        }
        while generator.wants_more()
            && let Some(Ready { order, salt, reply, place }) = queued.pop_front()
        {
            generator.add(order, salt, reply, place);
        }
        if !generator.step() && !generator.is_idle() {
            thread::sleep(READER_POLL);
        }
    }
}
