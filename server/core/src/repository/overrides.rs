//! A config and files that a client sends with a load call, in place of the repository's.

use std::{fs, io, path::Path, sync::Arc};

use bytes::Bytes;
use despina_tensor::{Error, Quoted, Result};

use super::source::ModelSource;
use crate::{config::stays_inside, scratch::Scratch};

const MAX_FILES: usize = 4096;

/// What a load call carried. Overrides last until the model is next loaded or unloaded, and are never
/// written to the repository.
#[derive(Clone, Default)]
pub struct Overrides {
    /// A ModelConfig in JSON.
    pub config: Option<String>,
    /// Each file's path inside the model's folder, and its content. If there are any, they are the
    /// whole folder.
    pub files: Vec<(String, Bytes)>,
}

impl Overrides {
    pub fn byte_size(&self) -> usize {
        let files = self.files.iter().map(|(path, content)| path.len() + content.len());
        self.config.as_ref().map_or(0, String::len) + files.sum::<usize>()
    }

    /// Returns a hash that is equal for equal overrides, or `None` if there are none.
    pub(super) fn digest(&self) -> Option<blake3::Hash> {
        if self.config.is_none() && self.files.is_empty() {
            return None;
        }
        let config = self.config.as_deref().unwrap_or_default().as_bytes();
        let files = self.files.iter().flat_map(|(path, content)| [path.as_bytes(), content]);
        let mut hasher = blake3::Hasher::new();
        for part in files.chain([config]) {
            hasher.update(&part.len().to_le_bytes()).update(part);
        }
        Some(hasher.finalize())
    }

    /// Returns the source to load from. `locate` finds the model in the repository, and is called only
    /// if no files were sent.
    pub(super) fn apply(self, locate: impl FnOnce() -> Result<ModelSource>) -> Result<ModelSource> {
        if self.files.is_empty() {
            let source = locate()?;
            let has_sent_config = self.config.is_some();
            let config = self.config.or(source.config);
            return Ok(ModelSource { config, has_sent_config, ..source });
        }
        if self.config.is_none() {
            return Err(Error::invalid(
                "files need the 'config' parameter too; send {} to have it completed",
            ));
        }
        let folder = self.write_files()?;
        Ok(ModelSource {
            folder: folder.path().to_owned(),
            config: self.config,
            temporary: Some(Arc::new(folder)),
            has_sent_config: true,
            has_sent_files: true,
        })
    }

    /// Writes the files into a new temporary folder.
    fn write_files(&self) -> Result<Scratch> {
        if self.files.len() > MAX_FILES {
            return Err(Error::invalid(format!(
                "at most {MAX_FILES} files may be sent, not {}",
                self.files.len()
            )));
        }
        let folder = Scratch::new().map_err(|error| {
            Error::internal(format!("cannot make a folder for the files: {error}; set TMPDIR"))
        })?;
        for (path, content) in &self.files {
            if !stays_inside(path) {
                return Err(Error::invalid(format!(
                    "file {} leaves the model's folder; use a path such as 1/model.onnx",
                    Quoted(path)
                )));
            }
            write_with_parents(&folder.path().join(path), content).map_err(|error| {
                Error::invalid(format!("cannot store file {}: {error}", Quoted(path)))
            })?;
        }
        Ok(folder)
    }
}

fn write_with_parents(path: &Path, content: &[u8]) -> io::Result<()> {
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    fs::write(path, content)
}
