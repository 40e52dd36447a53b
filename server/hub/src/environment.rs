//! The settings that `huggingface_hub` takes from the environment, read as it reads them.

use std::{env, fs, path::PathBuf, time::Duration};

use crate::interrupt::Interrupt;

pub struct Settings {
    pub endpoint: String,
    pub token: Option<String>,
    pub is_offline: bool,
    pub cache: PathBuf,
    /// How long the hub may be silent when the cache could do without its answer.
    pub probe_timeout: Duration,
    /// How long the hub may be silent otherwise.
    pub download_timeout: Duration,
    pub shows_progress: bool,
    pub makes_symlinks: bool,
    pub interrupt: Interrupt,
}

impl Settings {
    pub fn read() -> Self {
        let home = path(&["HF_HOME"])
            .or_else(|| Some(path(&["XDG_CACHE_HOME"])?.join("huggingface")))
            .unwrap_or_else(|| crate::user_cache().join("huggingface"));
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
            interrupt: Interrupt::default(),
        }
    }
}

/// The first of these variables that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_on(names: &[&str]) -> bool {
    variable(names)
        .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

fn seconds(name: &str, default: u32) -> Duration {
    let given = variable(&[name]).and_then(|value| value.trim().parse().ok());
    Duration::from_secs(given.filter(|&seconds| seconds > 0).unwrap_or(default).into())
}

/// No shell reads a value from a unit file or a manifest, so `~` and `$NAME` are expanded here.
fn path(names: &[&str]) -> Option<PathBuf> {
    let value = variable(names)?;
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let expanded =
        shellexpand::full_with_context_no_errors(&value, home, |name| env::var(name).ok());
    Some(expanded.into_owned().into())
}
