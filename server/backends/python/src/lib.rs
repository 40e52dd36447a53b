//! Triton's Python backend, and the backends that are written in Python: `pytorch`, `vllm`, and those
//! in `--backend-directory`.
//!
//! Each instance is a process of the user's own interpreter, which runs the code in `python/`.

mod archives;
mod arena;
mod callees;
mod gaps;
mod instance;
mod interpreter;
mod keeper;
mod modules;
mod options;
mod plan;
mod process;
mod snapshot;
mod wire;

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use despina_core::{
    backend::{self, Backend, BackendInfo, BackendTraits, OptionalField, Plan, REFERENCE_SUFFIX},
    config::{self, Draft},
    repository::model_folders,
};
use despina_hub::{Hub, HubFile};
use despina_tensor::{Device, Error, ErrorKind, Result};

use self::{
    archives::Archives,
    interpreter::{ENVIRONMENT, Interpreter, is_archive},
    options::TIME_LIMIT,
    plan::{Launcher, PythonPlan},
    process::Services,
    snapshot::{Snapshot, View},
};
pub use self::{
    interpreter::survey,
    options::{Host, Options},
    process::fuzzing,
};

const SCRIPT: &str = "model.py";

/// Each name, platform and model file, and the package that our own script for it needs.
const BUILT_IN: [(&str, &str, &str, &str); 4] = [
    (Options::BACKEND, "", SCRIPT, ""),
    ("pytorch", "pytorch_libtorch", "model.pt", "torch"),
    ("pytorch", "torch_aoti", "model.pt2", "torch"),
    ("vllm", "", "", "vllm"),
];

struct PythonBackend {
    info: BackendInfo,
    package: &'static str,
    shared: Arc<(Options, Archives)>,
}

pub fn backends(options: Options) -> Vec<Arc<dyn Backend>> {
    let folders = options.backend_directory.iter().flat_map(|directory| {
        model_folders(directory).unwrap_or_else(|_| {
            tracing::warn!(
                "--backend-directory {} cannot be read, so it adds no backend",
                directory.display()
            );
            Vec::new()
        })
    });
    let added = folders
        .filter(|(name, folder)| BUILT_IN.iter().all(|it| it.0 != name) && has_script(folder));
    // They last as long as the process.
    let added = Vec::from_iter(added.map(|(name, _)| (&*name.to_string().leak(), "", "", "")));
    let shared = Arc::new((options, Archives::default()));
    let backend = |(name, platform, default_file, package)| {
        let info = BackendInfo {
            name,
            platform,
            default_file,
            default_instances: 1,
            takes_batch_of_one: false,
        };
        Arc::new(PythonBackend { info, package, shared: Arc::clone(&shared) }) as _
    };
    BUILT_IN.into_iter().chain(added).map(backend).collect()
}

fn has_script(folder: &Path) -> bool {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .any(|it| it.path().extension().is_some_and(|it| it == "py"))
}

impl Backend for PythonBackend {
    fn info(&self) -> BackendInfo {
        self.info
    }

    fn gpus(&self) -> Result<u32> {
        Some(Device::count()?)
            .filter(|&count| count > 0)
            .ok_or_else(|| Error::unsupported("the CUDA driver sees no GPU"))
    }

