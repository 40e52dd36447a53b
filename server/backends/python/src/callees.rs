//! The names of the models that a Python model may call, as far as its text shows.

use std::{collections::HashSet, fs, path::Path};

use despina_proto::ModelConfig;

const MAX_SOURCE_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 255;

/// For a model whose scripts make requests, whatever those or its parameters have between quotes. Most
/// of that names no model.
pub fn candidates(config: &ModelConfig, version_folder: &Path) -> HashSet<String> {
    let entries = fs::read_dir(version_folder).into_iter().flatten().flatten();
    let scripts = entries.map(|entry| entry.path()).filter(|path| {
        path.extension().is_some_and(|it| it == "py")
            && path.metadata().is_ok_and(|it| it.is_file() && it.len() <= MAX_SOURCE_BYTES)
    });
    let sources = scripts.filter_map(|path| fs::read(path).ok());
    let sources = Vec::from_iter(sources.map(|it| String::from_utf8_lossy(&it).into_owned()));
    if !sources.iter().any(|source| source.contains("InferenceRequest")) {
        return HashSet::new();
    }
    let texts = sources.iter().chain(config.parameters.values().map(|it| &it.string_value));
    let pieces = texts.flat_map(|text| text.split(['"', '\'']));
    pieces.filter(|it| it.len() <= MAX_NAME_BYTES).map(str::to_owned).collect()
}
