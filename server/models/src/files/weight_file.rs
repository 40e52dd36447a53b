//! An open file of weights, and errors that name it.

use std::{
    fmt::Display,
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use despina_tensor::{Error, Result};

/// One safetensors or GGUF file. Each tensor in it keeps it open.
pub struct WeightFile {
    pub path: PathBuf,
    pub file: File,
    /// The length of the file when it was opened.
    pub byte_size: u64,
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        // The kind is checked first, because opening a pipe would wait for a writer.
        let metadata = path.metadata().map_err(|error| invalid_file(path, error))?;
        if !metadata.is_file() {
            return Err(invalid_file(path, "it is not a file"));
        }
        let file = File::open(path).map_err(|error| invalid_file(path, error))?;
        Ok(Arc::new(Self { path: path.to_owned(), file, byte_size: metadata.len() }))
    }

    /// Fills `bytes` with the file's bytes from `offset` on.
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(bytes, offset).map_err(|error| self.damaged(error))
    }

    /// Returns the error for a file that breaks the rules of its format.
    pub fn damaged(&self, finding: impl Display) -> Error {
        let problem = format!("{finding}; the file is damaged, so download or convert it again");
        invalid_file(&self.path, problem)
    }
}

pub fn invalid_file(path: &Path, problem: impl Display) -> Error {
    Error::invalid(format!("{}: {problem}", path.display()))
}
