//! Keeps track of the threads that models start, for a host program that must see them end.

use std::{
    sync::Arc,
    thread::{Builder, JoinHandle, Thread},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

/// The threads of all of a backend's models. Its clones share one list.
#[derive(Clone, Default)]
pub struct ModelThreads(Arc<Mutex<Vec<JoinHandle<()>>>>);

impl ModelThreads {
    /// Waits until every model has been dropped and has ended its requests.
    pub fn join(&self) {
        // A thread may start another before it ends, so the lock is not held during a join.
        loop {
            let Some(thread) = self.0.lock().pop() else { return };
            let _ = thread.join();
        }
    }

    pub(crate) fn spawn(&self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<Thread> {
        self.start(Builder::new().name(name.to_owned()), work)
    }

    pub(crate) fn spawn_with_stack(
        &self,
        name: &str,
        stack_bytes: usize,
        work: impl FnOnce() + Send + 'static,
    ) -> Result<Thread> {
        self.start(Builder::new().name(name.to_owned()).stack_size(stack_bytes), work)
    }

    fn start(&self, builder: Builder, work: impl FnOnce() + Send + 'static) -> Result<Thread> {
        let mut threads = self.0.lock();
        // Each constrained request has a thread, so the list would otherwise grow without limit.
        for finished in threads.extract_if(.., |thread| thread.is_finished()) {
            let _ = finished.join();
        }
        let handle = builder
            .spawn(work)
            .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        let thread = handle.thread().clone();
        threads.push(handle);
        Ok(thread)
    }
}
