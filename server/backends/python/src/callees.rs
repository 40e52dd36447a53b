//! Guesses, from a Python model's source, which models it may call with BLS.

use std::{collections::HashSet, fs, path::Path};

use despina_proto::ModelConfig;

const MAX_SOURCE_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 255;

/// Returns the strings that may name a model which this model calls. Those are the pieces between
/// quotes in its scripts and its parameters, most of which name no model. Returns none if no script
/// mentions `InferenceRequest`.
pub fn candidates(config: &ModelConfig, version_folder: &Path) -> HashSet<String> {
    let entries = fs::read_dir(version_folder).into_iter().flatten().flatten();
    let sources: Vec<_> = entries.filter_map(|entry| read_script(&entry.path())).collect();
    if !sources.iter().any(|source| source.contains("InferenceRequest")) {
        return HashSet::new();
    }
    let parameters = config.parameters.values().map(|parameter| &parameter.string_value);
    sources
        .iter()
        .chain(parameters)
        .flat_map(|text| text.split(['"', '\'']))
        .filter(|piece| piece.len() <= MAX_NAME_BYTES)
        .map(str::to_owned)
        .collect()
}

/// Returns the text of a Python file, or `None` if the file is something else or is too large.
fn read_script(path: &Path) -> Option<String> {
    let is_script = path.extension().is_some_and(|extension| extension == "py")
        && path.metadata().is_ok_and(|file| file.is_file() && file.len() <= MAX_SOURCE_BYTES);
    if !is_script {
        return None;
    }
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}
