//! The network threads, which serve the connections.
//!
//! Each has a runtime of its own, and a connection stays on the thread that it was given to. A
//! work-stealing runtime wakes another thread for nearly every task, and for a small request that
//! costs more than the request.

use std::{future::pending, io, sync::Arc, thread};

use despina_tensor::{Error, Result};
use futures_util::future::LocalBoxFuture;
use tokio::{
    runtime::{Builder, Handle, Runtime},
    sync::watch,
};

const MAX_THREADS: usize = 16;

/// The pool of network threads.
pub struct NetworkThreads {
    threads: Vec<NetworkThread>,
    is_shutting_down: watch::Sender<bool>,
}

struct NetworkThread {
    runtime: Handle,
    /// Each of the thread's connections holds a clone, so the reference count is the thread's load.
    load: Arc<()>,
}

/// Tells a listener or a connection that the server is stopping. The server exits once every one of
/// these has been dropped.
pub(crate) struct ShutdownSignal(watch::Receiver<bool>);

/// Runs a command's main future on this thread, with the tasks that it spawns. This does not wait
/// for blocking work, such as a load, that is still under way when the future ends.
pub fn run_on_this_thread(main: LocalBoxFuture<'_, Result<()>>) -> Result<()> {
    let runtime = new_runtime()?;
    let outcome = runtime.block_on(main);
    runtime.shutdown_background();
    outcome
}

/// Makes a runtime that runs on the thread that calls it.
fn new_runtime() -> Result<Runtime> {
    Builder::new_current_thread().enable_all().build().map_err(cannot_start)
}

/// Starts a thread with a runtime of its own, which runs for as long as the process does.
pub fn start_runtime_thread(name: String) -> Result<Handle> {
    let runtime = new_runtime()?;
    let handle = runtime.handle().clone();
    let run = move || runtime.block_on(pending::<()>());
    thread::Builder::new().name(name).spawn(run).map_err(cannot_start)?;
    Ok(handle)
}

fn cannot_start(error: io::Error) -> Error {
    Error::internal(format!("cannot start a thread: {error}"))
}

impl NetworkThreads {
    /// Starts half as many threads as the CPU budget has. They sleep when they are idle, so a model
    /// can still use the whole budget.
    pub fn start(cpu_budget: usize) -> Result<Self> {
        let mut threads = Vec::new();
        for index in 0..(cpu_budget / 2).clamp(1, MAX_THREADS) {
            let runtime = start_runtime_thread(format!("network-{index}"))?;
            threads.push(NetworkThread { runtime, load: Arc::default() });
        }
        Ok(Self { threads, is_shutting_down: watch::Sender::new(false) })
    }

    /// Runs a connection on the thread that has the fewest.
    pub(crate) fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        let least_loaded = self.threads.iter().min_by_key(|thread| Arc::strong_count(&thread.load));
        let thread = least_loaded.expect("there is at least one thread");
        let load = Arc::clone(&thread.load);
        thread.runtime.spawn(async move {
            connection.await;
            drop(load);
        });
    }

    pub(crate) fn shutdown_signal(&self) -> ShutdownSignal {
        ShutdownSignal(self.is_shutting_down.subscribe())
    }

    /// Stops listening, and waits until each connection has sent the answers that it has.
    pub async fn shut_down(&self) {
        self.is_shutting_down.send_replace(true);
        self.is_shutting_down.closed().await;
    }
}

impl ShutdownSignal {
    /// Waits until the server is stopping.
    pub async fn wait(&mut self) {
        let _ = self.0.wait_for(|is_shutting_down| *is_shutting_down).await;
    }
}
