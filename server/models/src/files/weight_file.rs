//! An open file of weights, and errors that name it.

use std::{
    fmt::Display,
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use despina_tensor::{Error, Quoted, Result};

/// One safetensors or GGUF file. Each tensor in it keeps it open.
pub struct WeightFile {
    pub path: PathBuf,
    pub file: File,
    /// The length of the file when it was opened.
    pub byte_size: u64,
}

/// The bytes of one tensor, which lay inside their file when it was opened.
pub struct FileRange {
    source: Source,
    pub byte_size: usize,
}

enum Source {
    File {
        file: Arc<WeightFile>,
        offset: u64,
    },
    /// The tensor was made by the program, and has no file.
    Memory(Vec<u8>),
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

    /// Returns the range of the tensor `name`, after checking that it lies inside the file.
    pub fn range(self: &Arc<Self>, name: &str, offset: u64, byte_size: usize) -> Result<FileRange> {
        let end = offset.saturating_add(byte_size as u64);
        if end > self.byte_size {
            return Err(self.damaged(format!(
                "it is cut off: {} ends at byte {end}, and the file has {}",
                Quoted(name),
                self.byte_size
            )));
        }
        Ok(FileRange { source: Source::File { file: Arc::clone(self), offset }, byte_size })
    }

    /// Returns the error for a file that breaks the rules of its format.
    pub fn damaged(&self, finding: impl Display) -> Error {
        let problem = format!("{finding}; the file is damaged, so download or convert it again");
        invalid_file(&self.path, problem)
    }
}

impl FileRange {
    pub fn in_memory(bytes: Vec<u8>) -> Self {
        Self { byte_size: bytes.len(), source: Source::Memory(bytes) }
    }

    /// Returns the path by which an error names the range's file.
    pub fn path(&self) -> &Path {
        match &self.source {
            Source::File { file, .. } => &file.path,
            Source::Memory(_) => Path::new("memory"),
        }
    }

    /// Fills `bytes` with the range's bytes from `start` on.
    pub fn read_at(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        assert!(start + bytes.len() <= self.byte_size, "a read must stay inside its tensor");
        match &self.source {
            Source::File { file, offset } => file.read_at(offset + start as u64, bytes),
            Source::Memory(all) => {
                bytes.copy_from_slice(&all[start..][..bytes.len()]);
                Ok(())
            }
        }
    }
}

pub fn invalid_file(path: &Path, problem: impl Display) -> Error {
    Error::invalid(format!("{}: {problem}", path.display()))
}
