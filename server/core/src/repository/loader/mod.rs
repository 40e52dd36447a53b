//! Turns a model's source into running versions. It changes nothing that is being served.
//!
//! 1. [`model_config`] reads and checks the config, selects the versions and chooses the backend.
//! 2. For each version, [`versions`] keeps what a reload can [`reuse`]. Otherwise the version is
//!    planned and started ([`planning`]).
//!
//! Meanwhile a [`file_tracker`] notes every file that is read. [`check`] takes the same steps for
//! `despina check`, and stops before anything would run. [`rebuild`] takes only the last ones, for an
//! ensemble whose steps have changed.

mod check;
mod file_tracker;
mod model_config;
mod planning;
mod rebuild;
mod reuse;
mod versions;

use std::sync::Arc;

use despina_tensor::{Error, Result};

pub(super) use self::{
    file_tracker::FileTracker, model_config::ConfigSummary, rebuild::SavedEnsemble,
    reuse::LoadedVersions,
};
use crate::{
    ResponseCache,
    backend::BackendRegistry,
    config::{Finding, Severity},
    scheduler::{QueueLimits, RateLimiter},
};

/// The backends, settings and shared services with which models are loaded.
pub struct Loader {
    pub backends: BackendRegistry,
    /// The limits of each model's queue.
    pub limits: QueueLimits,
    /// Whether every instance runs on the CPU, even one of KIND_GPU.
    pub force_cpu: bool,
    /// Whether backends may complete a config from the model's files.
    pub auto_complete: bool,
    /// With a name here, `configs/NAME.pbtxt` is preferred to `config.pbtxt`.
    pub config_name: Option<String>,
    /// How many times a version that fails to load is tried again.
    pub retries: u32,
    /// The response cache, if the server has one.
    pub cache: Option<Arc<ResponseCache>>,
    /// The rate limiter, if the server has one.
    pub limiter: Option<Arc<RateLimiter>>,
    /// Whether each [content digest](crate::Model::content_digest) is computed during the load, so that
    /// no later change to the files can spoil it.
    pub hashes_files: bool,
}

/// The failure of a load.
pub(super) struct LoadError {
    /// The versions that were to load. The list is empty if the load failed before they were known.
    pub versions: Vec<u64>,
    pub error: Error,
}

impl From<Error> for LoadError {
    fn from(error: Error) -> Self {
        Self { versions: Vec::new(), error }
    }
}

/// Logs the warnings among `findings`. If there is no `value`, fails with all the errors in one message.
fn report_findings<T>(value: Option<T>, findings: Vec<Finding>) -> Result<T> {
    let mut errors = Vec::new();
    for Finding { severity, message } in findings {
        match severity {
            Severity::Warning => tracing::warn!("{message}"),
            Severity::Error => errors.push(message),
        }
    }
    value.ok_or_else(|| Error::invalid(errors.join("\n")))
}
