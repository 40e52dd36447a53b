//! The thread that makes one model's calls, so that copying its tensors delays no other model.

use std::{io, thread};

use despina_tensor::{Error, Result};
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
};

use crate::BACKEND_NAME;

/// A thread that runs a tokio runtime. Dropping this ends the thread, and every task left on it.
pub struct RuntimeThread {
    pub runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl RuntimeThread {
    pub fn start() -> Result<Self> {
        Self::spawn().map_err(|error| Error::unavailable(format!("cannot start a thread: {error}")))
    }

    fn spawn() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop, stopped) = oneshot::channel();
        thread::Builder::new().name(BACKEND_NAME.to_owned()).spawn(move || {
            let _ = runtime.block_on(stopped);
        })?;
        Ok(Self { runtime: handle, _stop: stop })
    }
}
