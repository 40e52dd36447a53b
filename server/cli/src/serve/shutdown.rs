//! Stops a server gracefully: it finishes the requests that it has accepted, and takes no others.

use std::time::Duration;

use despina_cluster::ClusterMember;
use despina_net::threads::NetworkThreads;
use despina_tensor::{Error, Result};
use despina_v2::Server;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep, timeout_at},
};

/// How long a stopping server waits for callers to take the tensors that it returned by reference.
const REFERENCE_GRACE: Duration = Duration::from_secs(5);
/// Even with an exit timeout of zero, idle models get this long to finish unloading.
const MIN_EXIT_TIMEOUT: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The signals that stop a server, which are SIGTERM and SIGINT.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    pub fn new() -> Result<Self> {
        let watch = |kind| {
            signal(kind)
                .map_err(|error| Error::internal(format!("cannot watch for signals: {error}")))
        };
        Ok(Self {
            terminate: watch(SignalKind::terminate())?,
            interrupt: watch(SignalKind::interrupt())?,
        })
    }

    /// Waits for the next signal of either kind.
    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

/// Stops the server, and fails if a model is still busy after `exit_timeout`.
///
/// The ports stay open until the models have finished, so that a late caller is told "unavailable".
pub async fn stop(
    server: &Server,
    threads: &NetworkThreads,
    member: Option<&ClusterMember>,
    exit_timeout: Duration,
) -> Result<()> {
    tracing::info!("stopping; waiting up to {exit_timeout:?} for the requests that were accepted");
    server.close();
    if let Some(member) = member {
        member.leave().await;
    }

    let deadline = Instant::now() + exit_timeout.max(MIN_EXIT_TIMEOUT);
    let models_finished = wait_while(|| !server.models.draining().is_empty());
    if timeout_at(deadline, models_finished).await.is_err() {
        let busy = server.models.draining().join("', '");
        return Err(Error::unavailable(format!(
            "model '{busy}' was still busy when --exit-timeout-secs ran out"
        )));
    }
    if let Some(member) = member {
        member.finish().await;
    }

    // A response that names a tensor by reference is not whole until the tensor has been taken.
    let references_taken = wait_while(|| server.has_untaken_references());
    let _ = timeout_at(deadline.min(Instant::now() + REFERENCE_GRACE), references_taken).await;
    server.close_references();

    if timeout_at(deadline, threads.shut_down()).await.is_err() {
        tracing::warn!("closing connections that were still open when --exit-timeout-secs ran out");
    }
    Ok(())
}

async fn wait_while(condition: impl Fn() -> bool) {
    while condition() {
        sleep(POLL_INTERVAL).await;
    }
}
