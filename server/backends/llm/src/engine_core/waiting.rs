//! The requests that have been tokenised, and that have no sequence in the scheduler yet.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{self, Poll, Wake, Waker},
    thread::{self, Thread},
};

use despina_core::{Reply, scheduler::QueuePermit};
use despina_generation::{GenerateRequest, unusable};
use despina_tensor::Error;

use crate::{balancer::LoadTicket, scheduler::GroupCounts};

/// A tokenised request that waits for room in the scheduler.
pub struct WaitingRequest {
    pub request: GenerateRequest,
    /// Only sequences with the same salt share pages of the prefix cache.
    pub salt: Arc<[u8]>,
    pub reply: Reply,
    pub permit: QueuePermit,
    /// The request's part of its instance's load, if the model has several instances.
    pub load: Option<LoadTicket>,
}

/// One model's waiting requests. The model's backlog bounds their number.
#[derive(Default)]
pub struct WaitingQueue {
    /// The requests whose constraints are still being compiled.
    compiling: Vec<WaitingRequest>,
    /// The requests that could start, in the order in which they became ready.
    ready: VecDeque<WaitingRequest>,
}

/// The waiting request that should start next.
#[derive(Clone, Copy)]
pub struct NextWaiting {
    /// The number of sequences that the request's group already has.
    pub group_size: usize,
    /// The index to pass to [`WaitingQueue::remove`].
    pub index: usize,
}

impl WaitingRequest {
    pub fn fail(self, error: Error) {
        // The permit goes first, so that a caller who retries at once finds room.
        drop(self.permit);
        self.reply.finish(Err(error));
    }
}

impl WaitingQueue {
    pub fn is_empty(&self) -> bool {
        self.compiling.is_empty() && self.ready.is_empty()
    }

    /// Adds a request, or fails it if its constraint did not compile. If the constraint is still
    /// being compiled, the calling thread is unparked once that is done.
    pub fn add(&mut self, waiting: WaitingRequest) {
        let compilation = waiting.request.grammar.as_ref().map(|grammar| {
            let waker = Waker::from(Arc::new(UnparkOnWake(thread::current())));
            grammar.poll(&task::Context::from_waker(&waker))
        });
        match compilation {
            None | Some(Poll::Ready(Ok(()))) => self.ready.push_back(waiting),
            Some(Poll::Pending) => self.compiling.push(waiting),
            Some(Poll::Ready(Err(error))) => waiting.fail(unusable(error)),
        }
    }

    /// Drops the requests whose callers have gone, and moves on those whose compilation has ended.
    pub fn update(&mut self) {
        let has_changed = |waiting: &mut WaitingRequest| {
            let compiled = waiting.request.grammar.as_ref().and_then(|grammar| grammar.outcome());
            compiled.is_some() || waiting.reply.is_cancelled()
        };
        let changed: Vec<_> = self.compiling.extract_if(.., has_changed).collect();
        for waiting in changed {
            if waiting.reply.is_cancelled() {
                waiting.reply.abandon();
            } else {
                self.add(waiting);
            }
        }
        if self.ready.iter().any(|waiting| waiting.reply.is_cancelled()) {
            let (cancelled, remaining): (VecDeque<_>, _) =
                self.ready.drain(..).partition(|waiting| waiting.reply.is_cancelled());
            self.ready = remaining;
            for waiting in cancelled {
                waiting.reply.abandon();
            }
        }
    }

    /// Finds the request whose group has the fewest sequences. Among equals, a request that is
    /// likely abandoned comes last, and otherwise the oldest comes first.
    pub fn next(&self, groups: &GroupCounts) -> Option<NextWaiting> {
        let mut best = None;
        for (index, waiting) in self.ready.iter().enumerate() {
            let group_size = groups.count(waiting.request.group);
            let is_likely_abandoned = waiting.reply.is_likely_abandoned();
            let rank = (group_size, is_likely_abandoned, index);
            best = Some(best.unwrap_or(rank).min(rank));
            if group_size == 0 && !is_likely_abandoned {
                // No later request can rank higher.
                break;
            }
        }
        best.map(|(group_size, _, index)| NextWaiting { group_size, index })
    }

    pub fn remove(&mut self, index: usize) -> Option<WaitingRequest> {
        self.ready.remove(index)
    }

    pub fn drain(&mut self) -> impl Iterator<Item = WaitingRequest> {
        self.ready.drain(..).chain(self.compiling.drain(..))
    }
}

/// A waker for a thread that is not in an async runtime.
struct UnparkOnWake(Thread);

impl Wake for UnparkOnWake {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
