//! Files from the Hugging Face hub, kept in the cache that `huggingface_hub` uses, so that a model
//! is on the disk once. This crate knows nothing about what the files hold.
//!
//! The `hf-hub` crate would bring a second HTTP stack and the Xet client for one kind of request.

mod cache;
mod download;
mod repo;

use std::{
    env, fmt, fs,
    io::{Error, Result},
    path::PathBuf,
    str::FromStr,
};

use self::cache::RepoCache;
pub use self::repo::Repo;

/// `hf://OWNER/NAME[@REVISION]/PATH`
#[derive(Debug, PartialEq)]
pub struct HubFile {
    repo: String,
    revision: String,
    path: String,
}

impl FromStr for HubFile {
    type Err = Error;

    fn from_str(address: &str) -> Result<Self> {
        let parse = || {
            let mut parts = address.strip_prefix("hf://")?.splitn(3, '/');
            let (owner, name, path) = (parts.next()?, parts.next()?, parts.next()?);
            let (name, revision) = name.split_once('@').unwrap_or((name, "main"));
            let mut parts = [owner, name, revision].into_iter().chain(path.split('/'));
            parts.all(is_plain_name).then(|| Self {
                repo: format!("{owner}/{name}"),
                revision: revision.to_owned(),
                path: path.to_owned(),
            })
        };
        parse().ok_or_else(|| {
            Error::other(format!(
                "expected hf://OWNER/NAME[@REVISION]/PATH, not {:?}",
                address.chars().take(200).collect::<String>()
            ))
        })
    }
}

impl fmt::Display for HubFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "hf://{}@{}/{}", self.repo, self.revision, self.path)
    }
}

/// Safe both as a part of a URL and as a file's name.
fn is_plain_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..")
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.+=".contains(&byte))
}

pub struct Hub {
    endpoint: String,
    token: Option<String>,
    offline: bool,
    cache: PathBuf,
}

impl Hub {
    /// Reads the variables that `huggingface_hub` reads.
    pub fn from_environment() -> Self {
        let var = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let home = var("HF_HOME").map_or_else(|| user_cache().join("huggingface"), PathBuf::from);
        let token = var("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let is_on =
            |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        Self {
            endpoint: var("HF_ENDPOINT").map_or("https://huggingface.co".to_owned(), |url| {
                url.trim_end_matches('/').to_owned()
            }),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: var("HF_HUB_OFFLINE").is_some_and(is_on),
            cache: var("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from),
        }
    }

    /// As with `HF_HUB_OFFLINE`.
    pub fn offline(self) -> Self {
        Self { offline: true, ..self }
    }

    /// Where the file is, if it has been downloaded.
    pub fn cached(&self, file: &HubFile) -> Option<PathBuf> {
        RepoCache::new(&self.cache, file).find()
    }

    /// Downloads the file unless it is cached. A cached file is used without asking the hub, so a
    /// restart needs no network and never changes the model.
    pub fn get(&self, file: &HubFile) -> Result<PathBuf> {
        if let Some(path) = self.cached(file) {
            return Ok(path);
        }
        if self.offline {
            let cache = self.cache.display();
            return Err(Error::other(format!(
                "{file} is not in {cache}, and HF_HUB_OFFLINE is set; unset it for one start"
            )));
        }
        download::fetch(self, file).map_err(|error| {
            Error::new(
                error.kind(),
                format!("cannot download {file} from {}: {error}", self.endpoint),
            )
        })
    }
}

/// The folder that holds each program's cache.
pub fn user_cache() -> PathBuf {
    let chosen = env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    chosen.map_or_else(|| env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_names_a_repository_a_revision_and_a_path() {
        let read = |address: &str| address.parse::<HubFile>().map(|file| file.to_string()).ok();
        assert_eq!(read("hf://a/b/onnx/m.onnx").unwrap(), "hf://a/b@main/onnx/m.onnx");
        assert_eq!(read("hf://a/b@v1.0/m").unwrap(), "hf://a/b@v1.0/m");
        for address in
            ["a/b/c", "hf://a/b", "hf://a/b/../c", "hf://a/b@../c", "hf://a/b/c?d", "hf://a//c"]
        {
            assert_eq!(read(address), None, "{address}");
        }
    }
}
