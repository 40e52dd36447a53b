//! Tells a backend that nobody wants the model that it is loading.

use std::{collections::BTreeMap, sync::Arc};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

/// The signal that a load has been given up. All its clones share one state.
///
/// A load is cancelled when its model is unloaded, its files change, or it runs out of time. The
/// repository does not wait for a cancelled load, and discards its result. So a backend looks at
/// this only to free what a hung load holds, such as a process. A load that has succeeded is never
/// cancelled.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<Mutex<CancellationState>>);

#[derive(Default)]
struct CancellationState {
    /// Why the load was cancelled, once it has been.
    reason: Option<Error>,
    callbacks: BTreeMap<u64, Box<dyn FnOnce() + Send>>,
    last_callback_id: u64,
}

/// A registered callback. Dropping this withdraws the callback, unless that is already being called.
#[must_use = "the callback is withdrawn when this is dropped"]
pub struct OnCancel {
    cancellation: Cancellation,
    callback_id: u64,
}

impl Cancellation {
    pub fn is_cancelled(&self) -> bool {
        self.0.lock().reason.is_some()
    }

    /// Fails with the reason for the cancellation, if there has been one.
    pub fn check(&self) -> Result<()> {
        self.0.lock().reason.clone().map_or(Ok(()), Err)
    }

    /// Registers `callback` to be called on the thread that cancels, or calls it now if the load has been
    /// cancelled already. The callback must not wait.
    pub fn on_cancel(&self, callback: impl FnOnce() + Send + 'static) -> OnCancel {
        let mut state = self.0.lock();
        state.last_callback_id += 1;
        let callback_id = state.last_callback_id;
        if state.reason.is_some() {
            drop(state);
            callback();
        } else {
            state.callbacks.insert(callback_id, Box::new(callback));
        }
        OnCancel { cancellation: self.clone(), callback_id }
    }

    /// Cancels the load and calls the callbacks. If it is cancelled twice, the first reason is kept.
    pub fn cancel(&self, reason: Error) {
        let mut state = self.0.lock();
        state.reason.get_or_insert(reason);
        let callbacks = std::mem::take(&mut state.callbacks);
        drop(state);
        for callback in callbacks.into_values() {
            callback();
        }
    }
}

impl Drop for OnCancel {
    fn drop(&mut self) {
        // The callback is dropped after the lock is released, since it may own anything.
        let _callback = self.cancellation.0.lock().callbacks.remove(&self.callback_id);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn each_callback_that_is_still_wanted_is_called_once() {
        let cancellation = Cancellation::default();
        let (sender, calls) = mpsc::channel();
        let subscribe = |name: &'static str| {
            let sender = sender.clone();
            cancellation.on_cancel(move || sender.send(name).unwrap())
        };
        let _early = subscribe("early");
        drop(subscribe("withdrawn"));
        assert!(!cancellation.is_cancelled());
        cancellation.clone().cancel(Error::unavailable("first"));
        cancellation.cancel(Error::unavailable("second"));
        let _late = subscribe("late");
        assert_eq!(calls.try_iter().collect::<Vec<_>>(), ["early", "late"]);
        assert_eq!(cancellation.check().unwrap_err().message(), "first");
    }
}
