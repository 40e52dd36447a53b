//! A config and files that a client sends in place of the repository's.

use std::{fs, io, path::Path, sync::Arc};

use bytes::Bytes;
use despina_tensor::{Error, Quoted, Result};

use super::loader::Source;
use crate::{config::stays_inside, scratch::Scratch};

const MAX_FILES: usize = 4096;

/// They last until the model is next loaded or unloaded, and the repository is not written to.
#[derive(Clone, Default)]
pub struct Overrides {
    /// A ModelConfig in JSON.
    pub config: Option<String>,
    /// By path inside the model's folder. If there are any, they are the whole folder.
    pub files: Vec<(String, Bytes)>,
}

impl Overrides {
    pub fn byte_size(&self) -> usize {
        let files = self.files.iter().map(|(path, content)| path.len() + content.len());
        self.config.as_ref().map_or(0, String::len) + files.sum::<usize>()
    }

    /// Equal for equal overrides, and `None` if there are none.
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

    pub(super) fn apply(self, locate: impl FnOnce() -> Result<Source>) -> Result<Source> {
        if self.files.is_empty() {
            let source = locate()?;
            let is_sent = self.config.is_some();
            return Ok(Source { config: self.config.or(source.config), is_sent, ..source });
        }
        if self.config.is_none() {
            return Err(Error::invalid(
                "files need the 'config' parameter too; send {} to have it completed",
            ));
        }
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
            write(&folder.path().join(path), content).map_err(|error| {
                Error::invalid(format!("cannot store file {}: {error}", Quoted(path)))
            })?;
        }
        Ok(Source {
            folder: folder.path().to_owned(),
            config: self.config,
            temporary: Some(Arc::new(folder)),
            is_sent: true,
            has_sent_files: true,
        })
    }
}

fn write(path: &Path, content: &[u8]) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, content)
}
