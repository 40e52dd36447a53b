//! Tells a backend that nobody wants the model that it is loading.

use std::{collections::BTreeMap, sync::Arc};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

/// A load is cancelled when its model is unloaded, its files change, or it runs out of time. The
/// repository does not wait for a cancelled load, and discards its result. So a backend looks at
/// this only to free what a hung load holds, such as a process. A load that has succeeded is never
/// cancelled.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    reason: Option<Error>,
    callbacks: BTreeMap<u64, Box<dyn FnOnce() + Send>>,
    serial: u64,
}

/// Dropping this withdraws its callback, unless that is already being called.
#[must_use = "the callback is withdrawn when this is dropped"]
pub struct OnCancel {
    cancellation: Cancellation,
    serial: u64,
}

impl Cancellation {
    pub fn is_cancelled(&self) -> bool {
        self.0.lock().reason.is_some()
    }

    /// Fails with the reason for the cancellation, if there has been one.
    pub fn check(&self) -> Result<()> {
        self.0.lock().reason.clone().map_or(Ok(()), Err)
    }

    /// Has `callback` called on the thread that cancels, or here if that has happened already. It must
    /// not wait.
    pub fn on_cancel(&self, callback: impl FnOnce() + Send + 'static) -> OnCancel {
        let mut state = self.0.lock();
        state.serial += 1;
        let serial = state.serial;
        if state.reason.is_some() {
            drop(state);
            callback();
        } else {
            state.callbacks.insert(serial, Box::new(callback));
        }
        OnCancel { cancellation: self.clone(), serial }
    }

    /// The first reason stands.
    pub fn cancel(&self, reason: Error) {
        let mut state = self.0.lock();
        state.reason.get_or_insert(reason);
        let callbacks = std::mem::take(&mut state.callbacks);
        drop(state);
        callbacks.into_values().for_each(|callback| callback());
    }
}

impl Drop for OnCancel {
    fn drop(&mut self) {
        // The callback is dropped after the lock, since it may own anything.
        let _callback = self.cancellation.0.lock().callbacks.remove(&self.serial);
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
        assert_eq!(Vec::from_iter(calls.try_iter()), ["early", "late"]);
        assert_eq!(cancellation.check().unwrap_err().message(), "first");
    }
}
