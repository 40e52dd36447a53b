//! A load call's parameters, and the right that some of them need.

use std::{collections::BTreeSet, sync::Arc};

use bytes::Bytes;
use despina_core::{config::Draft, repository::Overrides, spelling};
use despina_proto::ModelConfig;
use despina_tensor::{Error, Quoted, Result};
use despina_web::Refusal;

use crate::{Principal, Server};

/// The value of a parameter of a load call.
pub enum LoadParameter {
    Text(String),
    Bytes(Bytes),
    Other,
}

impl Server {
    /// The inner error is a refusal of the caller, and the outer one any other.
    pub(crate) async fn load(
        &self,
        principal: Principal,
        name: String,
        parameters: Vec<(String, LoadParameter)>,
    ) -> Result<Result<(), Refusal>> {
        let overrides = overrides(parameters)?;
        let repository = Arc::clone(&self.repository);
        // It parses the config and hashes the files.
        let begun = self.offload.run(overrides.byte_size(), move || {
            if !principal.may_send_files {
                let served = repository.models().resolve(&name, None).ok();
                if let Some(what) = brought(&overrides, served.as_deref().map(|it| it.config())) {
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

/// What a load call brings that is not in the repository, if anything.
fn brought(overrides: &Overrides, served: Option<&ModelConfig>) -> Option<String> {
    if !overrides.files.is_empty() {
        return Some("sends files".to_owned());
    }
    // The load itself refuses a config that cannot be read.
    let config = Draft::from_json("", overrides.config.as_ref()?).ok()?.config;
    let known = served.map(places).unwrap_or_default();
    let (field, _) = places(&config).into_iter().find(|place| !known.contains(place))?;
    Some(format!("names a path or an address in its config's {}", Quoted(field)))
}

/// The settings with which a config reaches beyond its model's folder, each with its value.
fn places(config: &ModelConfig) -> BTreeSet<(&str, &str)> {
    let parameters = config.parameters.iter().map(|(key, value)| (&**key, &*value.string_value));
    let accelerators = (config.optimization.iter().flat_map(|it| &it.execution_accelerators))
        .flat_map(|it| it.gpu_execution_accelerator.iter().chain(&it.cpu_execution_accelerator))
        .flat_map(|it| it.parameters.iter().map(|(key, value)| (&**key, &**value)));
    let is_remote = config.backend == "remote" || config.platform == "remote";
    let libraries = config.model_operations.iter().flat_map(|it| &it.op_library_filename);
    (parameters.chain(accelerators).chain([("runtime", &*config.runtime)]))
        .filter(|(key, value)| {
            value.contains('/') || *key == "url" || is_remote && !value.is_empty()
        })
        .chain(libraries.map(|library| ("op_library_filename", &**library)))
        .collect()
}
