//! The threads of a backend's models, for a host that must see them end.

use std::{
    sync::Arc,
    thread::{Builder, JoinHandle, Thread},
};

use despina_tensor::{Error, Result};
use parking_lot::Mutex;

#[derive(Clone, Default)]
pub struct Threads(Arc<Mutex<Vec<JoinHandle<()>>>>);

impl Threads {
    /// Waits until every model has been dropped and has ended its requests.
    pub fn join(&self) {
        // A thread may start another before it ends.
        let next = || self.0.lock().pop();
        std::iter::from_fn(next).for_each(|thread| _ = thread.join());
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
        threads.extract_if(.., |thread| thread.is_finished()).for_each(|thread| _ = thread.join());
        let started = (builder.spawn(work))
            .map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))?;
        let thread = started.thread().clone();
        threads.push(started);
        Ok(thread)
    }
}
