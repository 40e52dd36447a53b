//! Downloads files from the Hugging Face hub into the cache that Python's `huggingface_hub` uses,
//! so that a model is on the disk only once. This crate must never know what the files hold.
//!
//! It has its own small client, since the `hf-hub` crate would bring a second HTTP stack and the
//! Xet client for the sake of one kind of request.

mod address;
mod cache;
mod cancellation;
mod client;
mod download;
mod error;
mod lock;
mod preview;
mod repo;
mod settings;

use std::{
    io::{Error, Result},
    path::PathBuf,
    sync::OnceLock,
};

use ureq::http::Method;

pub use self::{address::HubFile, preview::FileExcerpt, repo::Repo, settings::user_cache};
use self::{
    cache::RepoCache,
    cancellation::CancellationCheck,
    client::HubClient,
    error::{HubError, HubErrorKind},
    settings::HubSettings,
};

/// Access to the hub and its cache, for the duration of one model's load.
pub struct Hub {
    settings: HubSettings,
    /// Whether the hub can be reached, which is decided the first time that it matters. A load that
    /// has begun to do without the hub downloads nothing after that, since it may have skipped a
    /// file that exists.
    reachability: OnceLock<error::Result<()>>,
}

impl Hub {
    /// Takes its settings from the environment variables that `huggingface_hub` reads.
    pub fn from_environment() -> Self {
        Self { settings: HubSettings::from_environment(), reachability: OnceLock::new() }
    }

    /// Uses only the cache, as if `HF_HUB_OFFLINE` were set.
    pub fn offline(mut self) -> Self {
        self.settings.is_offline = true;
        self
    }

    /// Makes waits and downloads fail once `is_cancelled` returns true. A later download resumes
    /// where a cancelled one stopped.
    pub fn with_cancellation(
        mut self,
        is_cancelled: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        self.settings.cancellation = CancellationCheck::new(is_cancelled);
        self
    }

    /// Returns the file's path in the cache, if it has been downloaded.
    pub fn cached(&self, file: &HubFile) -> Option<PathBuf> {
        RepoCache::new(&self.settings, file).find()
    }

    /// Returns the file's path in the cache, and downloads it first if it is not there. A cached
    /// file is used without asking the hub, so a restart needs no network and never changes the
    /// model.
    ///
    /// The file comes from the commit that the cache has recorded for its branch. Only if that
    /// commit lacks the file does it come from the branch's current commit.
    pub fn get(&self, file: &HubFile) -> Result<PathBuf> {
        let cache = RepoCache::new(&self.settings, file);
        if let Some(path) = cache.find() {
            return Ok(path);
        }
        if self.settings.is_offline {
            let cache = self.settings.cache.display();
            return Err(Error::other(format!(
                "{file} is not in {cache}, and HF_HUB_OFFLINE is set; unset it for one start"
            )));
        }
        let commit = cache.commit();
        let result = match self.download(file, &commit) {
            Err(HubError {
                kind: HubErrorKind::FileNotFound { .. } | HubErrorKind::RevisionNotFound,
                ..
            }) if commit != file.revision => self.download(file, &file.revision),
            result => result,
        };
        result.map_err(|error| self.download_error(file, error))
    }

    /// Works like [`Self::get`], but returns `None` if the commit lacks the file.
    fn get_if_present(&self, file: &HubFile) -> Result<Option<PathBuf>> {
        let cache = RepoCache::new(&self.settings, file);
        if let Some(path) = cache.find() {
            return Ok(Some(path));
        }
        let commit = cache.commit();
        let is_absent = self.settings.is_offline
            || match cache.is_on_hub() {
                Some(is_on_hub) => !is_on_hub,
                // Whoever filled the cache need not have marked the files that do not exist. So if
                // the hub cannot be reached, a snapshot is taken to be complete.
                None => cache.has_snapshot() && !self.is_reachable(file, &commit),
            };
        if is_absent {
            return Ok(None);
        }
        let result = match self.download(file, &commit) {
            Err(HubError { kind: HubErrorKind::RevisionNotFound, .. })
                if commit != file.revision =>
            {
                self.download(file, &file.revision)
            }
            result => result,
        };
        match result {
            Ok(path) => Ok(Some(path)),
            Err(HubError { kind: HubErrorKind::FileNotFound { .. }, .. }) => Ok(None),
            Err(error) => Err(self.download_error(file, error)),
        }
    }

    fn download(&self, file: &HubFile, revision: &str) -> error::Result<PathBuf> {
        // This fails if a probe has found the hub unreachable. Otherwise it rules out any probe.
        self.reachability.get_or_init(|| Ok(())).clone()?;
        let result = download::fetch(&self.settings, file, revision);
        if let Err(HubError { kind: HubErrorKind::FileNotFound { commit: Some(commit) }, .. }) =
            &result
        {
            // If the cache cannot be written, the only cost is another request next time.
            let _ = RepoCache::new(&self.settings, file).mark_absent(commit);
        }
        result
    }

    /// Returns whether the hub answers requests about the file's repository. The hub is probed at
    /// most once for each load.
    fn is_reachable(&self, file: &HubFile, revision: &str) -> bool {
        let probe = || {
            let client = HubClient::for_probe(&self.settings);
            match client.call(&Method::HEAD, &file.url_path(revision), 0) {
                Err(error)
                    if matches!(
                        error.kind,
                        HubErrorKind::Network | HubErrorKind::Busy(_) | HubErrorKind::Denied
                    ) =>
                {
                    let repo = &file.repo;
                    tracing::warn!("only the cached files of {repo} are used, after {error}");
                    Err(error)
                }
                _ => Ok(()),
            }
        };
        self.reachability.get_or_init(probe).is_ok()
    }

    fn download_error(&self, file: &HubFile, error: HubError) -> Error {
        error.into_io_error(format_args!("cannot download {file} from {}", self.settings.endpoint))
    }
}
