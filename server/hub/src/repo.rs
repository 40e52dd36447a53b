//! Several files of one repository, all from the same commit.

use std::{
    io::{Error, ErrorKind, Result},
    path::{Path, PathBuf},
};

use serde_json::Value;

use crate::{Hub, HubFile, cache::RepoCache, download};

pub struct Repo<'a> {
    hub: &'a Hub,
    /// Its revision becomes a commit once a file has been found.
    probe: HubFile,
}

impl<'a> Repo<'a> {
    /// `id` is `OWNER/NAME[@REVISION]`.
    pub fn new(hub: &'a Hub, id: &str) -> Option<Self> {
        let probe: HubFile = format!("hf://{id}/x").parse().ok()?;
        (probe.path == "x").then_some(Self { hub, probe })
    }

    /// The file in the cache that says which commit a branch or a tag is. Another program's download
    /// may change it. Ask before any file has been found.
    pub fn reference(&self) -> PathBuf {
        RepoCache::new(&self.hub.cache, &self.probe).reference()
    }

    /// With the commit, once a file has been found.
    pub fn id(&self) -> String {
        format!("{}@{}", self.probe.repo, self.probe.revision)
    }

    pub fn get(&mut self, path: &str) -> Result<PathBuf> {
        let found = self.hub.get(&self.file(path)?)?;
        let commit = found.ancestors().nth(path.split('/').count()).and_then(Path::file_name);
        if let Some(commit) = commit.and_then(|commit| commit.to_str()) {
            self.probe.revision = commit.to_owned();
        }
        Ok(found)
    }

    /// For a file that the commit may lack. Its absence is remembered, as `huggingface_hub` does.
    pub fn get_if_present(&mut self, path: &str) -> Result<Option<PathBuf>> {
        let file = self.file(path)?;
        let cache = RepoCache::new(&self.hub.cache, &file);
        if cache.find().is_none() && (self.hub.offline || cache.is_known_absent()) {
            return Ok(None);
        }
        match self.get(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // A cache that cannot be written only costs another question next time.
                let _ = cache.note_absent();
                Ok(None)
            }
            outcome => outcome.map(Some),
        }
    }

    /// The paths of the files that have been downloaded.
    pub fn cached_paths(&self) -> Vec<String> {
        RepoCache::new(&self.hub.cache, &self.probe).paths()
    }

    /// The paths of all the files, from the hub.
    pub fn paths(&self) -> Result<Vec<String>> {
        let HubFile { repo, revision, .. } = &self.probe;
        let failed = |error: &dyn std::fmt::Display| {
            Error::other(format!(
                "cannot list the files of {repo} at {}: {error}",
                self.hub.endpoint
            ))
        };
        if self.hub.offline {
            return Err(failed(&"HF_HUB_OFFLINE is set; unset it for one start"));
        }
        let at = if revision == "main" { String::new() } else { format!("/revision/{revision}") };
        let json = download::read(self.hub, &format!("api/models/{repo}{at}"));
        let info: Value = serde_json::from_slice(&json.map_err(|error| failed(&error))?)
            .map_err(|error| failed(&error))?;
        let files = info["siblings"].as_array().into_iter().flatten();
        Ok(files.filter_map(|file| file["rfilename"].as_str().map(str::to_owned)).collect())
    }

    fn file(&self, path: &str) -> Result<HubFile> {
        format!("hf://{}@{}/{path}", self.probe.repo, self.probe.revision).parse()
    }
}
