//! Two ways for a model to point at files that are not in its folder: a `.ref` file, and a config that
//! only names a source.

use std::path::Path;

use despina_proto::ModelConfig;

/// A file with this after its name stands for the model file, and holds the address to get it from.
pub const REFERENCE_SUFFIX: &str = ".ref";

/// Returns whether a version's folder has `file`, or a reference that stands for it.
pub(super) fn has_model_file(version_folder: &Path, file: &str) -> bool {
    let has_folder = !version_folder.as_os_str().is_empty();
    let exists = |name: &str| version_folder.join(name).exists();
    has_folder && (exists(file) || exists(&format!("{file}{REFERENCE_SUFFIX}")))
}

/// Returns the config, in JSON, of a model that has no folder and is only a source, such as a hub id.
pub fn config_for(source: &str) -> String {
    serde_json::json!({"parameters": {"model": {"string_value": source}}}).to_string()
}

/// Returns the source that [`config_for`] was given, or `None` for a model that has a folder.
pub fn source_of<'a>(config: &'a ModelConfig, version_folder: &Path) -> Option<&'a str> {
    if !version_folder.as_os_str().is_empty() {
        return None;
    }
    config.parameters.get("model").map(|source| source.string_value.as_str())
}
