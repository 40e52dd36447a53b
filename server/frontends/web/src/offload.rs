//! Keeps slow work off the threads that serve connections.

use std::sync::Arc;

use despina_tensor::{Error, Result};
use tokio::sync::Semaphore;

/// Runs parsing, formatting and compression, within the CPU budget.
pub struct Offload(Arc<Semaphore>);

impl Offload {
    /// Less than this takes well under a millisecond, and is done in place.
    const MIN_BYTES: usize = 32 << 10;

    pub fn new(threads: usize) -> Self {
        Self(Arc::new(Semaphore::new(threads)))
    }

    /// `byte_size` is how much `work` has to go through element by element.
    pub async fn run<T: Send + 'static>(
        &self,
        byte_size: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if byte_size < Self::MIN_BYTES {
            return work();
        }
        // Boxed, so that the quick case does not carry its state.
        Box::pin(async {
            let permit = Arc::clone(&self.0).acquire_owned().await;
            blocking(move || {
                let _permit = permit;
                work()
            })
            .await
        })
        .await
    }
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(Error::internal(error.to_string())))
}
