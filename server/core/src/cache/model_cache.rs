//! Looks up one model's requests in the response cache, and stores the responses to those that
//! miss.
//!
//! A small request is looked up on the thread that submits it. That thread also serves other
//! models, so a request that takes long to hash or to answer goes to a look-up thread instead.
//! While that thread has work, every request of the model goes to it, so that requests reach the
//! scheduler in their order.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Instant,
};

use despina_base::threads;
use despina_tensor::Tensor;
use parking_lot::Mutex;

use super::{
    key::{CacheKey, cache_key},
    store::{CacheEntry, ResponseStore},
};
use crate::{
    NamedTensor, RequestedOutput, Response, Sequence, SequenceKey,
    backend::{Job, Scheduler},
    name_index::NameIndex,
    reply::Tap,
    scheduler::{QueueLimits, QueuePermit, QueueQuota},
};

/// The most that a look-up may copy and hash on the submitting thread. This many bytes take about a
/// tenth of a millisecond.
const MAX_INLINE_BYTES: usize = 128 << 10;

/// One loaded model's part of the response cache. Its entries are removed when it is dropped.
pub(crate) struct ModelCache {
    store: Arc<ResponseStore>,
    /// An id that no other load of any model has. It is part of each key.
    model_id: u64,
    /// The size of the largest entry that the model has stored, which bounds the cost of a hit.
    largest_entry_bytes: AtomicUsize,
    /// The quota for the requests in `pending`.
    quota: QueueQuota,
    /// The requests that wait for the look-up thread. It is `Some` for as long as that thread runs.
    pending: Mutex<Option<VecDeque<PendingLookup>>>,
}

struct PendingLookup {
    job: Job,
    /// Where the job goes if it misses.
    scheduler: Arc<dyn Scheduler>,
    _permit: QueuePermit,
}

/// Watches the reply of a request that missed, and stores its response.
struct CacheTap {
    model_cache: Arc<ModelCache>,
    key: CacheKey,
}

impl ModelCache {
    pub(super) fn new(store: Arc<ResponseStore>, model_id: u64, limits: QueueLimits) -> Self {
        Self {
            store,
            model_id,
            largest_entry_bytes: AtomicUsize::new(0),
            quota: QueueQuota::new(limits),
            pending: Mutex::new(None),
        }
    }

    /// Answers a job from the cache, or passes it to the scheduler. It does not wait, and jobs
    /// reach the scheduler in the order in which they were submitted.
    pub fn submit(self: &Arc<Self>, job: Job, scheduler: &Arc<dyn Scheduler>) {
        let mut pending = self.pending.lock();
        let has_thread = pending.is_some();
        if !has_thread && self.is_cheap_to_look_up(&job) {
            drop(pending);
            if let Some(job) = self.look_up(job) {
                scheduler.submit(job);
            }
            return;
        }
        let permit = self.quota.enter(job.request.byte_size()).and_then(|permit| {
            if !has_thread {
                let model_cache = Arc::clone(self);
                threads::spawn("cache", move || model_cache.look_up_pending())?;
            }
            Ok(permit)
        });
        match permit {
            Ok(permit) => {
                let lookup =
                    PendingLookup { job, scheduler: Arc::clone(scheduler), _permit: permit };
                pending.get_or_insert_default().push_back(lookup);
            }
            Err(error) => {
                drop(pending);
                if let Some(sequence) = SequenceKey::of(&job.request) {
                    scheduler.abort_sequence(&sequence);
                }
                job.reply.finish(Err(error));
            }
        }
    }

    /// Removes this model's entries from the cache.
    pub fn clear(&self) {
        self.store.remove_model(self.model_id);
    }

    /// Returns whether a job may be looked up on the submitting thread. Its inputs must all be
    /// hashed. An output of a hit costs nothing, unless it must be classified or copied to a
    /// destination.
    fn is_cheap_to_look_up(&self, job: &Job) -> bool {
        let largest_entry_bytes = self.largest_entry_bytes.load(Relaxed);
        let input_bytes = job.request.inputs.iter().map(|input| input.tensor.buffer().len());
        let output_bytes = job.reply.outputs().iter().map(|output| {
            if output.classes > 0 || output.output_allocator.is_some() {
                largest_entry_bytes
            } else if let Some(destination) = &output.destination {
                destination.byte_size().min(largest_entry_bytes)
            } else {
                0
            }
        });
        input_bytes.chain(output_bytes).sum::<usize>() <= MAX_INLINE_BYTES
    }

