//! The settings of the Python backends, from the command line and from a config's parameters.

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use despina_base::spelling;
use despina_core::repository::Repository;
use despina_tensor::{Error, Result};

/// The config parameter that overrides the execution timeout for one model.
pub const TIMEOUT_PARAMETER: &str = "EXECUTION_TIMEOUT_SECONDS";

const EXECUTION_KEY: &str = "execution-timeout-seconds";
const FINALIZE_KEY: &str = "finalize-timeout-seconds";
/// Triton's keys for this backend, which are accepted with a warning and have no effect.
const IGNORED_TRITON_KEYS: [&str; 6] = [
    "shm-default-byte-size",
    "shm-growth-byte-size",
    "shm-region-prefix-name",
    "shm_message_queue_size",
    "stub-timeout-seconds",
    "thread-pool-size",
];

/// The server-wide settings of the Python backends.
pub struct PythonOptions {
    /// The interpreter or environment that `--python` names.
    pub python: Option<PathBuf>,
    pub backend_directory: Option<PathBuf>,
    /// The number of threads that each model divides among its instances.
    pub threads: usize,
    pub host: RepositoryHandle,
    /// How long one call of `execute` may take before its process is killed.
    pub(crate) execution_timeout: Option<Duration>,
    /// How long `finalize`, and the exit that follows it, may take.
    pub(crate) finalize_timeout: Duration,
}

/// A handle through which Python models reach the server's other models. It starts empty, because
/// the backends are made before the repository is.
#[derive(Clone, Default)]
pub struct RepositoryHandle(Arc<OnceLock<Weak<Repository>>>);

impl RepositoryHandle {
    /// Connects every clone of this handle to the repository. Only the first call has an effect.
    pub fn attach(&self, repository: &Arc<Repository>) {
        self.0.get_or_init(|| Arc::downgrade(repository));
    }

    pub(crate) fn repository(&self) -> Option<Arc<Repository>> {
        self.0.get()?.upgrade()
    }
}

impl PythonOptions {
    pub const BACKEND: &str = "python";

    pub fn new(threads: usize, host: RepositoryHandle) -> Self {
        Self {
            python: None,
            backend_directory: None,
            threads,
            host,
            execution_timeout: Some(Duration::from_secs(3600)),
            finalize_timeout: Duration::from_secs(30),
        }
    }

    /// Applies one `--backend-config python,KEY=VALUE`.
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        if key == EXECUTION_KEY {
            self.execution_timeout = parse_timeout(value)?;
        } else if key == FINALIZE_KEY {
            self.finalize_timeout = parse_timeout(value).ok().flatten().ok_or_else(|| {
                Error::invalid(format!("expected more than 0 seconds, not '{value}'"))
            })?;
        } else if IGNORED_TRITON_KEYS.contains(&key) {
            tracing::warn!("--backend-config python,{key} is not needed, and has no effect");
        } else {
            let advice = spelling::advice(
                key,
                IGNORED_TRITON_KEYS.into_iter().chain([EXECUTION_KEY, FINALIZE_KEY]),
            );
            return Err(Error::invalid(format!("unknown key '{key}'; {advice}")));
        }
        Ok(())
    }
}

/// Parses a number of seconds. Returns `None` for 0, which means no timeout.
pub fn parse_timeout(text: &str) -> Result<Option<Duration>> {
    let timeout = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let timeout = timeout.ok_or_else(|| {
        Error::invalid(format!("expected seconds, or 0 for no limit, not '{text}'"))
    })?;
    Ok(if timeout.is_zero() { None } else { Some(timeout) })
}
