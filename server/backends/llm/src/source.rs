//! From a source to files on this machine. A source is a folder, a GGUF file, a hub id, or
//! `hub-id:TYPE` for a GGUF file there.

use std::{
    fs,
    path::{Path, PathBuf},
};

use despina_core::{
    config::{Draft, read_text},
    spelling,
};
use despina_hub::{Hub, Repo};
use despina_models::{ModelSpec, shard_names};
use despina_tensor::{Error, Quoted, Result};
use despina_text::{Parts, neighbours};

use crate::{Settings, language};

pub struct Files {
    /// A folder or a GGUF file.
    pub weights: PathBuf,
    /// The folder with the tokenizer, unless that is inside the GGUF file.
    pub text: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
    pub aliases: Vec<String>,
}

/// The source's last part, without `.gguf` or a revision.
pub fn default_name(source: &str) -> String {
    let path = Path::new(source);
    let whole =
        path.file_name().map_or_else(|| path.canonicalize().ok(), |_| Some(path.to_owned()));
    let last = whole.as_deref().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    match last.split_once('@').filter(|_| !path.exists()) {
        Some((name, rest)) => format!("{name}{}", rest.find(':').map_or("", |at| &rest[at..])),
        None => last.strip_suffix(".gguf").unwrap_or(&last).to_owned(),
    }
}

pub fn holds_weights(folder: &Path) -> bool {
    let has = |name| folder.join(name).exists();
    has("model.safetensors")
        || has("model.safetensors.index.json")
        || !gguf_files(folder).is_empty()
}

/// Gives `None` if something would have to be downloaded, and may not be.
pub fn locate(
    settings: &Settings,
    draft: &mut Draft,
    version_folder: &Path,
    may_download: bool,
) -> Result<Option<Files>> {
    let cancellation = draft.cancellation.clone();
    let hub = Hub::from_environment().until(move || cancellation.is_cancelled());
    let hub = if may_download { hub } else { hub.offline() };
    // They are named last, since a download writes them.
    let mut references = Vec::new();
    let mut local = |source: &str| {
        let candidates = [version_folder.join(source), source.into()];
        let found = candidates.into_iter().find(|path| !source.is_empty() && path.exists());
        // A path that is missing is named too, so that a poll sees it appear.
        let named = found.as_deref().or(Some(Path::new(source)).filter(|path| path.is_absolute()));
        named.into_iter().flat_map(gguf_parts).for_each(|part| draft.reads(&part));
        found
    };
    // Only a download can be unavailable.
    let unless_remote = |outcome: Result<PathBuf>| match outcome {
        Err(error) if !may_download && error.kind() == despina_tensor::ErrorKind::Unavailable => {
            Ok(None)
        }
        outcome => outcome.map(Some),
    };
    let mut aliases = Vec::from_iter(settings.model.clone());
    let weights = match settings.model.as_deref().map(|source| (source, local(source))) {
        None => Some(choose_in(version_folder)?),
        Some((_, Some(path))) => {
            aliases.extend(path.file_name().map(|name| name.to_string_lossy().into_owned()));
            Some(if path.is_dir() { choose_in(&path)? } else { path })
        }
        Some((source, None)) => {
            let (id, kind) =
                source.split_once(':').map_or((source, None), |(id, kind)| (id, Some(kind)));
            aliases.extend(id.split('@').next().map(str::to_owned));
            let id = settings.revision.as_ref().map_or(id.to_owned(), |at| format!("{id}@{at}"));
            let repo = &mut open(&hub, &id, source)?;
            references.push(repo.reference());
            let fetched = match kind {
                Some(kind) => fetch_gguf(repo, kind),
                None => fetch_folder(repo, settings),
            };
            unless_remote(fetched.map_err(|error| {
                error.context(format_args!(
                    "{} is no file or folder here, so it was taken for a hub id",
                    Quoted(source)
                ))
            }))?
        }
    };
    let Some(weights) = weights else { return Ok(None) };
    let text = match settings.tokenizer.as_deref().map(|source| (source, local(source))) {
        None => Some(weights.clone()).filter(|weights| weights.is_dir()),
        Some((_, Some(folder))) => Some(folder),
        Some((source, None)) => {
            let repo = &mut open(&hub, source, source)?;
            references.push(repo.reference());
            match unless_remote(fetch_text(repo))? {
                None => return Ok(None),
                folder => folder,
            }
        }
    };
    let chat_template =
        (settings.chat_template.as_deref()).map(|file| local(file).unwrap_or(file.into()));
    references.iter().filter(|file| file.exists()).for_each(|file| draft.reads(file));
    Ok(Some(Files { weights, text, chat_template, aliases }))
}

