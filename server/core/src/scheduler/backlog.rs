//! The queue's limits, for a scheduler that keeps its requests itself.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

use super::QueueLimits;
use crate::{Request, Sequence, SequenceKey};

pub struct Backlog {
    limits: QueueLimits,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    requests: AtomicUsize,
    bytes: AtomicUsize,
}

/// A request's part of the limits, until it is dropped.
pub struct QueuePermit {
    counts: Arc<Counts>,
    bytes: usize,
}

impl Backlog {
    pub fn new(limits: QueueLimits) -> Self {
        Self { limits, counts: Arc::default() }
    }

    pub fn requests(&self) -> usize {
        self.counts.requests.load(Relaxed)
    }

    /// An empty backlog takes a request of any size.
    pub fn enter(&self, byte_size: usize) -> Result<QueuePermit> {
        let place = QueuePermit { counts: Arc::clone(&self.counts), bytes: byte_size };
        let (requests, bytes) = (
            self.counts.requests.fetch_add(1, Relaxed),
            self.counts.bytes.fetch_add(byte_size, Relaxed),
        );
        let full = if requests >= self.limits.requests {
            format!("{requests} requests; try again later, or raise --max-queue-size")
        } else if requests > 0 && bytes + byte_size > self.limits.bytes {
            format!("{bytes} bytes; try again later, or raise --max-queue-bytes")
        } else {
            return Ok(place);
        };
        Err(Error::unavailable(format!("the queue is full, with {full}")))
    }
}

impl Drop for QueuePermit {
    fn drop(&mut self) {
        self.counts.requests.fetch_sub(1, Relaxed);
        self.counts.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// The limits of a model that takes sequences. They apply three times, so that no sequence can keep
/// out the step with which another would go on, or end and free its slot.
pub(super) struct SequenceBacklog {
    without_slot: Backlog,
    with_slot: Backlog,
    /// For a sequence with a slot and no step waiting, once others have filled `with_slot`.
    reserve: Backlog,
}

impl SequenceBacklog {
    pub fn new(limits: QueueLimits) -> Self {
        let [without_slot, with_slot, reserve] = [limits; 3].map(Backlog::new);
        Self { without_slot, with_slot, reserve }
    }

    pub fn enter(&self, byte_size: usize, has_slot: bool, has_steps: bool) -> Result<QueuePermit> {
        if !has_slot {
            return self.without_slot.enter(byte_size);
        }
        let place = self.with_slot.enter(byte_size);
        place.or_else(|full| if has_steps { Err(full) } else { self.reserve.enter(byte_size) })
    }
}

/// The same for a model that passes sequences on, and counts each request until it has been answered.
/// A sequence is taken to have a slot once its start has been answered.
pub struct ProxyBacklog {
    backlog: SequenceBacklog,
    sequences: Arc<Mutex<HashMap<SequenceKey, UnderWay>>>,
}

#[derive(Clone, Copy, Default)]
struct UnderWay {
    steps: usize,
    starts: usize,
}

/// A request's part of a [`ProxyBacklog`], until it is dropped.
pub struct ProxyPermit {
    _place: QueuePermit,
    step: Option<RelayedStep>,
}

struct RelayedStep {
    sequences: Arc<Mutex<HashMap<SequenceKey, UnderWay>>>,
    key: SequenceKey,
    starts: bool,
}

impl ProxyBacklog {
    pub fn new(limits: QueueLimits) -> Self {
        Self { backlog: SequenceBacklog::new(limits), sequences: Arc::default() }
    }

    pub fn requests(&self) -> usize {
        let SequenceBacklog { without_slot, with_slot, reserve } = &self.backlog;
        without_slot.requests() + with_slot.requests() + reserve.requests()
    }

    pub fn enter(&self, request: &Request) -> Result<ProxyPermit> {
        let byte_size = request.byte_size();
        let Some(key) = SequenceKey::of(request) else {
            return Ok(ProxyPermit {
                _place: self.backlog.enter(byte_size, false, false)?,
                step: None,
            });
        };
        let starts = Sequence::read(&request.parameters).is_ok_and(|step| step.starts);
        let mut sequences = self.sequences.lock();
        let before = sequences.get(&key).copied().unwrap_or_default();
        let after =
            UnderWay { steps: before.steps + 1, starts: before.starts + usize::from(starts) };
        let place = self.backlog.enter(byte_size, after.starts == 0, before.steps > 0)?;
        sequences.insert(key.clone(), after);
        let step = RelayedStep { sequences: Arc::clone(&self.sequences), key, starts };
        Ok(ProxyPermit { _place: place, step: Some(step) })
    }
}

impl Drop for ProxyPermit {
    fn drop(&mut self) {
        let Some(RelayedStep { sequences, key, starts }) = &self.step else { return };
        let mut sequences = sequences.lock();
        let under_way = sequences.get_mut(key).expect("it is listed while it has a step");
        under_way.steps -= 1;
        under_way.starts -= usize::from(*starts);
        if under_way.steps == 0 {
            sequences.remove(key);
        }
    }
}
