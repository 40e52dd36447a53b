//! The first half of a load: checks a config, starts one worker process, has it import the model,
//! and lets the model complete its config.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use despina_base::text_file;
use despina_core::{
    backend::{self, Backend, BackendInfo, BackendTraits, LoadPlan, OptionalField},
    config::{self, ConfigDraft},
    repository::model_folders,
};
use despina_proto::ModelConfig;
use despina_tensor::{Device, Error, ErrorKind, Result};

use crate::{
    archives::ArchiveCache,
    interpreter::{ENVIRONMENT_PARAMETER, Interpreter},
    launcher::Launcher,
    model_files,
    options::{PythonOptions, TIMEOUT_PARAMETER, parse_timeout},
    plan::PythonPlan,
    process::{ModelServices, WorkerGuard},
    script::{DEFAULT_SCRIPT, Script, TORCH_PACKAGE},
    snapshot::{FileView, Snapshot},
};

/// What tells one of the backends that run on Python from the others.
#[derive(Clone, Copy)]
struct PythonBackendSpec {
    name: &'static str,
    platform: &'static str,
    default_file: &'static str,
    /// The Python package that the backend's built-in script needs, or empty if it has no such script.
    package: &'static str,
}

const BUILT_IN: [PythonBackendSpec; 4] = [
    PythonBackendSpec {
        name: PythonOptions::BACKEND,
        platform: "",
        default_file: DEFAULT_SCRIPT,
        package: "",
    },
    PythonBackendSpec {
        name: "pytorch",
        platform: "pytorch_libtorch",
        default_file: "model.pt",
        package: TORCH_PACKAGE,
    },
    PythonBackendSpec {
        name: "pytorch",
        platform: "torch_aoti",
        default_file: "model.pt2",
        package: TORCH_PACKAGE,
    },
    PythonBackendSpec { name: "vllm", platform: "", default_file: "", package: "vllm" },
];

/// One backend whose models run in Python worker processes.
struct PythonBackend {
    spec: PythonBackendSpec,
    options: Arc<PythonOptions>,
    archives: Arc<ArchiveCache>,
}

/// A model's first worker process, which has booted but has not yet imported the model.
struct BootedWorker {
    launcher: Arc<Launcher>,
    worker: WorkerGuard,
    python_version: String,
}

/// Returns the built-in backends that run on Python, and those in `--backend-directory`.
pub fn backends(options: PythonOptions) -> Vec<Arc<dyn Backend>> {
    let mut specs = BUILT_IN.to_vec();
    if let Some(directory) = &options.backend_directory {
        specs.extend(backends_in(directory));
    }
    let options = Arc::new(options);
    let archives = Arc::new(ArchiveCache::default());
    let backend = |spec| -> Arc<dyn Backend> {
        let options = Arc::clone(&options);
        Arc::new(PythonBackend { spec, options, archives: Arc::clone(&archives) })
    };
    specs.into_iter().map(backend).collect()
}

/// Returns a backend for each folder that holds a script and does not have a built-in's name.
fn backends_in(directory: &Path) -> Vec<PythonBackendSpec> {
    let Ok(folders) = model_folders(directory) else {
        let directory = directory.display();
        tracing::warn!("--backend-directory {directory} cannot be read, so it adds no backend");
        return Vec::new();
    };
    let mut specs = Vec::new();
    for (name, folder) in folders {
        let is_built_in = BUILT_IN.iter().any(|spec| spec.name == name);
        if !is_built_in && has_script(&folder) {
            // The name may be leaked, since a backend lasts as long as the server's process.
            let name = name.to_string().leak();
            specs.push(PythonBackendSpec { name, platform: "", default_file: "", package: "" });
        }
    }
    specs
}

fn has_script(folder: &Path) -> bool {
    let mut entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.any(|entry| entry.path().extension().is_some_and(|extension| extension == "py"))
}

impl Backend for PythonBackend {
    fn info(&self) -> BackendInfo {
        BackendInfo {
            name: self.spec.name,
            platform: self.spec.platform,
            default_file: self.spec.default_file,
            default_instances: 1,
            takes_batch_of_one: false,
        }
    }

