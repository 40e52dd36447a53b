//! A model's files, in a folder or on the hub.

use std::path::{Path, PathBuf};

use despina_core::{backend::Cancellation, config::read_text};
use despina_hub::{Hub, Repo};
use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

pub struct Source {
    place: Place,
    /// Other names for the model.
    pub aliases: Vec<String>,
    /// For a hub id, the file in the cache that says which commit it is.
    pub reference: Option<PathBuf>,
}

enum Place {
    Folder(PathBuf),
    /// With `OWNER/NAME[@REVISION]`, whose revision becomes a commit once a file has been found.
    Hub(Hub, String),
}

impl Source {
    /// Without a `name`, the files are in the version folder.
    pub fn find(
        name: Option<&str>,
        revision: Option<&str>,
        version_folder: &Path,
        may_download: bool,
        cancellation: &Cancellation,
    ) -> Result<Self> {
        let Some(name) = name else {
            return Ok(Self {
                place: Place::Folder(version_folder.to_owned()),
                aliases: Vec::new(),
                reference: None,
            });
        };
        let mut aliases = vec![name.to_owned()];
        if let Some(path) =
            [version_folder.join(name), name.into()].into_iter().find(|path| path.exists())
        {
            aliases.extend(path.file_name().map(|last| last.to_string_lossy().into_owned()));
            return Ok(Self { place: Place::Folder(path), aliases, reference: None });
        }
        let cancellation = cancellation.clone();
        let hub = Hub::from_environment().until(move || cancellation.is_cancelled());
        let hub = if may_download { hub } else { hub.offline() };
        let id = revision.map_or(name.to_owned(), |at| format!("{name}@{at}"));
        let reference = Repo::new(&hub, &id).map(|repo| repo.reference());
        if reference.is_none() || id.contains(':') || id.ends_with(".gguf") {
            return Err(Error::invalid(format!(
                "{} does not exist; give a model's folder, or a hub id such as OWNER/NAME",
                Quoted(name)
            )));
        }
        aliases.extend(name.split('@').next().map(str::to_owned));
        Ok(Self { place: Place::Hub(hub, id), aliases, reference })
    }

    /// Unless it is on the hub.
    pub fn folder(&self) -> Option<&Path> {
        match &self.place {
            Place::Folder(folder) => Some(folder),
            Place::Hub(..) => None,
        }
    }

    pub fn file(&mut self, path: &str) -> Result<Option<PathBuf>> {
        if Path::new(path).is_absolute() || path.split('/').any(|part| part == "..") {
            return Err(Error::invalid(format!("{} is outside the model's folder", Quoted(path))));
        }
        match &mut self.place {
            Place::Folder(folder) => Ok(Some(folder.join(path)).filter(|file| file.exists())),
            Place::Hub(hub, id) => {
                let mut repo = Repo::new(hub, id).expect("it was checked");
                // A repository without this one is not there at all.
                let found = if path == "config.json" {
                    repo.get(path).map(Some)
                } else {
                    repo.get_if_present(path)
                };
                *id = repo.id();
                found.map_err(|error| Error::unavailable(error.to_string()))
            }
        }
    }

    pub fn require(&mut self, path: &str, advice: &str) -> Result<PathBuf> {
        self.file(path)?.ok_or_else(|| match &self.place {
            Place::Folder(folder) => {
                Error::invalid(format!("{} does not exist; {advice}", folder.join(path).display()))
            }
            Place::Hub(_, id) => Error::unavailable(format!("{id} has no {path}; {advice}")),
        })
    }

    /// A file that is not there is null.
    pub fn json(&mut self, path: &str) -> Result<Value> {
        let Some(file) = self.file(path)? else { return Ok(Value::Null) };
        let text = read_text(&file)?;
        serde_json::from_slice(&text).map_err(|error| {
            Error::invalid(format!("{} is not valid JSON: {error}", file.display()))
        })
    }
}
