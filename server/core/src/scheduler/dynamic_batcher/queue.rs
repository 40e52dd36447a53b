//! The dynamic batcher's queue, which decides which requests wait, are refused, or run together.
//!
//! It has no lock, thread or clock. Each method that needs the time takes it as an argument.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use despina_tensor::Error;

use super::policy::BatchPolicy;
use crate::scheduler::{
    batchable::Batchable,
    ticket::{QueueTicket, QueueTier},
};

/// The requests that wait for an instance, in the order in which they will run.
pub(super) struct BatchQueue<T> {
    policy: BatchPolicy,
    requests: BTreeMap<QueueTicket, QueuedRequest<T>>,
    /// The deadline of each request that has one, from the earliest.
    deadlines: BTreeSet<(Instant, QueueTicket)>,
    /// How many requests each priority level has. A level that has none is not listed.
    counts_by_priority: BTreeMap<u64, usize>,
    /// The total size of the requests.
    byte_size: usize,
    last_serial: u64,
    /// Whether a batch may wait to grow.
    may_delay: bool,
}

struct QueuedRequest<T> {
    request: T,
    arrived: Instant,
    deadline: Option<Instant>,
    byte_size: usize,
}

/// What a serving thread should do next.
#[derive(Debug, PartialEq)]
pub(super) enum NextBatch {
    /// The queue is empty.
    Idle,
    /// The batch may still grow until this time.
    WaitUntil(Instant),
    /// This many requests from the front of the queue make a batch.
    Run(usize),
}

