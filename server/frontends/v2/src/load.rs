//! Loads a model for a client, with the config and files that the call may bring.
//!
//! A file, or a config that points outside the model's folder, can run code on the server. Only a
//! caller that may send files may bring either.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use despina_base::spelling;
use despina_core::{config::ConfigDraft, repository::Overrides};
use despina_proto::ModelConfig;
use despina_tensor::{Error, Quoted, Result};
use despina_web::Refusal;

use crate::{Principal, Server};

/// The value of a parameter of a load call.
pub enum LoadParameter {
    Text(String),
    Bytes(Bytes),
    /// A value of a type that no load parameter has.
    Other,
}

impl Server {
    /// Loads a model, and waits until the load is over. The inner error says that the caller lacks
    /// the right, and the outer error is any other failure.
    pub(crate) async fn load(
        &self,
        principal: Principal,
        name: String,
        parameters: Vec<(String, LoadParameter)>,
    ) -> Result<Result<(), Refusal>> {
        let overrides = overrides(parameters)?;
        let repository = Arc::clone(&self.repository);
        // Beginning a load parses the config and hashes the files, which may be slow.
        let begun = self.offload.run(overrides.byte_size(), move || {
            if !principal.may_send_files {
                let served = repository.models().resolve(&name, None).ok();
                let served_config = served.as_deref().map(|model| model.config());
                if let Some(what) = privileged_content(&overrides, served_config) {
                    return Ok(Err(Refusal::Denied(format!(
                        "the load call {what}, which can run code on the server; send an --admin-key, or start the server with --allow-client-files=true"
                    ))));
                }
            }
            repository.begin_load(&name, overrides).map(Ok)
        });
        match begun.await? {
            Ok(change) => self.await_change(change).await.map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        }
    }
}

/// Turns a load call's parameters into the config and the files that replace the repository's.
fn overrides(parameters: Vec<(String, LoadParameter)>) -> Result<Overrides> {
    let mut overrides = Overrides::default();
    for (key, value) in parameters {
        match (key.strip_prefix("file:"), value) {
            (Some(path), LoadParameter::Bytes(content)) => {
                overrides.files.push((path.to_owned(), content))
            }
            (Some(_), _) => {
                return Err(Error::invalid(format!(
                    "parameter {} must be the file's bytes",
                    Quoted(&key)
                )));
            }
            (None, LoadParameter::Text(json)) if key == "config" => {
                overrides.config = Some(json).filter(|json| !json.is_empty())
            }
            (None, _) if key == "config" => {
                return Err(Error::invalid("parameter 'config' must be a string that holds JSON"));
            }
            (None, _) => {
                let advice = spelling::advice(&key, ["config", "file:VERSION/NAME"]);
                return Err(Error::invalid(format!(
                    "unknown load parameter {}; {advice}",
                    Quoted(&key)
                )));
            }
        }
    }
    Ok(overrides)
}

/// Describes what a load call brings that needs the right to send files, if anything. A setting
/// that the `served` config has already needs no right.
fn privileged_content(overrides: &Overrides, served: Option<&ModelConfig>) -> Option<String> {
    if !overrides.files.is_empty() {
        return Some("sends files".to_owned());
    }
    // The load itself refuses a config that cannot be read.
    let config = ConfigDraft::from_json("", overrides.config.as_ref()?).ok()?.config;
    let known = served.map(external_settings).unwrap_or_default();
    let (field, _) =
        external_settings(&config).into_iter().find(|setting| !known.contains(setting))?;
    Some(format!("names a path or an address in its config's {}", Quoted(field)))
}

/// Returns the settings with which a config reaches beyond its model's folder, as keys and values.
fn external_settings(config: &ModelConfig) -> BTreeSet<(&str, &str)> {
    let parameters = config.parameters.iter().map(|(key, value)| (&**key, &*value.string_value));
    let accelerators = config
        .optimization
        .iter()
        .flat_map(|optimization| &optimization.execution_accelerators)
        .flat_map(|lists| {
            lists.gpu_execution_accelerator.iter().chain(&lists.cpu_execution_accelerator)
        });
    let accelerator_parameters = accelerators
        .flat_map(|accelerator| &accelerator.parameters)
        .map(|(key, value)| (&**key, &**value));
    let settings = parameters.chain(accelerator_parameters).chain([("runtime", &*config.runtime)]);

    let is_remote = config.backend == "remote" || config.platform == "remote";
    let external = settings.filter(|(key, value)| {
        value.contains('/') || *key == "url" || (is_remote && !value.is_empty())
    });
    let libraries = config
        .model_operations
        .iter()
        .flat_map(|operations| &operations.op_library_filename)
        .map(|library| ("op_library_filename", &**library));
    external.chain(libraries).collect()
}
