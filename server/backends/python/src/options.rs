//! What the command line and a config's parameters say to the Python backends.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use despina_core::{repository::Repository, spelling};
use despina_tensor::{Error, Result};

pub const TIME_LIMIT: &str = "EXECUTION_TIMEOUT_SECONDS";

const EXECUTION_KEY: &str = "execution-timeout-seconds";
const FINALIZE_KEY: &str = "finalize-timeout-seconds";
const TRITONS_KEYS: [&str; 6] = [
    "shm-default-byte-size",
    "shm-growth-byte-size",
    "shm-region-prefix-name",
    "shm_message_queue_size",
    "stub-timeout-seconds",
    "thread-pool-size",
];

pub struct Options {
    pub python: Option<PathBuf>,
    pub backend_directory: Option<PathBuf>,
    pub threads: usize,
    pub host: Host,
    pub(crate) time_limit: Option<Duration>,
    /// For `finalize` and the exit that follows it.
    pub(crate) finalize_limit: Duration,
}

/// The way from a model to the other models. They do not exist yet when the backends are made.
#[derive(Clone, Default)]
pub struct Host(pub(crate) Arc<OnceLock<Weak<Repository>>>);

impl Host {
    pub fn attach(&self, repository: &Arc<Repository>) {
        self.0.get_or_init(|| Arc::downgrade(repository));
    }
}

impl Options {
    pub const BACKEND: &str = "python";

    pub fn new(threads: usize, host: Host) -> Self {
        Self {
            python: None,
            backend_directory: None,
            threads,
            host,
            time_limit: Some(Duration::from_secs(3600)),
            finalize_limit: Duration::from_secs(30),
        }
    }

    /// Takes a `--backend-config`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        if key == EXECUTION_KEY {
            self.time_limit = time_limit(value)?;
        } else if key == FINALIZE_KEY {
            self.finalize_limit = time_limit(value).ok().flatten().ok_or_else(|| {
                Error::invalid(format!("expected more than 0 seconds, not '{value}'"))
            })?;
        } else if TRITONS_KEYS.contains(&key) {
            tracing::warn!("--backend-config python,{key} is not needed, and has no effect");
        } else {
            let advice = spelling::advice(
                key,
                TRITONS_KEYS.into_iter().chain([EXECUTION_KEY, FINALIZE_KEY]),
            );
            return Err(Error::invalid(format!("unknown key '{key}'; {advice}")));
        }
        Ok(())
    }
}

pub fn time_limit(seconds: &str) -> Result<Option<Duration>> {
    let limit = seconds.parse().ok().and_then(|it| Duration::try_from_secs_f64(it).ok());
    let limit = limit.ok_or_else(|| {
        Error::invalid(format!("expected seconds, or 0 for no limit, not '{seconds}'"))
    })?;
    Ok(Some(limit).filter(|limit| !limit.is_zero()))
}
