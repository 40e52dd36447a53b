//! Finds the files that a model depends on, inside its folder and outside it.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use despina_base::text_file;
use despina_core::{backend::REFERENCE_SUFFIX, config::ConfigDraft};
use despina_hub::{Hub, HubFile};
use despina_tensor::{Error, Result};

use crate::{interpreter::is_archive, options::PythonOptions, script::Script, snapshot::Snapshot};

/// Takes a snapshot of what a restarted worker process needs. It also records on the draft the
/// files that lie outside the model's folder, so that the repository notices changes to them.
pub fn take_snapshot(
    draft: &mut ConfigDraft,
    backend_name: &str,
    script: &Script,
    version_folder: &Path,
    environment: Option<&Path>,
) -> Snapshot {
    let mut snapshot = Snapshot::default();
    let model_folder = version_folder.parent().unwrap_or(version_folder);

    let cannot_change = |path: &Path| draft.has_fixed_files && path.starts_with(model_folder);
    match environment.filter(|path| !cannot_change(path)) {
        // A restart does not need the archive, since the model keeps what was unpacked from it.
        Some(archive) if is_archive(archive) => draft.track_file(archive),
        Some(installed) => {
            draft.track_environment(installed);
            snapshot.require_unchanged(installed);
        }
        None => {}
    }

    if draft.has_fixed_files {
        snapshot.add_fixed_folder(model_folder);
    } else {
        snapshot.add_folder(model_folder, version_folder, environment);
    }

    let is_in_backend_directory = backend_name != PythonOptions::BACKEND && script.is_file();
    if is_in_backend_directory && let Some(backend_folder) = Path::new(&script.location).parent() {
        draft.track_file(backend_folder);
        snapshot.add_folder(backend_folder, version_folder, None);
    }

    let op_libraries: Vec<_> = (draft.config.model_operations.iter())
        .flat_map(|operations| &operations.op_library_filename)
        .map(PathBuf::from)
        .collect();
    for library in &op_libraries {
        if library.is_file() && !library.starts_with(model_folder) {
            draft.track_file(library);
            snapshot.require_unchanged(library);
        }
    }

    if backend_name == "vllm" {
        for path in local_vllm_paths(version_folder) {
            draft.track_file(&path);
            snapshot.add_weights(&path);
        }
    }
    snapshot
}

/// Downloads the file that each `NAME.ref` in a version folder refers to. Returns the local paths
/// under the keys `file:NAME`, with which the model finds them in the `args` of `initialize`.
pub fn download_references(
    draft: &ConfigDraft,
    version_folder: &Path,
) -> Result<BTreeMap<String, String>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(version_folder).into_iter().flatten().flatten() {
        let file_name = entry.file_name();
        let name = file_name.to_str().and_then(|name| name.strip_suffix(REFERENCE_SUFFIX));
        let Some(name) = name else { continue };
        let text = text_file::read(&entry.path()).unwrap_or_default();
        // A model may have files with that suffix for reasons of its own.
        if !text.starts_with(b"hf://") {
            continue;
        }
        let address: HubFile = String::from_utf8_lossy(&text)
            .trim()
            .parse()
            .map_err(|error| Error::invalid(format!("{}: {error}", entry.path().display())))?;
        let cancellation = draft.cancellation.clone();
        let path = Hub::from_environment()
            .with_cancellation(move || cancellation.is_cancelled())
            .get(&address)
            .map_err(|error| Error::unavailable(error.to_string()))?;
        files.insert(format!("file:{name}"), path.to_string_lossy().into_owned());
    }
    Ok(files)
}

/// Returns the paths of the weights, tokenizer and LoRA adapters that a vLLM model has on this
/// machine. A name on the Hugging Face hub is not a path, and is left out.
fn local_vllm_paths(version_folder: &Path) -> Vec<PathBuf> {
    let read_json = |file: &str| -> BTreeMap<String, serde_json::Value> {
        let text = text_file::read(&version_folder.join(file)).unwrap_or_default();
        serde_json::from_slice(&text).unwrap_or_default()
    };
    let mut engine_arguments = read_json("model.json");
    engine_arguments.retain(|key, _| key == "model" || key == "tokenizer");
    let adapters = read_json("multi_lora.json");
    engine_arguments
        .into_values()
        .chain(adapters.into_values())
        .filter_map(|value| value.as_str().map(PathBuf::from))
        .filter(|path| path.exists())
        .collect()
}
