//! The server's state as both protocols see it, and the operations that mean the same in each.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use despina_core::{
    CallContext, IndexEntry, Model, Models,
    repository::{PendingChange, Repository},
    settings::LogSettings,
    trace::{TraceSettings, TraceValues},
};
use despina_tensor::{Error, Quoted, RegionRegistry, Result};
use despina_web::Offload;
use futures_util::future::BoxFuture;
use tokio::sync::{Semaphore, watch};

use crate::{CallerPolicy, References, regions::Exporters};

/// How often a stopping server checks whether its last sequence has ended.
const SEQUENCE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// What all calls of the v2 protocol share. Its methods for loads are in `load.rs`, and those for
/// shared memory in `regions.rs`.
pub struct Server {
    /// The name in the server's metadata.
    pub name: String,
    pub models: Arc<Models>,
    pub repository: Arc<Repository>,
    pub policy: CallerPolicy,
    /// The shared-memory regions that clients have registered.
    pub regions: RegionRegistry,
    pub exporters: Exporters,
    pub references: References,
    pub log: Arc<LogSettings>,
    pub trace: Arc<TraceSettings>,
    /// Whether a model that failed at start-up, or is down, keeps the server from being ready.
    pub strict_readiness: bool,
    pub offload: Arc<Offload>,
    /// What a load or an unload call waits for before it answers. It is set if something else, such
    /// as a cluster, also serves this server's models.
    pub after_change: OnceLock<Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>>,
    /// This becomes true after [`Self::close`], once no sequence is open.
    pub closed: watch::Sender<bool>,
}

/// Returns whether a request names a version, as opposed to asking for the highest.
pub(crate) fn names_version(version: &str) -> bool {
    !matches!(version, "" | "-1")
}

/// Parses a request's version. `None` means the highest.
fn version_number(version: &str) -> Result<Option<u64>> {
    if !names_version(version) {
        return Ok(None);
    }
    version.parse().map(Some).map_err(|_| {
        Error::invalid(format!(
            "a model's version must be a number, or empty for the highest, not {}",
            Quoted(version)
        ))
    })
}

impl Server {
    /// Refuses new requests, other than the later steps of sequences that have begun. Once those
    /// sequences are over, each gRPC stream ends as soon as its requests have been answered.
    pub fn close(&self) {
        self.models.close();
        let models = Arc::clone(&self.models);
        let closed = self.closed.clone();
        tokio::spawn(async move {
            while models.has_open_sequences() {
                tokio::time::sleep(SEQUENCE_POLL_INTERVAL).await;
            }
            closed.send_replace(true);
        });
    }

    /// Returns whether a response has offered a tensor that its receiver has not taken yet.
    pub fn has_untaken_references(&self) -> bool {
        self.references.owner.has_untaken()
    }

    /// Ends the data plane's calls, which stay open only to hold tensors.
    pub fn close_references(&self) {
        self.references.owner.close();
    }

    pub(crate) fn is_ready(&self) -> bool {
        let is_broken = || {
            self.repository.is_starting()
                || self.models.has_start_up_failure()
                || self.models.all().iter().any(|model| model.health().is_down())
        };
        !(self.models.is_closed() || (self.strict_readiness && is_broken()))
    }

    /// Returns the reason why a model is not ready, as an error.
    pub(crate) fn check_ready(&self, name: &str, version: &str) -> Result<()> {
        let model = self.models.resolve(name, version_number(version)?)?;
        match model.health().about(name).problem() {
            Some(problem) => Err(Error::unavailable(problem)),
            None => Ok(()),
        }
    }

    /// Returns a loaded model. An empty version means the highest.
    pub(crate) fn model(&self, name: &str, version: &str) -> Result<Arc<Model>> {
        self.models.resolve_for_client(name, version_number(version)?)
    }

    /// Returns a model as [`Self::model`] does, but first waits for it if it loads on demand.
    /// `byte_size` is the memory that the call holds while it waits.
    pub(crate) async fn get(
        &self,
        name: &str,
        version: &str,
        byte_size: usize,
        context: &CallContext,
    ) -> Result<Arc<Model>> {
        self.models.get(name, version_number(version)?, byte_size, context).await
    }

    /// Returns the loaded models that match. An empty name means every model, and an empty version
    /// every version.
    pub(crate) fn select(&self, name: &str, version: &str) -> Result<Vec<Arc<Model>>> {
        match (name, version) {
            ("", _) => Ok(self.models.all()),
            (_, "") => self.models.versions(name),
            _ => Ok(vec![self.models.resolve(name, version_number(version)?)?]),
        }
    }

    /// Applies `changes` to a model's trace settings, and returns the settings. An empty name means
    /// the server's own settings.
    pub(crate) fn trace_settings(&self, model: &str, changes: TraceValues) -> Result<TraceValues> {
        if !model.is_empty() {
            self.models.resolve(model, None)?;
        }
        self.trace.update(model, changes)?;
        Ok(self.trace.get(model))
    }

    /// Returns the repository's index. Unless `only_ready` is set, that lists the repository's
    /// store.
    pub(crate) async fn index(&self, only_ready: bool) -> Result<Vec<IndexEntry>> {
        // A store that is slow to list its models must not take all the threads for blocking work.
        static LISTINGS: Semaphore = Semaphore::const_new(4);
        let permit = if only_ready { None } else { LISTINGS.acquire().await.ok() };
        let repository = Arc::clone(&self.repository);
        despina_web::offload::blocking(move || {
            let _permit = permit;
            repository.index(only_ready)
        })
        .await
    }

    /// Unloads a model. Each parameter comes with its value if that is a boolean, and otherwise
    /// with `None`.
    pub(crate) async fn unload(
        &self,
        name: String,
        parameters: Vec<(String, Option<bool>)>,
    ) -> Result<()> {
        let mut unload_dependents = false;
        for (key, value) in parameters {
            unload_dependents = value.filter(|_| key == "unload_dependents").ok_or_else(|| {
                Error::invalid(format!(
                    "the only unload parameter is 'unload_dependents', true or false, unlike {}",
                    Quoted(&key)
                ))
            })?;
        }
        self.await_change(self.repository.begin_unload(&name, unload_dependents)?).await
    }

    /// Waits for a load or an unload, and then for [`Self::after_change`].
    pub(crate) async fn await_change(&self, change: PendingChange) -> Result<()> {
        let outcome = change.await;
        if let Some(settled) = self.after_change.get() {
            settled().await;
        }
        outcome
    }
}
