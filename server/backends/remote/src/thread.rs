//! The thread that makes one model's calls, so that copying its tensors delays no other model.

use despina_tensor::{Error, Result};
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

/// Dropping it ends the thread, and every task that is left on it.
pub struct Thread {
    pub runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl Thread {
    pub fn start() -> Result<Self> {
        let start = || {
            let runtime = Builder::new_current_thread().enable_all().build()?;
            let (stop, stopped) = oneshot::channel();
            let thread = Self { runtime: runtime.handle().clone(), _stop: stop };
            let run = move || _ = runtime.block_on(stopped);
            std::thread::Builder::new().name(crate::NAME.to_owned()).spawn(run).map(|_| thread)
        };
        start().map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))
    }
}
