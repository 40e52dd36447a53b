//! From the JSON of a reload to a loaded model.

use std::{num::NonZeroUsize, sync::Arc, thread};

use despina_core::{
    Models,
    backend::BackendRegistry,
    repository::{ControlMode, Loader, Repository},
    scheduler::QueueLimits,
    spelling,
};
use despina_llm::{LlmBackend, Settings, Threads};
use despina_tensor::{Error, Result};
use despina_text::Fields;
use despina_text::mismatch;
use serde_json::{Map, Value, json};

const MAX_THREADS: usize = 1024;

/// Gives the table that has the model, and its name there.
pub fn load(json: &[u8], started: &Threads) -> Result<(Arc<Models>, String)> {
    let given = Fields::parse_object("config_json", json)?;
    let mut fields = Fields::new(given.clone(), true);
    let group = instance_group(fields.text("device")?.as_deref().unwrap_or("auto"))?;
    let cores = thread::available_parallelism().map_or(1, NonZeroUsize::get);
    let threads = fields.count("threads", 1..=MAX_THREADS)?.unwrap_or(cores);
    let source = Settings::DEFAULT.read(&mut fields)?.model;
    // A library has no log that a warning would be sure to reach.
    if let Some(key) = fields.unknown().next() {
        return Err(Error::invalid_field(
            key,
            format_args!("is no setting; {}", spelling::advice(key, fields.known())),
        ));
    }
    let source = source.ok_or_else(|| {
        Error::invalid_field("model", "is required: a folder, a GGUF file or a hub id")
    })?;

    let parameter = |(key, value): (String, Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        (key, json!({"string_value": text}))
    };
    let settings = given
        .into_iter()
        .filter(|(key, value)| !value.is_null() && key != "device" && key != "threads");
    let config = json!({"backend": "llm", "instance_group": [group], "parameters": Map::from_iter(settings.map(parameter))});
    let backend = LlmBackend {
        threads,
        kernels: None,
        defaults: Settings::DEFAULT,
        started: started.clone(),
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
    let name = Some(despina_llm::default_name(&source))
        .filter(|name| !name.is_empty() && !name.starts_with('.'));
    let (name, models) = (name.unwrap_or("model".to_owned()), Arc::<Models>::default());
    let loose = [(name.as_str().into(), config.to_string())].into();
    Repository::open(Vec::new(), loose, ControlMode::Explicit, loader, Arc::clone(&models))?
        .load(&name, Default::default())?;
    Ok((models, name))
}

fn instance_group(device: &str) -> Result<Value> {
    let (kind, number) = device
        .split_once(':')
        .map_or((device, None), |(kind, number)| (kind, Some(number.parse::<u16>())));
    match (kind, number.transpose()) {
        ("auto", Ok(None)) => Ok(json!({})),
        ("cpu", Ok(None | Some(0))) => Ok(json!({"kind": "KIND_CPU"})),
        ("gpu" | "cuda" | "metal", Ok(number)) => {
            Ok(json!({"kind": "KIND_GPU", "gpus": Vec::from_iter(number)}))
        }
        _ => Err(mismatch("device", "auto, cpu, cuda, cuda:N or metal", &device.into())),
    }
}
