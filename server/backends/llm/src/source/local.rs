//! Finds a model's weights in a folder on this machine.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use despina_base::text_file;
use despina_models::files::gguf_part_names;
use despina_tensor::{Error, Result};
use despina_text::companion_files;

use super::gguf_names::is_model_file;

/// Returns whether a folder holds safetensors or a GGUF file.
pub fn holds_weights(folder: &Path) -> bool {
    holds_safetensors(folder) || !gguf_models(folder).is_empty()
}

fn holds_safetensors(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has("model.safetensors") || has("model.safetensors.index.json")
}

/// Returns the path of the weights in `folder`: the folder itself, or the first file of its only
/// GGUF model.
pub fn weights_in(folder: &Path) -> Result<PathBuf> {
    let has = |name| folder.join(name).exists();
    let whole_folder = || -> Result<PathBuf> {
        refuse_other_kinds(|name| Ok(has(name).then(|| folder.join(name))))
            .map_err(|error| error.context(folder.display()))?;
        Ok(folder.to_owned())
    };
    match &gguf_models(folder)[..] {
        _ if holds_safetensors(folder) => whole_folder(),
        // A folder without weights gets a more precise error from whatever reads these files.
        [] if has("config.json") || has(companion_files::ADAPTER_FILE) => whole_folder(),
        [only] => Ok(only.clone()),
        [] => Err(Error::invalid(format!(
            "{} holds no model: it needs config.json and safetensors, a GGUF file, or as a version \
             folder a model.json that sets 'model'. For a repository, use --model-repository",
            folder.display()
        ))),
        several => {
            Err(Error::invalid(format!("there are several GGUF files, {several:?}; name one")))
        }
    }
}

/// Refuses a folder whose other files show it to be an adapter or an embedding model. `find` returns
/// the path of a file of the folder, if that file exists.
pub fn refuse_other_kinds(
    mut find: impl FnMut(&'static str) -> Result<Option<PathBuf>>,
) -> Result<()> {
    if find(companion_files::ADAPTER_FILE)?.is_some() {
        return Err(companion_files::unmerged_adapter());
    }
    let Some(file) = find(companion_files::MODULES_FILE)? else { return Ok(()) };
    let modules = serde_json::from_slice(&text_file::read(&file)?)
        .map_err(|error| Error::invalid(format!("modules.json is not valid JSON: {error}")))?;
    if companion_files::makes_embeddings(&modules) {
        return Err(Error::unsupported(
            "modules.json makes this an embedding model, which generates no text; use backend \
             \"encoder\" with an ONNX export, or remove modules.json if the model also generates",
        ));
    }
    Ok(())
}

/// Returns all the files of a split model, of which `path` is one, such as `m-00001-of-00003.gguf`.
/// For any other path, it returns only that path.
pub fn gguf_parts(path: &Path) -> Vec<PathBuf> {
    let Some(name) = path.file_name().and_then(OsStr::to_str) else { return vec![path.to_owned()] };
    gguf_part_names(name).into_iter().map(|part| path.with_file_name(part)).collect()
}

/// Returns the first file of each GGUF model in a folder.
fn gguf_models(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    let mut models = BTreeSet::new();
    for entry in entries.flatten() {
        if is_model_file(&entry.file_name().to_string_lossy()) {
            models.insert(gguf_parts(&entry.path()).swap_remove(0));
        }
    }
    models.into_iter().collect()
}
