//! Finds the files that a model's settings name. A source is a folder, a GGUF file, a hub id, or
//! `hub-id:TYPE` for a GGUF file on the hub.
//!
//! `local` looks into folders on this machine, and `download` fetches from the hub. Before it
//! fetches any weights, `gguf_preview` and `memory` refuse what could not be served.

mod download;
mod gguf_names;
mod gguf_preview;
mod local;
mod memory;

use std::path::{Path, PathBuf};

use despina_core::config::ConfigDraft;
use despina_hub::Hub;
use despina_tensor::{ErrorKind, Quoted, Result};

pub use self::local::{gguf_parts, holds_weights};
use crate::settings::Settings;

/// Where a model's files are on this machine.
pub struct ModelFiles {
    /// The folder or the GGUF file that holds the weights.
    pub weights: PathBuf,
    /// The folder with the tokenizer, or `None` if the tokenizer is inside the GGUF file.
    pub tokenizer_folder: Option<PathBuf>,
    pub chat_template: Option<PathBuf>,
    /// Other names by which a client may ask for the model, such as its hub id.
    pub aliases: Vec<String>,
}

impl ModelFiles {
    pub fn is_gguf(&self) -> bool {
        !self.weights.is_dir()
    }
}

/// Returns the name for a model that is given none: its source's last part, without `.gguf` or a revision.
pub fn default_name(source: &str) -> String {
    let path = Path::new(source);
    // A path such as `.` has a last part only once it is resolved.
    let named_path =
        if path.file_name().is_some() { Some(path.to_owned()) } else { path.canonicalize().ok() };
    let last =
        named_path.as_deref().and_then(Path::file_name).unwrap_or_default().to_string_lossy();
    if let Some((name, revision_and_type)) = last.split_once('@')
        && !path.exists()
    {
        let gguf_type = revision_and_type.find(':').map_or("", |colon| &revision_and_type[colon..]);
        return format!("{name}{gguf_type}");
    }
    last.strip_suffix(".gguf").unwrap_or(&last).to_owned()
}

/// Finds or downloads a model's files, and notes on the draft which paths a poll must watch.
/// Returns `None` if something would have to be downloaded, and `may_download` is false.
pub fn locate(
    settings: &Settings,
    draft: &mut ConfigDraft,
    version_folder: &Path,
    may_download: bool,
) -> Result<Option<ModelFiles>> {
    let cancellation = draft.cancellation.clone();
    let hub = Hub::from_environment().with_cancellation(move || cancellation.is_cancelled());
    let hub = if may_download { hub } else { hub.offline() };
    let mut locator = SourceLocator {
        settings,
        draft,
        version_folder,
        hub,
        may_download,
        hub_references: Vec::new(),
        aliases: Vec::new(),
    };
    let Some(weights) = locator.weights()? else { return Ok(None) };
    let tokenizer_folder = match &settings.tokenizer {
        Some(source) => {
            let Some(folder) = locator.tokenizer_folder(source)? else { return Ok(None) };
            Some(folder)
        }
        None => weights.is_dir().then(|| weights.clone()),
    };
    let chat_template = settings.chat_template.as_deref();
    let chat_template = chat_template.map(|file| locator.find_local(file).unwrap_or(file.into()));
    for reference in locator.hub_references.iter().filter(|file| file.exists()) {
        locator.draft.track_file(reference);
    }
    Ok(Some(ModelFiles { weights, tokenizer_folder, chat_template, aliases: locator.aliases }))
}

/// The state of one call of [`locate`].
struct SourceLocator<'a> {
    settings: &'a Settings,
    draft: &'a mut ConfigDraft,
    version_folder: &'a Path,
    hub: Hub,
    may_download: bool,
    /// The files in the hub's cache that say which commit a revision is. They are noted on the
    /// draft last, since a download writes them.
    hub_references: Vec<PathBuf>,
    aliases: Vec<String>,
}

impl SourceLocator<'_> {
    /// Returns the path of the weights, or `None` if they may not be downloaded.
    fn weights(&mut self) -> Result<Option<PathBuf>> {
        let settings = self.settings;
        let Some(source) = settings.model.as_deref() else {
            return local::weights_in(self.version_folder).map(Some);
        };
        self.aliases.push(source.to_owned());
        if let Some(path) = self.find_local(source) {
            self.aliases.extend(path.file_name().map(|name| name.to_string_lossy().into_owned()));
            return Ok(Some(if path.is_dir() { local::weights_in(&path)? } else { path }));
        }
        let (id, gguf_type) = match source.split_once(':') {
            Some((id, gguf_type)) => (id, Some(gguf_type)),
            None => (source, None),
        };
        self.aliases.extend(id.split('@').next().map(str::to_owned));
        let id = match &settings.revision {
            Some(revision) => format!("{id}@{revision}"),
            None => id.to_owned(),
        };
        let repo = &mut download::open_repo(&self.hub, &id, source)?;
        self.hub_references.push(repo.ref_path());
        let fetched = match gguf_type {
            Some(gguf_type) => download::fetch_gguf(repo, gguf_type, settings),
            None => download::fetch_folder(repo, settings),
        };
        self.unless_offline(fetched.map_err(|error| {
            error.context(format_args!(
                "{} is no file or folder here, so it was taken for a hub id",
                Quoted(source)
            ))
        }))
    }

    /// Returns the folder of the tokenizer's `source`, or `None` if it may not be downloaded.
    fn tokenizer_folder(&mut self, source: &str) -> Result<Option<PathBuf>> {
        if let Some(folder) = self.find_local(source) {
            return Ok(Some(folder));
        }
        let repo = &mut download::open_repo(&self.hub, source, source)?;
        self.hub_references.push(repo.ref_path());
        self.unless_offline(download::fetch_tokenizer(repo))
    }

    /// Looks for `source` in the version folder, and then as a path of its own.
    fn find_local(&mut self, source: &str) -> Option<PathBuf> {
        let candidates = [self.version_folder.join(source), source.into()];
        let found = candidates.into_iter().find(|path| !source.is_empty() && path.exists());
        // An absolute path that is missing is watched too, so that a poll sees it appear.
        let absolute = Some(Path::new(source)).filter(|path| path.is_absolute());
        if let Some(watched) = found.as_deref().or(absolute) {
            for part in gguf_parts(watched) {
                self.draft.track_file(&part);
            }
        }
        found
    }

    /// Turns the failure of a download that was not allowed into `None`.
    fn unless_offline(&self, fetched: Result<PathBuf>) -> Result<Option<PathBuf>> {
        match fetched {
            // Only a download can be unavailable.
            Err(error) if !self.may_download && error.kind() == ErrorKind::Unavailable => Ok(None),
            result => result.map(Some),
        }
    }
}
