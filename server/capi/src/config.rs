//! Loads the model that the JSON of `despina_engine_reload` describes.

use std::{num::NonZeroUsize, sync::Arc, thread};

use despina_base::spelling;
use despina_core::{
    Models,
    backend::BackendRegistry,
    repository::{ControlMode, Loader, Repository},
    scheduler::QueueLimits,
};
use despina_llm::{LlmBackend, ModelThreads, Settings};
use despina_tensor::{Error, Result};
use despina_text::{Fields, mismatch};
use serde_json::{Map, Value, json};

const MAX_THREADS: usize = 1024;

/// Loads a model, and returns a table that holds only that model, with its name there. The model's
/// threads are added to `started`.
pub fn load(json: &[u8], started: &ModelThreads) -> Result<(Arc<Models>, String)> {
    let given = Fields::parse_object("config_json", json)?;
    let mut fields = Fields::new(given.clone(), true);
    let group = instance_group(fields.text("device")?.as_deref().unwrap_or("auto"))?;
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = fields.count("threads", 1..=MAX_THREADS)?.unwrap_or(cores);
    let source = Settings::DEFAULT.read(&mut fields)?.model;
    // An unknown key is an error, since a library has no log that a warning would be sure to reach.
    if let Some(key) = fields.unknown().next() {
        return Err(Error::invalid_field(
            key,
            format_args!("is no setting; {}", spelling::advice(key, fields.known())),
        ));
    }
    let source = source.ok_or_else(|| {
        Error::invalid_field("model", "is required: a folder, a GGUF file or a hub id")
    })?;

    let config =
        json!({"backend": "llm", "instance_group": [group], "parameters": model_parameters(given)});
    let backend = LlmBackend {
        threads,
        kernels: None,
        defaults: Settings::DEFAULT,
        model_threads: started.clone(),
        on_change: None,
    };
    let loader = Loader {
        backends: BackendRegistry::with_only(Arc::new(backend)),
        limits: QueueLimits::DEFAULT,
        force_cpu: false,
        auto_complete: true,
        config_name: None,
        retries: 0,
        cache: None,
        limiter: None,
        hashes_files: false,
    };
    let mut name = despina_llm::default_name(&source);
    if name.is_empty() || name.starts_with('.') {
        name = "model".to_owned();
    }
    let models = Arc::<Models>::default();
    let loose = [(name.as_str().into(), config.to_string())].into();
    Repository::open(Vec::new(), loose, ControlMode::Explicit, loader, Arc::clone(&models))?
        .load(&name, Default::default())?;
    Ok((models, name))
}

/// Returns the model's settings as the `parameters` of a model config, whose values are all strings.
fn model_parameters(settings: Map<String, Value>) -> Map<String, Value> {
    let mut parameters = Map::new();
    for (key, value) in settings {
        if value.is_null() || key == "device" || key == "threads" {
            continue;
        }
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        parameters.insert(key, json!({"string_value": text}));
    }
    parameters
}

/// Returns the `instance_group` of a model config for a device such as `cpu` or `cuda:1`.
fn instance_group(device: &str) -> Result<Value> {
    let (kind, number) = match device.split_once(':') {
        Some((kind, number)) => (kind, number.parse::<u16>().map(Some)),
        None => (device, Ok(None)),
    };
    match (kind, number) {
        ("auto", Ok(None)) => Ok(json!({})),
        ("cpu", Ok(None | Some(0))) => Ok(json!({"kind": "KIND_CPU"})),
        ("gpu" | "cuda" | "metal", Ok(number)) => {
            Ok(json!({"kind": "KIND_GPU", "gpus": number.as_slice()}))
        }
        _ => Err(mismatch("device", "auto, cpu, cuda, cuda:N or metal", &device.into())),
    }
}
