//! Finds a model's files one at a time, in a local folder or on the hub.

use std::path::{Path, PathBuf};

use despina_base::text_file;
use despina_core::backend::Cancellation;
use despina_hub::{Hub, Repo};
use despina_tensor::{Error, Quoted, Result};
use serde_json::Value;

/// The files of one model. On the hub, asking for a file downloads it.
pub struct EncoderFiles {
    location: FilesLocation,
    /// Other names for the model, such as its hub id or the name of its folder.
    pub aliases: Vec<String>,
    /// For a model on the hub, the file in the local cache that maps its revision to a commit.
    pub commit_file: Option<PathBuf>,
}

/// Where a model's files are.
enum FilesLocation {
    Folder(PathBuf),
    Hub {
        hub: Hub,
        /// The model's `OWNER/NAME[@REVISION]`. The revision becomes a commit once a file has been
        /// found, so that all files come from the same commit.
        id: String,
    },
}

impl EncoderFiles {
    /// Resolves `source`, which is a path or a hub id. With no source, the files are in the version
    /// folder.
    pub fn find(
        source: Option<&str>,
        revision: Option<&str>,
        version_folder: &Path,
        may_download: bool,
        cancellation: &Cancellation,
    ) -> Result<Self> {
        let Some(source) = source else {
            let location = FilesLocation::Folder(version_folder.to_owned());
            return Ok(Self { location, aliases: Vec::new(), commit_file: None });
        };
        let mut aliases = vec![source.to_owned()];
        let local_paths = [version_folder.join(source), source.into()];
        if let Some(folder) = local_paths.into_iter().find(|path| path.exists()) {
            aliases.extend(folder.file_name().map(|name| name.to_string_lossy().into_owned()));
            let location = FilesLocation::Folder(folder);
            return Ok(Self { location, aliases, commit_file: None });
        }

        let cancellation = cancellation.clone();
        let hub = Hub::from_environment().with_cancellation(move || cancellation.is_cancelled());
        let hub = if may_download { hub } else { hub.offline() };
        let id = match revision {
            Some(revision) => format!("{source}@{revision}"),
            None => source.to_owned(),
        };
        let commit_file = Repo::new(&hub, &id).map(|repo| repo.ref_path());
        // Either form selects a GGUF file, which this backend cannot read.
        let names_gguf = id.contains(':') || id.ends_with(".gguf");
        if commit_file.is_none() || names_gguf {
            return Err(Error::invalid(format!(
                "{} does not exist; give a model's folder, or a hub id such as OWNER/NAME",
                Quoted(source)
            )));
        }
        let id_without_revision = source.split('@').next();
        aliases.extend(id_without_revision.map(str::to_owned));
        Ok(Self { location: FilesLocation::Hub { hub, id }, aliases, commit_file })
    }

    /// Returns the model's folder, or `None` if the model is on the hub.
    pub fn local_folder(&self) -> Option<&Path> {
        match &self.location {
            FilesLocation::Folder(folder) => Some(folder),
            FilesLocation::Hub { .. } => None,
        }
    }

    /// Returns the local path of a file, which is downloaded if need be, or `None` if the model has
    /// no such file. `path` is relative to the model's folder.
    pub fn fetch(&mut self, path: &str) -> Result<Option<PathBuf>> {
        if Path::new(path).is_absolute() || path.split('/').any(|part| part == "..") {
            return Err(Error::invalid(format!("{} is outside the model's folder", Quoted(path))));
        }
        match &mut self.location {
            FilesLocation::Folder(folder) => {
                let file = folder.join(path);
                Ok(file.exists().then_some(file))
            }
            FilesLocation::Hub { hub, id } => {
                let mut repo = Repo::new(hub, id).expect("`find` has checked the id");
                // A missing config.json is an error, since it means that the model is not there.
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

    /// Fetches a file that the model must have. If it is missing, the error ends with `advice`.
    pub fn require(&mut self, path: &str, advice: &str) -> Result<PathBuf> {
        self.fetch(path)?.ok_or_else(|| match &self.location {
            FilesLocation::Folder(folder) => {
                Error::invalid(format!("{} does not exist; {advice}", folder.join(path).display()))
            }
            FilesLocation::Hub { id, .. } => {
                Error::unavailable(format!("{id} has no {path}; {advice}"))
            }
        })
    }

    /// Fetches and parses a JSON file. Returns `Value::Null` if the model has no such file.
    pub fn read_json(&mut self, path: &str) -> Result<Value> {
        let Some(file) = self.fetch(path)? else { return Ok(Value::Null) };
        let text = text_file::read(&file)?;
        serde_json::from_slice(&text).map_err(|error| {
            Error::invalid(format!("{} is not valid JSON: {error}", file.display()))
        })
    }
}
