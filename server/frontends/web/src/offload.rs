//! Keeps slow work off the threads that serve connections.

use std::sync::Arc;

use despina_tensor::{Error, Result};
use tokio::sync::Semaphore;

/// The sizes at which a slower lane begins. Work in the first takes milliseconds at most.
const LANE_STARTS: [usize; 2] = [1 << 20, 16 << 20];

/// Runs parsing, formatting and compression. Work waits only behind work of about its own size, and
/// each such lane may use the CPU budget.
pub struct Offload([Arc<Semaphore>; LANE_STARTS.len() + 1]);

impl Offload {
    /// Less than this takes well under a millisecond, and is done in place.
    pub const MIN_BYTES: usize = 32 << 10;

    pub fn new(threads: usize) -> Self {
        Self(std::array::from_fn(|_| Arc::new(Semaphore::new(threads))))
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
            let lane = LANE_STARTS.partition_point(|&start| start <= byte_size);
            let permit = Arc::clone(&self.0[lane]).acquire_owned().await;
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
