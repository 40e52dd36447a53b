//! The key of a queued request, by which it is withdrawn if its caller leaves.

/// A request's position in a queue. Tickets compare field by field, and the lowest runs first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QueueTicket {
    pub(super) priority: u64,
    pub(super) tier: QueueTier,
    /// A number that rises in the order of arrival.
    pub(super) serial: u64,
}

/// The parts of the queue of one priority level, from front to back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum QueueTier {
    Normal,
    /// The request's caller is likely to leave before the request could be answered.
    LikelyAbandoned,
    /// The request has timed out, and its queue policy's `timeout_action` is `DELAY`.
    Delayed,
}

impl QueueTicket {
    /// Makes a ticket for the sequence batcher, which has a queue for each sequence instead of one
    /// for each priority. The arguments are the serial numbers of the sequence and of the step.
    pub(super) fn for_step(sequence: u64, step: u64) -> Self {
        Self { priority: sequence, tier: QueueTier::Normal, serial: step }
    }

    /// Returns the arguments of [`Self::for_step`].
    pub(super) fn sequence_and_step(self) -> (u64, u64) {
        (self.priority, self.serial)
    }
}
