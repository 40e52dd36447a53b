//! The settings that `huggingface_hub` takes from the environment, read in the same way as it reads
//! them.

use std::{env, fs, path::PathBuf, time::Duration};

use crate::cancellation::CancellationCheck;

/// Where the hub and its cache are, and how to use them.
pub struct HubSettings {
    /// The URL of the hub or of a mirror, without a slash at its end.
    pub endpoint: String,
    pub token: Option<String>,
    /// Whether only the cache may be used.
    pub is_offline: bool,
    /// The folder that holds a folder for each repository.
    pub cache: PathBuf,
    /// How long the hub may be silent when the cache could do without its answer.
    pub probe_timeout: Duration,
    /// How long the hub may be silent otherwise.
    pub download_timeout: Duration,
    pub shows_progress: bool,
    pub makes_symlinks: bool,
    pub cancellation: CancellationCheck,
}

impl HubSettings {
    pub fn from_environment() -> Self {
        let home = path(&["HF_HOME"])
            .or_else(|| Some(path(&["XDG_CACHE_HOME"])?.join("huggingface")))
            .unwrap_or_else(|| user_cache().join("huggingface"));
        let token_file = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
        let token = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
            .or_else(|| fs::read_to_string(token_file).ok())
            .map(|token| token.trim().to_owned())
            .filter(|token| !token.is_empty() && !is_on(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]));
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".to_owned());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token,
            is_offline: is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            probe_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            // A mirror may fetch a whole file before it sends the first byte.
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 60),
            shows_progress: !is_on(&["HF_HUB_DISABLE_PROGRESS_BARS"]),
            makes_symlinks: !is_on(&["HF_HUB_DISABLE_SYMLINKS"]),
            cancellation: CancellationCheck::default(),
        }
    }
}

/// Returns the user's cache folder, in which each program has a folder of its own.
pub fn user_cache() -> PathBuf {
    match env::var_os("XDG_CACHE_HOME") {
        Some(folder) if !folder.is_empty() => folder.into(),
        _ => env::home_dir().unwrap_or_default().join(".cache"),
    }
}

/// Returns the value of the first of these variables that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Reads a variable that holds a positive number of seconds. Any other value means the default.
fn seconds(name: &str, default: u32) -> Duration {
    let given = variable(&[name]).and_then(|value| value.trim().parse().ok());
    Duration::from_secs(given.filter(|&seconds| seconds > 0).unwrap_or(default).into())
}

/// Reads a variable that holds a path. No shell has read a value that comes from a unit file or a
/// manifest, so `~` and `$NAME` are expanded here.
fn path(names: &[&str]) -> Option<PathBuf> {
    let value = variable(names)?;
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let expanded =
        shellexpand::full_with_context_no_errors(&value, home, |name| env::var(name).ok());
    Some(expanded.into_owned().into())
}
