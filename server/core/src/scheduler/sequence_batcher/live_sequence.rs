//! What the sequence batcher keeps for one sequence, from its first step until its last has run.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use despina_tensor::{DataType, Shape};
use parking_lot::Mutex;

use super::{implicit_state::SequenceMemory, slots::BatchSlot};
use crate::{
    Sequence, SequenceId, SequenceKey,
    backend::Job,
    scheduler::{batchable::Batchable, quota::QueuePermit},
};

/// A sequence that has a batch slot or waits for one.
///
/// A caller may start the same id again before the earlier steps have run. The new steps then join
/// the same queue, so the queue can hold a start in its middle.
pub(super) struct LiveSequence {
    pub key: SequenceKey,
    /// The id that the model is told. It is the caller's id, unless another sequence was using
    /// that, as one of another tenant may.
    pub model_facing_id: SequenceId,
    /// The sequence's slot, or `None` while it is in the backlog.
    pub slot: Option<BatchSlot>,
    pub queue: VecDeque<QueuedStep>,
    /// Whether a step that is not a start may follow those in the queue.
    pub is_open: bool,
    /// Whether an instance is executing one of the steps.
    pub is_running: bool,
    /// Whether the latest step named a version of the model.
    pub names_version: bool,
    /// The time from which the idle timeout counts.
    pub last_active: Instant,
    /// The [timeouts](QueuedStep::timeout) of the queued steps. They apply only in the backlog.
    pub backlog_timeouts: BTreeSet<(Instant, u64)>,
    /// The time under which the sequence is listed among its instance's ready slots.
    pub indexed_arrival: Option<Instant>,
    /// The time under which the sequence is listed among the table's deadlines.
    pub indexed_deadline: Option<Instant>,
    pub memory: Arc<Mutex<SequenceMemory>>,
}

/// A request in its sequence's queue.
pub(super) struct QueuedStep {
    /// A number that rises along the queue. It is 0 for a step that the model has rescheduled.
    pub serial: u64,
    pub job: Job,
    pub sequence: Sequence,
    /// The step's share of the queue's limits. A rescheduled step has none.
    pub _permit: Option<QueuePermit>,
}

impl LiveSequence {
    /// Makes an open sequence that has no slot and no step yet.
    pub fn new(key: SequenceKey, model_facing_id: SequenceId, now: Instant) -> Self {
        Self {
            key,
            model_facing_id,
            slot: None,
            queue: VecDeque::new(),
            is_open: true,
            is_running: false,
            names_version: false,
            last_active: now,
            backlog_timeouts: BTreeSet::new(),
            indexed_arrival: None,
            indexed_deadline: None,
            memory: Arc::default(),
        }
    }

    /// Returns whether the sequence has nothing to do but wait for its caller's next step.
    pub fn is_idle(&self) -> bool {
        self.is_open && !self.is_running && self.queue.is_empty()
    }

    /// Returns whether the sequence has run its last step.
    pub fn is_over(&self) -> bool {
        !self.is_open && !self.is_running && self.queue.is_empty()
    }

    /// Returns whether the two sequences' next steps, with their implicit states, fit in one batch.
    /// Both sequences must have a queued step.
    pub fn can_batch_with(&self, other: &Self) -> bool {
        self.queue[0].job.can_batch_with(&other.queue[0].job)
            && self.changed_state_shapes() == other.changed_state_shapes()
    }

    /// Returns the types and shapes of the states that the next step will get. The list is empty if
    /// they are those of the initial states, so that the usual case allocates nothing.
    fn changed_state_shapes(&self) -> Vec<(DataType, Shape)> {
        let memory = self.memory.lock();
        if self.queue[0].sequence.starts || !memory.has_changed_shape {
            return Vec::new();
        }
        let tensors = memory.states.iter().map(|state| &state.tensor);
        tensors.map(|tensor| (tensor.data_type(), tensor.shape().clone())).collect()
    }
}

impl QueuedStep {
    /// Returns when the step's caller stops waiting for a slot, with the step's serial number to
    /// tell equal times apart. Returns `None` if the request has no timeout.
    pub fn timeout(&self) -> Option<(Instant, u64)> {
        let deadline = self.job.reply.arrived().checked_add(self.job.request.timeout?)?;
        Some((deadline, self.serial))
    }
}
