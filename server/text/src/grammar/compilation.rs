//! What a request holds of a grammar, from before that is compiled.

use std::{
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
    time::Duration,
};

use despina_tensor::{Error, ErrorKind, Result};
use parking_lot::{Condvar, Mutex};

use super::Grammar;

/// How often a thread that waits asks whether it still should.
const PATIENCE: Duration = Duration::from_millis(10);

/// A grammar that is compiled, or will be. The work stops once each request has dropped its own, and
/// until then an equal constraint finds this one.
pub struct Compilation(pub(super) Arc<Job>);

pub(super) struct Job {
    pub lark: Arc<str>,
    outcome: OnceLock<Result<Arc<Grammar>>>,
    wakers: Mutex<Vec<Waker>>,
    finished: Condvar,
}

impl Compilation {
    /// `None` until it is compiled or refused.
    pub fn outcome(&self) -> Option<&Result<Arc<Grammar>>> {
        self.0.outcome.get()
    }

    pub fn poll(&self, context: &Context<'_>) -> Poll<Result<()>> {
        let mut wakers = self.0.wakers.lock();
        if let Some(outcome) = self.outcome() {
            return Poll::Ready(outcome.clone().map(drop));
        }
        if !wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
        Poll::Pending
    }

    /// [`Self::poll`], for a thread that may block.
    pub fn wait(&self, is_cancelled: impl Fn() -> bool) -> Result<()> {
        loop {
            if let Some(outcome) = self.outcome() {
                return outcome.clone().map(drop);
            }
            if is_cancelled() {
                return Err(Error::new(ErrorKind::Cancelled, "the request was ended"));
            }
            let mut wakers = self.0.wakers.lock();
            if self.outcome().is_none() {
                self.0.finished.wait_for(&mut wakers, PATIENCE);
            }
        }
    }
}

impl Job {
    pub fn new(lark: String) -> Self {
        Self {
            lark: lark.into(),
            outcome: OnceLock::new(),
            wakers: Mutex::default(),
            finished: Condvar::new(),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.outcome.get().is_some_and(Result::is_err)
    }

    pub fn finish(&self, outcome: Result<Arc<Grammar>>) {
        let _ = self.outcome.set(outcome);
        let wakers = std::mem::take(&mut *self.wakers.lock());
        self.finished.notify_all();
        wakers.into_iter().for_each(Waker::wake);
    }
}