    /// The body of the look-up thread, which ends when no request is pending.
    fn look_up_pending(self: Arc<Self>) {
        while let Some(PendingLookup { job, scheduler, _permit }) = self.next_pending() {
            // A cancelled step still goes to the scheduler, which must end its sequence.
            if job.reply.is_cancelled() && SequenceKey::of(&job.request).is_none() {
                job.reply.abandon();
            } else if let Some(job) = self.look_up(job) {
                scheduler.submit(job);
            }
        }
    }

    /// Takes the next pending request. If there is none, it notes that the look-up thread is
    /// ending.
    fn next_pending(&self) -> Option<PendingLookup> {
        let mut pending = self.pending.lock();
        let next = pending.as_mut()?.pop_front();
        if next.is_none() {
            *pending = None;
        }
        next
    }

    /// Answers a job if its response is in the cache. Otherwise it returns the job, with a tap that
    /// will store the response.
    fn look_up(self: &Arc<Self>, mut job: Job) -> Option<Job> {
        // A step of a sequence bypasses the cache, since its response depends on the steps before
        // it.
        let is_cacheable =
            Sequence::read(&job.request.parameters).is_ok_and(|sequence| sequence.id.is_none());
        if !is_cacheable {
            return Some(job);
        }
        let began = Instant::now();
        let key = match cache_key(self.model_id, &mut job) {
            Ok(key) => key,
            Err(error) => {
                job.reply.finish(Err(error));
                return None;
            }
        };
        let cached = self.store.get(&key);
        job.reply.statistics().record_lookup(cached.is_some(), began.elapsed());
        if let Some(response) = cached {
            job.reply.finish_from_cache(response);
            return None;
        }
        // The model is given no destinations. If it wrote straight to a client's memory, the client
        // could change the output before the cache had copied it.
        let without_destination =
            |output: &RequestedOutput| RequestedOutput::named(output.name.clone());
        let outputs = job.reply.outputs().iter().map(without_destination).collect();
        job.reply.set_tap(outputs, Box::new(CacheTap { model_cache: Arc::clone(self), key }));
        Some(job)
    }
}

impl Drop for ModelCache {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Tap for CacheTap {
    fn see(&mut self, requested: &[RequestedOutput], response: &Response) {
        let ModelCache { store, model_id, largest_entry_bytes, .. } = &*self.model_cache;
        let requested = NameIndex::new(requested, |output| &output.name);
        let outputs =
            response.outputs.iter().filter(|output| requested.find(&output.name).is_some());
        // This first check saves copying a response that cannot fit.
        let output_bytes: usize = outputs.clone().map(|output| output.tensor.buffer().len()).sum();
        if output_bytes > store.capacity() {
            return;
        }
        let Some(copies) = outputs.map(copy_output).collect() else { return };
        let response = Response::new(copies, response.parameters.clone());
        let entry = CacheEntry { model_id: *model_id, response };
        let entry_bytes = entry.byte_size();
        if entry_bytes <= store.capacity() {
            largest_entry_bytes.fetch_max(entry_bytes, Relaxed);
            store.insert(self.key, entry);
        }
    }
}

/// Copies an output, or returns `None` if its memory has gone. Sharing the buffer would not do,
/// since the output may be a small part of a batch's buffer, and would keep all of that alive.
fn copy_output(NamedTensor { name, tensor }: &NamedTensor) -> Option<NamedTensor> {
    let bytes = tensor.buffer().aligned_copy();
    tensor.buffer().verify().ok()?;
    let tensor = Tensor::new(tensor.data_type(), tensor.shape().clone(), bytes).ok()?;
    Some(NamedTensor { name: name.clone(), tensor })
}
