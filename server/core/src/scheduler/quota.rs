//! Bounds how many requests, and how many bytes of them, may wait at a model.
//!
//! The dynamic batcher applies [`QueueLimits`] to its own queue. Every other scheduler takes a
//! permit from one of the quotas here for each request that it holds, and drops the permit with the
//! request.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use crate::{Request, Sequence, SequenceKey};

/// The bounds on each model's queue, which hold even if its config states none.
#[derive(Clone, Copy)]
pub struct QueueLimits {
    /// The most requests that may wait. A `max_queue_size` in the config replaces this limit.
    pub requests: usize,
    /// The most bytes that the waiting requests may hold.
    pub bytes: usize,
}

impl QueueLimits {
    pub const DEFAULT: Self = Self { requests: 4096, bytes: 512 << 20 };
}

/// Counts the requests that a scheduler holds, and refuses those that exceed the [`QueueLimits`].
pub struct QueueQuota {
    limits: QueueLimits,
    usage: Arc<QueueUsage>,
}

#[derive(Default)]
struct QueueUsage {
    requests: AtomicUsize,
    bytes: AtomicUsize,
}

/// A request's share of a [`QueueQuota`], which is released on drop.
pub struct QueuePermit {
    usage: Arc<QueueUsage>,
    bytes: usize,
}

impl QueueQuota {
    pub fn new(limits: QueueLimits) -> Self {
        Self { limits, usage: Arc::default() }
    }

    /// Returns the number of requests that hold a permit.
    pub fn requests(&self) -> usize {
        self.usage.requests.load(Relaxed)
    }

    /// Returns a permit for a request of this size, or an error if the queue is full. An empty
    /// queue takes a request of any size.
    pub fn enter(&self, byte_size: usize) -> Result<QueuePermit> {
        // If the request is refused, dropping the permit undoes the two additions.
        let permit = QueuePermit { usage: Arc::clone(&self.usage), bytes: byte_size };
        let requests = self.usage.requests.fetch_add(1, Relaxed);
        let bytes = self.usage.bytes.fetch_add(byte_size, Relaxed);
        let reason = if requests >= self.limits.requests {
            format!("{requests} requests; try again later, or raise --max-queue-size")
        } else if requests > 0 && bytes + byte_size > self.limits.bytes {
            format!("{bytes} bytes; try again later, or raise --max-queue-bytes")
        } else {
            return Ok(permit);
        };
        Err(Error::unavailable(format!("the queue is full, with {reason}")))
    }
}

impl Drop for QueuePermit {
    fn drop(&mut self) {
        self.usage.requests.fetch_sub(1, Relaxed);
        self.usage.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// The quota of a model that takes sequences.
///
/// With a single quota, some sequences could fill the queue and keep out the very step that lets
/// another sequence go on, or end and free its batch slot. So the limits apply three times over.
pub(super) struct SequenceQuota {
    /// The quota for the steps of sequences that wait for a slot.
    without_slot: QueueQuota,
    /// The quota for the steps of sequences that have a slot.
    with_slot: QueueQuota,
    /// The quota for a sequence that has a slot and no queued step, once `with_slot` is full.
    reserve: QueueQuota,
}

/// What a sequence holds when one of its steps arrives. It decides which quota the step counts
/// against.
#[derive(Clone, Copy)]
pub(super) struct SequenceHoldings {
    pub has_slot: bool,
    pub has_queued_steps: bool,
}

impl SequenceQuota {
    pub fn new(limits: QueueLimits) -> Self {
        Self {
            without_slot: QueueQuota::new(limits),
            with_slot: QueueQuota::new(limits),
            reserve: QueueQuota::new(limits),
        }
    }

    /// Returns a permit for a step of this size, or an error if the queue is full for its sequence.
    pub fn enter(&self, byte_size: usize, sequence: SequenceHoldings) -> Result<QueuePermit> {
        if !sequence.has_slot {
            return self.without_slot.enter(byte_size);
        }
        match self.with_slot.enter(byte_size) {
            Err(_) if !sequence.has_queued_steps => self.reserve.enter(byte_size),
            result => result,
        }
    }

    fn requests(&self) -> usize {
        self.without_slot.requests() + self.with_slot.requests() + self.reserve.requests()
    }
}

/// The quota of a model that passes requests on: an ensemble, a remote model or a proxy model.
///
/// A request counts until it has been answered. Such a model cannot see the batch slots of the
/// model behind it, so it assumes that a sequence has a slot once the sequence's start has been
/// answered.
pub struct ProxyQuota {
    quota: SequenceQuota,
    unanswered: UnansweredBySequence,
}

/// The counts of each sequence that has an unanswered step.
type UnansweredBySequence = Arc<Mutex<HashMap<SequenceKey, UnansweredSteps>>>;

#[derive(Clone, Copy, Default)]
struct UnansweredSteps {
    steps: usize,
    /// How many of the steps have `sequence_start` set.
    starts: usize,
}

/// A request's share of a [`ProxyQuota`], which is released on drop.
pub struct ProxyPermit {
    _permit: QueuePermit,
    /// What the request has added to its sequence's counts, or `None` if it is in no sequence.
    step: Option<CountedStep>,
}

struct CountedStep {
    unanswered: UnansweredBySequence,
    key: SequenceKey,
    starts: bool,
}

impl ProxyQuota {
    pub fn new(limits: QueueLimits) -> Self {
        Self { quota: SequenceQuota::new(limits), unanswered: Arc::default() }
    }

    /// Returns the number of requests that hold a permit.
    pub fn requests(&self) -> usize {
        self.quota.requests()
    }

    /// Returns a permit for the request, or an error if the queue is full.
    pub fn enter(&self, request: &Request) -> Result<ProxyPermit> {
        let byte_size = request.byte_size();
        let Some(key) = SequenceKey::of(request) else {
            let holdings = SequenceHoldings { has_slot: false, has_queued_steps: false };
            return Ok(ProxyPermit { _permit: self.quota.enter(byte_size, holdings)?, step: None });
        };
        let starts = Sequence::read(&request.parameters).is_ok_and(|step| step.starts);
        let mut unanswered = self.unanswered.lock();
        let before = unanswered.get(&key).copied().unwrap_or_default();
        let after = UnansweredSteps {
            steps: before.steps + 1,
            starts: before.starts + usize::from(starts),
        };
        let holdings =
            SequenceHoldings { has_slot: after.starts == 0, has_queued_steps: before.steps > 0 };
        let permit = self.quota.enter(byte_size, holdings)?;
        unanswered.insert(key.clone(), after);
        let step = CountedStep { unanswered: Arc::clone(&self.unanswered), key, starts };
        Ok(ProxyPermit { _permit: permit, step: Some(step) })
    }
}

impl Drop for ProxyPermit {
    fn drop(&mut self) {
        let Some(step) = &self.step else { return };
        let mut unanswered = step.unanswered.lock();
        let counts = unanswered
            .get_mut(&step.key)
            .expect("a sequence is listed while it has an unanswered step");
        counts.steps -= 1;
        counts.starts -= usize::from(step.starts);
        if counts.steps == 0 {
            unanswered.remove(&step.key);
        }
    }
}
