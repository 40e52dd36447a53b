//! Carries the result of a load or an unload to the callers who wait for it, on a thread or in a task.

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use despina_tensor::Result;
use parking_lot::{Condvar, Mutex};

/// One caller's handle on the result of a load or unload call. The change goes on if this is dropped.
pub struct PendingChange {
    shared: Arc<SharedResult>,
    caller_id: u64,
}

/// The result of one change, which all the calls that asked for it share.
#[derive(Default)]
pub(super) struct SharedResult {
    state: Mutex<ResultState>,
    is_set: Condvar,
}

#[derive(Default)]
struct ResultState {
    result: Option<Result<()>>,
    /// The waker of each caller that still waits, by its id.
    callers: BTreeMap<u64, Waker>,
    last_caller_id: u64,
}

impl SharedResult {
    pub fn caller_count(&self) -> usize {
        self.state.lock().callers.len()
    }

    pub fn add_caller(self: &Arc<Self>) -> PendingChange {
        let mut state = self.state.lock();
        state.last_caller_id += 1;
        let caller_id = state.last_caller_id;
        state.callers.insert(caller_id, Waker::noop().clone());
        PendingChange { shared: Arc::clone(self), caller_id }
    }

    /// Stores the result and wakes every caller.
    pub fn set(&self, result: Result<()>) {
        let mut state = self.state.lock();
        state.result = Some(result);
        let callers = std::mem::take(&mut state.callers);
        drop(state);
        self.is_set.notify_all();
        for waker in callers.into_values() {
            waker.wake();
        }
    }
}

impl PendingChange {
    /// Blocks this thread until the change has ended.
    pub(super) fn wait(self) -> Result<()> {
        let mut state = self.shared.state.lock();
        loop {
            if let Some(result) = state.result.clone() {
                return result;
            }
            self.shared.is_set.wait(&mut state);
        }
    }
}

impl Future for PendingChange {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut state = self.shared.state.lock();
        if let Some(waker) = state.callers.get_mut(&self.caller_id) {
            waker.clone_from(context.waker());
        }
        state.result.clone().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for PendingChange {
    fn drop(&mut self) {
        // The binding makes the waker, which may own anything, drop after the lock is released.
        let _waker = self.shared.state.lock().callers.remove(&self.caller_id);
    }
}
