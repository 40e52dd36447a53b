//! The flags that decide how a model is read, which `serve` and `check` share, and the backends.

use std::{num::NonZeroUsize, sync::Arc, thread};

use clap::{ArgAction, Args, builder::BoolishValueParser};
use despina_core::{repository::Loader, scheduler::QueueLimits, spelling};
use despina_llm::{LlmBackend, OnChange};
use despina_onnx::{BackendOptions, OnnxBackend};
use despina_tensor::{Error, Result};

use crate::llm_flags::LlmFlags;

/// Keys that Triton takes for all backends at once, and that have no meaning here.
const UNUSED_GLOBAL_KEYS: [&str; 3] =
    ["backend-directory", "min-compute-capability", "auto-complete-config"];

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

    /// A setting for a backend; may be repeated
    #[arg(long, value_name = "BACKEND,KEY=VALUE")]
    backend_config: Vec<String>,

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
    ) -> Result<Loader> {
        let mut onnx = BackendOptions::new(threads);
        for setting in &self.backend_config {
            apply(&mut onnx, setting)
                .map_err(|error| error.context(format_args!("--backend-config {setting}")))?;
        }
        let (onnx, llm) =
            (OnnxBackend::new(onnx), LlmBackend { on_change, ..self.llm.backend(threads) });
        let encoder =
            despina_encoder::EncoderBackend { threads, isa: llm.isa(), onnx: onnx.clone() };
        Ok(Loader {
            // Where a config names none, the first that recognises the files is taken.
            backends: vec![
                Arc::new(onnx),
                Arc::new(encoder),
                Arc::new(llm),
                Arc::new(despina_remote::RemoteBackend::default()),
            ],
            limits,
            force_cpu: self.force_cpu,
            auto_complete: !self.disable_auto_complete_config,
            config_name: self.model_config_name.clone(),
            retries,
        })
    }
}

fn apply(onnx: &mut BackendOptions, setting: &str) -> Result<()> {
    let (name, value) =
        setting.split_once('=').ok_or_else(|| Error::invalid("expected BACKEND,KEY=VALUE"))?;
    match name.split_once(',') {
        None if UNUSED_GLOBAL_KEYS.contains(&name) => {
            tracing::warn!("--backend-config {name} is not supported, and has no effect")
        }
        None => onnx.set(name, value)?,
        Some((BackendOptions::BACKEND, key)) => onnx.set(key, value)?,
        Some(("llm", _)) => {
            return Err(Error::invalid(
                "language models have flags of their own; see despina serve --help",
            ));
        }
        Some((backend, _)) => match spelling::nearest(backend, [BackendOptions::BACKEND]) {
            Some(meant) => {
                return Err(Error::invalid(format!(
                    "unknown backend '{backend}'; did you mean '{meant}'?"
                )));
            }
            None => tracing::warn!(
                "--backend-config {name} has no effect, because there is no backend '{backend}'"
            ),
        },
    }
    Ok(())
}

/// The cores that this process may use, within its cgroup's quota.
pub fn available_threads() -> usize {
    thread::available_parallelism().map_or(1, NonZeroUsize::get)
}
