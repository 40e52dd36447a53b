//! A model's files: a Hugging Face folder, or one GGUF file.
//!
//! They are read, not mapped, so one that shrinks gives an error and not a signal.

pub(crate) mod config;
mod gguf;
mod metadata;
pub(crate) mod safetensors;

use std::{
    collections::BTreeMap,
    fmt::Display,
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use despina_tensor::{Error, Quoted, Result};
use serde_json::{Value, json};

pub use self::{config::is_off, metadata::Metadata, safetensors::shard_names};
use crate::{Shape, weights::Format};

/// Reads a text file as UTF-8, however its editor saved it.
pub type ReadText = fn(&Path) -> Result<Vec<u8>>;

/// A model whose headers have been read and checked.
pub struct Checkpoint {
    pub shape: Shape,
    /// `None` for a folder.
    pub metadata: Option<Metadata>,
    pub(crate) tensors: Tensors,
}

impl Checkpoint {
    /// For a GGUF file, or for a folder whose JSON files are plain UTF-8.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, |file| std::fs::read(file).map_err(|error| at(file, error)))
    }

    pub fn open_with(path: &Path, read_text: ReadText) -> Result<Self> {
        if path.is_dir() {
            let file = path.join("config.json");
            let shape = Shape::from_config(&read_text(&file)?);
            let shape = shape.map_err(|error| error.context(file.display()))?;
            return Ok(Self {
                shape,
                metadata: None,
                tensors: safetensors::open(path, read_text)?,
            });
        }
        let (metadata, tensors) = gguf::open(path)?;
        let shape = Shape::from_gguf(&metadata, &tensors);
        let shape = shape.map_err(|error| error.context(path.display()))?;
        Ok(Self { shape, metadata: Some(metadata), tensors })
    }

    /// About what its weights take once they are loaded.
    pub fn likely_bytes(&self, quantize: Option<crate::Quantize>) -> usize {
        self.tensors.byte_size(match quantize {
            None => usize::MAX,
            Some(crate::Quantize::Q8_0) => 8,
            Some(crate::Quantize::Q4_0) => 4,
        })
    }

    /// A hash of all that decides the logits and what a page of KV memory holds, but for the
    /// kernels. It reads every weight.
    pub fn fingerprint(&self, quantize: Option<crate::Quantize>) -> Result<[u8; 32]> {
        /// Raise it when a page's bytes change their order or meaning.
        const LAYOUT: u32 = 2;
        let quantize = quantize.map(|format| format as u8);
        self.tensors.digest(&json!([LAYOUT, crate::PAGE_TOKENS, quantize, self.shape.arithmetic()]))
    }
}

#[derive(Default)]
pub(crate) struct Tensors(pub BTreeMap<String, Stored>);

impl Tensors {
    /// Counts the tensor as used.
    pub fn get(&self, name: &str, dims: &[usize]) -> Result<&Stored> {
        match self.0.get(name) {
            Some(stored) if stored.dims == dims => {
                stored.is_used.store(true, Relaxed);
                Ok(stored)
            }
            Some(stored) => Err(at(
                &stored.file.path,
                format!("'{name}' has shape {:?}, but the config calls for {dims:?}", stored.dims),
            )),
            None => Err(Error::invalid(format!(
                "the weights lack '{name}'; check that they are whole, and belong to the config"
            ))),
        }
    }

