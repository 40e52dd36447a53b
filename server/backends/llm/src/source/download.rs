//! Fetches a model's files from the Hugging Face hub, or finds them in the hub's cache.

use std::path::{Path, PathBuf};

use despina_base::text_file;
use despina_hub::{Hub, Repo};
use despina_models::{ModelSpec, shard_names};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{LanguageParts, companion_files};

use super::{gguf_names, gguf_preview, local::refuse_other_kinds, memory};
use crate::{EngineChoice, Settings};

const INDEX_FILE: &str = "model.safetensors.index.json";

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
    let config_json = text_file::read(&config)?;
    ModelSpec::from_config(&config_json)?;
    refuse_other_kinds(|name| repo.get_if_present(name).map_err(unavailable))?;
    if settings.tokenizer.is_none() {
        fetch_vocabulary(repo)?;
    }
    fetch_optional_files(repo)?;
    let folder = parent(config);
    if !repo.cached_paths().iter().any(|path| path.ends_with(".safetensors")) {
        check_before_weights(repo, &folder, &config_json, settings)?;
    }
    // Only the files that the index names are fetched. A repository may hold the same weights in
    // other forms too, such as Mistral's consolidated.safetensors.
    if repo.get_if_present("model.safetensors").map_err(unavailable)?.is_none() {
        let index = repo.get(INDEX_FILE).map_err(unavailable)?;
        for shard in shard_names(&text_file::read(&index)?)? {
            repo.get(&shard).map_err(unavailable)?;
        }
    }
    Ok(folder)
}

/// Checks the model's language and its size. `folder` holds all of its files but the weights.
fn check_before_weights(
    repo: &mut Repo<'_>,
    folder: &Path,
    config_json: &[u8],
    settings: &Settings,
) -> Result<()> {
    if settings.tokenizer.is_none() {
        settings.apply_generation_overrides(&mut LanguageParts::from_folder(folder, folder)?)?;
    }
    let config = serde_json::from_slice(config_json).unwrap_or_default();
    let index = repo.get_if_present(INDEX_FILE).map_err(unavailable)?;
    let index = index.map(|file| text_file::read(&file)).transpose()?;
    memory::check_safetensors(repo, &config, index.as_deref(), settings)
}

/// Fetches the tokenizer and the templates, and returns their folder.
pub fn fetch_tokenizer(repo: &mut Repo<'_>) -> Result<PathBuf> {
    let vocabulary = fetch_vocabulary(repo)?;
    fetch_optional_files(repo)?;
    Ok(parent(vocabulary))
}

fn fetch_vocabulary(repo: &mut Repo<'_>) -> Result<PathBuf> {
    for name in LanguageParts::VOCABULARY_FILES {
        if let Some(file) = repo.get_if_present(name).map_err(unavailable)? {
            return Ok(file);
        }
    }
    // Asking for the usual file gives the error that says why it cannot be had.
    repo.get("tokenizer.json").map_err(unavailable)
}

fn fetch_optional_files(repo: &mut Repo<'_>) -> Result<()> {
    for name in LanguageParts::OPTIONAL_FILES {
        repo.get_if_present(name).map_err(unavailable)?;
    }
    Ok(())
}

/// Fetches all the parts of the GGUF model of a type such as `Q4_K_M`, and returns the first. The hub
/// is asked only for what the cache lacks.
pub fn fetch_gguf(repo: &mut Repo<'_>, gguf_type: &str, settings: &Settings) -> Result<PathBuf> {
    let cached = repo.cached_paths();
    let parts = match gguf_names::pick(cached.clone(), gguf_type) {
        Ok(parts) => parts,
        Err(_) => gguf_names::pick(repo.paths().map_err(unavailable)?, gguf_type)?,
    };
    // llama.cpp runs files that the native engine refuses, and may keep them in a GPU's memory.
    let may_use_llama_cpp = cfg!(feature = "llama-cpp")
        && matches!(settings.engine, EngineChoice::Auto | EngineChoice::LlamaCpp);
    if !may_use_llama_cpp && parts.iter().any(|part| !cached.contains(part)) {
        gguf_preview::check(repo, &parts, settings)?;
    }
    let mut files = Vec::new();
    for part in &parts {
        files.push(repo.get(part).map_err(unavailable)?);
    }
    Ok(files.swap_remove(0))
}

fn parent(mut file: PathBuf) -> PathBuf {
    file.pop();
    file
}

fn unavailable(error: impl ToString) -> Error {
    Error::unavailable(error.to_string())
}
