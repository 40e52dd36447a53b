//! Keeps slow work off the network threads, each of which serves many connections.

use std::sync::Arc;

use despina_tensor::{Error, Result};
use tokio::sync::Semaphore;

/// The sizes at which a further size class begins. Work in the first takes milliseconds at most.
const SIZE_CLASS_STARTS: [usize; 2] = [1 << 20, 16 << 20];

/// Runs parsing, formatting and compression on tokio's blocking threads.
///
/// Work waits only behind work of its own size class, and each class may use the whole CPU budget.
pub struct Offload {
    /// The threads that each size class may still use.
    permits: [Arc<Semaphore>; SIZE_CLASS_STARTS.len() + 1],
}

impl Offload {
    /// Work on fewer bytes takes well under a millisecond, and is done on the calling thread.
    pub const MIN_BYTES: usize = 32 << 10;

    pub fn new(threads: usize) -> Self {
        Self { permits: std::array::from_fn(|_| Arc::new(Semaphore::new(threads))) }
    }

    /// Runs `work` and returns its result. `byte_size` is how much it has to go through element by
    /// element, which decides where it runs.
    pub async fn run<T: Send + 'static>(
        &self,
        byte_size: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if byte_size < Self::MIN_BYTES {
            return work();
        }
        // This future is boxed, so that its size is not added to the quick case.
        Box::pin(async {
            let size_class = SIZE_CLASS_STARTS.partition_point(|&start| start <= byte_size);
            let permit = Arc::clone(&self.permits[size_class]).acquire_owned().await;
            blocking(move || {
                let _permit = permit;
                work()
            })
            .await
        })
        .await
    }
}

/// Runs `work` on one of tokio's blocking threads. A panic in it becomes an internal error.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|error| Err(Error::internal(error.to_string())))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn small_work_does_not_wait_for_large_work() {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let offload = Offload::new(1);
        let (finish, finished) = mpsc::channel();
        let large = offload.run(100 << 20, move || {
            Ok(finished.recv_timeout(std::time::Duration::from_secs(60)).is_ok())
        });
        let small = offload.run(100 << 10, move || Ok(finish.send(()).is_ok()));
        let (large, small) = runtime.block_on(futures_util::future::join(large, small));
        assert!(large.unwrap() && small.unwrap());
    }
}
