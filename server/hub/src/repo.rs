//! Gets several files of one repository, all from the same commit.

use std::{
    io::{Error, Result},
    ops::Range,
    path::{Path, PathBuf},
};

use serde_json::Value;
use ureq::http::Method;

use crate::{
    FileExcerpt, Hub, HubFile, address::escape, cache::RepoCache, client::HubClient, preview,
};

/// A repository on the hub. The first file that is found pins it to that file's commit, so a branch
/// that moves during a load cannot mix two versions of a model.
pub struct Repo<'a> {
    hub: &'a Hub,
    /// The repository and its revision, with a placeholder for the path. The revision becomes a
    /// commit once a file has been found.
    address: HubFile,
}

impl<'a> Repo<'a> {
    /// Returns the repository `id`, or `None` if that is not of the form `OWNER/NAME[@REVISION]`.
    pub fn new(hub: &'a Hub, id: &str) -> Option<Self> {
        Some(Self { hub, address: HubFile::new(id, "x")? })
    }

    /// Returns the path of the cache's file that records which commit the branch or tag stands for.
    /// Another program's download may change that file.
    ///
    /// Call this before any file has been found, since the revision is then replaced by its commit.
    pub fn ref_path(&self) -> PathBuf {
        RepoCache::new(&self.hub.settings, &self.address).ref_path()
    }

    /// Returns `OWNER/NAME@REVISION`, where the revision is a commit once a file has been found.
    pub fn id(&self) -> String {
        format!("{}@{}", self.address.repo, escape(&self.address.revision))
    }

    /// Returns a file's path in the cache, and downloads it first if it is not there.
    pub fn get(&mut self, path: &str) -> Result<PathBuf> {
        let found = self.hub.get(&self.file(path)?)?;
        self.pin_commit(&found, path);
        Ok(found)
    }

    /// Works like [`Self::get`], but returns `None` if the commit lacks the file.
    ///
    /// If the hub cannot be asked, a file that is not in the cache is taken to be absent, and every
    /// later download through the same [`Hub`] fails.
    pub fn get_if_present(&mut self, path: &str) -> Result<Option<PathBuf>> {
        let found = self.hub.get_if_present(&self.file(path)?)?;
        if let Some(found) = &found {
            self.pin_commit(found, path);
        }
        Ok(found)
    }

    /// Asks the hub for a file's size. Returns `None` if the hub does not tell it.
    pub fn byte_size(&self, path: &str) -> Option<u64> {
        preview::byte_size(&self.hub.settings, &self.file(path).ok()?)
    }

    /// Reads some bytes of a file from the hub, and keeps nothing in the cache. Returns `None` if the
    /// hub does not send them.
    pub fn read_range(&self, path: &str, range: Range<u64>) -> Option<FileExcerpt> {
        preview::read_range(&self.hub.settings, &self.file(path).ok()?, range)
    }

    /// Returns the paths, inside the repository, of the files that have been downloaded.
    pub fn cached_paths(&self) -> Vec<String> {
        RepoCache::new(&self.hub.settings, &self.address).paths()
    }

    /// Asks the hub for the paths of all the repository's files.
    pub fn paths(&self) -> Result<Vec<String>> {
        let HubFile { repo, revision, .. } = &self.address;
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
        let answer = HubClient::new(&self.hub.settings).call(&Method::GET, &path, 0);
        let mut body = answer.map_err(|error| failed(&error))?.response.into_body();
        let json = body.read_to_vec().map_err(|error| failed(&error))?;
        let info: Value = serde_json::from_slice(&json).map_err(|error| failed(&error))?;
        let files = info["siblings"].as_array().into_iter().flatten();
        Ok(files.filter_map(|file| file["rfilename"].as_str().map(str::to_owned)).collect())
    }

    /// Makes all later files come from the commit in whose snapshot `path` was `found`. That
    /// location is `snapshots/COMMIT/PATH`.
    fn pin_commit(&mut self, found: &Path, path: &str) {
        let commit = found.ancestors().nth(path.split('/').count()).and_then(Path::file_name);
        if let Some(commit) = commit.and_then(|commit| commit.to_str()) {
            self.address.revision = commit.to_owned();
        }
    }

    fn file(&self, path: &str) -> Result<HubFile> {
        format!("hf://{}/{path}", self.id()).parse()
    }
}
