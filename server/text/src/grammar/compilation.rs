//! The handle with which a request waits for its grammar to be compiled.

use std::{
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
    time::Duration,
};

use despina_tensor::{Error, ErrorKind, Result};
use parking_lot::{Condvar, Mutex};

use super::compiler::Grammar;

/// How often a waiting thread checks whether its request has been cancelled.
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(10);

/// One request's handle to a grammar that is compiled, or will be. Requests with equal constraints
/// share the work, which stops once all of them have dropped their handles.
pub struct Compilation(pub(super) Arc<CompileJob>);

/// The compilation of one grammar, which its requests share.
pub(super) struct CompileJob {
    pub lark: Arc<str>,
    outcome: OnceLock<Result<Arc<Grammar>>>,
    /// The wakers of the asynchronous tasks that wait. `finished` waits on this mutex too.
    wakers: Mutex<Vec<Waker>>,
    /// Wakes the threads that wait.
    finished: Condvar,
}

impl Compilation {
    /// Returns the grammar or the reason why it was refused, or `None` while that is not known.
    pub fn outcome(&self) -> Option<&Result<Arc<Grammar>>> {
        self.0.outcome.get()
    }

    /// Returns whether the grammar compiled, or arranges for the task to be woken once that is known.
    pub fn poll(&self, context: &Context<'_>) -> Poll<Result<()>> {
        // The lock is taken first, so that `finish` cannot slip in between the check and the push.
        let mut wakers = self.0.wakers.lock();
        if let Some(outcome) = self.outcome() {
            return Poll::Ready(outcome.clone().map(drop));
        }
        if !wakers.iter().any(|waker| waker.will_wake(context.waker())) {
            wakers.push(context.waker().clone());
        }
        Poll::Pending
    }

    /// Blocks until the grammar is compiled or refused, or until `is_cancelled` returns true.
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
                self.0.finished.wait_for(&mut wakers, CANCEL_CHECK_INTERVAL);
            }
        }
    }
}

impl CompileJob {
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

    /// Stores the outcome, and wakes all who wait for it.
    pub fn finish(&self, outcome: Result<Arc<Grammar>>) {
        let _ = self.outcome.set(outcome);
        let wakers = std::mem::take(&mut *self.wakers.lock());
        self.finished.notify_all();
        for waker in wakers {
            waker.wake();
        }
    }
}