    fn gpus(&self) -> Result<u32> {
        match Device::count()? {
            0 => Err(Error::unsupported("the CUDA driver sees no GPU")),
            count => Ok(count),
        }
    }

    fn traits(&self) -> BackendTraits {
        use OptionalField::*;
        let honoured_fields: &[_] = match self.spec.name {
            PythonOptions::BACKEND => {
                &[SequenceBatching, RaggedBatching, RateLimiter, ScriptRuntime, OptionalLoad]
            }
            "pytorch" => {
                &[SequenceBatching, RaggedBatching, RateLimiter, ScriptRuntime, ModelOperations]
            }
            _ => &[SequenceBatching, RaggedBatching, RateLimiter, ScriptRuntime],
        };
        BackendTraits {
            honoured_fields,
            runs_model_code: true,
            keeps_instances: true,
            has_loose_outputs: true,
        }
    }

    fn check(&self, draft: &mut ConfigDraft) {
        let config = draft.config.clone();
        if let Some(Err(error)) = parameter(&config, TIMEOUT_PARAMETER).map(parse_timeout) {
            let field = format!("parameters[{TIMEOUT_PARAMETER}]");
            draft.error(&field, format_args!("{TIMEOUT_PARAMETER}: {error}"));
        }
        if parameter(&config, "FORCE_CPU_ONLY_INPUT_TENSORS") == Some("no") {
            let message = "FORCE_CPU_ONLY_INPUT_TENSORS 'no' has no effect: inputs always come in the CPU's memory";
            draft.warn("parameters[FORCE_CPU_ONLY_INPUT_TENSORS]", message);
        }
        if self.spec.package == TORCH_PACKAGE {
            if config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
                draft.error(
                    "model_transaction_policy",
                    "a PyTorch model gives one response to a request; remove 'decoupled'",
                );
            }
        } else if !config.batch_input.is_empty() || !config.batch_output.is_empty() {
            let field = if config.batch_input.is_empty() { "batch_output" } else { "batch_input" };
            let reason = "a Python model gets each request by itself";
            draft.warn(field, format_args!("'{field}' has no effect, since {reason}"));
        }
    }

    /// Without `may_run`, as in `despina check`, none of the model's own code runs.
    fn plan(
        &self,
        draft: &mut ConfigDraft,
        version_folder: &Path,
        may_run: bool,
    ) -> Result<Option<Box<dyn LoadPlan>>> {
        let version_folder = std::path::absolute(version_folder)
            .map_err(|error| text_file::unreadable(version_folder, &error))?;
        let script = Script::find(
            self.spec.name,
            self.spec.package,
            self.options.backend_directory.as_deref(),
            &draft.config,
            &version_folder,
        )?;
        let is_built_in_pytorch = script.is_built_in_pytorch();
        let execution_timeout = match parameter(&draft.config, TIMEOUT_PARAMETER) {
            Some(seconds) => parse_timeout(seconds)?,
            None => self.options.execution_timeout,
        };
        let environment = execution_environment(&draft.config, &version_folder);
        let environment = environment.as_deref();
        let snapshot = if may_run {
            model_files::take_snapshot(draft, self.spec.name, &script, &version_folder, environment)
        } else {
            Snapshot::default()
        };
        let interpreter = match environment {
            Some(path) => {
                let archives = may_run.then_some(&*self.archives);
                Interpreter::from_environment(path, archives, &draft.cancellation)
            }
            None => Interpreter::find_default(self.options.python.as_deref()).map(Some),
        };

        let started_at = Instant::now();
        let booted = match interpreter {
            Ok(Some(interpreter)) => {
                self.boot_worker(draft, interpreter, script, version_folder, snapshot)
            }
            Ok(None) => {
                let consequence = "the model's code was not checked";
                draft.warn(
                    "",
                    format_args!("{ENVIRONMENT_PARAMETER} was not unpacked, so {consequence}"),
                );
                return Ok(None);
            }
            Err(error) => Err(error),
        };
        let BootedWorker { launcher, worker, python_version } = match booted {
            Ok(booted) => booted,
            Err(error) if !may_run && self.would_be_skipped(&draft.config, &error) => {
                draft.warn("", format_args!("this optional model would not be served: {error}"));
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        if !may_run {
            check_script(draft, &worker, &launcher.script)?;
            return Ok(None);
        }

        let downloaded_files = model_files::download_references(draft, &launcher.version_folder)?;
        for file in downloaded_files.values() {
            draft.track_file(Path::new(file));
        }
        draft.runs_own_code = !is_built_in_pytorch;
        draft.late_files = launcher.services.modules.lock().files.clone();
        launcher.import_model(&worker, FileView::Original, None)?;
        if draft.may_complete {
            auto_complete_config(draft, &worker)?;
        }
        let program = launcher.interpreter.program.display();
        let engine = format!("Python {python_version} at {program}");
        Ok(Some(Box::new(PythonPlan {
            launcher,
            first_worker: worker,
            import_time: started_at.elapsed(),
            engine,
            execution_timeout,
            is_built_in_pytorch,
            downloaded_files,
        })))
    }
}

impl PythonBackend {
    fn boot_worker(
        &self,
        draft: &ConfigDraft,
        interpreter: Interpreter,
        script: Script,
        version_folder: PathBuf,
        snapshot: Snapshot,
    ) -> Result<BootedWorker> {
        let instance_count = backend::instance_placements(&draft.config).len().max(1);
        let threads_per_instance = (self.options.threads / instance_count).max(1);
        let launcher = Arc::new(Launcher {
            services: ModelServices::new(&draft.config.name, self.options.host.clone()),
            interpreter,
            script,
            version_folder,
            snapshot,
            // vLLM divides the cores itself.
            omp_threads: (self.spec.name != "vllm").then_some(threads_per_instance),
            finalize_timeout: self.options.finalize_timeout,
            cancellation: draft.cancellation.clone(),
        });
        let worker = launcher.spawn()?;
        let python_version = worker.boot()?;
        Ok(BootedWorker { launcher, worker, python_version })
    }

    /// Returns whether a server would start without this model, because the model is optional and
    /// `error` says that no suitable Python is installed.
    fn would_be_skipped(&self, config: &ModelConfig, error: &Error) -> bool {
        self.traits().honours(OptionalField::OptionalLoad)
            && config::asks_to_be_optional(config)
            && error.kind() == ErrorKind::Unavailable
    }
}

/// Has the worker process parse the script without running it. The config must be complete as it
/// is, unless the script looks as if it would complete the config.
fn check_script(draft: &mut ConfigDraft, worker: &WorkerGuard, script: &Script) -> Result<()> {
    let has_auto_complete: bool =
        worker.run_command("check", (&script.location, script.package), None)?;
    let may_complete = has_auto_complete && draft.may_complete && !script.is_built_in_pytorch();
    if !may_complete {
        config::check_completed(draft);
    }
    draft.is_partial = may_complete;
    Ok(())
}

/// Replaces the config with what the model's `auto_complete_config` returns, if it has that method.
fn auto_complete_config(draft: &mut ConfigDraft, worker: &WorkerGuard) -> Result<()> {
    let written = config::to_served_json(&draft.config).to_string();
    let completed: Option<String> = worker.run_command("complete", [written], None)?;
    if let Some(json) = completed {
        draft.config = ConfigDraft::from_json("what auto_complete_config gave", &json)?.config;
        config::check_as_written(draft);
    }
    Ok(())
}

/// Returns the model's `EXECUTION_ENV_PATH`, with Triton's placeholder for its folder filled in.
fn execution_environment(config: &ModelConfig, version_folder: &Path) -> Option<PathBuf> {
    let path = parameter(config, ENVIRONMENT_PARAMETER).filter(|path| !path.is_empty())?;
    let model_folder = version_folder.parent().unwrap_or(version_folder).to_string_lossy();
    Some(path.replace("$$TRITON_MODEL_DIRECTORY", &model_folder).into())
}

fn parameter<'a>(config: &'a ModelConfig, name: &str) -> Option<&'a str> {
    config.parameters.get(name).map(|parameter| parameter.string_value.as_str())
}
