//! The threads that serve connections.
//!
//! Each has a runtime of its own, and a connection stays on the thread that it was given to. A
//! work-stealing runtime wakes another thread for nearly every task, and for a small request that
//! costs more than the request.

use std::{future::pending, sync::Arc, thread};

use despina_tensor::{Error, Result};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::watch,
};

const MAX_WORKERS: usize = 16;

/// Says when the server stops. The server exits once every one of these has been dropped.
pub type Closing = watch::Receiver<bool>;

pub struct Workers {
    /// Each with a token that its connections hold, and so are counted by.
    handles: Vec<(Handle, Arc<()>)>,
    closing: watch::Sender<bool>,
}

pub fn runtime() -> Result<Runtime> {
    Builder::new_current_thread().enable_all().build().map_err(cannot_start)
}

/// A runtime that runs for as long as the process does.
pub fn start_thread(name: String) -> Result<Handle> {
    let runtime = runtime()?;
    let handle = runtime.handle().clone();
    let thread = thread::Builder::new().name(name).spawn(move || runtime.block_on(pending::<()>()));
    thread.map(|_| handle).map_err(cannot_start)
}

fn cannot_start(error: std::io::Error) -> Error {
    Error::internal(format!("cannot start a thread: {error}"))
}

impl Workers {
    /// Half of the budget. They sleep when idle, so a model still gets all of it.
    pub fn start(budget: usize) -> Result<Self> {
        let start = |at| Ok((start_thread(format!("network-{at}"))?, Arc::default()));
        let handles = (0..(budget / 2).clamp(1, MAX_WORKERS)).map(start).collect::<Result<_>>()?;
        Ok(Self { handles, closing: watch::Sender::new(false) })
    }

    /// Runs a connection on the thread that has the fewest.
    pub fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let (handle, token) = self
            .handles
            .iter()
            .min_by_key(|(_, token)| Arc::strong_count(token))
            .expect("there is a worker");
        let token = Arc::clone(token);
        handle.spawn(async move {
            connection.await;
            drop(token);
        });
    }

    pub fn closing(&self) -> Closing {
        self.closing.subscribe()
    }

    /// Stops listening, and waits for each connection to send what it has.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}
