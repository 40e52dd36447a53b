//! Where the model is, from its config's `parameters`.

use std::path::Path;

use despina_client::{Builder, Client};
use despina_core::{
    config::{Draft, read_text},
    spelling,
};
use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

const KEYS: [&str; 8] = [
    "url",
    "model",
    "version",
    "max_model_len",
    "api_key_file",
    "ca_certificate",
    "certificate",
    "private_key",
];

pub struct Target {
    pub url: String,
    pub model: String,
    /// `None` leaves the choice to the other server, for a request that names no version.
    pub version: Option<u64>,
    pub max_model_len: Option<usize>,
    pub builder: Builder,
}

impl Target {
    pub fn check(draft: &mut Draft) {
        let parameters = draft.config.parameters.clone();
        for (key, parameter) in &parameters {
            let (path, value) = (format!("parameters[{key}]"), &parameter.string_value);
            if !KEYS.contains(&key.as_str()) {
                draft.error(
                    &path,
                    format_args!(
                        "a remote model has no parameter '{key}'; {}",
                        spelling::advice(key, KEYS)
                    ),
                );
            } else if ["version", "max_model_len"].contains(&key.as_str())
                && value.parse::<u32>().is_err()
            {
                draft.error(
                    &path,
                    format_args!("parameter '{key}' must be a whole number, not '{value}'"),
                );
            }
        }
        if !parameters.contains_key("url") {
            draft.error(
                "parameters",
                "a remote model needs the parameter 'url', the other server's gRPC address",
            );
        }
        if parameters.contains_key("certificate") != parameters.contains_key("private_key") {
            draft.error("parameters", "the parameters 'certificate' and 'private_key' go together");
        }
    }

    /// From a config that has passed [`Self::check`]. Secrets are in files, since clients can read a config.
    pub fn read(config: &ModelConfig, version_folder: &Path) -> Result<Self> {
        let value =
            |key: &str| config.parameters.get(key).map(|parameter| parameter.string_value.as_str());
        let file = |key: &str| {
            let content = value(key).map(|path| read_text(&version_folder.join(path)));
            content.transpose().map_err(|error: Error| error.context(key))
        };
        let url = value("url").unwrap_or_default();
        let mut builder = Client::builder(url);
        if let Some(key) = file("api_key_file")? {
            builder = builder.api_key(String::from_utf8_lossy(&key).trim());
        }
        if let Some(pem) = file("ca_certificate")? {
            builder = builder.ca_certificate(pem);
        }
        if let Some((certificate, key)) = file("certificate")?.zip(file("private_key")?) {
            builder = builder.identity(certificate, key);
        }
        Ok(Self {
            url: url.to_owned(),
            model: value("model").unwrap_or(&config.name).to_owned(),
            version: version(value("version"), version_folder)?,
            max_model_len: value("max_model_len").and_then(|text| text.parse().ok()),
            builder,
        })
    }
}

/// Where a model has several version folders, each stands for the version with its number.
fn version(parameter: Option<&str>, version_folder: &Path) -> Result<Option<u64>> {
    let number = |folder: &Path| folder.file_name()?.to_str()?.parse::<u64>().ok();
    let entries = version_folder.parent().and_then(|folder| folder.read_dir().ok());
    let paths = entries.into_iter().flatten().flatten().map(|entry| entry.path());
    let has_several = paths.filter(|path| path.is_dir() && number(path).is_some()).count() > 1;
    match parameter {
        Some(version) if has_several => Err(Error::invalid(format!(
            "each of the model's version folders would stand for version {version}; keep one folder, or drop the parameter 'version'"
        ))),
        Some(version) => Ok(version.parse().ok()),
        None => Ok(number(version_folder).filter(|_| has_several)),
    }
}
