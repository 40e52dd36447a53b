//! The flags that decide how models are loaded, which `serve` and `check` share, and the wiring that
//! lists the server's backends.

mod backend_config;
mod unsupported;

use std::{num::NonZeroUsize, path::PathBuf, sync::Arc, thread, time::Duration};

use clap::{ArgAction, Args, builder::BoolishValueParser};
use despina_core::{
    EnsembleBackend, ResponseCache,
    backend::{Backend, BackendList, BackendRegistry},
    kv_events::OnChange,
    repository::{Loader, SupervisedLoader},
    scheduler::{QueueLimits, RateLimiter},
};
use despina_encoder::EncoderBackend;
use despina_llm::LlmBackend;
use despina_onnx::{OnnxBackend, OnnxOptions};
use despina_python::{PythonOptions, RepositoryHandle};
use despina_remote::RemoteBackend;
use despina_tensor::{Error, Result};

use self::unsupported::{REFUSAL_ADVICE, UnsupportedBackends};
use crate::llm_flags::LlmFlags;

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
    #[arg(long, value_name = "SECONDS", default_value_t = SupervisedLoader::DEFAULT_TIME_LIMIT.as_secs())]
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
    /// Builds the loader, with every backend.
    ///
    /// `threads` is the number of cores that models may use, `limits` bounds each model's queue, and
    /// `retries` is how often a failed load is tried again. Only a cluster's worker has `on_change`, which
    /// hears of its KV events. `host` is how Python models reach the server.
    pub fn loader(
        &self,
        threads: usize,
        limits: QueueLimits,
        retries: u32,
        on_change: Option<OnChange>,
        host: RepositoryHandle,
    ) -> Result<SupervisedLoader> {
        let is_worker = on_change.is_some();
        let backends = self.backends(threads, on_change, host)?;
        let has_rate_limiter = !self.rate_limit.eq_ignore_ascii_case("off");
        if !has_rate_limiter && !self.rate_limit_resource.is_empty() {
            tracing::warn!(
                "--rate-limit-resource has no effect without --rate-limit=execution_count"
            );
        }
        let cache = self.cache_bytes()?.map(ResponseCache::new);
        let limiter = if has_rate_limiter {
            Some(RateLimiter::new(&self.rate_limit_resource)?)
        } else {
            None
        };
        let loader = Loader {
            backends,
            cache,
            limiter,
            limits,
            force_cpu: self.force_cpu,
            auto_complete: !self.disable_auto_complete_config,
            config_name: self.model_config_name.clone(),
            retries,
            hashes_files: is_worker,
        };
        let time_limit = match self.model_load_timeout_secs {
            0 => None,
            seconds => Some(Duration::from_secs(seconds)),
        };
        Ok(SupervisedLoader::new(loader, time_limit))
    }

    /// Makes the backends, and the providers that choose among them. A new backend is listed here.
    fn backends(
        &self,
        threads: usize,
        on_change: Option<OnChange>,
        host: RepositoryHandle,
    ) -> Result<BackendRegistry> {
        let mut onnx_options =
            OnnxOptions::new(threads).with_memory(despina_base::memory::machine_bytes());
        let mut python_options = PythonOptions::new(threads, host);
        python_options.python = self.python.clone();
        python_options.backend_directory = self.backend_directory.clone();
        for setting in &self.backend_config {
            backend_config::apply(setting, &mut onnx_options, &mut python_options)
                .map_err(|error| error.context(format_args!("--backend-config {setting}")))?;
        }

        let is_worker = on_change.is_some();
        let onnx = OnnxBackend::new(onnx_options);
        let llm = LlmBackend { on_change, ..self.llm.backend(threads) };
        let encoder = EncoderBackend {
            threads,
            isa: llm.isa(),
            engine: llm.defaults.engine,
            onnx: onnx.clone(),
            is_worker,
        };
        // Where a config names no backend, the first one that recognises the files is taken.
        let mut backends: Vec<Arc<dyn Backend>> = vec![
            Arc::new(onnx),
            Arc::new(encoder),
            Arc::new(llm),
            Arc::new(RemoteBackend::default()),
            Arc::new(EnsembleBackend),
        ];
        backends.extend(despina_python::backends(python_options));
        Ok(BackendRegistry {
            providers: vec![Box::new(BackendList(backends)), Box::new(UnsupportedBackends)],
            advice: REFUSAL_ADVICE,
        })
    }

    /// Returns the size of the response cache, or `None` if `--cache-config` asks for none.
    fn cache_bytes(&self) -> Result<Option<usize>> {
        let mut bytes = None;
        for setting in &self.cache_config {
            let Some(local) = setting.strip_prefix("local,") else {
                // Only the cache's kind is logged, since the rest may be a password.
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

/// Returns the number of cores that this process may use, within its cgroup's quota.
pub fn available_threads() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}
