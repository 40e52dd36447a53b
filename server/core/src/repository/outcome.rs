//! The result of a load or unload, and the callers who wait for it.

use std::{
    collections::BTreeMap,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use despina_tensor::Result;
use parking_lot::{Condvar, Mutex};

#[derive(Default)]
pub(super) struct Outcome {
    state: Mutex<OutcomeState>,
    has_come: Condvar,
}

#[derive(Default)]
struct OutcomeState {
    result: Option<Result<()>>,
    callers: BTreeMap<u64, Waker>,
    serial: u64,
}

/// The result of a load or unload call. The change goes on if this is dropped.
pub struct PendingChange {
    outcome: Arc<Outcome>,
    serial: u64,
}

impl Outcome {
    pub(super) fn callers(&self) -> usize {
        self.state.lock().callers.len()
    }

    pub(super) fn join(self: &Arc<Self>) -> PendingChange {
        let mut state = self.state.lock();
        state.serial += 1;
        let serial = state.serial;
        state.callers.insert(serial, Waker::noop().clone());
        PendingChange { outcome: Arc::clone(self), serial }
    }

    pub(super) fn set(&self, result: Result<()>) {
        let mut state = self.state.lock();
        state.result = Some(result);
        let callers = std::mem::take(&mut state.callers);
        drop(state);
        self.has_come.notify_all();
        callers.into_values().for_each(Waker::wake);
    }
}

impl PendingChange {
    pub(super) fn wait(self) -> Result<()> {
        let mut state = self.outcome.state.lock();
        loop {
            if let Some(result) = state.result.clone() {
                return result;
            }
            self.outcome.has_come.wait(&mut state);
        }
    }
}

impl Future for PendingChange {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let mut state = self.outcome.state.lock();
        if let Some(waker) = state.callers.get_mut(&self.serial) {
            waker.clone_from(context.waker());
        }
        state.result.clone().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for PendingChange {
    fn drop(&mut self) {
        let _waker = self.outcome.state.lock().callers.remove(&self.serial);
    }
}
