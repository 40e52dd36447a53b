//! Fetches a model's files from the Hugging Face hub, or finds them in the hub's cache.

use std::path::PathBuf;

use despina_base::{spelling, text_file};
use despina_hub::{Hub, Repo};
use despina_models::{ModelSpec, shard_names};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{LanguageParts, companion_files};

use super::local::refuse_other_kinds;
use crate::settings::Settings;

/// Opens the repository `id`. `source` is what the user wrote, for the error if that is no hub id.
pub fn open_repo<'a>(hub: &'a Hub, id: &str, source: &str) -> Result<Repo<'a>> {
    Repo::new(hub, id).filter(|_| !id.ends_with(".gguf")).ok_or_else(|| {
        Error::invalid(format!("{} does not exist", Quoted(source)))
            .with_advice("give a model's folder, a GGUF file, or a hub id such as OWNER/NAME")
    })
}

/// Fetches a model in safetensors, and returns its folder. A model that we cannot run is refused
/// before its weights are downloaded.
pub fn fetch_folder(repo: &mut Repo<'_>, settings: &Settings) -> Result<PathBuf> {
    let config = match repo.get("config.json") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            if let Ok(Some(_)) = repo.get_if_present(companion_files::ADAPTER_FILE) {
                return Err(companion_files::unmerged_adapter());
            }
            let advice = "For a GGUF file, add its type, as in OWNER/NAME:Q4_K_M";
            return Err(unavailable(format!("{error}. {advice}")));
        }
        result => result.map_err(unavailable)?,
    };
    ModelSpec::from_config(&text_file::read(&config)?)?;
    refuse_other_kinds(|name| repo.get_if_present(name).map_err(unavailable))?;
    let folder = fetch_tokenizer(repo)?;
    let has_weights = repo.cached_paths().iter().any(|path| path.ends_with(".safetensors"));
    if !has_weights && settings.tokenizer.is_none() {
        settings.apply_generation_overrides(&mut LanguageParts::from_folder(&folder, &folder)?)?;
    }
    if repo.get_if_present("model.safetensors").map_err(unavailable)?.is_none() {
        let index = repo.get("model.safetensors.index.json").map_err(unavailable)?;
        for shard in shard_names(&text_file::read(&index)?)? {
            repo.get(&shard).map_err(unavailable)?;
        }
    }
    Ok(folder)
}

/// Fetches the tokenizer and the templates, and returns their folder.
pub fn fetch_tokenizer(repo: &mut Repo<'_>) -> Result<PathBuf> {
    let mut folder = repo.get("tokenizer.json").map_err(unavailable)?;
    for name in LanguageParts::OPTIONAL_FILES {
        repo.get_if_present(name).map_err(unavailable)?;
    }
    folder.pop();
    Ok(folder)
}

/// Fetches the GGUF file of a type such as `Q4_K_M`. The hub is asked only if the cache has none.
pub fn fetch_gguf(repo: &mut Repo<'_>, gguf_type: &str) -> Result<PathBuf> {
    let path = match pick_gguf(repo.cached_paths(), gguf_type) {
        Ok(path) => path,
        Err(_) => pick_gguf(repo.paths().map_err(unavailable)?, gguf_type)?,
    };
    repo.get(&path).map_err(unavailable)
}

/// Picks the shortest of the paths that end in the type, as `model-Q4_K_M.gguf` does.
fn pick_gguf(mut paths: Vec<String>, gguf_type: &str) -> Result<String> {
    // An `mmproj` file holds a multimodal model's projector, and not the model.
    paths.retain(|path| path.ends_with(".gguf") && !path.contains("mmproj"));
    let ending = format!("{}.gguf", gguf_type.to_lowercase().trim_end_matches(".gguf"));
    let has_type = |path: &&String| {
        let start = path.to_lowercase().strip_suffix(&ending).map(str::to_owned);
        start.is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '_', '/']))
    };
    paths.iter().filter(has_type).min_by_key(|path| (path.len(), *path)).cloned().ok_or_else(|| {
        let files = spelling::list(paths.iter().map(String::as_str));
        Error::invalid(format!(
            "no GGUF file there ends in {}; they are {files}",
            Quoted(gguf_type)
        ))
    })
}

fn unavailable(error: impl ToString) -> Error {
    Error::unavailable(error.to_string())
}
