//! Starts a model's worker processes, at its load and at each restart.

use std::{
    collections::BTreeMap,
    env,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use despina_core::{backend::Cancellation, scratch::Scratch};
use despina_tensor::Result;
use serde::de::DeserializeOwned;

use crate::{
    interpreter::Interpreter,
    process::{self, ModelServices, WorkerGuard, WorkerProcess},
    script::Script,
    snapshot::{FileView, Snapshot},
};

/// A worker process does not inherit these, because whatever a model prints ends up in the log.
const SECRET_VARIABLES: [&str; 4] = [
    "DESPINA_ADMIN_KEY",
    "DESPINA_CLUSTER_SECRET",
    "DESPINA_HTTP_RESTRICTED_API",
    "DESPINA_GRPC_RESTRICTED_PROTOCOL",
];

/// Holds all that is needed to start a worker process for one loaded model.
///
/// A start has four steps: [`Self::spawn`], [`WorkerProcess::boot`], [`Self::import_model`] and
/// [`Self::initialize`].
pub struct Launcher {
    pub services: Arc<ModelServices>,
    pub interpreter: Interpreter,
    pub script: Script,
    pub version_folder: PathBuf,
    pub snapshot: Snapshot,
    /// The number of threads for each process's numerical libraries, or `None` to let them choose.
    pub omp_threads: Option<usize>,
    pub finalize_timeout: Duration,
    /// The cancellation of the model's load, which kills every process, whatever it is doing.
    pub cancellation: Cancellation,
}

/// What one instance is initialised with.
pub struct InitializeArguments {
    /// The `args` of the model's `initialize`, without `model_repository`. That entry depends on
    /// the [`FileView`], and so is added at each start.
    pub args: BTreeMap<String, String>,
    pub is_decoupled: bool,
    /// Whether the config sets `iterative_sequence`, which lets the model reschedule a request.
    pub is_iterative: bool,
}

impl Launcher {
    /// Starts the interpreter, without waiting for it.
    pub fn spawn(&self) -> Result<WorkerGuard> {
        self.cancellation.check()?;
        let mut command = self.interpreter.command();
        if env::var_os("OMP_NUM_THREADS").is_none()
            && let Some(threads) = self.omp_threads
        {
            command.env("OMP_NUM_THREADS", threads.to_string());
        }
        for variable in SECRET_VARIABLES {
            command.env_remove(variable);
        }
        // PyTorch unpacks a compiled model into TMPDIR, and a killed process would leave it there.
        let scratch = if self.script.is_built_in_pytorch() { Scratch::new().ok() } else { None };
        if let Some(folder) = &scratch {
            command.env("TMPDIR", folder.path());
        }
        let mut worker = process::spawn(command, Arc::clone(&self.services), &self.cancellation)?;
        worker.scratch = scratch;
        Ok(worker)
    }

    /// Has the process import the script, which runs the script's top-level code.
    pub fn import_model(
        &self,
        process: &WorkerProcess,
        view: FileView,
        timeout: Option<Duration>,
    ) -> Result<()> {
        let script = self.locate(Path::new(&self.script.location), view);
        let version_folder = self.locate(&self.version_folder, view);
        let import_folders = self.snapshot.import_folders(view);
        let arguments = (script, self.script.package, version_folder, import_folders);
        process.run_command("load", arguments, timeout)
    }

    /// Has the process construct its `TritonPythonModel` and call `initialize`.
    pub fn initialize<T: DeserializeOwned>(
        &self,
        process: &WorkerProcess,
        arguments: &InitializeArguments,
        view: FileView,
        timeout: Option<Duration>,
    ) -> Result<T> {
        let model_folder = self.version_folder.parent().unwrap_or(Path::new(""));
        let model_folder = self.locate(model_folder, view);
        let mut args = serde_json::json!(arguments.args);
        args["model_repository"] = model_folder.into();
        let arguments = (args, arguments.is_decoupled, arguments.is_iterative);
        process.run_command("initialize", arguments, timeout)
    }

    /// Returns where a restarted process finds the model's files as they were loaded.
    pub fn view_for_restart(&self) -> Result<FileView> {
        let created_paths = self.services.created_paths.lock().clone();
        self.snapshot.view_for_restart(&created_paths)
    }

    fn locate(&self, path: &Path, view: FileView) -> String {
        self.snapshot.locate(path, view).to_string_lossy().into_owned()
    }
}
