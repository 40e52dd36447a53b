//! The process's one copy of ONNX Runtime, and the state that all of its sessions share.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use despina_tensor::{Error, Result};
use ort::{
    environment::{Environment, GlobalThreadPoolOptions},
    logging::LogLevel,
    operator::OperatorDomain,
};
use parking_lot::Mutex;

use super::{
    allocator, api::from_ort_error, discovery, guard_op, library, providers,
    workspace::WorkingMemory,
};
use crate::{limits::MemoryLimits, options::OnnxOptions};

/// The loaded library. A process can hold only one, and never unloads it.
pub struct OrtRuntime {
    pub(super) environment: Environment,
    minor_version: u32,
    limits: MemoryLimits,
    pub(super) working_memory: Arc<WorkingMemory>,
    name: String,
    path: PathBuf,
}

/// A description of the installed ONNX Runtime, for `despina doctor`.
pub struct InstalledRuntime {
    /// The name with the version, such as "ONNX Runtime 1.32.0".
    pub name: String,
    pub path: PathBuf,
    /// Whether this build has the CUDA execution provider.
    pub has_cuda: bool,
}

/// Loads ONNX Runtime and describes it, or returns `None` if it is not installed.
pub fn installed() -> Result<Option<InstalledRuntime>> {
    let found = OrtRuntime::find(&OnnxOptions::new(1))?;
    Ok(found.map(|runtime| InstalledRuntime {
        name: runtime.name.clone(),
        path: runtime.path.clone(),
        has_cuda: runtime.has_cuda(),
    }))
}

impl OrtRuntime {
    /// Returns the library, or `None` if it is not installed.
    ///
    /// Each call searches again until the library is found, so installing it needs no restart. Only
    /// the `options` of the call that finds it have any effect.
    pub fn find(options: &OnnxOptions) -> Result<Option<&'static Self>> {
        static RUNTIME: OnceLock<OrtRuntime> = OnceLock::new();
        static SEARCH_LOCK: Mutex<()> = Mutex::new(());
        if let Some(runtime) = RUNTIME.get() {
            return Ok(Some(runtime));
        }
        let _searching = SEARCH_LOCK.lock();
        if RUNTIME.get().is_none()
            && let Some((path, version)) = discovery::find()?
        {
            let runtime = Self {
                environment: create_environment(&path, options)?,
                minor_version: library::minor_version(&version),
                limits: options.limits,
                working_memory: WorkingMemory::new(options.limits),
                name: format!("ONNX Runtime {version}"),
                path: path.clone(),
            };
            allocator::register(&runtime.environment, &runtime.working_memory)?;
            runtime.register_guard_domain().map_err(from_ort_error)?;
            tracing::info!("using {} from {}", runtime.name, path.display());
            RUNTIME.get_or_init(|| runtime);
        }
        Ok(RUNTIME.get())
    }

    /// Whether this build has the CUDA execution provider.
    pub fn has_cuda(&self) -> bool {
        providers::is_available("CUDAExecutionProvider")
    }

    /// Returns the name with the version, such as "ONNX Runtime 1.32.0".
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the custom operator that a session needs if its graph has guards.
    pub(super) fn guard_operator(&self) -> ort::Result<OperatorDomain> {
        guard_op::domain(self.minor_version, self.limits)
    }

    /// Enters the guard operator's domain into ONNX Runtime's process-wide table of domains.
    ///
    /// The first session that uses a domain does this, with no lock between its check and its
    /// insertion, so of two models that load at once, one could fail. A session registers its
    /// domains before it reads its model, so one whose model is unreadable is enough.
    fn register_guard_domain(&self) -> ort::Result<()> {
        let mut builder = ort::session::Session::builder(&self.environment)?
            .with_intra_threads(1)?
            .with_operators(self.guard_operator()?)?;
        let _unreadable = builder.commit_from_memory(b"\0");
        Ok(())
    }
}

fn create_environment(path: &Path, options: &OnnxOptions) -> Result<Environment> {
    let builder = ort::init_from(path).map_err(|error| Error::internal(error.to_string()))?;
    let mut builder =
        builder.with_name("despina").with_telemetry(false).with_logger(Arc::new(forward_log));
    if options.global_thread_pool {
        let intra_threads =
            if options.intra_threads > 0 { options.intra_threads } else { options.threads };
        let pool = GlobalThreadPoolOptions::default()
            .with_intra_threads(intra_threads)
            .and_then(|pool| pool.with_inter_threads(options.inter_threads.max(1)))
            // Unlike a session's own pool, this one cannot be told to stop spinning when a run ends.
            .and_then(|pool| pool.with_spin_control(false));
        builder = builder.with_global_thread_pool(pool.map_err(from_ort_error)?);
    }
    let environment = builder.build().map_err(from_ort_error)?;
    environment.set_log_level(LogLevel::Warning);
    Ok(environment)
}

/// Passes ONNX Runtime's log on to ours. Errors are left out, because the failing call also returns
/// them and its caller reports them.
fn forward_log(level: LogLevel, _category: &str, _id: &str, _location: &str, message: &str) {
    match level {
        LogLevel::Warning => tracing::debug!("ONNX Runtime warns: {message}"),
        LogLevel::Fatal => tracing::error!("ONNX Runtime: {message}"),
        _ => {}
    }
}