    fn traits(&self) -> BackendTraits {
        use OptionalField::*;
        let honoured_fields: &[_] = match self.info.name {
            Options::BACKEND => {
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

    fn check(&self, draft: &mut Draft) {
        let config = draft.config.clone();
        let parameter = |name| config.parameters.get(name).map(|it| it.string_value.as_str());
        if let Some(Err(error)) = parameter(TIME_LIMIT).map(options::time_limit) {
            draft
                .error(&format!("parameters[{TIME_LIMIT}]"), format_args!("{TIME_LIMIT}: {error}"));
        }
        if parameter("FORCE_CPU_ONLY_INPUT_TENSORS") == Some("no") {
            let message = "FORCE_CPU_ONLY_INPUT_TENSORS 'no' has no effect: inputs always come in the CPU's memory";
            draft.warn("parameters[FORCE_CPU_ONLY_INPUT_TENSORS]", message);
        }
        if self.package == "torch" {
            if config.model_transaction_policy.is_some_and(|policy| policy.decoupled) {
                draft.error(
                    "model_transaction_policy",
                    "a PyTorch model gives one response to a request; remove 'decoupled'",
                );
            }
        } else if !config.batch_input.is_empty() || !config.batch_output.is_empty() {
            let field = if config.batch_input.is_empty() { "batch_output" } else { "batch_input" };
            draft.warn(
                field,
                format_args!(
                    "'{field}' has no effect, since a Python model gets each request by itself"
                ),
            );
        }
    }

    fn plan(
        &self,
        draft: &mut Draft,
        version_folder: &Path,
        may_run: bool,
    ) -> Result<Option<Box<dyn Plan>>> {
        let (options, archives) = &*self.shared;
        let version_folder = std::path::absolute(version_folder)
            .map_err(|error| config::unreadable(version_folder, &error))?;
        let (config, script) = (&draft.config, self.script(draft, &version_folder)?);
        let parameter = |name| config.parameters.get(name).map(|it| it.string_value.as_str());
        let limit = parameter(TIME_LIMIT).map_or(Ok(options.time_limit), options::time_limit)?;
        let model_folder = version_folder.parent().unwrap_or(&version_folder).to_string_lossy();
        let environment = parameter(ENVIRONMENT)
            .filter(|path| !path.is_empty())
            .map(|path| PathBuf::from(path.replace("$$TRITON_MODEL_DIRECTORY", &model_folder)));
        let snapshot = match may_run {
            true => self.take_snapshot(draft, &script, &version_folder, environment.as_deref()),
            false => Snapshot::default(),
        };
        let config = &draft.config;
        let interpreter = match &environment {
            Some(path) => Interpreter::own(path, may_run.then_some(archives), &draft.cancellation),
            None => Interpreter::usual(options.python.as_deref()).map(Some),
        };
        let (services, is_joined) =
            (Services::new(&config.name, options.host.clone()), script.1 == "torch");
        // vLLM divides the cores itself.
        let threads = (self.info.name != "vllm")
            .then(|| (options.threads / backend::places(config).len().max(1)).max(1));
        let began = Instant::now();
        let started = interpreter.and_then(|interpreter| {
            let Some(interpreter) = interpreter else { return Ok(None) };
            let launcher = Arc::new(Launcher {
                services,
                interpreter,
                script,
                version_folder,
                snapshot,
                threads,
                finalize_limit: options.finalize_limit,
                cancellation: draft.cancellation.clone(),
            });
            let child = launcher.spawn()?;
            let version = child.boot()?;
            Ok(Some((launcher, child, version)))
        });
        let (launcher, first, version) = match started {
            Ok(Some(started)) => started,
            Ok(None) => {
                draft.warn(
                    "",
                    format_args!(
                        "{ENVIRONMENT} was not unpacked, so the model's code was not checked"
                    ),
                );
                return Ok(None);
            }
            Err(error)
                if !may_run
                    && self.traits().honours(OptionalField::OptionalLoad)
                    && config::asks_to_be_optional(config)
                    && error.kind() == ErrorKind::Unavailable =>
            {
                draft.warn("", format_args!("this optional model would not be served: {error}"));
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        if !may_run {
            let may_complete = first.call::<bool>("check", &launcher.script, None)?
                && draft.may_complete
                && !is_joined;
            if !may_complete {
                config::check_completed(draft);
            }
            draft.is_partial = may_complete;
            return Ok(None);
        }

        let files = referenced_files(draft, &launcher.version_folder)?;
        files.values().for_each(|file| draft.reads(Path::new(file)));
        draft.runs_own_code = !is_joined;
        draft.late_files = launcher.services.modules.lock().files.clone();
        launcher.import(&first, View::Original, None)?;
        if draft.may_complete
            && let Some(json) = first.call::<Option<String>>(
                "complete",
                [config::as_served(&draft.config).to_string()],
                None,
            )?
        {
            draft.config = Draft::from_json("what auto_complete_config gave", &json)?.config;
            config::check_as_written(draft);
        }
        let engine = format!("Python {version} at {}", launcher.interpreter.program.display());
        Ok(Some(Box::new(PythonPlan {
            launcher,
            first,
            import_took: began.elapsed(),
            engine,
            limit,
            is_joined,
            files,
        })))
    }
}

impl PythonBackend {
    /// Keeps what a restarted worker needs, and names on the draft what lies outside the model's folder.
    fn take_snapshot(
        &self,
        draft: &mut Draft,
        (script, package): &(String, &str),
        version_folder: &Path,
        environment: Option<&Path>,
    ) -> Snapshot {
        let mut snapshot = Snapshot::default();
        let model_folder = version_folder.parent().unwrap_or(version_folder);
        let is_fixed = |path: &Path| draft.has_fixed_files && path.starts_with(model_folder);
        match environment.filter(|path| !is_fixed(path)) {
            // The model keeps what was unpacked from it.
            Some(archive) if is_archive(archive) => draft.reads(archive),
            Some(installed) => {
                draft.runs_on(installed);
                snapshot.add_needed(installed);
            }
            None => {}
        }
        if draft.has_fixed_files {
            snapshot.add_fixed(model_folder);
        } else {
            snapshot.add(model_folder, version_folder, environment);
        }
        let is_added_backend = self.info.name != Options::BACKEND && package.is_empty();
        if let Some(backend_folder) = Path::new(script).parent().filter(|_| is_added_backend) {
            draft.reads(backend_folder);
            snapshot.add(backend_folder, version_folder, None);
        }
        let libraries = draft.config.model_operations.iter().flat_map(|it| &it.op_library_filename);
        let libraries = Vec::from_iter(libraries.map(PathBuf::from));
        for library in libraries.iter().filter(|it| it.is_file() && !it.starts_with(model_folder)) {
            draft.reads(library);
            snapshot.add_needed(library);
        }
        if self.info.name == "vllm" {
            for path in vllm_paths(version_folder) {
                draft.reads(&path);
                snapshot.add_weights(&path);
            }
        }
        snapshot
    }

    /// What has the class `TritonPythonModel`, as [`Launcher::script`] takes it.
    fn script(
        &self,
        Draft { config, .. }: &Draft,
        version_folder: &Path,
    ) -> Result<(String, &'static str)> {
        let (name, options) = (self.info.name, &self.shared.0);
        let existing = |file: PathBuf, advice: &str| match file.is_file() {
            true => Ok(file.to_string_lossy().into_owned()),
            false => Err(Error::invalid(format!("{} does not exist; {advice}", file.display()))),
        };
        let own = |file: &str| {
            existing(
                version_folder.join(file),
                "put the model there, or name it with default_model_filename",
            )
        };
        if name == Options::BACKEND {
            if !config.default_model_filename.ends_with(".py") {
                return Err(Error::invalid(
                    "a Python model's default_model_filename must end in .py",
                ));
            }
            return Ok((own(&config.default_model_filename)?, ""));
        }
        let runtime = Some(config.runtime.as_str()).filter(|it| it.ends_with(".py"));
        let folder = options
            .backend_directory
            .as_ref()
            .and_then(|it| std::path::absolute(it.join(name)).ok());
        let theirs = folder.as_ref().map(|folder| folder.join(runtime.unwrap_or(SCRIPT)));
        // Beside a library, Triton runs the script only for a config that asks for it.
        let has_library = folder.is_some_and(|it| it.join(format!("libtriton_{name}.so")).exists());
        match theirs {
            Some(file)
                if self.package.is_empty()
                    || (file.is_file() && (runtime.is_some() || !has_library)) =>
            {
                Ok((existing(file, "correct 'runtime' or --backend-directory")?, ""))
            }
            _ if self.package == "torch" && runtime.is_some() => Err(Error::invalid(format!(
                "runtime '{}' is not in --backend-directory; remove 'runtime' to use the built-in backend",
                config.runtime
            ))),
            _ => {
                own(if self.package == "torch" {
                    &config.default_model_filename
                } else {
                    "model.json"
                })?;
                Ok((format!("despina_backends.{name}"), self.package))
            }
        }
    }
}

/// Downloads what each `NAME.ref` in a version folder stands for, and gives its path under `file:NAME`.
fn referenced_files(draft: &Draft, version_folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(version_folder).into_iter().flatten().flatten() {
        let file_name = entry.file_name();
        let Some(name) = file_name.to_str().and_then(|it| it.strip_suffix(REFERENCE_SUFFIX)) else {
            continue;
        };
        // A model may have files with that ending for reasons of its own.
        let text = config::read_text(&entry.path()).unwrap_or_default();
        if let Some(address) = text.starts_with(b"hf://").then(|| String::from_utf8_lossy(&text)) {
            let address: HubFile = address
                .trim()
                .parse()
                .map_err(|error| Error::invalid(format!("{}: {error}", entry.path().display())))?;
            let cancellation = draft.cancellation.clone();
            let path = Hub::from_environment()
                .until(move || cancellation.is_cancelled())
                .get(&address)
                .map_err(|error| Error::unavailable(error.to_string()))?;
            files.insert(format!("file:{name}"), path.to_string_lossy().into_owned());
        }
    }
    Ok(files)
}

/// The weights, tokenizer and adapters that a vLLM model has on this machine.
fn vllm_paths(version_folder: &Path) -> Vec<PathBuf> {
    let read = |file: &str| -> BTreeMap<String, serde_json::Value> {
        let text = config::read_text(&version_folder.join(file)).unwrap_or_default();
        serde_json::from_slice(&text).unwrap_or_default()
    };
    let mut options = read("model.json");
    options.retain(|key, _| key == "model" || key == "tokenizer");
    let values = options.into_values().chain(read("multi_lora.json").into_values());
    values.filter_map(|value| value.as_str().map(PathBuf::from)).filter(|it| it.exists()).collect()
}
