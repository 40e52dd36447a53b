//! ONNX Runtime, found and loaded when the first model needs it.

#[allow(unsafe_code)]
mod allocator;
#[allow(unsafe_code)]
mod block;
mod discovery;
#[allow(unsafe_code)]
mod gpu;
mod guard;
mod install;
mod interrupt;
#[allow(unsafe_code)]
mod library;
mod placement;
mod runner;
#[allow(unsafe_code)]
mod session;
#[allow(unsafe_code)]
mod stage;
#[allow(unsafe_code)]
mod value;
mod workspace;

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use despina_tensor::{Error, ErrorKind, Result};
use ort::{
    environment::{Environment, GlobalThreadPoolOptions},
    logging::LogLevel,
    operator::OperatorDomain,
};
use parking_lot::Mutex;

use self::workspace::Budget;
pub use self::{install::install, runner::Runner};
use crate::{
    BackendOptions,
    limits::{self, Limits},
};

/// A process can hold only one.
pub struct Runtime {
    environment: Environment,
    minor_version: u32,
    limits: Limits,
    budget: Arc<Budget>,
    name: String,
    path: PathBuf,
}

/// What `despina doctor` shows.
pub struct Installed {
    pub name: String,
    pub path: PathBuf,
    pub has_cuda: bool,
}

pub fn installed() -> Result<Option<Installed>> {
    let found = Runtime::find(&BackendOptions::new(1))?;
    Ok(found.map(|it| Installed {
        name: it.name.clone(),
        path: it.path.clone(),
        has_cuda: it.has_cuda(),
    }))
}

impl Runtime {
    /// Looks again each time until it is found, so that installing it needs no restart.
    pub fn find(options: &BackendOptions) -> Result<Option<&'static Self>> {
        static RUNTIME: OnceLock<Runtime> = OnceLock::new();
        static SEARCH: Mutex<()> = Mutex::new(());
        if let Some(runtime) = RUNTIME.get() {
            return Ok(Some(runtime));
        }
        let _alone = SEARCH.lock();
        if RUNTIME.get().is_none()
            && let Some((path, version)) = discovery::find()?
        {
            let runtime = Self {
                environment: environment(&path, options)?,
                minor_version: library::minor_version(&version),
                limits: options.limits,
                budget: Budget::new(options.limits),
                name: format!("ONNX Runtime {version}"),
                path: path.clone(),
            };
            allocator::register(&runtime.environment, &runtime.budget)?;
            tracing::info!("using {} from {}", runtime.name, path.display());
            RUNTIME.get_or_init(|| runtime);
        }
        Ok(RUNTIME.get())
    }

    pub fn has_cuda(&self) -> bool {
        gpu::has_provider("CUDAExecutionProvider")
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    fn guard_operator(&self) -> ort::Result<OperatorDomain> {
        guard::domain(self.minor_version, self.limits)
    }
}

fn environment(path: &Path, options: &BackendOptions) -> Result<Environment> {
    let builder = ort::init_from(path).map_err(|error| Error::internal(error.to_string()))?;
    let mut builder = builder.with_name("despina").with_telemetry(false).with_logger(Arc::new(log));
    if options.global_thread_pool {
        let or_budget = |threads| if threads > 0 { threads } else { options.threads };
        let pool = GlobalThreadPoolOptions::default()
            .with_intra_threads(or_budget(options.intra_threads))
            .and_then(|pool| pool.with_inter_threads(options.inter_threads.max(1)))
            // Unlike a session's own, this pool cannot be told to stop spinning when a run ends.
            .and_then(|pool| pool.with_spin_control(false));
        builder = builder.with_global_thread_pool(pool.map_err(convert)?);
    }
    let environment = builder.build().map_err(convert)?;
    environment.set_log_level(LogLevel::Warning);
    Ok(environment)
}

/// Its errors also come back from the call that met them, and are reported there.
fn log(level: LogLevel, _category: &str, _id: &str, _location: &str, message: &str) {
    match level {
        LogLevel::Warning => tracing::debug!("ONNX Runtime warns: {message}"),
        LogLevel::Fatal => tracing::error!("ONNX Runtime: {message}"),
        _ => {}
    }
}

fn convert<R>(error: ort::Error<R>) -> Error {
    if let Some((_, refusal)) = error.message().split_once(guard::REFUSAL_PREFIX) {
        return Error::invalid(refusal.trim_end());
    }
    if error.message().contains("std::bad_alloc") {
        return Error::unavailable(format!(
            "ONNX Runtime ran out of memory; ask for less, or see {}",
            limits::flag(limits::WORKING_BYTES_KEY)
        ));
    }
    if error.message().contains("terminate flag") {
        return Error::new(
            ErrorKind::Cancelled,
            "the run was stopped, because its caller has gone",
        );
    }
    let kind = if error.code() == ort::ErrorCode::InvalidArgument {
        ErrorKind::Invalid
    } else {
        ErrorKind::Internal
    };
    Error::new(kind, format!("ONNX Runtime: {}", error.message().trim_end()))
}