    /// The names of the tensors that nothing has asked for.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        let unused = self.0.iter().filter(|(_, stored)| !stored.is_used.load(Relaxed));
        unused.map(|(name, _)| name.as_str())
    }

    /// A hash of `settings` and of every tensor, whichever files they are in.
    pub fn digest(&self, settings: &Value) -> Result<[u8; 32]> {
        let mut hash = blake3::Hasher::new();
        hash.update(settings.to_string().as_bytes());
        let mut buffer = vec![0; 1 << 20];
        for (name, stored @ Stored { file, offset, dims, format, .. }) in &self.0 {
            hash.update(json!([name, dims, *format as u8]).to_string().as_bytes());
            let byte_size = stored.byte_size();
            for start in (0..byte_size).step_by(buffer.len()) {
                let length = buffer.len().min(byte_size - start);
                let part = &mut buffer[..length];
                let read = file.file.read_exact_at(part, offset + start as u64);
                read.map_err(|error| file.damaged(error))?;
                hash.update(part);
            }
        }
        Ok(hash.finalize().into())
    }

    /// If no weight takes more than `bits`.
    pub fn byte_size(&self, bits: usize) -> usize {
        let sizes = self.0.values().map(|stored| {
            let ((unit, unit_bytes), count) =
                (stored.format.stored_unit(), stored.dims.iter().product::<usize>());
            (count / unit * unit_bytes).min((count / 8).saturating_mul(bits))
        });
        sizes.sum()
    }

    /// Checks that the tensor lies inside its file.
    fn insert(&mut self, name: String, stored: Stored) -> Result<()> {
        let (unit, unit_bytes) = stored.format.stored_unit();
        // No product of its dimensions may overflow, even if one of them is 0.
        let most =
            stored.dims.iter().try_fold(unit_bytes, |most, &dim| most.checked_mul(dim.max(1)));
        let end = most
            .filter(|_| stored.dims.last().unwrap_or(&1).is_multiple_of(unit))
            .map(|_| stored.dims.iter().product::<usize>() / unit * unit_bytes)
            .and_then(|byte_size| stored.offset.checked_add(byte_size as u64));
        let (file, quoted) = (&stored.file, Quoted(&name));
        match end {
            Some(end) if end <= file.byte_size => {}
            Some(end) => {
                let byte_size = file.byte_size;
                return Err(file.damaged(format!(
                    "it is cut off: {quoted} ends at byte {end}, and the file has {byte_size}"
                )));
            }
            None => return Err(file.damaged(format!("{quoted} has shape {:?}", stored.dims))),
        }
        self.0.insert(name, stored);
        Ok(())
    }
}

/// A row-major tensor in a file.
pub(crate) struct Stored {
    file: Arc<Source>,
    offset: u64,
    pub dims: Vec<usize>,
    pub format: Format,
    is_used: AtomicBool,
}

impl Stored {
    fn new(file: &Arc<Source>, offset: u64, dims: Vec<usize>, format: Format) -> Self {
        Self { file: Arc::clone(file), offset, dims, format, is_used: AtomicBool::new(false) }
    }

    pub fn row_bytes(&self) -> usize {
        let (unit, unit_bytes) = self.format.stored_unit();
        self.dims.last().map_or(1, |depth| depth / unit) * unit_bytes
    }

    pub fn byte_size(&self) -> usize {
        self.row_bytes() * self.dims.iter().rev().skip(1).product::<usize>()
    }

    /// Fills `rows` from row `first` on.
    pub fn read(&self, first: usize, rows: &mut [u8]) -> Result<()> {
        let offset = self.offset + (first * self.row_bytes()) as u64;
        self.file.file.read_exact_at(rows, offset).map_err(|error| self.file.damaged(error))
    }

    /// Whether two matrices hold the same bytes.
    pub fn equals(&self, other: &Self) -> Result<bool> {
        let &[rows, _] = &self.dims[..] else { return Ok(false) };
        if (&self.dims, self.format) != (&other.dims, other.format) || self.row_bytes() == 0 {
            return Ok(false);
        }
        let (mut ours, mut theirs) = (vec![0; self.row_bytes()], vec![0; self.row_bytes()]);
        for row in 0..rows {
            self.read(row, &mut ours).and_then(|()| other.read(row, &mut theirs))?;
            if ours != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The whole of a tensor of one dimension.
    pub fn vector(&self) -> Result<Vec<f32>> {
        let (mut bytes, mut values) = (vec![0; self.row_bytes()], vec![0.0; self.dims[0]]);
        self.read(0, &mut bytes)?;
        crate::weights::read_floats(self.format, &bytes, &mut values);
        Ok(values)
    }
}

struct Source {
    path: PathBuf,
    file: File,
    byte_size: u64,
}

impl Source {
    fn open(path: &Path) -> Result<Arc<Self>> {
        // Opening a pipe would wait for a writer.
        let metadata = path.metadata().map_err(|error| at(path, error))?;
        if !metadata.is_file() {
            return Err(at(path, "it is not a file"));
        }
        let file = File::open(path).map_err(|error| at(path, error))?;
        Ok(Arc::new(Self { path: path.to_owned(), file, byte_size: metadata.len() }))
    }

    fn damaged(&self, finding: impl Display) -> Error {
        at(&self.path, format!("{finding}; the file is damaged, so download or convert it again"))
    }
}

fn at(path: &Path, problem: impl Display) -> Error {
    Error::invalid(format!("{}: {problem}", path.display()))
}