impl<T: Batchable> BatchQueue<T> {
    pub fn new(policy: BatchPolicy) -> Self {
        Self {
            policy,
            requests: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            counts_by_priority: BTreeMap::new(),
            byte_size: 0,
            last_serial: 0,
            may_delay: true,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    /// From now on, no batch waits to grow.
    pub fn stop_delaying(&mut self) {
        self.may_delay = false;
    }

    /// Returns whether the request, if it were pushed now, would run alone and with no delay.
    pub fn would_run_at_once(&self, request: &T) -> bool {
        self.is_empty()
            && (self.policy.max_queue_delay.is_zero()
                || request.rows() >= self.policy.largest_preferred_size())
    }

    /// Queues a request and returns its ticket. If the queue is full, this hands the request back
    /// with the error for its caller.
    pub fn push(&mut self, request: T, now: Instant) -> Result<(QueueTicket, &T), (T, Error)> {
        let priority = self.policy.priority(request.priority());
        let byte_size = request.byte_size();
        if let Some(limit) = self.exceeded_limit(priority, byte_size) {
            let message =
                format!("the queue is full, at {limit}; retry later, or raise that limit");
            return Err((request, Error::unavailable(message)));
        }
        self.last_serial += 1;
        let ticket = QueueTicket { priority, tier: QueueTier::Normal, serial: self.last_serial };
        let timeout = self.policy.queue_policy(priority).timeout(request.timeout());
        let deadline = timeout.map(|timeout| now + timeout);
        if let Some(deadline) = deadline {
            self.deadlines.insert((deadline, ticket));
        }
        *self.counts_by_priority.entry(priority).or_default() += 1;
        self.byte_size += byte_size;
        let queued = QueuedRequest { request, arrived: now, deadline, byte_size };
        Ok((ticket, &self.requests.entry(ticket).or_insert(queued).request))
    }

    /// Describes the limit that one more request of this priority and size would exceed, if any.
    fn exceeded_limit(&self, priority: u64, byte_size: usize) -> Option<String> {
        let limits = self.policy.limits;
        if let Some(limit) = self.policy.queue_policy(priority).max_queue_size {
            if self.counts_by_priority.get(&priority).is_some_and(|&count| count >= limit) {
                return Some(format!("{limit} requests (max_queue_size in the model's config)"));
            }
        } else if self.len() >= limits.requests {
            return Some(format!("{} requests (--max-queue-size)", limits.requests));
        }
        // An empty queue takes a request of any size, or a large one could never run.
        if !self.is_empty() && self.byte_size + byte_size > limits.bytes {
            return Some(format!("{} bytes (--max-queue-bytes)", limits.bytes));
        }
        None
    }

    /// Takes a request out, if it is still queued.
    pub fn withdraw(&mut self, ticket: QueueTicket) -> Option<T> {
        // The request may have moved to another tier since it got its ticket.
        [QueueTier::Normal, QueueTier::LikelyAbandoned, QueueTier::Delayed]
            .into_iter()
            .find_map(|tier| self.remove(QueueTicket { tier, ..ticket }))
            .map(|queued| queued.request)
    }

    /// Sheds load at the most urgent priority level. A request that has waited about as long as
    /// those whose callers have been leaving goes behind the level's other requests. Once it has
    /// waited longer than that, or the overload has ended, it returns to its old position.
    pub fn demote_likely_abandoned(&mut self, now: Instant) {
        let Some((first_ticket, first)) = self.requests.first_key_value() else { return };
        let priority = first_ticket.priority;
        // An empty range demotes no request, and restores all.
        let abandoned_waits = match first.request.likely_abandoned_waits() {
            Some(waits) if !self.policy.preserve_ordering => waits,
            _ => Duration::ZERO..Duration::ZERO,
        };

        let mut moves = Vec::new();
        for (ticket, wait) in self.waits_in_tier(priority, QueueTier::LikelyAbandoned, now) {
            if wait < abandoned_waits.end {
                break;
            }
            moves.push((ticket, QueueTier::Normal));
        }
        for (ticket, wait) in self.waits_in_tier(priority, QueueTier::Normal, now) {
            if abandoned_waits.is_empty() || wait < abandoned_waits.start {
                break;
            }
            if wait < abandoned_waits.end {
                moves.push((ticket, QueueTier::LikelyAbandoned));
            }
        }
        for (ticket, tier) in moves {
            self.move_to_tier(ticket, tier);
        }
    }

    /// Returns the tickets in one tier of a priority level, each with how long its request has
    /// waited. The oldest comes first.
    fn waits_in_tier(
        &self,
        priority: u64,
        tier: QueueTier,
        now: Instant,
    ) -> impl Iterator<Item = (QueueTicket, Duration)> {
        let front = QueueTicket { priority, tier, serial: 0 };
        let back = QueueTicket { priority, tier, serial: u64::MAX };
        self.requests
            .range(front..back)
            .map(move |(&ticket, queued)| (ticket, now - queued.arrived))
    }

    fn move_to_tier(&mut self, ticket: QueueTicket, tier: QueueTier) {
        let new_ticket = QueueTicket { tier, ..ticket };
        let queued = self.requests.remove(&ticket).expect("only a queued request is moved");
        if let Some(deadline) = queued.deadline {
            self.deadlines.remove(&(deadline, ticket));
            self.deadlines.insert((deadline, new_ticket));
        }
        self.requests.insert(new_ticket, queued);
    }

    /// Returns when [`Self::expire`] next has work to do.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// Applies the timeouts that are due. Returns the requests to refuse, each with its timeout.
    pub fn expire(&mut self, now: Instant) -> Vec<(T, Duration)> {
        let mut refused = Vec::new();
        while let Some(&(deadline, ticket)) = self.deadlines.first()
            && deadline <= now
        {
            self.deadlines.pop_first();
            if self.policy.queue_policy(ticket.priority).delays_on_timeout {
                if let Some(mut queued) = self.requests.remove(&ticket) {
                    queued.deadline = None;
                    self.requests
                        .insert(QueueTicket { tier: QueueTier::Delayed, ..ticket }, queued);
                }
            } else if let Some(queued) = self.remove(ticket) {
                refused.push((queued.request, deadline - queued.arrived));
            }
        }
        refused
    }

    /// Decides on the next batch, by Triton's rule. Within the queue delay, a batch runs only at a
    /// preferred size or when it cannot grow. After the delay, all the requests that fit run
    /// together.
    pub fn next_batch(&self, now: Instant) -> NextBatch {
        let policy = &self.policy;
        let mut queued = self.requests.values();
        let Some(first) = queued.next() else { return NextBatch::Idle };

        // The loop grows a batch from the front of the queue for as long as requests fit.
        let mut count = 1;
        let mut rows = first.request.rows();
        let mut oldest_arrival = first.arrived;
        let mut can_grow = true;
        // The number of requests in the largest batch that need not wait for the delay.
        let mut preferred_count = policy.is_preferred(rows).then_some(count);
        for next in queued {
            let grown_rows = rows + next.request.rows();
            if grown_rows > policy.largest_preferred_size() {
                // No preferred size can be reached any more, so waiting would gain nothing.
                preferred_count.get_or_insert(count);
            }
            if grown_rows > policy.max_batch_size || !first.request.can_batch_with(&next.request) {
                can_grow = false;
                break;
            }
            count += 1;
            rows = grown_rows;
            oldest_arrival = oldest_arrival.min(next.arrived);
            if policy.is_preferred(rows) {
                preferred_count = Some(count);
            }
        }

        let due = oldest_arrival + policy.max_queue_delay;
        let is_overdue = !policy.max_queue_delay.is_zero() && now >= due;
        if !is_overdue && let Some(preferred_count) = preferred_count {
            NextBatch::Run(preferred_count)
        } else if can_grow && rows < policy.largest_preferred_size() && now < due && self.may_delay
        {
            NextBatch::WaitUntil(due)
        } else {
            NextBatch::Run(count)
        }
    }

    /// Takes out the request at the front of the queue.
    pub fn pop(&mut self) -> Option<T> {
        let (&first, _) = self.requests.first_key_value()?;
        self.remove(first).map(|queued| queued.request)
    }

    /// Takes a request out of the queue, the deadlines and the counts.
    fn remove(&mut self, ticket: QueueTicket) -> Option<QueuedRequest<T>> {
        let queued = self.requests.remove(&ticket)?;
        if let Some(deadline) = queued.deadline {
            self.deadlines.remove(&(deadline, ticket));
        }
        self.byte_size -= queued.byte_size;
        match self.counts_by_priority.get_mut(&ticket.priority) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                self.counts_by_priority.remove(&ticket.priority);
            }
        }
        Some(queued)
    }
}

#[cfg(test)]
mod tests;