fn open<'a>(hub: &'a Hub, id: &str, source: &str) -> Result<Repo<'a>> {
    Repo::new(hub, id).filter(|_| !id.ends_with(".gguf")).ok_or_else(|| {
        Error::invalid(format!(
            "{} does not exist; give a model's folder, a GGUF file, or a hub id such as OWNER/NAME",
            Quoted(source)
        ))
    })
}

fn choose_in(folder: &Path) -> Result<PathBuf> {
    let has = |name| folder.join(name).exists();
    let whole_folder = || {
        let screened = refuse_other_kinds(|name| Ok(Some(folder.join(name)).filter(|_| has(name))));
        screened.map(|()| folder.to_owned()).map_err(|error| error.context(folder.display()))
    };
    match &gguf_files(folder)[..] {
        _ if has("model.safetensors") || has("model.safetensors.index.json") => whole_folder(),
        [] if has("config.json") || has(neighbours::ADAPTER_FILE) => whole_folder(),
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

/// Refuses a folder whose other files make its weights something else than a plain generator.
fn refuse_other_kinds(mut find: impl FnMut(&'static str) -> Result<Option<PathBuf>>) -> Result<()> {
    if find(neighbours::ADAPTER_FILE)?.is_some() {
        return Err(neighbours::unmerged_adapter());
    }
    let Some(file) = find(neighbours::MODULES_FILE)? else { return Ok(()) };
    let modules = serde_json::from_slice(&read_text(&file)?)
        .map_err(|error| Error::invalid(format!("modules.json is not valid JSON: {error}")))?;
    if neighbours::makes_embeddings(&modules) {
        return Err(Error::unsupported(
            "modules.json makes this an embedding model, which generates no text; use backend \
             \"encoder\" with an ONNX export, or remove modules.json if the model also generates",
        ));
    }
    Ok(())
}

/// All the files of a model whose first is named like `m-00001-of-00003.gguf`, and else the path.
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
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "gguf")).collect()
}

/// A model that we cannot run is refused before its weights are downloaded.
fn fetch_folder(repo: &mut Repo<'_>, settings: &Settings) -> Result<PathBuf> {
    let config = match repo.get("config.json") {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            if let Ok(Some(_)) = repo.get_if_present(neighbours::ADAPTER_FILE) {
                return Err(neighbours::unmerged_adapter());
            }
            let advice = "For a GGUF file, add its type, as in OWNER/NAME:Q4_K_M";
            return Err(unavailable(format!("{error}. {advice}")));
        }
        outcome => outcome.map_err(unavailable)?,
    };
    ModelSpec::from_config(&read_text(&config)?)?;
    refuse_other_kinds(|name| repo.get_if_present(name).map_err(unavailable))?;
    let folder = fetch_text(repo)?;
    let has_weights = repo.cached_paths().iter().any(|path| path.ends_with(".safetensors"));
    if !has_weights && settings.tokenizer.is_none() {
        language::settle_defaults(&mut Parts::from_folder(&folder, &folder)?, settings)?;
    }
    if repo.get_if_present("model.safetensors").map_err(unavailable)?.is_none() {
        let index = repo.get("model.safetensors.index.json").map_err(unavailable)?;
        for shard in shard_names(&read_text(&index)?)? {
            repo.get(&shard).map_err(unavailable)?;
        }
    }
    Ok(folder)
}

fn fetch_text(repo: &mut Repo<'_>) -> Result<PathBuf> {
    let mut folder = repo.get("tokenizer.json").map_err(unavailable)?;
    for name in Parts::OPTIONAL_FILES {
        repo.get_if_present(name).map_err(unavailable)?;
    }
    folder.pop();
    Ok(folder)
}

fn fetch_gguf(repo: &mut Repo<'_>, kind: &str) -> Result<PathBuf> {
    let path = match pick(repo.cached_paths(), kind) {
        Ok(path) => path,
        Err(_) => pick(repo.paths().map_err(unavailable)?, kind)?,
    };
    repo.get(&path).map_err(unavailable)
}

/// The file whose name ends in the type, as in `model-Q4_K_M.gguf`.
fn pick(mut paths: Vec<String>, kind: &str) -> Result<String> {
    paths.retain(|path| path.ends_with(".gguf") && !path.contains("mmproj"));
    let ending = format!("{}.gguf", kind.to_lowercase().trim_end_matches(".gguf"));
    let fits = |path: &&String| {
        let start = path.to_lowercase().strip_suffix(&ending).map(str::to_owned);
        start.is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '_', '/']))
    };
    paths.iter().filter(fits).min_by_key(|path| (path.len(), *path)).cloned().ok_or_else(|| {
        let files = spelling::list(paths.iter().map(String::as_str));
        Error::invalid(format!("no GGUF file there ends in {}; they are {files}", Quoted(kind)))
    })
}

fn unavailable(error: impl ToString) -> Error {
    Error::unavailable(error.to_string())
}
