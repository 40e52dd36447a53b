//! Reads from a config's `parameters` where the model is, and how to connect to its server.

use std::path::Path;

use despina_base::{spelling, text_file};
use despina_client::{Builder, Client};
use despina_core::config::ConfigDraft;
use despina_proto::ModelConfig;
use despina_tensor::{Error, Result};

const PARAMETERS: [&str; 8] = [
    "url",
    "model",
    "version",
    "max_model_len",
    "api_key_file",
    "ca_certificate",
    "certificate",
    "private_key",
];

/// A model on another server.
pub struct Target {
    pub url: String,
    /// The model's name on that server.
    pub model: String,
    /// The version to call. With `None`, the other server chooses the version, unless the request
    /// names one.
    pub version: Option<u64>,
    pub max_model_len: Option<usize>,
    /// A builder that has the server's address and the credentials.
    pub client_builder: Builder,
}

impl Target {
    /// Reports unknown, malformed and missing parameters on the draft.
    pub fn check(draft: &mut ConfigDraft) {
        let parameters = draft.config.parameters.clone();
        for (key, parameter) in &parameters {
            let path = format!("parameters[{key}]");
            let value = &parameter.string_value;
            if !PARAMETERS.contains(&key.as_str()) {
                draft.error(
                    &path,
                    format_args!(
                        "a remote model has no parameter '{key}'; {}",
                        spelling::advice(key, PARAMETERS)
                    ),
                );
            } else if ["version", "max_model_len"].contains(&key.as_str())
                && value.parse::<u32>().is_err()
            {
                draft.error(
                    &path,
                    format_args!(
                        "parameter '{key}' must be a whole number up to {}, not '{value}'",
                        u32::MAX
                    ),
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

    /// Reads a config that has passed [`Self::check`]. Secrets are in files, since clients can read
    /// a config.
    pub fn read(config: &ModelConfig, version_folder: &Path) -> Result<Self> {
        let value =
            |key: &str| config.parameters.get(key).map(|parameter| parameter.string_value.as_str());
        let read_file = |key: &str| -> Result<Option<Vec<u8>>> {
            let Some(path) = value(key) else { return Ok(None) };
            // The path may leave the folder, so a client needs the right to send files before it may
            // set one.
            let content = text_file::read(&version_folder.join(path));
            content.map(Some).map_err(|error| error.context(key))
        };
        let url = value("url").unwrap_or_default();
        let mut builder = Client::builder(url);
        if let Some(key) = read_file("api_key_file")? {
            builder = builder.api_key(String::from_utf8_lossy(&key).trim());
        }
        if let Some(pem) = read_file("ca_certificate")? {
            builder = builder.ca_certificate(pem);
        }
        if let Some((certificate, key)) = read_file("certificate")?.zip(read_file("private_key")?) {
            builder = builder.identity(certificate, key);
        }
        Ok(Self {
            url: url.to_owned(),
            model: value("model").unwrap_or(&config.name).to_owned(),
            version: remote_version(value("version"), version_folder)?,
            max_model_len: value("max_model_len").and_then(|text| text.parse().ok()),
            client_builder: builder,
        })
    }
}

/// Returns the remote version that a version folder stands for. That is the parameter `version` if
/// there is one. Otherwise, if the model has several version folders, it is the folder's own number.
fn remote_version(parameter: Option<&str>, version_folder: &Path) -> Result<Option<u64>> {
    let number = |folder: &Path| folder.file_name()?.to_str()?.parse::<u64>().ok();
    let entries = version_folder.parent().and_then(|model_folder| model_folder.read_dir().ok());
    let paths = entries.into_iter().flatten().filter_map(|entry| Some(entry.ok()?.path()));
    let version_count = paths.filter(|path| path.is_dir() && number(path).is_some()).count();
    let has_several = version_count > 1;
    match parameter {
        Some(version) if has_several => Err(Error::invalid(format!(
            "each of the model's version folders would stand for version {version}; keep one folder, or drop the parameter 'version'"
        ))),
        Some(version) => Ok(version.parse().ok()),
        None if has_several => Ok(number(version_folder)),
        None => Ok(None),
    }
}
