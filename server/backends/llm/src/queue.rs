//! The requests that have been read, and have no sequence yet.

use std::{
    collections::VecDeque,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
};

use despina_core::{Reply, scheduler::QueuePermit};
use despina_generation::{GenerateRequest, unusable};

use crate::scheduler::Shares;

pub struct Ready {
    pub order: GenerateRequest,
    pub salt: Arc<[u8]>,
    pub reply: Reply,
    pub place: QueuePermit,
}

#[derive(Default)]
pub struct Queue {
    /// Those whose constraints are being compiled.
    compiling: Vec<Ready>,
    ready: VecDeque<Ready>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.compiling.is_empty() && self.ready.is_empty()
    }

    /// This thread is unparked once the request's constraint is compiled.
    pub fn add(&mut self, request: Ready) {
        let waker = || Waker::from(Arc::new(Unpark(thread::current())));
        match request.order.grammar.as_ref().map(|it| it.poll(&Context::from_waker(&waker()))) {
            None | Some(Poll::Ready(Ok(()))) => self.ready.push_back(request),
            Some(Poll::Pending) => self.compiling.push(request),
            Some(Poll::Ready(Err(error))) => {
                drop(request.place);
                request.reply.finish(Err(unusable(error)));
            }
        }
    }

    /// Drops those whose callers have gone, and moves on those whose compilers have ended.
    pub fn review(&mut self) {
        let is_due = |request: &mut Ready| {
            let outcome = request.order.grammar.as_ref().and_then(|grammar| grammar.outcome());
            outcome.is_some() || request.reply.is_cancelled()
        };
        for request in Vec::from_iter(self.compiling.extract_if(.., is_due)) {
            match request.reply.is_cancelled() {
                true => request.reply.abandon(),
                false => self.add(request),
            }
        }
        if self.ready.iter().any(|request| request.reply.is_cancelled()) {
            let (gone, staying) = self.ready.drain(..).partition(|it| it.reply.is_cancelled());
            self.ready = staying;
            VecDeque::into_iter(gone).for_each(|request| request.reply.abandon());
        }
    }

    /// The request that should start next: how many sequences its group has, and its place.
    pub fn next(&self, shares: &Shares) -> Option<(usize, usize)> {
        let mut best = None;
        for (at, request) in self.ready.iter().enumerate() {
            let rank = (shares.count(request.order.group), request.reply.is_likely_abandoned(), at);
            best = Some(best.unwrap_or(rank).min(rank));
            if let (0, false, _) = rank {
                break;
            }
        }
        best.map(|(count, _, at)| (count, at))
    }

    pub fn take(&mut self, at: usize) -> Option<Ready> {
        self.ready.remove(at)
    }
}
