//! What both protocols act on, and the calls that mean the same in each.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use despina_core::CallContext;
use despina_core::{
    IndexEntry, Model, Models,
    repository::{PendingChange, Repository},
    settings::LogSettings,
    trace::{TraceSettings, TraceValues},
};
use despina_tensor::{Error, Quoted, Registry, Result};
use despina_web::Offload;
use futures_util::future::BoxFuture;
use tokio::sync::{Semaphore, watch};

use crate::{Policy, References, regions::Exporters};

/// How often a stopping server looks whether its last sequence has ended.
const SEQUENCE_LOOK_INTERVAL: Duration = Duration::from_millis(5);

pub struct Server {
    pub name: String,
    pub models: Arc<Models>,
    pub repository: Arc<Repository>,
    pub policy: Policy,
    pub regions: Registry,
    pub exporters: Exporters,
    pub references: References,
    pub log: Arc<LogSettings>,
    pub trace: Arc<TraceSettings>,
    /// Whether a model that failed at start-up, or is down, keeps the server from being ready.
    pub strict_readiness: bool,
    pub offload: Arc<Offload>,
    /// What a load or an unload call waits for before it answers, if anything else serves our models.
    pub after_change: OnceLock<Box<dyn Fn() -> BoxFuture<'static, ()> + Send + Sync>>,
    /// Set after [`Self::close`], once no sequence is open.
    pub closed: watch::Sender<bool>,
}

/// Whether a request's version is a number, and not a way to say "the highest".
pub(crate) fn names_version(version: &str) -> bool {
    !matches!(version, "" | "-1")
}

fn version_number(version: &str) -> Result<Option<u64>> {
    let parse = || {
        version.parse().map_err(|_| {
            Error::invalid(format!(
                "a model's version must be a number, or empty for the highest, not {}",
                Quoted(version)
            ))
        })
    };
    names_version(version).then(parse).transpose()
}

impl Server {
    /// Refuses new requests, other than the later steps of sequences that have begun. Once those
    /// sequences are over, it ends each stream that has been answered.
    pub fn close(&self) {
        self.models.close();
        let models = Arc::clone(&self.models);
        let closed = self.closed.clone();
        tokio::spawn(async move {
            while models.has_open_sequences() {
                tokio::time::sleep(SEQUENCE_LOOK_INTERVAL).await;
            }
            closed.send_replace(true);
        });
    }

    /// Whether a response has named a tensor that its receiver has not taken yet.
    pub fn has_untaken_references(&self) -> bool {
        self.references.owner.has_untaken()
    }

    /// Ends the calls that only hold tensors.
    pub fn close_references(&self) {
        self.references.owner.close();
    }

    pub(crate) fn is_ready(&self) -> bool {
        let is_broken = || {
            self.repository.is_starting()
                || self.models.has_start_up_failure()
                || self.models.all().iter().any(|it| it.health().is_down())
        };
        !(self.models.is_closed() || (self.strict_readiness && is_broken()))
    }

    pub(crate) fn check_ready(&self, name: &str, version: &str) -> Result<()> {
        let model = self.models.resolve(name, version_number(version)?)?;
        let problem = model.health().about(name).problem();
        problem.map_or(Ok(()), |problem| Err(Error::unavailable(problem)))
    }

    /// An empty version means the highest.
    pub(crate) fn model(&self, name: &str, version: &str) -> Result<Arc<Model>> {
        self.models.resolve_for_client(name, version_number(version)?)
    }

    /// Is [`Self::model`], after waiting for a model that loads on demand.
    pub(crate) async fn get(
        &self,
        name: &str,
        version: &str,
        byte_size: usize,
        context: &CallContext,
    ) -> Result<Arc<Model>> {
        self.models.get(name, version_number(version)?, byte_size, context).await
    }

    /// An empty name means every model, and an empty version every version.
    pub(crate) fn select(&self, name: &str, version: &str) -> Result<Vec<Arc<Model>>> {
        match (name, version) {
            ("", _) => Ok(self.models.all()),
            (_, "") => self.models.versions(name),
            _ => Ok(vec![self.models.resolve(name, version_number(version)?)?]),
        }
    }

    /// An empty name means the server's own settings.
    pub(crate) fn trace_settings(&self, model: &str, changes: TraceValues) -> Result<TraceValues> {
        if !model.is_empty() {
            self.models.resolve(model, None)?;
        }
        self.trace.update(model, changes)?;
        Ok(self.trace.get(model))
    }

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

    /// Each parameter comes with its value, if that is a flag.
    pub(crate) async fn unload(
        &self,
        name: String,
        parameters: Vec<(String, Option<bool>)>,
    ) -> Result<()> {
        let mut with_steps = false;
        for (key, value) in parameters {
            with_steps = value.filter(|_| key == "unload_dependents").ok_or_else(|| {
                Error::invalid(format!(
                    "the only unload parameter is 'unload_dependents', true or false, unlike {}",
                    Quoted(&key)
                ))
            })?;
        }
        self.await_change(self.repository.begin_unload(&name, with_steps)?).await
    }

    pub(crate) async fn await_change(&self, change: PendingChange) -> Result<()> {
        let outcome = change.await;
        if let Some(settled) = self.after_change.get() {
            settled().await;
        }
        outcome
    }
}
