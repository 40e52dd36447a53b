//! Files from the Hugging Face hub, kept in the cache that `huggingface_hub` uses, so that a model
//! is on the disk once. This crate knows nothing about what the files hold.
//!
//! The `hf-hub` crate would bring a second HTTP stack and the Xet client for one kind of request.

mod address;
mod cache;
mod client;
mod download;
mod environment;
mod failure;
mod interrupt;
mod lock;
mod repo;

use std::{
    env,
    io::{Error, Result},
    path::PathBuf,
    sync::OnceLock,
};

use ureq::http::Method;

pub use self::{address::HubFile, repo::Repo};
use self::{
    cache::RepoCache,
    client::Client,
    environment::Settings,
    failure::{Cause, Failure},
    interrupt::Interrupt,
};

/// The hub and its cache, for the time of one load.
pub struct Hub {
    settings: Settings,
    /// Whether the hub answers, once that has mattered. A load that has begun to do without the hub
    /// downloads nothing after that, since it may have passed over a file that exists.
    contact: OnceLock<failure::Result<()>>,
}

impl Hub {
    /// Reads the variables that `huggingface_hub` reads.
    pub fn from_environment() -> Self {
        Self { settings: Settings::read(), contact: OnceLock::new() }
    }

    /// As with `HF_HUB_OFFLINE`.
    pub fn offline(mut self) -> Self {
        self.settings.is_offline = true;
        self
    }

    /// Once `is_cancelled` holds, waits and downloads fail. A later download resumes from there.
    pub fn until(mut self, is_cancelled: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.settings.interrupt = Interrupt::new(is_cancelled);
        self
    }

    /// Where the file is, if it has been downloaded.
    pub fn cached(&self, file: &HubFile) -> Option<PathBuf> {
        RepoCache::new(&self.settings, file).find()
    }

    /// Downloads the file unless it is cached. A cached file is used without asking the hub, so a
    /// restart needs no network and never changes the model.
    ///
    /// The file comes from the commit that the cache has for its branch. Only if that commit lacks it
    /// does it come from the branch as it is now.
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
        let outcome = match self.download(file, &commit) {
            Err(Failure { cause: Cause::NoFile { .. } | Cause::NoRevision, .. })
                if commit != file.revision =>
            {
                self.download(file, &file.revision)
            }
            outcome => outcome,
        };
        outcome.map_err(|failure| self.error(file, failure))
    }

    /// [`Self::get`] for a file that the commit may lack.
    fn get_if_present(&self, file: &HubFile) -> Result<Option<PathBuf>> {
        let cache = RepoCache::new(&self.settings, file);
        if let Some(path) = cache.find() {
            return Ok(Some(path));
        }
        let commit = cache.commit();
        let is_absent = self.settings.is_offline
            || match cache.is_on_hub() {
                Some(is_on_hub) => !is_on_hub,
                // Whoever filled the cache need not have noted the files that do not exist.
                None => cache.has_snapshot() && !self.answers(file, &commit),
            };
        if is_absent {
            return Ok(None);
        }
        let outcome = match self.download(file, &commit) {
            Err(Failure { cause: Cause::NoRevision, .. }) if commit != file.revision => {
                self.download(file, &file.revision)
            }
            outcome => outcome,
        };
        match outcome {
            Ok(path) => Ok(Some(path)),
            Err(Failure { cause: Cause::NoFile { .. }, .. }) => Ok(None),
            Err(failure) => Err(self.error(file, failure)),
        }
    }

    fn download(&self, file: &HubFile, revision: &str) -> failure::Result<PathBuf> {
        self.contact.get_or_init(|| Ok(())).clone()?;
        let outcome = download::fetch(&self.settings, file, revision);
        if let Err(Failure { cause: Cause::NoFile { commit: Some(commit) }, .. }) = &outcome {
            // A cache that cannot be written only costs another question next time.
            let _ = RepoCache::new(&self.settings, file).note_absent(commit);
        }
        outcome
    }

    /// Whether the hub answers questions about the file's repository. It is asked at most once.
    fn answers(&self, file: &HubFile, revision: &str) -> bool {
        let probe = || {
            let client = Client::for_probe(&self.settings);
            match client.call(&Method::HEAD, &file.url_path(revision), 0) {
                Err(failure)
                    if matches!(failure.cause, Cause::Network | Cause::Busy(_) | Cause::Denied) =>
                {
                    let repo = &file.repo;
                    tracing::warn!("only the cached files of {repo} are used, after {failure}");
                    Err(failure)
                }
                _ => Ok(()),
            }
        };
        self.contact.get_or_init(probe).is_ok()
    }

    fn error(&self, file: &HubFile, failure: Failure) -> Error {
        failure.into_error(format_args!("cannot download {file} from {}", self.settings.endpoint))
    }
}

/// Safe both as a part of a URL and as a file's name.
fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+=".contains(&byte))
}

/// The folder that holds each program's cache.
pub fn user_cache() -> PathBuf {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    chosen.map_or_else(|| env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
}
