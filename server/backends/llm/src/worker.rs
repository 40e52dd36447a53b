//! A model's queue and its two threads: one reads and tokenises requests, so that a long prompt
//! stalls no stream, and one runs the engine.

use std::{
    collections::VecDeque,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use despina_core::{
    Reply,
    backend::{Context, Job, Scheduler},
    metrics::Metric,
    scheduler::{Backlog, Place},
};
use despina_tensor::{Error, Result};
use despina_text::Language;
use parking_lot::Mutex;

use crate::{generator::Generator, metrics::Metrics, order::Order};

/// How often to look again when every running request waits for its reader.
const READER_POLL: Duration = Duration::from_millis(10);

pub struct Worker {
    jobs: mpsc::Sender<(Job, Place)>,
    /// The requests that have not started, wherever they are. This is what bounds both channels.
    backlog: Backlog,
    metrics: Arc<Mutex<Metrics>>,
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
        Ok(Self { jobs, backlog: Backlog::new(context.limits), metrics })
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
    ready: &mpsc::Sender<Ready>,
    language: &Language,
    shares_prefixes: bool,
) {
    for (number, (Job { request, reply, .. }, place)) in jobs.iter().enumerate() {
        if reply.is_cancelled() {
            reply.abandon();
            continue;
        }
        match Order::read(request, reply.outputs(), language) {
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
