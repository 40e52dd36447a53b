//! Takes a model's costly look-ups off the thread that submits them, which also serves other models.

use std::{collections::VecDeque, sync::Arc};

use parking_lot::Mutex;

use super::ModelCache;
use crate::{
    SequenceKey,
    backend::{Job, Scheduler},
    scheduler::{Backlog, QueueLimits, QueuePermit},
};
use despina_base::threads;

/// Copying and hashing this much takes about a tenth of a millisecond.
const MAX_QUICK_BYTES: usize = 128 << 10;

pub(super) struct Lookups {
    backlog: Backlog,
    /// `Some` for as long as a thread works through it.
    waiting: Mutex<Option<VecDeque<Lookup>>>,
}

struct Lookup {
    job: Job,
    scheduler: Arc<dyn Scheduler>,
    _place: QueuePermit,
}

impl Lookups {
    pub fn new(limits: QueueLimits) -> Self {
        Self { backlog: Backlog::new(limits), waiting: Mutex::new(None) }
    }
}

impl ModelCache {
    /// Answers a job from the cache, or passes it to the scheduler. Jobs get there in their order.
    pub fn submit(self: &Arc<Self>, job: Job, scheduler: &Arc<dyn Scheduler>) {
        let mut waiting = self.lookups.waiting.lock();
        if waiting.is_none() && self.is_quick(&job) {
            drop(waiting);
            return self.consult(job).into_iter().for_each(|job| scheduler.submit(job));
        }
        let place = self.lookups.backlog.enter(job.request.byte_size()).and_then(|place| {
            if waiting.is_none() {
                let model_cache = Arc::clone(self);
                threads::spawn("cache", move || model_cache.work())?;
            }
            Ok(place)
        });
        match place {
            Ok(_place) => {
                let lookup = Lookup { job, scheduler: Arc::clone(scheduler), _place };
                waiting.get_or_insert_default().push_back(lookup);
            }
            Err(error) => {
                drop(waiting);
                SequenceKey::of(&job.request).iter().for_each(|key| scheduler.abort_sequence(key));
                job.reply.finish(Err(error));
            }
        }
    }

    /// A hit is cheap whatever its size, unless it must be classified or copied to its destination.
    fn is_quick(&self, job: &Job) -> bool {
        let inputs = job.request.inputs.iter().map(|input| input.tensor.buffer().len());
        let outputs = job.reply.outputs().iter().map(|output| match &output.destination {
            _ if output.classes > 0 || output.outbox.is_some() => self.largest_response_bytes(),
            Some(destination) => destination.byte_size().min(self.largest_response_bytes()),
            None => 0,
        });
        inputs.chain(outputs).sum::<usize>() <= MAX_QUICK_BYTES
    }

    fn work(self: Arc<Self>) {
        while let Some(Lookup { job, scheduler, _place }) = self.next_lookup() {
            if job.reply.is_cancelled() && SequenceKey::of(&job.request).is_none() {
                job.reply.abandon();
            } else if let Some(job) = self.consult(job) {
                scheduler.submit(job);
            }
        }
    }

    fn next_lookup(&self) -> Option<Lookup> {
        let mut waiting = self.lookups.waiting.lock();
        let next = waiting.as_mut()?.pop_front();
        if next.is_none() {
            *waiting = None;
        }
        next
    }
}
