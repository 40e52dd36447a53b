//! Several files of one repository, all from the same commit.

use std::{
    io::{Error, Result},
    path::{Path, PathBuf},
};

use serde_json::Value;
use ureq::http::Method;

use crate::{Hub, HubFile, address::escape, cache::RepoCache, client::Client};

pub struct Repo<'a> {
    hub: &'a Hub,
    /// Its revision becomes a commit once a file has been found.
    probe: HubFile,
}

impl<'a> Repo<'a> {
    /// `id` is `OWNER/NAME[@REVISION]`.
    pub fn new(hub: &'a Hub, id: &str) -> Option<Self> {
        Some(Self { hub, probe: HubFile::new(id, "x")? })
    }

    /// The file in the cache that says which commit a branch or a tag is. Another program's download
    /// may change it. Ask before any file has been found.
    pub fn reference(&self) -> PathBuf {
        RepoCache::new(&self.hub.settings, &self.probe).reference()
    }

    /// With the commit, once a file has been found.
    pub fn id(&self) -> String {
        format!("{}@{}", self.probe.repo, escape(&self.probe.revision))
    }

    pub fn get(&mut self, path: &str) -> Result<PathBuf> {
        let found = self.hub.get(&self.file(path)?)?;
        self.stay_at(&found, path);
        Ok(found)
    }

    /// For a file that the commit may lack. Where the hub cannot be asked, a file that is not in the
    /// cache is taken to be absent, and every later download through that [`Hub`] fails.
    pub fn get_if_present(&mut self, path: &str) -> Result<Option<PathBuf>> {
        let found = self.hub.get_if_present(&self.file(path)?)?;
        Ok(found.inspect(|found| self.stay_at(found, path)))
    }

    /// The paths of the files that have been downloaded.
    pub fn cached_paths(&self) -> Vec<String> {
        RepoCache::new(&self.hub.settings, &self.probe).paths()
    }

    /// The paths of all the files, from the hub.
    pub fn paths(&self) -> Result<Vec<String>> {
        let HubFile { repo, revision, .. } = &self.probe;
        let failed = |error: &dyn std::fmt::Display| {
            Error::other(format!(
                "cannot list the files of {repo} at {}: {error}",
                self.hub.settings.endpoint
            ))
        };
        if self.hub.settings.is_offline {
            return Err(failed(&"HF_HUB_OFFLINE is set; unset it for one start"));
        }
        let path = match revision.as_str() {
            "main" => format!("api/models/{repo}"),
            _ => format!("api/models/{repo}/revision/{}", escape(revision)),
        };
        let answer = Client::new(&self.hub.settings).call(&Method::GET, &path, 0);
        let mut body = answer.map_err(|error| failed(&error))?.response.into_body();
        let json = body.read_to_vec().map_err(|error| failed(&error))?;
        let info: Value = serde_json::from_slice(&json).map_err(|error| failed(&error))?;
        let files = info["siblings"].as_array().into_iter().flatten();
        Ok(files.filter_map(|file| file["rfilename"].as_str().map(str::to_owned)).collect())
    }

    /// Takes all later files from the commit that `path` was `found` in.
    fn stay_at(&mut self, found: &Path, path: &str) {
        let commit = found.ancestors().nth(path.split('/').count()).and_then(Path::file_name);
        if let Some(commit) = commit.and_then(|commit| commit.to_str()) {
            self.probe.revision = commit.to_owned();
        }
    }

    fn file(&self, path: &str) -> Result<HubFile> {
        format!("hf://{}/{path}", self.id()).parse()
    }
}
