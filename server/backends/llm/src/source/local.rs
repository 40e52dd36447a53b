//! Finds a model's weights in a folder on this machine.

use std::{
    fs,
    path::{Path, PathBuf},
};

use despina_base::text_file;
use despina_tensor::{Error, Result};
use despina_text::companion_files;

/// Returns whether a folder holds safetensors or a GGUF file.
pub fn holds_weights(folder: &Path) -> bool {
    holds_safetensors(folder) || !gguf_files(folder).is_empty()
}

fn holds_safetensors(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has("model.safetensors") || has("model.safetensors.index.json")
}

/// Returns the path of the weights in `folder`: the folder itself, or its only GGUF file.
pub fn weights_in(folder: &Path) -> Result<PathBuf> {
    let has = |name| folder.join(name).exists();
    let whole_folder = || -> Result<PathBuf> {
        refuse_other_kinds(|name| Ok(has(name).then(|| folder.join(name))))
            .map_err(|error| error.context(folder.display()))?;
        Ok(folder.to_owned())
    };
    match &gguf_files(folder)[..] {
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

/// Returns all the files of a split model whose `first` is named like `m-00001-of-00003.gguf`. For any
/// other path, it returns only that path.
pub fn gguf_parts(first: &Path) -> Vec<PathBuf> {
    let numbered = || {
        let name = first.file_name()?.to_str()?.strip_suffix(".gguf")?;
        let (stem, count) = name.rsplit_once("-00001-of-")?;
        let numbers = 1..=count.parse::<u16>().ok().filter(|&count| count > 0)?;
        let part = |number| first.with_file_name(format!("{stem}-{number:05}-of-{count}.gguf"));
        Some(numbers.map(part).collect())
    };
    numbered().unwrap_or_else(|| vec![first.to_owned()])
}

fn gguf_files(folder: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(folder) else { return Vec::new() };
    let paths = entries.flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "gguf")).collect()
}
