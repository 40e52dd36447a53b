//! The flags that decide how a model is read, which `serve` and `check` share, and the backends.

mod unsupported;

use std::{num::NonZeroUsize, path::PathBuf, sync::Arc, thread, time::Duration};

use clap::{ArgAction, Args, builder::BoolishValueParser};
use despina_core::kv_events::OnChange;
use despina_core::{
    Cache, EnsembleBackend,
    backend::{Backend, BackendList, BackendRegistry},
    repository::{Loader, Supervisor},
    scheduler::{Limiter, QueueLimits},
    spelling,
};
use despina_llm::LlmBackend;
use despina_onnx::{BackendOptions, OnnxBackend};
use despina_python::{Host, Options as PythonOptions};
use despina_tensor::{Error, Result};

use self::unsupported::{REFUSAL_ADVICE, UnsupportedBackends};
use crate::llm_flags::LlmFlags;

/// Keys that Triton takes for all backends at once, and that have no meaning here.
const UNUSED_GLOBAL_KEYS: [&str; 2] = ["min-compute-capability", "auto-complete-config"];

#[derive(Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadFlags {
    /// Use no GPU, even for KIND_GPU instances
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_value = "false", default_missing_value = "true")]
    force_cpu: bool,

    /// Do not complete a config from its model
    #[arg(long, alias = "strict-model-config", value_name = "BOOL", action = ArgAction::Set, value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, default_value = "false", default_missing_value = "true")]
    disable_auto_complete_config: bool,

    /// Prefer configs/NAME.pbtxt to config.pbtxt
    #[arg(long, value_name = "NAME")]
    model_config_name: Option<String>,

    /// Give up a load that takes longer, with its download and its steps; 0 is never
    #[arg(long, value_name = "SECONDS", default_value_t = Supervisor::DEFAULT_TIME_LIMIT.as_secs())]
    model_load_timeout_secs: u64,

    /// A setting for a backend; may be repeated
    #[arg(long, value_name = "BACKEND,KEY=VALUE")]
    backend_config: Vec<String>,

    /// The interpreter or environment of Python models [default: the active one]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,

    /// A folder of backends in Python, each as NAME/model.py
    #[arg(long, value_name = "FOLDER")]
    backend_directory: Option<PathBuf>,

    /// Keep the responses of models that have response_cache enabled
    #[arg(long, value_name = "local,size=BYTES")]
    cache_config: Vec<String>,

    /// Whether instances take turns at the resources in their rate_limiter
    #[arg(long, value_name = "MODE", value_parser = ["execution_count", "off"], ignore_case = true, default_value = "off")]
    rate_limit: String,

    /// How much of a resource there is; may be repeated [default: what its largest user needs]
    #[arg(long, value_name = "NAME:COUNT[:DEVICE]")]
    rate_limit_resource: Vec<String>,

    #[command(flatten)]
    llm: LlmFlags,
}

impl LoadFlags {
    pub fn loader(
        &self,
        threads: usize,
        limits: QueueLimits,
        retries: u32,
        on_change: Option<OnChange>,
        host: Host,
    ) -> Result<Supervisor> {
        let is_worker = on_change.is_some();
        let (mut onnx, mut python) = (
            BackendOptions::new(threads).with_memory(despina_base::memory::machine_bytes()),
            PythonOptions::new(threads, host),
        );
        (python.python, python.backend_directory) =
            (self.python.clone(), self.backend_directory.clone());
        for setting in &self.backend_config {
            apply(&mut onnx, &mut python, setting)
                .map_err(|error| error.context(format_args!("--backend-config {setting}")))?;
        }
        let (onnx, llm) =
            (OnnxBackend::new(onnx), LlmBackend { on_change, ..self.llm.backend(threads) });
        let encoder = despina_encoder::EncoderBackend {
            threads,
            isa: llm.isa(),
            onnx: onnx.clone(),
            is_worker,
        };
        // Where a config names none, the first that recognises the files is taken.
        let mut backends: Vec<Arc<dyn Backend>> = vec![
            Arc::new(onnx),
            Arc::new(encoder),
            Arc::new(llm),
            Arc::new(despina_remote::RemoteBackend::default()),
            Arc::new(EnsembleBackend),
        ];
        backends.extend(despina_python::backends(python));
        let backends = BackendRegistry {
            providers: vec![Box::new(BackendList(backends)), Box::new(UnsupportedBackends)],
            advice: REFUSAL_ADVICE,
        };
        let is_limited = !self.rate_limit.eq_ignore_ascii_case("off");
        if !is_limited && !self.rate_limit_resource.is_empty() {
            tracing::warn!(
                "--rate-limit-resource has no effect without --rate-limit=execution_count"
            );
        }
        let loader = Loader {
            backends,
            cache: self.cache_bytes()?.map(Cache::new),
            limiter: is_limited.then(|| Limiter::new(&self.rate_limit_resource)).transpose()?,
            limits,
            force_cpu: self.force_cpu,
            auto_complete: !self.disable_auto_complete_config,
            config_name: self.model_config_name.clone(),
            retries,
            hashes_files: is_worker,
        };
        let time_limit = Duration::from_secs(self.model_load_timeout_secs);
        Ok(Supervisor::new(loader, Some(time_limit).filter(|limit| !limit.is_zero())))
    }

    fn cache_bytes(&self) -> Result<Option<usize>> {
        let mut bytes = None;
        for setting in &self.cache_config {
            let Some(local) = setting.strip_prefix("local,") else {
                // Only its name, since the rest may be a password.
                let kind = setting.split(',').next().unwrap_or_default();
                tracing::warn!(
                    "--cache-config {kind} is not supported, and has no effect; write local,size=BYTES"
                );
                continue;
            };
            let size = local.strip_prefix("size=").and_then(|size| size.parse().ok());
            bytes = Some(size.ok_or_else(|| {
                Error::invalid(format!("--cache-config {setting}: expected local,size=BYTES"))
            })?);
        }
        Ok(bytes)
    }
}

fn apply(onnx: &mut BackendOptions, python: &mut PythonOptions, setting: &str) -> Result<()> {
    let (name, value) =
        setting.split_once('=').ok_or_else(|| Error::invalid("expected BACKEND,KEY=VALUE"))?;
    match name.split_once(',') {
        None if UNUSED_GLOBAL_KEYS.contains(&name) => {
            tracing::warn!("--backend-config {name} is not supported, and has no effect")
        }
        None if name == "backend-directory" => {
            _ = python.backend_directory.get_or_insert(value.into())
        }
        None => onnx.set(name, value)?,
        Some((PythonOptions::BACKEND, key)) => python.set(key, value)?,
        Some((BackendOptions::BACKEND, key)) => onnx.set(key, value)?,
        Some(("llm", _)) => {
            return Err(Error::invalid(
                "language models have flags of their own; see despina serve --help",
            ));
        }
        Some((backend, _)) => {
            match spelling::nearest(backend, [BackendOptions::BACKEND, PythonOptions::BACKEND])
                .filter(|_| backend != "pytorch")
            {
                Some(meant) => {
                    return Err(Error::invalid(format!(
                        "unknown backend '{backend}'; did you mean '{meant}'?"
                    )));
                }
                None => tracing::warn!(
                    "--backend-config {name} has no effect, because no backend '{backend}' takes settings"
                ),
            }
        }
    }
    Ok(())
}

/// The cores that this process may use, within its cgroup's quota.
pub fn available_threads() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}
